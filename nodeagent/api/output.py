"""The route to a task's log."""

import asyncio

from aiohttp import web

from nodeagent import frames
from nodeagent.api import requests
from nodeagent.api.log_answer import copy_log, framed_parts, plain_parts
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.logs import ReadLog
from nodeagent.daemon.queries import ATTEMPT, GetAttempt
from nodeagent.errors import Refusal
from nodeagent.model.permissions import LOOK_INSIDE

CHECK_CALLER_EVERY = 1.0


class OutputRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", requests.JOB_PATH + "/logs", LOOK_INSIDE, self._logs, streams=True),
        ]

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        services, query = self._services(), _attempt_query(request)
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
            parts = framed_parts(log, timestamps)
        else:
            parts = plain_parts(log, timestamps, offset if tail is None and lines is None else None)
        copying = asyncio.ensure_future(copy_log(parts, request, response, framed))
        try:
            # aiohttp does not tell a handler that its caller has gone until it next writes.
            while not copying.done() and request.transport is not None:
                await asyncio.wait([copying], timeout=CHECK_CALLER_EVERY)
            if copying.done():
                copying.result()
        finally:
            copying.cancel()
        return response


def _attempt_query(request: web.Request) -> GetAttempt:
    rank, number = (requests.number(request.query, name) for name in ("task", "attempt"))
    return GetAttempt(request.match_info["job"], requests.caller(request), rank or 0, number)
