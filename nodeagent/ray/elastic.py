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
        inputs.sites, (w for s in _of(services, Part.REDIS) for w in s.job.spec.hosts)
    )
    seen = {
        site.name: _offer(raylet)
        for site in inputs.sites
        if site.up and site.host and (raylet := raylets.get(site.host.facts.ip))
    }
    known = {s.name: s.machine.ray for s in inputs.sites if s.machine and s.machine.ray} | seen

    def amended(site: PlanHost) -> PlanHost:
        if site.name in standbys:
            site = replace(site, office=site.office or "stands by as Ray's head")
        workers = (s for s in _of(services, Part.WORKER) if _is_among(site, s.job.spec.hosts))
        if (service := next(workers, None)) is None:
            return site
        if terms.idle_timeout is not None:
            site = replace(site, idle_timeout=terms.idle_timeout)
        if site.name in seen and site.host:
            return _with_raylet(site, raylets[site.host.facts.ip])
        if site.standing in _ON:
            if site.name in failed:
                return site
            unread = site.name in running and load.unknown
            doubt = f"may have Ray's work ({unread})" if unread else "is starting its Ray worker"
            site = replace(site, office=site.office or doubt)
        elif site.host and site.host.silent and site.standing is not HostPhase.STOPPING:
            # A worker outlives its agent, and cannot be asked to end without it.
            if site.host.facts.ip in raylets:
                site = replace(site, office=site.office or "still has a worker in Ray")
            elif load.unknown:
                site = replace(site, office=site.office or f"may have Ray's work ({load.unknown})")
        siblings = [known[name] for name in site.pool.hosts if name in known] if site.pool else []
        offer = known.get(site.name) or _shared(siblings) or _guess(site, service, terms)
        return replace(site, ray_free=offer, ray_total=offer)

    sites = tuple(map(amended, inputs.sites))
    able = _named((site for site in sites if site.ray_total), terms.workers)
    quotas = (
        Quota(standbys, len(standbys), "it stands by as Ray's head"),
        Quota(able, terms.least, f"Ray's min_workers is {terms.least}"),
    )
    return replace(inputs, sites=sites, ray=load.wants, quotas=quotas, ray_unknown=load.unknown)


def _of(services: Iterable[PartService], part: Part) -> list[PartService]:
    return [service for service in services if service.config.part is part]


def _is_among(site: PlanHost, words: Sequence[str]) -> bool:
    return bool(words) and site.room.host.allowed_by(words)


def _named(sites: Iterable[PlanHost], words: Iterable[str]) -> frozenset[str]:
    words = tuple(words)
    return frozenset(site.name for site in sites if _is_among(site, words))


def _with_raylet(site: PlanHost, raylet: Raylet) -> PlanHost:
    # A worker that is being drained takes nothing new, and starts afresh if its host is resumed.
    free = raylet.total if site.standing is HostPhase.STOPPING else raylet.free
    busy = raylet.idle_for is None and site.standing is not HostPhase.STOPPING
    return replace(
        site,
        ray_free=RayOffer(free, raylet.labels),
        ray_total=RayOffer(raylet.total, raylet.labels),
        ray_seen=_offer(raylet),
        work=site.work or ("has Ray's work" if busy else None),
        idle_for=min(site.idle_for, raylet.idle_for or 0.0),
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


def _guess(site: PlanHost, service: PartService, terms: RayTerms) -> RayOffer:
    assert service.config.node_setup is not None
    role, spec = service.config.node_setup.role, service.job.spec
    has = site.room.host.facts.resources
    gpus = len(has.gpus) if spec.all_gpus else spec.gpus
    resources = {"CPU": has.cpus if terms.cpus is None else terms.cpus}
    resources |= {"memory": has.memory * MEMORY_SHARE} | role.resources
    return RayOffer(resources | {"GPU": min(gpus, resources.get("GPU", gpus))}, role.labels)
