"""How the leader learns each cluster's demand: it asks the head's host for Ray's load."""

import asyncio
import contextlib
from collections.abc import Iterable

from nodeagent import clock
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.ray.demand import RayDemand, demand_of
from nodeagent.ray.leader import rays_of
from nodeagent.ray.load import Load
from nodeagent.ray.queries import LOAD, GetLoad
from nodeagent.ray.record import services_by_cluster

ASK_WITHIN = 2.0
_NO_HEAD = Load(unknown="Ray has no head")


class DemandReader:
    def __init__(self, driver: Driver, calls: Calls) -> None:
        self._driver, self._calls = driver, calls
        self._loads: dict[str, Load] = {}
        self.latest: dict[str, RayDemand] = {}
        """By the clusters' instances, oldest first."""

    async def refresh(self, instances: Iterable[str]) -> None:
        asked = list(instances)
        self._loads = dict(zip(asked, await asyncio.gather(*map(self._ask, asked)), strict=True))

    async def _ask(self, instance: str) -> Load:
        if (head := self._driver.node.replica.state.lease.node) is not None:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(ASK_WITHIN):
                    return (await self._calls.gather(head, LOAD, GetLoad(instance)))[0]
        return _NO_HEAD

    def demands(self) -> list[RayDemand]:
        """Of every cluster, with the ledger as it is now and the loads of the last `refresh`."""
        node, found = self._driver.node, {}
        clusters = services_by_cluster(state := node.replica.state)
        for ray in rays_of(node, with_report=True):
            if ray.cluster and ray.report:
                key, services = ray.cluster.instance, clusters[ray.cluster.name]
                load, before = self._loads.get(key, _NO_HEAD), self.latest.get(key)
                found[key] = demand_of(state, services, ray.report, load, before, clock.now())
        self.latest = found
        return list(found.values())
