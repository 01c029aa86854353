"""The autoscaler, on the leader: it plans, records each switch, and then tells its launcher."""

import asyncio
from dataclasses import replace
from typing import Protocol

import structlog

from nodeagent import clock
from nodeagent.cluster.contacts import ANSWERS_WITHIN
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Reason
from nodeagent.pools.commands import FLEET, Switch
from nodeagent.pools.launcher import Launcher
from nodeagent.pools.plan import plan
from nodeagent.pools.plan_input import PlanHost, PlanInput
from nodeagent.pools.planner import PoolPlanner, planner_of
from nodeagent.pools.records import Power

PLAN_EVERY = 0.5
BUSY_AT_MOST = 0.1
"""The share of its time that a leader may spend on planning."""

log = structlog.get_logger()


class Workload(Protocol):
    """Work that waits in a queue of its own, and not in the ledger."""

    async def refresh(self) -> None: ...

    def added_to(self, inputs: PlanInput) -> PlanInput:
        """As of the last `refresh`."""

    async def release(self, target: PlanHost, /) -> bool:
        """Takes its work off the host if that is idle, and says whether it was."""


class Autoscaler:
    def __init__(
        self, driver: Driver, workload: Workload, shell: Launcher, cloud: Launcher
    ) -> None:
        self._driver, self._workload, self._shell, self._cloud = driver, workload, shell, cloud

    async def run(self) -> None:
        pause = PLAN_EVERY
        while True:
            await self._driver.pause_until_leading(pause)
            node, pause = self._driver.node, PLAN_EVERY
            leader, planner = node.leader, planner_of(node)
            if leader is None or planner is None or not FLEET.of(node.replica.state).pools:
                continue
            if not node.follower.facts.head_priority:
                # Only hosts that may be head need have the commands and their credentials.
                planner.plan = Reason("no_head", "nothing is started or stopped without a head")
                continue
            planner.cloud_is_ready = self._cloud.is_ready()
            if clock.now() - leader.began_at >= ANSWERS_WITHIN:
                pause = max(pause, await self._act(planner) / BUSY_AT_MOST)

    async def _act(self, planner: PoolPlanner) -> float:
        """Returns how long the planning took."""
        await self._workload.refresh()
        if planner_of(self._driver.node) is not planner:
            return 0.0
        began = clock.now()
        inputs = self._workload.added_to(planner.inventory.inputs(began))
        planner.plan = made = await asyncio.to_thread(plan, inputs)
        took, targets = clock.now() - began, {target.name: target for target in inputs.nodes}
        if planner_of(self._driver.node) is planner:
            await asyncio.gather(
                *(self._switch(each, targets[each.host]) for each in made.switches),
                *map(self._driver.ask, made.cleared),
            )
        return took

    async def _switch(self, switch: Switch, target: PlanHost) -> None:
        assert target.pool is not None and target.machine is not None
        launcher = self._cloud if target.pool.in_cloud else self._shell
        if not launcher.is_ready():
            return
        if switch.to is Power.DRAINING and not await self._workload.release(target):
            return
        if (await self._driver.ask(switch)).outcome.refusal is not None:
            return
        log.info(f"pool host {switch.to}", pool=target.pool.name, host=target.name, why=switch.why)
        machine = replace(target.machine, power=switch.to, turn=switch.turn + 1)
        if switch.to is Power.STARTING:
            launcher.start(target.pool, machine)
        elif switch.to is Power.STOPPING:
            launcher.stop(target.pool, machine)
