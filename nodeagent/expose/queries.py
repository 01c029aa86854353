"""What a host asks the leader: which ports are exposed, and which hosts have ready copies."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from nodeagent.daemon.calls import Service
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.expose.proxy.messages import PortRoute, ProxyAddress, RouteTable
from nodeagent.model.hosts import Facts
from nodeagent.model.jobs import Job
from nodeagent.state.cluster_state import ClusterState


@dataclass(frozen=True, slots=True)
class GetRoutes(LedgerQuery):
    pass


ROUTES = Service("routes", GetRoutes, RouteTable)


async def answer_routes(driver: Driver, query: GetRoutes) -> AsyncGenerator[RouteTable, None]:
    yield route_table(query.answerer(driver.node).replica.state)


def proxy_of(host: Facts) -> ProxyAddress:
    return ProxyAddress(host.ip, host.proxy_port)


def route_table(state: ClusterState) -> RouteTable:
    routes = tuple(
        PortRoute(port, job.id, job.version, _ready_copies(state, job, port))
        for job in state.exposing.values()
        if job.cancelled is None
        for port in sorted(job.exposed_ports)
    )
    proxies = tuple(proxy_of(host.facts) for host in state.members())
    return RouteTable(routes, proxies) if routes else RouteTable()


def _ready_copies(state: ClusterState, job: Job, port: int) -> tuple[ProxyAddress, ...]:
    """Also those of a host whose agent is silent, since its proxy needs none."""
    return tuple(
        proxy_of(state.hosts[attempt.node].facts)
        for attempt in job.live_attempts()
        if attempt.report.ready and not (attempt.stop or attempt.abandoned)
        if attempt.node in state.hosts and not (job.spec.gang and attempt.key.rank)
        if any(each.port == port for each in job.spec_of(attempt.version).launch.expose)
    )
