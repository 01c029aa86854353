"""Routes that hold and release a job, and change its priority."""

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.errors import Refusal
from nodeagent.jobfile.options import OPTIONS
from nodeagent.model.permissions import Permission
from nodeagent.state.queue_commands import HoldJob, ReleaseJob, SetPriority, already_ended
from nodeagent.state.views import JobView


class QueueRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("POST", requests.JOB_PATH + "/hold", HoldJob.PERMISSION, self._hold),
            Route("POST", requests.JOB_PATH + "/release", ReleaseJob.PERMISSION, self._release),
            Route("POST", requests.JOB_PATH + "/priority", SetPriority.PERMISSION, self._priority),
        ]

    async def _hold(self, request: web.Request) -> web.Response:
        view = await self._job(request, HoldJob.PERMISSION)
        return web.json_response(
            await self._change(view, HoldJob(view.id, requests.caller(request)))
        )

    async def _release(self, request: web.Request) -> web.Response:
        view = await self._job(request, ReleaseJob.PERMISSION)
        if view.ended_at is not None:
            # A short job may have ended by the time that its release is sent again.
            return web.json_response(shapes.job(view, with_revision=True) | {"action": "unchanged"})
        command = ReleaseJob(view.id, requests.caller(request))
        return web.json_response(await self._change(view, command))

    async def _priority(self, request: web.Request) -> web.Response:
        body, caller = await requests.body(request, "priority"), requests.caller(request)
        priority = requests.field(body, "priority", OPTIONS["priority"].read)
        if priority is None:
            raise Refusal("bad_request", "priority: is needed.")
        view = await self._job(request, SetPriority.PERMISSION)
        shape = await self._change(view, SetPriority(view.id, caller, priority))
        return web.json_response(shape | {"among": "everyone" if caller.admin else "owner"})

    async def _job(self, request: web.Request, permission: Permission) -> JobView:
        caller = requests.caller(request)
        (view,) = await self._services().cluster.query(
            JOB, GetJob(request.match_info["job"], caller)
        )
        permission.require_on(view.id, view.owner, caller)
        return view

    async def _change(
        self, view: JobView, command: HoldJob | ReleaseJob | SetPriority
    ) -> shapes.JsonObject:
        if view.ended_at is not None:
            raise already_ended(view.id)
        answer = await self._services().cluster.submit(command)
        shape = shapes.job(answer.job or view, with_revision=True)
        return shape | {"action": answer.outcome.action}
