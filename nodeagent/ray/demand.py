"""One cluster as the leader sees it: what Ray waits for, and what each worker has or would have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodeagent.model.hosts import Host
from nodeagent.model.task import Task
from nodeagent.pools.commands import FLEET
from nodeagent.pools.plan_input import RayWant
from nodeagent.pools.records import Fleet, RayOffer, RayTerms
from nodeagent.ray.config import Part, RayCluster
from nodeagent.ray.load import Load, Raylet
from nodeagent.ray.record import PartService, record_of
from nodeagent.ray.report import RayReport
from nodeagent.state.cluster_state import ClusterState

MEMORY_SHARE = 0.7
"""Of a host's memory. Ray keeps the rest for objects."""
MAX_BUNDLES = 20_000
"""Planned for in each cluster, and the others later. One want gets half of those that are left."""


@dataclass(frozen=True, slots=True)
class Sighting:
    """A worker as it was when it last ran."""

    offer: RayOffer
    version: tuple[str, int]
    """Its service, and that one's version. Another may give it other resources."""
    active_at: float
    node_config: str | None = ""
    """What its instance was launched from. None for an earlier file's."""


@dataclass(frozen=True, slots=True)
class RayDemand:
    services: Sequence[PartService]
    terms: RayTerms
    report: RayReport
    load: Load
    seen: Mapping[str, Sighting] = field(default_factory=dict)
    """By the hosts' names."""

    @property
    def cluster(self) -> RayCluster:
        return self.services[0].config.cluster

    def of(self, part: Part) -> list[PartService]:
        return [service for service in self.services if service.config.part is part]

    def terms_of(self, service: PartService) -> RayTerms:
        """Each node type has its own."""
        if (own := service.node_type) is None:
            return self.terms
        counted, least = ((), 0) if own.leads else (service.job.spec.hosts, own.least)
        return RayTerms(self.terms.instance, counted, least, own.idle_timeout, own.cpus, True)

    def worker_tasks(self) -> Iterator[tuple[PartService, Task]]:
        return ((s, task) for s in self.of(Part.WORKER) for task in s.job.tasks if not task.retired)

    def raylet_on(self, host: Host) -> Raylet | None:
        """Ray may still list a former one, so one that has work comes first."""
        there = (raylet for raylet in self.load.workers if raylet.ip == host.facts.ip)
        return min(there, key=lambda it: -1 if it.idle_for is None else it.idle_for, default=None)

    def wants(self, key: str) -> Iterator[RayWant]:
        left = MAX_BUNDLES
        for want in self.load.wants:
            if want.bundles and (count := min(want.count, left // 2 // len(want.bundles))) > 0:
                left -= count * len(want.bundles)
                yield replace(want, count=count, cluster=key)

    def guess(self, host: Host, service: PartService) -> RayOffer:
        assert service.config.node_setup is not None
        role, spec, has = service.config.node_setup.role, service.job.spec, host.resources
        gpus = len(has.gpus) if spec.all_gpus else spec.gpus
        cpus = (service.node_type or self.terms).cpus
        resources = {"CPU": has.cpus if cpus is None else cpus}
        resources |= {"memory": has.memory * MEMORY_SHARE} | role.resources
        resources["GPU"] = min(gpus, resources.get("GPU", gpus))
        if resources["GPU"] and (model := service.node_type and service.node_type.accelerator):
            labels = {"ray.io/accelerator-type": model} | role.labels
            return RayOffer({f"accelerator_type:{model}": 1.0} | resources, labels)
        return RayOffer(resources, role.labels)


def demand_of(
    state: ClusterState,
    services: Sequence[PartService],
    report: RayReport,
    load: Load,
    before: RayDemand | None,
    now: float,
) -> RayDemand:
    terms = record_of(state, services).terms or RayTerms(services[0].config.cluster.instance)
    demand, versions = RayDemand(services, terms, report, load), {_version(s) for s in services}
    fleet = FLEET.of(state)
    seen = {
        name: it
        for name, it in (before.seen.items() if before else ())
        if it.version in versions and it.node_config == _node_config(fleet, name)
    }
    for service, task in demand.worker_tasks():
        attempt = task.current
        host = state.hosts.get(attempt.node) if attempt and attempt.stop is None else None
        if host and (raylet := demand.raylet_on(host)):
            active_at = now - (raylet.idle_for or 0.0)
            config = _node_config(fleet, host.name)
            seen[host.name] = Sighting(_lasting(raylet), _version(service), active_at, config)
    return replace(demand, seen=seen)


def with_address(offer: RayOffer, host: Host) -> RayOffer:
    """Ray gives each worker this resource, by which work asks for one host."""
    return replace(offer, resources=offer.resources | {f"node:{host.facts.ip}": 1.0})


def _node_config(fleet: Fleet, host: str) -> str | None:
    pool, node_type = fleet.pool_of(host), fleet.cloud.type_of(host) if fleet.cloud else None
    if pool is None or node_type is None:
        return ""
    return None if pool.machines[host].outdated else node_type.node_config


def _version(service: PartService) -> tuple[str, int]:
    return service.job.id, service.job.version


def _lasting(raylet: Raylet) -> RayOffer:
    """Without what belongs to this one run of the worker."""
    resources = {name: n for name, n in raylet.total.items() if not name.startswith("node:")}
    return RayOffer(resources, {k: v for k, v in raylet.labels.items() if k != "ray.io/node-id"})
