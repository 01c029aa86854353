"""Finding the hosts whose agent answers and whose proxy does not, as behind a firewall.

Nothing else would show that: the copies there are ready, and callers here just wait.
"""

import asyncio

from nodeagent import clock
from nodeagent.daemon.cluster import Cluster
from nodeagent.errors import Reason
from nodeagent.exec.tcp_reset import reset
from nodeagent.expose.proxy.messages import ProxyAddress, RouteTable
from nodeagent.expose.queries import proxy_of
from nodeagent.forwarding.listening import cause_of
from nodeagent.model.hosts import Host
from nodeagent.model.reports import PROXY_UNREACHABLE
from nodeagent.wording import listed

CHECK_AGAIN_AFTER = 30.0
_ANSWERS_WITHIN = 1.5
_FAILURES_TO_TELL = 3
"""In a row, since a proxy may be starting."""


class LinkChecks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._jobs: set[str] = set()
        self._passed_at: dict[ProxyAddress, float] = {}
        self._failures: dict[ProxyAddress, int] = {}

    async def check(self, table: RouteTable) -> Reason | None:
        """One round. A proxy that has answered lately is not tried, unless a service is new."""
        cluster, long_ago = self._cluster, clock.now() - CHECK_AGAIN_AFTER
        jobs = {route.job for route in table.routes}
        if not jobs <= self._jobs:
            self._passed_at = {}
        self._jobs, proxies = jobs, {host for route in table.routes for host in route.hosts}
        self._passed_at = {it: at for it, at in self._passed_at.items() if at > long_ago}
        hosts = {proxy_of(it.facts): it for it in cluster.peers.hosts() if it.id != cluster.node_id}
        due = [it for it in proxies if it in hosts and it not in self._passed_at]
        tries = await asyncio.gather(*(self._try(it, hosts[it]) for it in due))
        failed = {proxy: cause for proxy, cause in zip(due, tries, strict=True) if cause}
        self._failures = {it: self._failures.get(it, 0) + 1 for it in failed}
        blocked = [it for it in failed if self._failures[it] >= _FAILURES_TO_TELL]
        if not blocked:
            return None
        ports = listed(sorted({str(it.port) for it in blocked}))
        names = listed(sorted(hosts[it].name for it in blocked))
        causes = sorted({failed[it] for it in blocked})
        return Reason(
            PROXY_UNREACHABLE,
            f"{cluster.facts.name} cannot connect to TCP port {ports} on {names} "
            f"({listed(causes)}), so its exposed ports do not lead to the copies there. "
            "A firewall may be in the way.",
        )

    async def _try(self, proxy: ProxyAddress, host: Host) -> str | None:
        try:
            async with asyncio.timeout(_ANSWERS_WITHIN):
                reset((await asyncio.open_connection(proxy.ip, proxy.port))[1])
        except OSError as error:
            # A host that is lost is told of elsewhere.
            is_up = host.id in self._cluster.peers.up() and await self._cluster.answers(host.id)
            return (cause_of(error) or "no answer") if is_up else None
        self._passed_at[proxy] = clock.now()
        return None
