"""Routes that make, show and cancel jobs."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.dependencies import submit_with_dependencies
from nodeagent.api.job_lists import list_jobs
from nodeagent.api.notes import notes_about
from nodeagent.api.rights import require_rights
from nodeagent.api.routes import Route
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, REPEAT, FindRepeat, GetJob
from nodeagent.daemon.services import Services
from nodeagent.errors import Reason, Refusal
from nodeagent.jobfile.keys import submitted_spec
from nodeagent.model.dependency import dependency_words
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import ANYONE
from nodeagent.model.spec import JobSpec, at_level_1
from nodeagent.state.job_commands import Cancel, Submit
from nodeagent.state.views import JobView

JOB_ID_LENGTH = 12
_HOPELESS = {
    "no_host_can_run": "no known host can run this job",
    "larger_than_gpu_cap": "this job is larger than your GPU cap",
}


class JobRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/jobs", ANYONE, self._list),
            Route("POST", "/v1/jobs", Submit.PERMISSION, self._submit),
            Route("POST", "/v1/apply", Submit.PERMISSION, self._submit),
            Route("GET", requests.JOB_PATH, ANYONE, self._show),
            Route("POST", requests.JOB_PATH + "/cancel", Cancel.PERMISSION, self._cancel),
        ]

    async def _list(self, request: web.Request) -> web.StreamResponse:
        return await list_jobs(self._services().cluster, request)

    async def _show(self, request: web.Request) -> web.Response:
        # The answer names its job and changes nothing, so picking one of several does no harm.
        newest = not requests.switch(request.query, "unique")
        text, after = request.match_info["job"], request.query.get("after")
        query = GetJob(text, requests.caller(request), after, newest, stacks=after is None)
        if requests.switch(request.query, "story"):
            query = replace(query, story=True, rank=requests.number(request.query, "task"))
        (view,) = await self._services().cluster.query(JOB, query)
        return web.json_response(shapes.job(view, with_revision=True))

    async def _submit(self, request: web.Request) -> web.Response:
        spec, by_name = await requests.body_as(request, submitted_spec), request.path == "/v1/apply"
        if by_name and spec.name is None:
            raise Refusal("invalid_job", "name: is needed, to find the job again at the next apply")
        require_rights(request, spec)
        try:
            return await submitted(self._services(), request, spec, by_name)
        except Refusal as refusal:
            if refusal.code != "agent_too_old" or spec.launch.inherited is None:
                raise
        # Every `run` inherits, and an upgrade must not stop them all.
        spec = replace(spec, launch=at_level_1(spec.launch))
        warning = "until every host is upgraded, a job does not get your umask or variables"
        return await submitted(self._services(), request, spec, by_name, [warning])

    async def _cancel(self, request: web.Request) -> web.Response:
        cluster, caller = self._services().cluster, requests.caller(request)
        (view,) = await cluster.query(JOB, GetJob(request.match_info["job"], caller))
        if view.ended_at is not None:
            Cancel.PERMISSION.require_on(view.id, view.owner, caller)
            return web.json_response(shapes.job(view, with_revision=True) | {"action": "unchanged"})
        answer = await cluster.submit(Cancel(view.id, caller))
        shape = shapes.job(answer.job or view, with_revision=True)
        return web.json_response(shape | {"action": answer.outcome.action})


async def submitted(
    services: Services,
    request: web.Request,
    spec: JobSpec,
    by_name: bool = False,
    warnings: Sequence[str] = (),
) -> web.Response:
    cluster, owner = services.cluster, requests.caller(request)
    job_id = job_id_for(owner, key := request.headers.get("Idempotency-Key"))
    if key and (earlier := await made_earlier(cluster, Submit(job_id, owner, spec))):
        shape = shapes.job(earlier, with_revision=True)
        return web.json_response(shape | {"action": "unchanged", "warnings": [], "notes": []})
    if spec.launch.upload is not None:
        await services.uploads.accept(spec.launch.upload, owner)
    submit = Submit(job_id, owner, spec, by_name)
    answer, notes = await submit_with_dependencies(cluster, submit, dependency_words(spec))
    view, action = answer.job, answer.outcome.action
    if view is None:
        (view,) = await cluster.query(JOB, GetJob(answer.outcome.job or job_id, owner))
    shape = shapes.job(view, with_revision=True) | {"notes": notes + notes_about(view, spec, owner)}
    shape |= {"action": action, "warnings": [*warnings, *warnings_about(view.reason)]}
    return web.json_response(shape, status=201 if action == "created" else 200)


async def made_earlier(cluster: Cluster, submit: Submit) -> JobView | None:
    """The ledger takes an id once, but only the history knows a job that ended long ago."""
    leader = cluster.peers.last_overview.host(cluster.leader)
    if leader is not None and leader.facts.level < 2:
        return None
    replies = await cluster.query_leader(REPEAT, FindRepeat(submit))
    return replies[0] if replies else None


def warnings_about(reason: Reason | None) -> list[str]:
    if reason is None or reason.code not in _HOPELESS:
        return []
    return [f"{_HOPELESS[reason.code]}, so it will wait ({reason.message})"]


def job_id_for(owner: Owner, key: str | None) -> str:
    """The same key gives the same id on every node, and the ledger takes an id once."""
    if not key:
        return secrets.token_hex(JOB_ID_LENGTH // 2)
    seed = f"{owner.name}\0{key}".encode(errors="surrogateescape")
    return hashlib.sha256(seed).hexdigest()[:JOB_ID_LENGTH]
