"""The leader's care for the pools: it plans, records each switch, and then runs its command."""

import asyncio

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cluster.contacts import ANSWERS_WITHIN
from nodeagent.cluster.leader import Leader
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Reason
from nodeagent.pools.commands import Ran, Switch
from nodeagent.pools.plan import plan
from nodeagent.pools.plan_input import PlanHost
from nodeagent.pools.power import run_command
from nodeagent.pools.records import PoolSpec, Power
from nodeagent.ray.scaling import Scaling

PLAN_EVERY = 0.5
BUSY_AT_MOST = 0.1
"""The share of its time that a leader may spend on planning."""
REPORT_TRIES = 6

log = structlog.get_logger()


class Autoscaler:
    def __init__(self, driver: Driver, ray: Scaling, background: Background) -> None:
        self._driver, self._ray, self._background = driver, ray, background

    async def attend(self) -> None:
        pause = PLAN_EVERY
        while True:
            await self._driver.pause_until_leading(pause)
            node, pause = self._driver.node, PLAN_EVERY
            if (leader := node.leader) is None or not node.replica.fleet.pools:
                continue
            if not node.follower.facts.head_priority:
                # Only hosts that may be head need have the commands and their credentials.
                leader.plan = Reason("no_head", "nothing is started or stopped without a head")
            elif clock.now() - leader.began_at >= ANSWERS_WITHIN:
                pause = max(pause, await self._act(leader) / BUSY_AT_MOST)

    async def _act(self, leader: Leader) -> float:
        """Returns how long the planning took."""
        load = await self._ray.load()
        if self._driver.node.leader is not leader:
            return 0.0
        began = clock.now()
        inputs = self._ray.added_to(leader.inventory.inputs(began), load)
        leader.plan = made = await asyncio.to_thread(plan, inputs)
        took, sites = clock.now() - began, {site.name: site for site in inputs.sites}
        if self._driver.node.leader is leader:
            await asyncio.gather(*(self._switch(s, sites[s.host]) for s in made.switches))
        return took

    async def _switch(self, switch: Switch, site: PlanHost) -> None:
        assert site.pool is not None
        if switch.to is Power.DRAINING and not await self._ray.release(site):
            return
        if (await self._driver.ask(switch)).outcome.refusal is not None:
            return
        log.info(f"pool host {switch.to}", pool=site.pool.name, host=site.name, why=switch.why)
        if switch.to in (Power.STARTING, Power.STOPPING):
            self._background.spawn(self._run(switch, site.pool))

    async def _run(self, switch: Switch, pool: PoolSpec) -> None:
        starting = switch.to is Power.STARTING
        run = await run_command(
            pool.start if starting else pool.stop,
            {"NODEAGENT_HOST": switch.host, "NODEAGENT_POOL": pool.name},
            pool.start_timeout if starting else pool.stop_timeout,
            self._driver.node.follower.facts.name,
            lambda: starting and self._driver.node.replica.fleet.power_of(switch.host) is Power.ON,
        )
        if run.failure is not None:
            log.warning("a pool's command failed", host=switch.host, cause=run.failure)
        for _ in range(REPORT_TRIES):
            refusal = (
                await self._driver.ask(Ran(switch.host, switch.turn + 1, run))
            ).outcome.refusal
            if refusal is None or refusal.code == "outdated":
                return
