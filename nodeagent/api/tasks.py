"""Routes to all of a job's tasks, of which the view of a large array has only some."""

import asyncio
import json
from dataclasses import replace

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests, shapes
from nodeagent.api.routes import Route
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.daemon.sweep_queries import GRID, TASKS, JobQuery, ListTasks
from nodeagent.jobfile.arrays import index_list
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import ANYONE
from nodeagent.state.task_views import TaskFilter, joined
from nodeagent.state.views import JobView, State, TaskView

MAX_TASKS_IN_AN_ANSWER = 1000


class TaskRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", requests.JOB_PATH + "/tasks", ANYONE, self._tasks),
            Route("GET", requests.JOB_PATH + "/grid", ANYONE, self._grid),
        ]

    async def _tasks(self, request: web.Request) -> web.Response:
        given, cluster, caller = request.query, self._services().cluster, requests.caller(request)
        wanted = TaskFilter(started=requests.switch(given, "started"))
        if given.get("state") and (states := requests.field(given, "state", _states)):
            wanted = replace(wanted, states=states)
        if among := requests.field(given, "task", index_list):
            wanted = replace(wanted, among=among)
        start = requests.number(given, "from") or 0
        limit = requests.field(given, "limit", lambda value: values.integer(value, 1, 2**62))
        limit = min(limit or MAX_TASKS_IN_AN_ANSWER, MAX_TASKS_IN_AN_ANSWER)
        (job,) = await cluster.query(JOB, GetJob(request.match_info["job"], caller))
        tasks = await tasks_of(cluster, job, caller, wanted, start, limit + 1)
        following = tasks[limit].rank if len(tasks) > limit else None
        return web.json_response(
            {"tasks": [shapes.task(each) for each in tasks[:limit]], "next": following}
        )

    async def _grid(self, request: web.Request) -> web.Response:
        cluster, caller = self._services().cluster, requests.caller(request)
        (job,) = await cluster.query(JOB, GetJob(request.match_info["job"], caller))
        if job.has_every_task:
            runs = list(joined((task.rank, task.rank, task.state) for task in job.tasks))
            return web.json_response({"runs": runs})
        texts = []
        for page in await cluster.query(GRID, JobQuery(job.id, caller)):
            runs = list(zip(page.firsts, page.lasts, page.states, strict=True))
            texts.append(json.dumps(runs)[1:-1])
            await asyncio.sleep(0)  # A long list must not hold up heartbeats.
        return web.json_response(text=f'{{"runs": [{",".join(texts)}]}}')


async def tasks_of(
    cluster: Cluster, job: JobView, caller: Owner, wanted: TaskFilter, start: int, most: int
) -> list[TaskView]:
    """A leader of any release gives a small job's view, and only a current one has large jobs."""
    if job.has_every_task:
        return wanted.applied_to(job.tasks, start)[:most]
    pages = await cluster.query(TASKS, ListTasks(job.id, caller, wanted, start, most))
    return [task for page in pages for task in page.tasks]


def _states(value: object) -> tuple[State, ...]:
    return tuple({State(values.choice(it, list(State))) for it in values.text(value).split(",")})
