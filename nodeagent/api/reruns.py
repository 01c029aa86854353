"""The route that submits a job again. Its spec never leaves the agents."""

from collections.abc import Sequence

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.dependencies import submit_with_dependencies
from nodeagent.api.jobs import job_id_for, warnings_about
from nodeagent.api.notes import notes_about
from nodeagent.api.rights import require_rights
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.daemon.sweep_queries import RERUN_OF, GetRerun, require_served
from nodeagent.errors import Refusal
from nodeagent.jobfile.privilege import admin_only
from nodeagent.model.dependency import dependency_words
from nodeagent.model.launch import Owner
from nodeagent.model.task import Stage
from nodeagent.state.job_commands import Submit
from nodeagent.state.reruns import RERUN, Rerun
from nodeagent.state.views import JobView
from nodeagent.wording import listed

_STAGES = (Stage.FAILED, Stage.CANCELLED)


class RerunRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [Route("POST", requests.JOB_PATH + "/rerun", RERUN, self._rerun)]

    async def _rerun(self, request: web.Request) -> web.Response:
        cluster, caller = self._services().cluster, requests.caller(request)
        body, text = await requests.body(request, *_STAGES), request.match_info["job"]
        stages = tuple(stage for stage in _STAGES if requests.switch(body, stage))
        require_served(cluster)
        key = request.headers.get("Idempotency-Key")
        job_id = job_id_for(caller, key and "\0".join(("rerun", text, *stages, key)))
        # By the time of a repeat, more tasks may have failed, and a name may mean the new job.
        if key and (earlier := await self._made(job_id, caller)):
            return _answer(earlier, "unchanged")
        (rerun,) = await cluster.query(RERUN_OF, GetRerun(text, caller, stages))
        require_rights(request, rerun.spec)
        _require_owners_rights(rerun)
        await self._spread_upload(rerun)
        submit, words = Submit(job_id, rerun.owner, rerun.spec), dependency_words(rerun.spec)
        try:
            answer, _ = await submit_with_dependencies(cluster, submit, words)
        except Refusal as refusal:
            if refusal.code == "key_reused" and (earlier := await self._made(job_id, caller)):
                return _answer(earlier, "unchanged")
            raise
        view = answer.job or (await cluster.query(JOB, GetJob(job_id, caller)))[0]
        warnings = [*rerun.warnings, *warnings_about(view.reason)]
        notes = notes_about(view, rerun.spec, rerun.owner)
        return _answer(view, answer.outcome.action, warnings, notes)

    async def _made(self, job_id: str, caller: Owner) -> JobView | None:
        try:
            found = await self._services().cluster.query_leader(JOB, GetJob(job_id, caller))
        except Refusal as refusal:
            if refusal.code not in ("no_such_job", "disk_fault"):
                raise
            return None
        return found[0] if found else None

    async def _spread_upload(self, rerun: Rerun) -> None:
        if rerun.spec.launch.upload is None:
            return
        try:
            await self._services().uploads.spread(rerun.spec.launch.upload, rerun.owner.name)
        except Refusal as refusal:
            if refusal.code != "no_upload":
                raise
            raise Refusal(
                "no_upload",
                f"No host that answers still has the upload of job {rerun.of}, which is kept for "
                "a week if there is room; submit the job again from its folder.",
            ) from None


def _require_owners_rights(rerun: Rerun) -> None:
    """An admin who asks for it lends the owner none of theirs."""
    if not rerun.owner.admin and (options := admin_only(rerun.spec)):
        names, owner = listed(f"`{option}`" for option in options), rerun.owner.name
        raise Refusal("forbidden", f"Job {rerun.of} has {names}, which {owner} may not ask for.")


def _answer(
    view: JobView, action: str, warnings: Sequence[str] = (), notes: Sequence[str] = ()
) -> web.Response:
    shape = shapes.job(view, with_revision=True)
    shape |= {"action": action, "warnings": warnings, "notes": notes}
    return web.json_response(shape, status=201 if action == "created" else 200)
