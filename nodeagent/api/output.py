"""The route to a task's log: in frames, or as plain bytes with its gaps marked."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from functools import partial

from aiohttp import web

from nodeagent import frames
from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.api.streaming import Parts, frame, send_parts
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.logs import Chunk, Item, Missing, ReadLog
from nodeagent.daemon.queries import ATTEMPT, GetAttempt
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.exec.racing import first_of
from nodeagent.model.permissions import LOOK_INSIDE
from nodeagent.timestamps import Stamper, rfc3339

CHECK_CALLER_EVERY = 1.0


class OutputRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [Route("GET", requests.JOB_PATH + "/logs", LOOK_INSIDE, self._logs, streams=True)]

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        services, query = self._services(), attempt_query(request)
        follow, framed, timestamps = (
            requests.switch(request.query, name) for name in ("follow", "framed", "timestamps")
        )
        offset = requests.number(request.query, "offset") or 0
        tail, lines = requests.number(request.query, "tail"), None
        if request.query.get("lines") != "all":
            lines = requests.number(request.query, "lines")
        if tail is not None and lines is not None:
            raise Refusal("bad_request", "Give either tail, which counts bytes, or lines.")
        (place,) = await services.cluster.query(ATTEMPT, query)
        response = web.StreamResponse(headers={frames.LOG_OPTIONS_HEADER: "lines, timestamps"})
        response.content_type = "application/octet-stream"
        wanted = ReadLog(place.report.key, offset, follow, tail, timestamps)
        log = services.logs.read(query, place, wanted, lines)
        if framed:
            parts = _framed(log, timestamps)
        else:
            parts = _plain(log, timestamps, offset if tail is None and lines is None else None)
        await first_of(send_parts(request, response, parts, framed), _caller_gone(request))
        return response


def attempt_query(request: web.Request) -> GetAttempt:
    rank, number = (requests.number(request.query, name) for name in ("task", "attempt"))
    job, caller = request.match_info["job"], requests.caller(request)
    return GetAttempt(job, caller, rank or 0, number, first=rank is None)


async def _caller_gone(request: web.Request) -> None:
    """aiohttp does not tell a handler that its caller has gone until it next writes."""
    while request.transport is not None:
        await asyncio.sleep(CHECK_CALLER_EVERY)


async def _framed(log: AsyncGenerator[Item, None], timestamps: bool) -> Parts:
    async with contextlib.aclosing(log):
        async for item in log:
            if not isinstance(item, Chunk):
                remark = item.why if isinstance(item, Missing) else item
                yield frame(frames.REMARK, remark.encode())
            elif timestamps and item.data:
                yield await log_times.working_on(item.times, partial(_timed_frames, item))
            else:
                yield frame(frames.STDOUT, item.data, item.offset)
    yield frame(frames.END)


async def _plain(log: AsyncGenerator[Item, None], timestamps: bool, position: int | None) -> Parts:
    """For a reader who sees no offsets. With no `position`, the log begins at its first chunk."""
    stamper = Stamper()
    async with contextlib.aclosing(log):
        async for item in log:
            if isinstance(item, Missing):
                yield frames.gap_line(f"output is missing here: {item.why}")
                position, stamper.mid_line = None, False
            elif isinstance(item, Chunk):
                if position is not None and item.offset > position:
                    yield frames.gap_line(f"output is missing here: {item.offset - position} bytes")
                    stamper.mid_line = False
                position = item.offset + len(item.data)
                if timestamps:
                    yield await log_times.working_on(item.times, partial(_stamped, item, stamper))
                else:
                    yield item.data
    yield b""


def _timed_frames(chunk: Chunk) -> bytes:
    return b"".join(
        frame(frames.TIME, timestamp, offset) + frame(frames.STDOUT, data, offset)
        for offset, data, timestamp in _timed(chunk)
    )


def _stamped(chunk: Chunk, stamper: Stamper) -> bytes:
    return b"".join(stamper.stamp(data, timestamp) for _, data, timestamp in _timed(chunk))


def _timed(chunk: Chunk) -> Iterator[tuple[int, bytes, bytes]]:
    for offset, data, moment in log_times.split(chunk.offset, chunk.data, chunk.times):
        yield offset, data, b"" if moment is None else rfc3339(moment)
