"""What the leader asks of Ray for the pools: its load, and leave to take a worker away."""

import asyncio
import contextlib
from dataclasses import replace

from nodeagent import clock
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.pools.plan_input import PlanHost, PlanInput
from nodeagent.ray.config import RayCluster
from nodeagent.ray.demand_reader import DemandReader
from nodeagent.ray.elastic import with_ray
from nodeagent.ray.queries import RELEASE, Release
from nodeagent.ray.record import running_services

RELEASE_WITHIN = 30.0
ASK_AGAIN_AFTER = 30.0


class Scaling:
    def __init__(self, driver: Driver, calls: Calls) -> None:
        self._driver, self._calls, self._reader = driver, calls, DemandReader(driver, calls)
        self._refused_at: dict[str, float] = {}

    async def refresh(self) -> None:
        services = running_services(self._driver.node.replica.state)
        await self._reader.refresh({service.config.cluster.instance for service in services})

    def added_to(self, inputs: PlanInput) -> PlanInput:
        now = clock.now()
        inputs = with_ray(inputs, self._driver.node.replica.state, self._reader.demands(), now)

        def held(node: PlanHost) -> PlanHost:
            refused_at = self._refused_at.get(node.name)
            if not node.has_raylet or refused_at is None or now - refused_at >= ASK_AGAIN_AFTER:
                return node
            why = "has a worker that Ray has not agreed to end"
            return replace(node, keep_reason=node.keep_reason or why)

        return replace(inputs, nodes=tuple(map(held, inputs.nodes)))

    async def release(self, target: PlanHost) -> bool:
        """Work may have landed there since Ray's load was read, and a driver is no part of that."""
        for demand in list(self._reader.latest.values()):
            host = target.host if target.host and demand.raylet_on(target.host) else None
            if host and not await self._agrees(demand.cluster, host.id):
                self._refused_at[target.name] = clock.now()
                return False
        return True

    async def _agrees(self, cluster: RayCluster, node: str) -> bool:
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(RELEASE_WITHIN):
                question = Release(cluster.instance, cluster.token)
                return (await self._calls.gather(node, RELEASE, question))[0].idle
        return False
