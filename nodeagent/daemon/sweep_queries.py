"""Queries that an agent of feature level 1 does not serve, about many tasks or many jobs."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from itertools import islice

from nodeagent import clock
from nodeagent.cluster.overview import viewer_of
from nodeagent.daemon.calls import Calls, Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.history.local import History
from nodeagent.daemon.history.lookup import find
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.task import Stage
from nodeagent.state.cancellations import OwnWork, own_work
from nodeagent.state.rerun_conditions import names_to_follow, unmet_ids
from nodeagent.state.reruns import Rerun, rerun_of
from nodeagent.state.task_views import TaskFilter, TaskPage, page_of, runs_of
from nodeagent.state.views import State

RUNS_IN_A_PAGE = 2000


@dataclass(frozen=True, slots=True)
class JobQuery(LedgerQuery):
    job: str
    caller: Owner


@dataclass(frozen=True, slots=True)
class ListTasks(JobQuery):
    wanted: TaskFilter
    start: int
    most: int


@dataclass(frozen=True, slots=True)
class GridPage:
    firsts: tuple[int, ...]
    lasts: tuple[int, ...]
    states: tuple[State, ...]


@dataclass(frozen=True, slots=True)
class GetRerun(JobQuery):
    stages: tuple[Stage, ...]


@dataclass(frozen=True, slots=True)
class ListOwnWork(LedgerQuery):
    owner: str


TASKS = Service("tasks", ListTasks, TaskPage)
GRID = Service("grid", JobQuery, GridPage)
RERUN_OF = Service("rerun", GetRerun, Rerun)
OWN_WORK = Service("own_work", ListOwnWork, OwnWork)


def require_served(cluster: Cluster) -> None:
    leader = cluster.peers.last_overview.host(cluster.leader)
    if leader is not None and leader.facts.level < 2:
        raise Refusal("agent_too_old", f"This needs a newer nodeagent on {leader.name}.")


class SweepQueries:
    def __init__(self, driver: Driver, history: History) -> None:
        self._driver, self._history = driver, history

    def serve(self, calls: Calls) -> None:
        calls.serve(TASKS, self._tasks)
        calls.serve(GRID, self._grid)
        calls.serve(RERUN_OF, self._rerun)
        calls.serve(OWN_WORK, self._own_work)

    async def _job(self, query: JobQuery, job: Job | None = None) -> Job:
        """As it is now, since the loop runs between pages. It may have left for the history."""
        while True:
            state = query.answerer(self._driver.node).replica.state
            if job and job.ended and not any(job.live_attempts()):
                return job
            if job and job.id in state.jobs:
                return state.jobs[job.id]
            job = await find(state, self._history, job.id if job else query.job, query.caller)

    async def _tasks(self, query: ListTasks) -> AsyncGenerator[TaskPage, None]:
        job, start, left = None, query.start, query.most
        while True:
            job = await self._job(query, job)
            viewer = viewer_of(self._driver.node, clock.now())
            yield (page := page_of(viewer, job, query.wanted, start, left))
            left -= len(page.tasks)
            if page.resume is None or not left:
                return
            start = page.resume
            await asyncio.sleep(0)

    async def _grid(self, query: JobQuery) -> AsyncGenerator[GridPage, None]:
        job = await self._job(query)
        runs = runs_of(viewer_of(self._driver.node, clock.now()), job)
        while page := tuple(islice(runs, RUNS_IN_A_PAGE)):
            yield GridPage(*zip(*page, strict=True))
            await asyncio.sleep(0)

    async def _rerun(self, query: GetRerun) -> AsyncGenerator[Rerun, None]:
        job = await self._job(query)
        found = await self._look_up(query, unmet_ids(job), job.owner)
        found |= await self._look_up(query, names_to_follow(job, found), job.owner)
        yield rerun_of(job, query.caller, query.stages, found)

    async def _look_up(self, query: JobQuery, words: Iterable[str], owner: Owner) -> dict[str, Job]:
        found = {}
        for word in words:
            state = query.answerer(self._driver.node).replica.state
            try:
                found[word] = await find(state, self._history, word, owner)
            except Refusal as refusal:
                if refusal.code not in ("no_such_job", "ambiguous_job"):
                    raise
        return found

    async def _own_work(self, query: ListOwnWork) -> AsyncGenerator[OwnWork, None]:
        for part in own_work(query.answerer(self._driver.node).replica.state, query.owner):
            yield part
            await asyncio.sleep(0)
