"""The route that takes many jobs in one request."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests
from nodeagent.api.dependencies import submit_with_dependencies
from nodeagent.api.jobs import job_id_for, made_earlier, warnings_about
from nodeagent.api.notes import notes_about
from nodeagent.api.rights import require_rights
from nodeagent.api.routes import Route
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.errors import Refusal
from nodeagent.jobfile import inherit
from nodeagent.jobfile.earlier_jobs import places_in_list
from nodeagent.jobfile.keys import MAX_SPEC_BYTES, to_spec
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.model.dependency import MAX_DEPENDENCIES, dependency_words, with_ids
from nodeagent.model.launch import Inherited, Owner
from nodeagent.model.spec import MAX_JOBS_IN_A_BATCH, Placement
from nodeagent.state.batch import BatchedJob, SubmitMany
from nodeagent.state.quotas import size_of
from nodeagent.state.views import JobView

# In the ledger, an array is far larger than in the body, and each job has its own variables.
MAX_OWN_BYTES, MAX_BYTES_WITH_INHERITED = 2**20, 8 * 2**20
MAX_UPLOADS = 16
_KEYS = ("jobs", "inherited", "inherited_env")


class BatchRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [Route("POST", "/v1/batches", SubmitMany.PERMISSION, self._submit)]

    async def _submit(self, request: web.Request) -> web.Response:
        owner, data = requests.caller(request), await requests.raw_body(request)
        if len(data) > MAX_SPEC_BYTES:
            raise Refusal("too_large", f"A batch may be at most {MAX_SPEC_BYTES >> 10} KiB.")
        key = request.headers.get("Idempotency-Key")
        seed = f"{key}\0{hashlib.sha256(data).hexdigest()}" if key else secrets.token_hex(16)
        batch = await requests.body_as(
            request, lambda body: _batch(body, owner, seed), *_KEYS, most_values=len(data)
        )
        for index, job in enumerate(batch.jobs):
            try:
                require_rights(request, job.spec)
            except Refusal as refusal:
                raise Refusal(refusal.code, f"jobs[{index}]: {refusal.message}") from None
        uploads = {job.spec.launch.upload for job in batch.jobs if job.spec.launch.upload}
        if len(uploads) > MAX_UPLOADS:
            raise Refusal("too_large", f"A batch may have at most {MAX_UPLOADS} uploads.")
        own = {job.id for job in batch.jobs}
        others = {w: None for job in batch.jobs for w in dependency_words(job.spec) if w not in own}
        if len(others) > 2 * MAX_DEPENDENCIES:
            raise Refusal("too_large", "These jobs wait for too many others for one batch.")
        services, shape = self._services(), {"jobs": [job.id for job in batch.jobs]}
        if key and await made_earlier(services.cluster, next(batch.submits())):
            return web.json_response(shape | {"action": "unchanged", "warnings": [], "notes": []})
        await asyncio.gather(*(services.uploads.accept(each, owner) for each in uploads))
        answer, notes = await submit_with_dependencies(services.cluster, batch, others)
        notes += await _notes(services.cluster, batch, answer.job)
        action, reason = answer.outcome.action, answer.job.reason if answer.job else None
        return web.json_response(
            shape | {"action": action, "warnings": warnings_about(reason), "notes": notes},
            status=201 if action == "created" else 200,
        )


async def _notes(cluster: Cluster, batch: SubmitMany, first: JobView | None) -> list[str]:
    """Those about the first job that names no time limit."""
    job = next((job for job in batch.jobs if job.spec.launch.timeout is None), batch.jobs[0])
    # The jobs are taken, whatever becomes of this.
    with contextlib.suppress(Refusal):
        if first is None or first.id != job.id:
            (first,) = await cluster.query(JOB, GetJob(job.id, batch.owner))
        return notes_about(first, job.spec, batch.owner)
    return []


def _batch(body: Mapping[str, object], owner: Owner, seed: str) -> SubmitMany:
    documents = requests.field(body, "jobs", _list)
    if not documents:
        raise Refusal("bad_request", "jobs: must list at least one job.")
    if len(documents) > MAX_JOBS_IN_A_BATCH:
        raise Refusal("too_large", f"A batch may have at most {MAX_JOBS_IN_A_BATCH} jobs.")
    inherited = requests.field(body, "inherited", partial(_inherited, len(documents))) or ()
    env = requests.field(body, "inherited_env", lambda value: inherit.read({"env": value}).env)
    jobs, size = [], 0
    for index, document in enumerate(documents):
        try:
            job = _job(job_id_for(owner, f"{seed}\0{index}"), document, len(inherited))
        except (InvalidJob, values.BadValue) as error:
            raise Refusal("invalid_job", f"jobs[{index}]: {error.message}") from None
        if job.spec.service or job.spec.placement is Placement.EVERY_NODE:
            message = f"jobs[{index}]: a service or an every-node job must be submitted alone."
            raise Refusal("not_batchable", message)
        jobs.append(job)
        if (size := size + size_of(job.spec)) > MAX_OWN_BYTES:
            raise Refusal("too_large", "These jobs have too many tasks for one batch.")
    batch = SubmitMany(owner, _linked(jobs), inherited, env or {})
    if batch.size() > MAX_BYTES_WITH_INHERITED:
        raise Refusal("too_large", "These jobs inherit too much for one batch.")
    return batch


def _linked(jobs: list[BatchedJob]) -> tuple[BatchedJob, ...]:
    """The name of an earlier job of the batch becomes its id."""
    places = places_in_list([(job.spec.name, dependency_words(job.spec)) for job in jobs])
    ids = ({word: jobs[place].id for word, place in each.items()} for each in places)
    return tuple(
        replace(job, spec=with_ids(job.spec, own)) if own else job
        for job, own in zip(jobs, ids, strict=True)
    )


def _job(job_id: str, document: object, inheritances: int) -> BatchedJob:
    if not isinstance(document, dict):
        raise values.BadValue("must be a map of a job's keys")
    place = document.pop(inherit.KEY, None)
    spec = to_spec(document)
    if place is None:
        return BatchedJob(job_id, spec)
    if spec.launch.image or not inheritances:
        raise values.BadValue("inherited: is for a process, and needs the batch's own list")
    return BatchedJob(job_id, spec, values.integer(place, 0, inheritances - 1))


def _inherited(jobs: int, value: object) -> tuple[Inherited, ...]:
    if len(_list(value)) > jobs:
        raise values.BadValue("is longer than the list of jobs")
    found = tuple(map(inherit.read, _list(value)))
    if any(each.env for each in found):
        raise values.BadValue("has an env, which a batch takes as inherited_env")
    return found


def _list(value: object) -> list[object]:
    if not isinstance(value, list):
        raise values.BadValue("must be a list")
    return value
