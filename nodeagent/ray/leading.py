"""What the leader knows of the Ray cluster, and its one decision: that the head should move."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import viewer_of
from nodeagent.daemon.calls import Calls, Service
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.election.lease import Move
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Attempt
from nodeagent.model.launch import Owner
from nodeagent.model.reports import Progress, Resources
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import expected_hosts
from nodeagent.pools.planner import planner_of
from nodeagent.pools.records import RayTerms
from nodeagent.ray import services
from nodeagent.ray.layout import host_meant
from nodeagent.ray.orders import Part, RayCluster
from nodeagent.ray.report import RayReport, Reporter
from nodeagent.ray.succession import Succession

REVIEW_EVERY = 1.0


@dataclass(frozen=True, slots=True)
class GetRay(LedgerQuery):
    with_report: bool = False


@dataclass(frozen=True, slots=True)
class RayService:
    job: str
    name: str
    owner: Owner
    part: Part
    hosts: tuple[str, ...]
    cancelled: bool = False
    nodes: tuple[str, ...] = ()
    """The ids of those that it runs on."""
    instance: str = ""


@dataclass(frozen=True, slots=True)
class Ray:
    cluster: RayCluster | None = None
    """None when there is none, or it is being taken down."""
    services: tuple[RayService, ...] = ()
    standby_ips: tuple[str, ...] = ()
    report: RayReport | None = None
    leaving: str | None = None
    """The name of a cluster that is being taken down."""
    pooled: tuple[Host, ...] = ()
    """The pools' hosts, as they will be once on. Only with a report."""
    terms: RayTerms | None = None
    users: tuple[str, ...] = ()

    def hosts_of(self, part: Part) -> tuple[str, ...]:
        wanted = (each for each in self.services if each.part is part and not each.cancelled)
        return tuple(host for service in wanted for host in service.hosts)


RAY = Service("ray", GetRay, Ray)


def wanted_services(node: Node) -> list[services.PartService]:
    found = services.services_among(node.replica.state.services.values())
    return [service for service in found if service.job.cancelled is None]


def ray_of(node: Node, with_report: bool) -> Ray:
    state = node.replica.state
    found = services.services_among(state.services.values())
    wanted = [service for service in found if service.job.cancelled is None]
    listing = tuple(
        RayService(
            job.id, job.spec.name or job.id, job.owner, service.orders.part, job.spec.hosts,
            job.cancelled is not None, tuple(attempt.node for attempt in job.live_attempts()),
            service.orders.cluster.instance,
        )
        for service in found
        for job in [service.job]
    )  # fmt: skip
    fleet = FLEET.of(state)
    pooled = tuple(map(_in_brief, expected_hosts(fleet, state))) if with_report else ()
    if not wanted:
        leaving = found[0].orders.cluster.name if found else None
        return Ray(services=listing, leaving=leaving, pooled=pooled)
    hosts, words = list(state.members()), Ray(services=listing).hosts_of(Part.REDIS)
    standbys = filter(None, (host_meant(word, hosts) for word in words))
    report = _reporter(node).report(wanted) if with_report else None
    ips = tuple(host.facts.ip for host in standbys)
    users = services.users_of(wanted)
    return Ray(wanted[0].orders.cluster, listing, ips, report, None, pooled, fleet.ray, users)


def _in_brief(host: Host) -> Host:
    resources = Resources(docker_fault=host.facts.resources.docker_fault)
    return replace(host, facts=replace(host.facts, resources=resources), silent_since=0.0)


def _reporter(node: Node) -> Reporter:
    def progress_of(attempt: Attempt) -> Progress | None:
        contact = node.leader.term.contacts.get(attempt.node) if node.leader else None
        said = contact.report.condition.progress if contact and contact.report else ()
        return next((progress for progress in said if progress.key == attempt.key), None)

    viewer, head = viewer_of(node, clock.now()), node.replica.state.lease.node
    planner = planner_of(node)
    pools = planner.forecast().views if planner else ()
    machines = [machine for pool in pools for machine in pool.machines]
    return Reporter(viewer, progress_of, head, time.time(), machines)


class Leading:
    def __init__(self, driver: Driver, calls: Calls) -> None:
        self._driver, self._succession = driver, Succession()
        calls.serve(RAY, self._answer)

    async def _answer(self, query: GetRay) -> AsyncGenerator[Ray, None]:
        yield ray_of(query.answerer(self._driver.node), query.with_report)

    async def keep_head_fit(self) -> None:
        while True:
            await self._driver.pause_until_leading(REVIEW_EVERY)
            node = self._driver.node
            state, lease = node.replica.state, node.replica.state.lease
            head = state.hosts.get(lease.node or "")
            if node.leader is None or head is None or lease.move is not None:
                continue
            if (report := ray_of(node, with_report=True).report) is None:
                continue
            eligible = {host.name for host in state.members() if host.facts.head_priority}
            name = self._succession.heir(report, head.name, eligible, clock.now())
            if name is not None and (heir := state.host_named(name)):
                await self._driver.ask(Move(heir.id))
