"""Which of the cluster's nodes a file means, and which of them stand by as head."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.ray.following import COPIES, follower_standbys
from nodeagent.ray.plan import RayPlan
from nodeagent.wording import count, listed

STANDBYS = COPIES - 1


@dataclass(frozen=True, slots=True)
class RayLayout:
    """Hosts by node name. One that has not joined keeps the file's word, and matches it later."""

    head: str
    workers: tuple[str, ...]
    standbys: tuple[str, ...]
    """With `head` first, unless it follows the head or `up` has launched them."""
    warnings: tuple[str, ...] = ()
    follows_head: bool = False


def host_meant(word: str, hosts: Sequence[Host]) -> Host | None:
    named = (host for host in hosts if host.name == word)
    return next(named, None) or next((host for host in hosts if host.facts.ip == word), None)


def lay_out(
    plan: RayPlan,
    hosts: Sequence[Host],
    names: Mapping[str, str],
    head_now: str | None,
    before: RayLayout | None,
    pooled: Sequence[Host] = (),
    others_stand_by: Sequence[str] | None = None,
) -> RayLayout:
    """`names` has the node name for each of the file's words, where the caller knows it.

    `pooled` are the pools' hosts. They can be used while they are off, and come last as standbys,
    since a standby is never switched off.

    `others_stand_by` is given for a cluster that follows the head: the other clusters' standbys.
    """
    if plan.worker_types:
        leading, *types = (each.node_type.hosts for each in plan.worker_types)
        head = head_now if head_now is not None and head_now in leading else leading[0]
        workers = tuple(name for some in types for name in some)
        return RayLayout(head, workers, leading, (), others_stand_by is not None)
    present, elastic = {host.name for host in hosts}, {host.name for host in pooled}
    up = {host.name for host in hosts if host.in_service}
    hosts = [*hosts, *(host for host in pooled if host.name not in present)]

    def name_of(word: str) -> str:
        host = host_meant(names.get(word, word), hosts)
        return host.name if host else word

    warnings = []
    if plan.head_host is None:
        head, workers = _any_hosts(plan, hosts, elastic, head_now, before)
        if len(workers) < plan.min_workers:
            warnings.append(
                f"min_workers is {plan.min_workers}, and only {count(len(workers), 'host')} beside "
                "the head can be used; join more, and apply the file again."
            )
    else:
        head = name_of(plan.head_host)
        workers = tuple(name for name in dict.fromkeys(map(name_of, plan.worker_hosts)))
        workers = tuple(name for name in workers if name != head)
    if not plan.takeover:
        others: tuple[str, ...] = ()
    elif plan.standbys is not None:
        others = tuple(map(name_of, plan.standbys))
    else:
        kept = tuple(map(name_of, before.standbys)) if before else ()
        others = _choose_standbys(plan, workers, hosts, elastic, kept)
    standbys = tuple(dict.fromkeys((head, *others)))
    if others_stand_by is not None:
        had = [name for name in map(name_of, before.standbys if before else ()) if name in present]
        likely = list(filter(None, (head_now, *map(name_of, others_stand_by))))
        copies = max(len(standbys), COPIES) if plan.takeover else 1
        standbys = follower_standbys(had, likely, standbys, up, copies)
        if guests := [name for name in standbys if name not in (head, *workers)]:
            why = "which may be the cluster's head, and every Ray head runs there"
            warnings.append(f"The head's setup also runs on {listed(guests)}, {why}.")
    joined = list(filter(None, (host_meant(name, hosts) for name in standbys)))
    if barred := [host.name for host in joined if not host.facts.head_priority]:
        message = f"head_priority is 0 on {listed(barred)}, so Ray's head cannot run there"
        if len(barred) == len(standbys):
            raise Refusal("not_eligible", f"{message}; raise it, or name another head_ip.")
        warnings.append(f"{message}.")
    return RayLayout(head, workers, standbys, tuple(warnings), others_stand_by is not None)


def _any_hosts(
    plan: RayPlan,
    hosts: Sequence[Host],
    elastic: Set[str],
    head_now: str | None,
    before: RayLayout | None,
) -> tuple[str, tuple[str, ...]]:
    """For a cloud file. Hosts that it already uses come first, so that applying it moves none."""
    used = (before.head, *before.workers) if before else (head_now,)
    order = sorted(
        hosts,
        key=lambda host: (
            used.index(host.name) if host.name in used else len(used),
            not host.in_service,
            host.name in elastic,
            host.name,
        ),
    )
    head = next((host for host in order if host.facts.head_priority), order[0])
    return head.name, tuple(host.name for host in order if host is not head)[: plan.max_workers]


def _choose_standbys(
    plan: RayPlan,
    workers: tuple[str, ...],
    hosts: Sequence[Host],
    elastic: Set[str],
    kept: tuple[str, ...],
) -> tuple[str, ...]:
    def unfit(name: str) -> tuple[bool, ...]:
        host = host_meant(name, hosts)
        if host is None:
            return (True, True, True)
        fault = host.facts.resources.docker_fault
        lacks_docker = bool(plan.head.container and fault and fault.code == "no_docker")
        return (lacks_docker, name not in kept, name in elastic, not host.in_service)

    def may(name: str) -> bool:
        host = host_meant(name, hosts)
        return host is None or host.facts.head_priority > 0

    return tuple(sorted(filter(may, workers), key=unfit)[:STANDBYS])
