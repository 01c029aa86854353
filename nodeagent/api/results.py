"""Routes that list, copy and remove what jobs have written."""

import asyncio
import contextlib
import json
import os
import stat
import tarfile
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from urllib.parse import parse_qs

from aiohttp import web

from nodeagent import frames
from nodeagent.api import requests, shapes
from nodeagent.api.resumed_copy import HeldBlocks, batch_frame, frames_without, held_blocks
from nodeagent.api.routes import Route
from nodeagent.api.streaming import Parts, frame, send_parts
from nodeagent.api.tasks import tasks_of
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.results import PAGE, Access, ListFolders, Located, Misses
from nodeagent.errors import Refusal
from nodeagent.exec.transfer import Batch, Caveat, Data, FileEntry
from nodeagent.model.moves import lost_with
from nodeagent.model.permissions import ANYONE, COPY_RESULTS
from nodeagent.model.spec import MAX_ARRAY_TASKS, IndexRange
from nodeagent.state.job_commands import Erase
from nodeagent.state.task_views import TaskFilter
from nodeagent.state.views import JobView, TaskView
from nodeagent.wording import listed

SHORTEST_ID = 4
MAX_RESUMED_COPIES = 8
"""Of one user at a time. Each holds a block in memory."""
Batches = AsyncGenerator[Batch, None]


class ResultRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services
        self._resumed: Counter[str] = Counter()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/results", ANYONE, self._list),
            Route("GET", requests.JOB_PATH + "/results", COPY_RESULTS, self._list),
            Route("DELETE", requests.JOB_PATH + "/results", Erase.PERMISSION, self._remove),
            Route("GET", requests.JOB_PATH + "/files", COPY_RESULTS, self._files, streams=True),
            Route("POST", requests.JOB_PATH + "/files", COPY_RESULTS, self._rest_of_files),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        tasks, first = list[TaskView](), 0
        if "job" in request.match_info:
            access, job, no_quorum = await self._find_job(request)
            found, misses = await self._locate(access, job, no_quorum)
            first = job.first_rank if job else 0
            if job and job.image:
                tasks = await self._tasks(request, job, TaskFilter(started=True))
        else:
            found, misses = await self._services().results.locate(
                ListFolders(requests.caller(request))
            )
        rows = []
        for start in range(0, len(found), PAGE):
            rows += [json.dumps(shapes.result(place)) for place in found[start : start + PAGE]]
            await asyncio.sleep(0)  # A long list must not hold up heartbeats.
        unheard = json.dumps(sorted([*misses.silent, *misses.refused]))
        kept = json.dumps([task.rank for task in tasks if _kept(task)])
        body = f'"results": [{",".join(rows)}], "silent": {unheard}, "in_containers": {kept}'
        return web.json_response(text=f'{{{body}, "first_task": {first}}}')

    async def _rest_of_files(self, request: web.Request) -> web.StreamResponse:
        user = requests.caller(request).name
        if self._resumed[user] >= MAX_RESUMED_COPIES:
            raise Refusal("too_busy", "Too many of your copies are being resumed; try again.")
        self._resumed[user] += 1
        try:
            return await self._files(request, await held_blocks(request))
        finally:
            self._resumed[user] -= 1

    async def _files(
        self, request: web.Request, held: HeldBlocks | None = None
    ) -> web.StreamResponse:
        rank = requests.number(request.query, "task")
        number = requests.number(request.query, "attempt")
        framed, path = bool(held) or requests.switch(request.query, "framed"), _path_of(request)
        with_total = requests.switch(request.query, "total")
        access, job, no_quorum = await self._find_job(request)
        if rank is None:
            rank = job.first_rank if job else 0
        found, misses = await self._locate(access, job, no_quorum, rank)
        if job and not job.has_every_task:
            only = TaskFilter(among=(IndexRange(rank, rank),))
            job = replace(job, tasks=tuple(await self._tasks(request, job, only)))
        place = _choose(access.job, job, found, misses, rank, number)

        async def choose_again() -> Located:
            found, misses = await self._locate(access, job, None, rank)
            return _choose(access.job, job, found, misses, rank, number)

        response = web.StreamResponse()
        response.content_type = "application/octet-stream" if framed else "application/x-tar"
        task = _task_of(job, rank)
        whole_of_latest = task and not path and place.folder.key.number == task.attempt
        kept = _kept(task) if whole_of_latest else None
        batches = self._read(access, place, choose_again, path, kept, with_total)
        async with contextlib.aclosing(batches):
            parts = _framed(batches, held) if framed else _tar(batches, path)
            await send_parts(request, response, parts, framed)
        return response

    async def _tasks(
        self, request: web.Request, job: JobView, wanted: TaskFilter
    ) -> list[TaskView]:
        cluster, caller = self._services().cluster, requests.caller(request)
        return await tasks_of(cluster, job, caller, wanted, 0, MAX_ARRAY_TASKS)

    async def _read(
        self,
        access: Access,
        place: Located,
        choose_again: Callable[[], Awaitable[Located]],
        path: bytes,
        kept: str | None,
        with_total: bool,
    ) -> Batches:
        """`kept` says where the files are that the folder lacks."""
        may_have_moved = True
        while True:
            batches = self._services().results.read(access, place, path or None, with_total)
            try:
                async with contextlib.aclosing(batches):
                    async for batch in batches:
                        may_have_moved = False
                        yield batch
                break
            except Refusal as refusal:
                if not (may_have_moved and refusal.code == "file_changed"):
                    raise _about(place, refusal) from None
            place, may_have_moved = await choose_again(), False
        if kept:
            yield Batch((Caveat(kept, missing=True),))

    async def _remove(self, request: web.Request) -> web.Response:
        services, text = self._services(), request.match_info["job"]
        caller = requests.caller(request)
        access, job = await services.results.find_job(text, caller, Erase.PERMISSION)
        if job is not None and text != job.name and len(text) < SHORTEST_ID:
            message = f"{text!r} is too short to delete by; give more of the id, as in {job.id}."
            raise Refusal("ambiguous_job", message)
        if job is not None and job.ended_at is None:
            message = f"Job {job.id} has not ended; `nodeagentctl cancel {job.id}` stops it."
            raise Refusal("not_ended", message)
        # The hosts come first, since the room that they make may be what the ledger lacks.
        removed, misses = await services.results.remove(access, job)
        _require_known(text, job, bool(removed), misses)
        problems = [refusal.message for refusal in misses.refused.values()]
        if misses.silent:
            problems.append(f"{_silence(misses)}, and may still have results or logs of it.")
        try:
            await services.cluster.submit(Erase(access.job, caller))
        except Refusal as refusal:
            problems.append(f"The job's record still has its logs' last lines: {refusal.message}")
        return web.json_response(
            {
                "job": access.job,
                "size": sum(each.size for _, each in removed),
                "nodes": sorted({peer.host for peer, _ in removed}),
                "silent": misses.silent,
                "problems": problems,
            }
        )

    async def _find_job(
        self, request: web.Request
    ) -> tuple[Access, JobView | None, Refusal | None]:
        """A lack of quorum is given and not raised, since the hosts may know the job by its id."""
        text, caller = request.match_info["job"], requests.caller(request)
        try:
            access, job = await self._services().results.find_job(text, caller, COPY_RESULTS)
        except Refusal as refusal:
            if refusal.code != "no_quorum":
                raise
            return Access(text, caller), None, refusal
        return access, job, None

    async def _locate(
        self,
        access: Access,
        job: JobView | None,
        no_quorum: Refusal | None,
        rank: int | None = None,
    ) -> tuple[list[Located], Misses]:
        """The folders of task `rank`, or if it has none those of every task."""
        results, caller = self._services().results, access.caller
        found, misses = await results.locate(ListFolders(caller, access, rank), job)
        if rank is not None and not found and not misses.silent:
            found, misses = await results.locate(ListFolders(caller, access), job)
        if no_quorum and not found:
            raise no_quorum
        _require_known(access.job, job, bool(found), misses)
        return found, misses


def _path_of(request: web.Request) -> bytes:
    """A file's name need not be UTF-8, and aiohttp's own reading would alter it."""
    query = parse_qs(request.rel_url.raw_query_string, errors="surrogateescape")
    return query.get("path", [""])[0].encode(errors="surrogateescape")


def _silence(misses: Misses) -> str:
    return f"{listed(misses.silent, 20)} did not answer"


def _require_known(text: str, job: JobView | None, found: bool, misses: Misses) -> None:
    for refusal in misses.refused.values():
        if refusal.code == "forbidden" or (job is None and not found):
            raise refusal
    if job is None and not found:
        where = f"; {_silence(misses)}" if misses.silent else ""
        message = f"There is no job {text!r}, and no host has results under that id{where}."
        raise Refusal("host_silent" if misses.silent else "no_such_job", message)


def _task_of(job: JobView | None, rank: int) -> TaskView | None:
    return next((it for it in job.tasks if it.rank == rank), None) if job else None


def _kept(task: TaskView | None) -> str | None:
    if task and task.results and (name := task.results.container):
        return f"Whatever could not be copied out stays in the container {name} on {task.node}"
    if task and task.results and (why := task.results.unsaved):
        return f"Some of what it wrote in {task.node}'s folders is only there: {why.message}"
    return None


def _choose(
    job_id: str,
    job: JobView | None,
    found: list[Located],
    misses: Misses,
    rank: int,
    number: int | None,
) -> Located:
    """The task's latest folder. An older one is never passed off for it."""
    task = _task_of(job, rank)
    kept = _kept(task)
    folders = [it for it in found if it.folder.key.rank == rank]
    wanted = [it for it in folders if number in (None, it.folder.key.number)]
    if task and number is None:
        wanted = [it for it in wanted if it.folder.key.number >= task.first_attempt]
    if wanted:
        latest = wanted[-1]
        if number is not None or task is None or latest.folder.key.number >= task.attempt:
            return latest
        # A later attempt may have written a newer one on a host that has not answered.
        holders = (task.node, *misses.custodians.get(task.node or "", ()))
        elsewhere = task.results is not None and latest.peer.host not in holders
        if not (misses.may_hide(task.node) or elsewhere or kept or task.disk_lost):
            return latest
    subject = f"Job {job_id}" if job and job.task_count == 1 else f"Task {rank} of job {job_id}"
    attempts = listed(f"attempt {it.folder.key.number} on {it.peer.host}" for it in folders)
    choice = f" It has a folder from {attempts}; choose with --attempt." if folders else ""
    if task and kept and not task.disk_lost and number in (None, task.attempt):
        raise Refusal("no_results", f"{subject} has no folder of its last attempt. {kept}.{choice}")
    for refusal in misses.refused.values():
        raise refusal
    if misses.silent and (task is None or misses.may_hide(task.node) or task.attempt > 1):
        raise Refusal("host_silent", f"{subject} cannot be read: {_silence(misses)}.{choice}")
    if task and task.disk_lost and not (job and job.erased) and number in (None, task.attempt):
        message = f"{subject} has no results; whatever it wrote was {lost_with(task.node)}."
        raise Refusal("no_results", message + choice)
    if folders:
        missing = task.attempt if task and not number else number
        raise Refusal("no_results", f"{subject} has no folder from attempt {missing}.{choice}")
    if job and task is None and not job.service:
        raise Refusal("no_such_task", f"Job {job_id} has no task {rank}.")
    if ranks := sorted({it.folder.key.rank for it in found}):
        why = f"choose one that has with --task: {listed(map(str, ranks))}"
    elif job and job.erased:
        why = "they were deleted with `rm`"
    elif task and task.results and task.results_move:
        why = "they have since been deleted, or are on a host that is off or has left the cluster"
    elif task and task.results:
        why = f"they have since been deleted from {task.node}, or that host has left the cluster"
    elif task and not task.attempt:
        why = "it has not started"
    else:
        why = "it wrote nothing in a folder of its own, which a process gets with --upload"
    raise Refusal("no_results", f"{subject} has no results; {why}.")


def _about(place: Located, refusal: Refusal) -> Refusal:
    if refusal.code in ("link_lost", "unreachable"):
        return Refusal("host_silent", f"{place.peer.host} stopped answering during the copy.")
    if refusal.code == "no_such_file":
        ended = "" if place.folder.in_use else "; the upload's untouched files go when a task ends"
        return Refusal(refusal.code, f"{refusal.message}{ended}.")
    return refusal


async def _framed(batches: Batches, held: HeldBlocks | None) -> Parts:
    parts = frames_without(held, batches) if held else (batch_frame(it) async for it in batches)
    try:
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield part
    except Refusal as refusal:
        if refusal.code != "host_silent":
            raise
        yield frame(frames.LOST, refusal.message.encode())
    else:
        yield frame(frames.END)


async def _tar(batches: Batches, path: bytes) -> Parts:
    """An archive has no place for a caveat, so one that lacks content is never ended."""
    name = os.path.basename(path.rstrip(b"/"))
    top = b"." if name in (b"", b"..") else name
    padding, missing = b"", None
    async for batch in batches:
        parts = []
        for piece in batch.pieces:
            if isinstance(piece, FileEntry):
                parts += [padding, _tar_header(piece, top)]
                padding = bytes(-piece.size % tarfile.BLOCKSIZE)
            elif isinstance(piece, Data):
                parts.append(piece.data)
            elif isinstance(piece, Caveat) and piece.missing:
                missing = piece
        if chunk := b"".join(parts):
            yield chunk
    if missing:
        raise Refusal("bad_path", f"{missing.message}.")
    yield padding + bytes(2 * tarfile.BLOCKSIZE)


def _tar_header(entry: FileEntry, top: bytes) -> bytes:
    member = tarfile.TarInfo(b"/".join((top, *entry.path)).decode(errors="surrogateescape"))
    kinds = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
    member.type = kinds.get(stat.S_IFMT(entry.mode), tarfile.REGTYPE)
    member.mode, member.size, member.mtime = entry.mode & 0o777, entry.size, entry.mtime_ns // 10**9
    member.linkname = entry.target.decode(errors="surrogateescape")
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
