"""Ray's part in the pools' plan: what it waits for, and what each host has for it or will have."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import every_node_services, first_room
from nodeagent.pools.plan_input import HostPhase, PlanHost, PlanInput, PlanWorker, Quota
from nodeagent.pools.records import Power, RayOffer, RayTerms
from nodeagent.ray.config import Part
from nodeagent.ray.demand import RayDemand, with_address
from nodeagent.ray.record import PartService
from nodeagent.ray.report import OUTDATED
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import Need, obstacle

_ON = (HostPhase.READY, HostPhase.FAULTY)


def with_ray(
    inputs: PlanInput, state: ClusterState, demands: Sequence[RayDemand], now: float
) -> PlanInput:
    several = len(demands) > 1
    shares = [_Share(state, it, it.cluster.name if several else "", inputs, now) for it in demands]

    def amended(node: PlanHost) -> PlanHost:
        asked = [terms.idle_timeout for share in shares if (terms := share.terms_on(node))]
        waits = [node.idle_timeout if wait is None else wait for wait in asked]
        node = replace(node, idle_timeout=max(waits, default=node.idle_timeout))
        for share in shares:
            node = share.amended(node)
        return node

    unknown = [
        f"{it.load.unknown} ({it.cluster.name})" if several else it.load.unknown
        for it in demands
        if it.load.unknown
    ]
    return replace(
        inputs,
        nodes=tuple(map(amended, inputs.nodes)),
        ray=tuple(want for share in shares for want in share.wants),
        quotas=tuple(quota for share in shares for quota in share.quotas),
        ray_unknown="; ".join(unknown) or None,
    )


class _Share:
    """One cluster's."""

    def __init__(
        self, state: ClusterState, demand: RayDemand, key: str, inputs: PlanInput, now: float
    ) -> None:
        self._demand, self._key, self._now = demand, key, now
        self._whose = f"the Ray cluster {key}" if key else "Ray"
        self._tasks = {task.pinned: task for _, task in demand.worker_tasks()}
        self._statuses = {status.host: status for status in demand.report.of(Part.WORKER)}
        self._older = {s.job.id: every_node_services(state, s.job) for s in demand.of(Part.WORKER)}
        # A machine's record has room for one cluster's worker.
        recorded, terms = FLEET.of(state).ray, demand.terms
        self._is_recorded = recorded is not None and recorded.instance == terms.instance
        machines = (node.machine for node in inputs.nodes if node.machine and self._is_recorded)
        self._known = {machine.name: machine.ray for machine in machines if machine.ray}
        self._known |= {name: sighting.offer for name, sighting in demand.seen.items()}
        words = [word for service in demand.of(Part.REDIS) for word in service.job.spec.hosts]
        self._standbys, self.wants = _named(inputs.nodes, words), tuple(demand.wants(key))
        workers = demand.of(Part.WORKER)
        self._terms = {service.job.id: demand.terms_of(service) for service in workers}
        self._needs = {service.job.id: Need.of(service.job.spec) for service in workers}
        self._services = {
            name: service
            for service in reversed(workers)
            for name in _named(inputs.nodes, service.job.spec.hosts)
        }
        self._of_pools = _shared_by_pool(inputs.nodes, self._known)
        self.quotas = (
            Quota(self._standbys, len(self._standbys), f"it stands by as {self._whose}'s head"),
            *(
                Quota(
                    _named(inputs.nodes, it.workers),
                    it.least,
                    f"{self._whose}'s min_workers is {it.least}",
                    key,
                )
                for it in dict.fromkeys(self._terms.values())
            ),
        )

    def terms_on(self, node: PlanHost) -> RayTerms | None:
        """None for a host that gets no worker."""
        service = self._services.get(node.name)
        return self._terms[service.job.id] if service else None

    def amended(self, node: PlanHost) -> PlanHost:
        demand = self._demand
        if node.name in self._standbys:
            node = _kept(node, f"stands by as {self._whose}'s head")
        if (service := self._services.get(node.name)) is None:
            return node
        if node.up and (sighting := demand.seen.get(node.name)):
            node = replace(
                node,
                idle_for=min(node.idle_for, self._now - sighting.active_at),
                ray_seen=sighting.offer if self._is_recorded else node.ray_seen,
            )
        raylet = demand.raylet_on(node.host) if node.host else None
        if raylet and node.up and node.phase is not HostPhase.STOPPING:
            work = f"has {self._whose}'s work" if raylet.idle_for is None else None
            free, total = (RayOffer(each, raylet.labels) for each in (raylet.free, raylet.total))
            node = replace(node, work=node.work or work, has_raylet=True)
            return self._with(node, PlanWorker(free, total))
        if node.phase in _ON:
            return self._on_without_raylet(node, service)
        if node.machine and node.machine.outdated and node.machine.power is Power.DRAINING:
            return node  # It would be put back in service, and never be replaced.
        if node.host and node.host.silent and node.phase is not HostPhase.STOPPING:
            # A worker outlives its agent, and cannot be asked to end without it.
            if raylet:
                node = _kept(node, f"still has a worker in {self._whose}")
            elif demand.load.unknown:
                node = _kept(node, self._doubt)
        return self._once_started(node, service)

    @property
    def _doubt(self) -> str:
        return f"may have {self._whose}'s work ({self._demand.load.unknown})"

    @property
    def _head_is_coming(self) -> bool:
        return not any(status.failed for status in self._demand.report.of(Part.HEAD))

    def _on_without_raylet(self, node: PlanHost, service: PartService) -> PlanHost:
        task, status = self._tasks.get(node.name), self._statuses.get(node.name)
        if status and status.reason.code == OUTDATED:
            return replace(node, idle_timeout=0.0)
        worker = self._expected(node, service)
        if status and status.failed and not status.ready:
            # The next instance of its type would fail too, and be paid for. So it keeps its place.
            is_launched = node.pool is not None and node.pool.in_cloud
            return self._with(node, PlanWorker(worker.free, worker.total)) if is_launched else node
        if task is None or task.suspended or (status and status.queued):
            if self._demand.load.unknown and self._head_is_coming:
                # It may have been started for work that the next head still waits to place.
                node = _kept(node, f"may be needed by {self._whose} ({self._demand.load.unknown})")
            return self._with(node, worker)
        unread = status and status.ready and self._demand.load.unknown
        node = _kept(node, self._doubt if unread else "is starting its Ray worker")
        return self._with(node, PlanWorker(worker.free, worker.total))

    def _once_started(self, node: PlanHost, service: PartService) -> PlanHost:
        worker = self._expected(node, service)
        if self._terms[service.job.id].is_elastic:
            return self._with(node, worker)
        # The host's room is already without this worker's, unless an older service comes first.
        room = first_room(node.room.host, self._older[service.job.id])
        if worker.need and obstacle(worker.need, room):
            return node
        return self._with(node, replace(worker, need=None))

    def _expected(self, node: PlanHost, service: PartService) -> PlanWorker:
        host, spec, known = node.room.host, service.job.spec, self._known
        is_outdated = node.machine is not None and node.machine.outdated
        usual = self._of_pools.get(node.pool.name) if node.pool and not is_outdated else None
        offer = known.get(node.name) or usual or self._demand.guess(host, service)
        offer, need = with_address(offer, host), self._needs[service.job.id]
        if spec.all_gpus:
            need = replace(need, gpus=sum(gpu.healthy for gpu in host.resources.gpus))
        return PlanWorker(offer, offer, 1, need, service.job.owner.name, need.gpus)

    def _with(self, node: PlanHost, worker: PlanWorker) -> PlanHost:
        return replace(node, workers=node.workers | {self._key: worker})


def _kept(node: PlanHost, why: str) -> PlanHost:
    return replace(node, keep_reason=node.keep_reason or why)


def _named(nodes: Iterable[PlanHost], words: Sequence[str]) -> frozenset[str]:
    among = frozenset(words)
    return frozenset(node.name for node in nodes if node.room.host.is_among(among))


def _shared_by_pool(
    nodes: Iterable[PlanHost], known: Mapping[str, RayOffer]
) -> dict[str, RayOffer]:
    offers = defaultdict[str, list[RayOffer]](list)
    for node in nodes:
        if node.pool and node.machine and not node.machine.outdated and node.name in known:
            offers[node.pool.name].append(known[node.name])
    return {pool: _shared(some) for pool, some in offers.items()}


def _shared(offers: Sequence[RayOffer]) -> RayOffer:
    """What the workers of one pool all have. A GPU that one of them has lost is that one's own."""
    names = set(offers[0].resources).intersection(*(offer.resources for offer in offers))
    labels = {
        key: value
        for key, value in offers[0].labels.items()
        if all(offer.labels.get(key) == value for offer in offers)
    }
    return RayOffer(
        {name: max(offer.resources[name] for offer in offers) for name in names}, labels
    )
