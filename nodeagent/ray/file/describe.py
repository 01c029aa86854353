"""A plan for people and scripts to read: what would run where, step by step."""

from collections.abc import Iterator

from nodeagent.ray.file.options import kept_options
from nodeagent.ray.holding import DEFAULT_IDLE_TIMEOUT
from nodeagent.ray.plan import NodeRole, RayPlan, ShellCommand
from nodeagent.values import format_duration
from nodeagent.wording import count, listed

_MOST_NAMED = 20


def summary(plan: RayPlan) -> dict[str, object]:
    head, worker = plan.head.container, plan.worker.container
    return {
        "name": plan.name,
        "head": plan.head_host,
        "workers": list(plan.worker_hosts),
        "min_workers": plan.min_workers,
        "max_workers": plan.max_workers,
        "users": list(plan.users),
        "image": head.image if head else None,
        "worker_image": worker.image if worker else None,
    }


def describe(plan: RayPlan) -> list[str]:
    lines = [f"Ray cluster: {plan.name}", *_hosts(plan), f"Takeover: {_takeover(plan)}"]
    ports, first = plan.ports, plan.own_ports_from
    users = ["admins", plan.user, *plan.users]
    lines += [
        f"Ports on every host: Ray {ports.gcs}, dashboard {ports.dashboard} (on"
        f" {ports.dashboard_host}) and client {ports.client}, which all lead to the current head",
        f"Ports for the head itself and Redis: {first} to {first + 3}",
        f"The token is for: {listed(list(dict.fromkeys(filter(None, users))), _MOST_NAMED)}",
        f"A draining worker gets: {format_duration(plan.drain_timeout)}",
    ]
    user = plan.user or "the agent's user"
    roles = {"Head": plan.head, "Each worker": plan.worker}
    for title, role in roles.items():
        if role is plan.head or plan.max_workers or plan.head_cpus != 0:
            lines += ["", f"{title}, as {user}:"]
            for number, step in enumerate(_steps(plan, role), 1):
                lines += [f"  {number}. {step[0]}", *(f"       {line}" for line in step[1:])]
    return [
        *lines,
        "",
        "Each command gets a fresh login shell. Setup runs again when the file or a mount changes.",
        "A setup command that starts Ray counts as the start command, and a standby stops there.",
        "If a user who is no admin applies it, all of it runs as that user.",
    ]


def _hosts(plan: RayPlan) -> Iterator[str]:
    if plan.head_host is None:
        yield "Head: one of the hosts that have joined, with no CPUs or GPUs of its own"
        workers = f"the other hosts that have joined, up to {plan.max_workers}"
    else:
        yield f"Head: {plan.head_host}, with no CPUs or GPUs of its own"
        workers = listed(plan.worker_hosts, _MOST_NAMED)
    if plan.max_workers:
        yield f"Workers: {workers}, each with {_gpus(plan.worker_gpus)}"
    if plan.min_workers < plan.max_workers:
        idle = plan.idle_timeout
        after = "the pool's idle_timeout" if idle is None else format_duration(idle)
        least = count(plan.min_workers, "worker")
        if plan.gives_back:
            wait = format_duration(DEFAULT_IDLE_TIMEOUT if idle is None else idle)
            yield f"Idle workers: give their GPUs back after {wait}, down to {least}"
        yield f"Hosts in a pool: started for Ray's work, and stopped after {after}, down to {least}"
    if plan.head_cpus == 0:
        yield "Worker on the head's host: none, since the file gives the head no CPUs"
    else:
        cpus = "" if plan.head_cpus is None else f"{count(plan.head_cpus, 'CPU')} and "
        yield f"Worker on the head's host: one, with {cpus}{_gpus(plan.head_gpus)}"


def _gpus(number: int | None) -> str:
    return "all of its host's GPUs" if number is None else count(number, "GPU")


def _takeover(plan: RayPlan) -> str:
    if not plan.takeover:
        return "off"
    if plan.head_host and plan.max_workers < 2:
        return "none, with fewer than three hosts"
    standbys = plan.worker_hosts[:2] if plan.standbys is None else plan.standbys
    if standbys:
        return f"by {listed(standbys, _MOST_NAMED)}, where the head's setup is done beforehand"
    if plan.standbys is None and plan.max_workers:
        return f"by {count(min(plan.max_workers, 2), 'other host')}, once three have joined"
    return "none, with no standby"


def _steps(plan: RayPlan, role: NodeRole) -> Iterator[list[str]]:
    if plan.mounts:
        yield ["Copy files", *(f"{mount.source} -> {mount.target}" for mount in plan.mounts)]
    if plan.initialization:
        yield ["Initialize, on the host", *_commands(plan.initialization)]
    where = "in the container" if role.container else "on the host"
    if container := role.container:
        name = f"{container.name}-head" if role is plan.head else container.name
        pull = "pulled first" if container.pull else "pulled only if the host lacks it"
        title = f"Start the container {name} from {container.image}, {pull}"
        yield [title, *kept_options(container.options)]
    if role.setup:
        yield [f"Set up, {where}", *_commands(role.setup)]
    if role.start:
        yield [f"Start Ray, {where}", *_commands(role.start)]
    if role is plan.worker:
        given = [f"resource {name}: {number:g}" for name, number in role.resources.items()]
        given += [f"label {name}: {value}" for name, value in role.labels.items()]
        yield ["Join the head through this host's forwarder, whatever --address says", *given]


def _commands(commands: tuple[ShellCommand, ...]) -> Iterator[str]:
    for command in commands:
        first, *rest = command.text.expandtabs().split("\n")
        yield from (f"$ {first}", *(f"  {line}" for line in rest))
