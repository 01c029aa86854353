"""Routes that cancel some of an array's tasks, or all of the caller's jobs."""

import asyncio

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.daemon.sweep_queries import OWN_WORK, ListOwnWork, require_served
from nodeagent.errors import Refusal
from nodeagent.jobfile.arrays import index_list
from nodeagent.model.indexes import indexes_of_array
from nodeagent.model.permissions import ANYONE
from nodeagent.model.spec import IndexRange
from nodeagent.state.cancellations import RANGES_IN_A_STEP, CancelOwn, CancelTasks, in_steps
from nodeagent.state.views import JobView


class CancellationRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("POST", requests.JOB_PATH + "/tasks/cancel", CancelTasks.PERMISSION, self._tasks),
            Route("POST", "/v1/cancel-mine", ANYONE, self._mine),
        ]

    async def _tasks(self, request: web.Request) -> web.Response:
        cluster, caller = self._services().cluster, requests.caller(request)
        tasks = await requests.body_as(
            request, lambda body: requests.field(body, "tasks", index_list), "tasks"
        )
        (view,) = await cluster.query(JOB, GetJob(request.match_info["job"], caller))
        CancelTasks.PERMISSION.require_on(view.id, view.owner, caller)
        if tasks is None:
            raise Refusal("bad_request", 'tasks: is needed, as in "3,7,20-29".')
        action = "unchanged"
        for number, step in enumerate(await _steps(view, tasks)):
            if view.ended_at is not None:
                break
            try:
                answer = await cluster.submit(CancelTasks(view.id, caller, step))
            except Refusal as refusal:
                before = "Some of those tasks were cancelled. Then: " if number else ""
                raise Refusal(refusal.code, before + refusal.message) from None
            view = answer.job or view
            action = "done" if answer.outcome.action == "done" else action
        return web.json_response(shapes.job(view, with_revision=True) | {"action": action})

    async def _mine(self, request: web.Request) -> web.Response:
        cluster, caller = self._services().cluster, requests.caller(request)
        require_served(cluster)
        kept, *steps = await cluster.query(OWN_WORK, ListOwnWork(caller.name))
        done = 0
        for step in steps:
            try:
                await cluster.submit(CancelOwn(caller, step.jobs))
            except Refusal as refusal:
                total = sum(len(each.jobs) for each in steps)
                before = f"{done} of your {total} jobs were cancelled. Then: " if done else ""
                raise Refusal(refusal.code, before + refusal.message) from None
            done += len(step.jobs)
        return web.json_response({"jobs": done, "services": kept.services, "wholes": kept.wholes})


async def _steps(view: JobView, tasks: tuple[IndexRange, ...]) -> list[tuple[IndexRange, ...]]:
    # Any other job is refused by the first step.
    if len(tasks) <= RANGES_IN_A_STEP or (array := view.array) is None:
        return [tasks[:RANGES_IN_A_STEP]]
    return await asyncio.to_thread(lambda: in_steps(view.id, indexes_of_array(array), tasks))
