"""What the leader asks of Ray for the pools: its load, and leave to take a worker away."""

import asyncio
import contextlib

from nodeagent.cluster.node import Node
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.pools.commands import FLEET
from nodeagent.pools.plan_input import PlanHost, PlanInput
from nodeagent.ray.elastic import with_ray
from nodeagent.ray.leader import rays_of
from nodeagent.ray.load import Load
from nodeagent.ray.queries import LOAD, RELEASE, GetLoad, Ray, Release
from nodeagent.ray.record import services_by_cluster

ASK_WITHIN = 2.0
RELEASE_WITHIN = 20.0


def _first(node: Node, with_report: bool) -> Ray:
    return next(iter(rays_of(node, with_report)), Ray())


class Scaling:
    def __init__(self, driver: Driver, calls: Calls) -> None:
        self._driver, self._calls = driver, calls
        self._load = Load()

    async def refresh(self) -> None:
        self._load = await self._ask_load()

    async def _ask_load(self) -> Load:
        node = self._driver.node
        cluster, head = _first(node, with_report=False).cluster, node.replica.state.lease.node
        if cluster is not None and head is not None:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(ASK_WITHIN):
                    return (await self._calls.gather(head, LOAD, GetLoad(cluster.instance)))[0]
        return Load(unknown="Ray has no head")

    def added_to(self, inputs: PlanInput) -> PlanInput:
        node = self._driver.node
        if (report := _first(node, with_report=True).report) is None:
            return inputs
        terms = FLEET.of(node.replica.state).ray
        return with_ray(
            inputs, services_by_cluster(node.replica.state)[report.name], report, terms, self._load
        )

    async def release(self, target: PlanHost) -> bool:
        """Work may have landed there since Ray's load was read."""
        cluster = _first(self._driver.node, with_report=False).cluster
        if cluster is None or target.host is None or target.ray_seen is None:
            return True
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(RELEASE_WITHIN):
                question = Release(cluster.instance, cluster.token)
                return (await self._calls.gather(target.host.id, RELEASE, question))[0].idle
        return False
