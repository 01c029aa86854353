"""Idle workers give their GPUs back, and return when Ray has work for them.

A worker's own host ends it, once Ray has agreed, and only then is its task suspended. So a leader
that is lost in between costs no work: the task starts again, and is released later.
"""

import asyncio
import contextlib
from dataclasses import replace

import structlog

from nodeagent import clock
from nodeagent.cluster.contacts import ANSWERS_WITHIN
from nodeagent.cluster.leader import Leader
from nodeagent.daemon.feature import FeatureContext
from nodeagent.errors import Refusal
from nodeagent.pools.autoscaler import BUSY_AT_MOST
from nodeagent.ray.demand import RayDemand
from nodeagent.ray.demand_reader import DemandReader
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.idle_plan import (
    IdleCandidate,
    IdlePlanner,
    Readiness,
    needed_for_demand,
    survey,
)
from nodeagent.ray.idle_service import GIVE_BACK, GiveBack, IdleService
from nodeagent.ray.record import RECORDS, record_of, services_by_cluster
from nodeagent.ray.scaling import RELEASE_WITHIN
from nodeagent.state.suspension import Suspend, Wake

PLAN_EVERY = 1.0

log = structlog.get_logger()


async def release_idle_workers(context: FeatureContext, folder: RayFolder) -> None:
    await IdleService(context.cluster.calls, folder, context.executor).start()
    term, pause = None, PLAN_EVERY
    while True:
        await context.driver.pause_until_leading(pause)
        leader, pause = context.driver.node.leader, PLAN_EVERY
        if leader is not None and clock.now() - leader.began_at >= ANSWERS_WITHIN:
            term = term if term and term.leader is leader else _IdleTerm(context, leader)
            pause = max(pause, await term.review() / BUSY_AT_MOST)


class _IdleTerm:
    """What one leader does about idle workers."""

    def __init__(self, context: FeatureContext, leader: Leader) -> None:
        self._context, self.leader = context, leader
        self._reader = DemandReader(context.driver, context.cluster.calls)
        self._planners: dict[str, IdlePlanner] = {}
        self._releasing: set[tuple[str, int]] = set()

    @property
    def _leads(self) -> bool:
        return self._context.driver.node.leader is self.leader

    async def review(self) -> float:
        """Returns how long the planning took."""
        instances, known = self._concerned(), self._planners
        self._planners = {each: known.get(each) or IdlePlanner() for each in instances}
        await self._reader.refresh(instances)
        began = clock.now()
        for demand in self._reader.demands() if instances else ():
            if self._leads and (planner := self._planners.get(demand.cluster.instance)):
                await self._act(demand, planner)
        return clock.now() - began

    def _concerned(self) -> list[str]:
        state, found = self.leader.term.state, []
        for services in services_by_cluster(state).values() if state.level >= 2 else ():
            record, tasks = record_of(state, services), (t for s in services for t in s.job.tasks)
            suspended = any(task.suspended and not task.retired for task in tasks)
            if suspended or (record.terms and record.terms.is_elastic):
                found.append(record.cluster.instance)
        return found

    async def _act(self, demand: RayDemand, planner: IdlePlanner) -> None:
        workers = [
            replace(worker, readiness=Readiness.AWAY) if self._is_leaving(worker) else worker
            for worker in survey(self.leader.dispatch.scheduler, demand)
        ]
        needed: set[str] = set()
        if demand.load.wants:
            needed = await asyncio.to_thread(needed_for_demand, demand, workers)
        plan = planner.plan(demand, workers, needed, clock.now())
        for command in plan.commands:
            self._propose(command)
        record = RECORDS.of(self.leader.term.state).by_name.get(demand.cluster.name)
        # Its end would cut an edit's setup short.
        is_edited = bool(record and record.edit and record.edit.wanted)
        for worker in () if is_edited else plan.releases:
            self._releasing.add((worker.service.job.id, worker.task.rank))
            self._context.background.spawn(self._release(demand, planner, worker))

    def _is_leaving(self, worker: IdleCandidate) -> bool:
        task = (worker.service.job.id, worker.task.rank)
        return task in self._releasing or self.leader.term.is_pending((Suspend, *task))

    async def _release(self, demand: RayDemand, planner: IdlePlanner, it: IdleCandidate) -> None:
        assert it.task.current is not None
        question = GiveBack(demand.cluster.instance, demand.cluster.token, it.task.current.key)
        stopped = False
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(RELEASE_WITHIN):
                calls = self._context.cluster.calls
                stopped = (await calls.gather(it.host.id, GIVE_BACK, question))[0].idle
        self._releasing.remove((it.service.job.id, it.task.rank))
        if stopped:
            log.info("an idle Ray worker has ended", cluster=demand.cluster.name, host=it.host.name)
            self._propose(it.suspension())
        else:
            planner.refused(it, clock.now())

    def _propose(self, command: Suspend | Wake) -> None:
        if self._leads:
            self.leader.term.propose((type(command), command.job, command.rank), command)
            self._context.driver.poke()
