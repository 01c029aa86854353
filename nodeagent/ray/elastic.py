"""Ray's part in the pools' plan: what it waits for, and what each host has for it or will have."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nodeagent.pools.plan_input import HostPhase, PlanHost, PlanInput, Quota
from nodeagent.pools.records import RayOffer, RayTerms
from nodeagent.ray.config import Part
from nodeagent.ray.load import Load, Raylet
from nodeagent.ray.record import PartService
from nodeagent.ray.report import RayReport

MEMORY_SHARE = 0.7
"""Of a host's memory. Ray keeps the rest for objects."""
_ON = (HostPhase.READY, HostPhase.FAULTY)


def with_ray(
    inputs: PlanInput,
    services: Sequence[PartService],
    report: RayReport,
    terms: RayTerms | None,
    load: Load,
) -> PlanInput:
    instance = services[0].config.cluster.instance
    terms = terms if terms and terms.instance == instance else RayTerms(instance)
    raylets = {raylet.ip: raylet for raylet in load.workers}
    failed = {each.host for each in report.of(Part.WORKER) if each.failed and not each.ready}
    running = {each.host for each in report.of(Part.WORKER) if each.ready}
    standbys = _named(
        inputs.nodes, (w for s in _of(services, Part.REDIS) for w in s.job.spec.hosts)
    )
    seen = {
        node.name: _offer(raylet)
        for node in inputs.nodes
        if node.up and node.host and (raylet := raylets.get(node.host.facts.ip))
    }
    known = {s.name: s.machine.ray for s in inputs.nodes if s.machine and s.machine.ray} | seen

    def amended(node: PlanHost) -> PlanHost:
        if node.name in standbys:
            node = replace(node, keep_reason=node.keep_reason or "stands by as Ray's head")
        workers = (s for s in _of(services, Part.WORKER) if _is_among(node, s.job.spec.hosts))
        if (service := next(workers, None)) is None:
            return node
        if terms.idle_timeout is not None:
            node = replace(node, idle_timeout=terms.idle_timeout)
        if node.name in seen and node.host:
            return _with_raylet(node, raylets[node.host.facts.ip])
        if node.phase in _ON:
            if node.name in failed:
                return node
            unread = node.name in running and load.unknown
            doubt = f"may have Ray's work ({unread})" if unread else "is starting its Ray worker"
            node = replace(node, keep_reason=node.keep_reason or doubt)
        elif node.host and node.host.silent and node.phase is not HostPhase.STOPPING:
            # A worker outlives its agent, and cannot be asked to end without it.
            if node.host.facts.ip in raylets:
                node = replace(node, keep_reason=node.keep_reason or "still has a worker in Ray")
            elif load.unknown:
                node = replace(
                    node, keep_reason=node.keep_reason or f"may have Ray's work ({load.unknown})"
                )
        siblings = [known[name] for name in node.pool.hosts if name in known] if node.pool else []
        offer = known.get(node.name) or _shared(siblings) or _guess(node, service, terms)
        return replace(node, ray_free=offer, ray_total=offer)

    nodes = tuple(map(amended, inputs.nodes))
    able = _named((node for node in nodes if node.ray_total), terms.workers)
    quotas = (
        Quota(standbys, len(standbys), "it stands by as Ray's head"),
        Quota(able, terms.least, f"Ray's min_workers is {terms.least}"),
    )
    return replace(inputs, nodes=nodes, ray=load.wants, quotas=quotas, ray_unknown=load.unknown)


def _of(services: Iterable[PartService], part: Part) -> list[PartService]:
    return [service for service in services if service.config.part is part]


def _is_among(node: PlanHost, words: Sequence[str]) -> bool:
    return bool(words) and node.room.host.allowed_by(words)


def _named(nodes: Iterable[PlanHost], words: Iterable[str]) -> frozenset[str]:
    words = tuple(words)
    return frozenset(node.name for node in nodes if _is_among(node, words))


def _with_raylet(node: PlanHost, raylet: Raylet) -> PlanHost:
    # A worker that is being drained takes nothing new, and starts afresh if its host is resumed.
    free = raylet.total if node.phase is HostPhase.STOPPING else raylet.free
    busy = raylet.idle_for is None and node.phase is not HostPhase.STOPPING
    return replace(
        node,
        ray_free=RayOffer(free, raylet.labels),
        ray_total=RayOffer(raylet.total, raylet.labels),
        ray_seen=_offer(raylet),
        work=node.work or ("has Ray's work" if busy else None),
        idle_for=min(node.idle_for, raylet.idle_for or 0.0),
    )


def _offer(raylet: Raylet) -> RayOffer:
    """Without what belongs to this one run of the worker."""
    resources = {name: n for name, n in raylet.total.items() if not name.startswith("node:")}
    return RayOffer(resources, {k: v for k, v in raylet.labels.items() if k != "ray.io/node-id"})


def _shared(offers: Sequence[RayOffer]) -> RayOffer | None:
    """What the workers of one pool all have. A GPU that one of them has lost is that one's own."""
    if not offers:
        return None
    names = set(offers[0].resources).intersection(*(offer.resources for offer in offers))
    labels = {
        key: value
        for key, value in offers[0].labels.items()
        if all(offer.labels.get(key) == value for offer in offers)
    }
    return RayOffer(
        {name: max(offer.resources[name] for offer in offers) for name in names}, labels
    )


def _guess(node: PlanHost, service: PartService, terms: RayTerms) -> RayOffer:
    assert service.config.node_setup is not None
    role, spec = service.config.node_setup.role, service.job.spec
    has = node.room.host.facts.resources
    gpus = len(has.gpus) if spec.all_gpus else spec.gpus
    resources = {"CPU": has.cpus if terms.cpus is None else terms.cpus}
    resources |= {"memory": has.memory * MEMORY_SHARE} | role.resources
    return RayOffer(resources | {"GPU": min(gpus, resources.get("GPU", gpus))}, role.labels)
