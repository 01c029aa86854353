"""The route of `doctor`."""

import asyncio

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.api.shapes import JsonObject
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.exec.executor import Executor
from nodeagent.model.permissions import ANYONE


class DoctorRoutes:
    def __init__(self, enrolment: Enrolment, executor: Executor) -> None:
        self._enrolment, self._executor = enrolment, executor
        self._running: dict[bool, asyncio.Task[JsonObject]] = {}

    def routes(self) -> list[Route]:
        return [Route("GET", "/v1/doctor", ANYONE, self._doctor)]

    async def _doctor(self, request: web.Request) -> web.Response:
        """A run puts every host to work, so callers who overlap share one."""
        from nodeagent.doctor.rounds import diagnose

        all_paths = requests.switch(request.query, "all_paths")
        run = self._running.get(all_paths)
        if run is None or run.done():
            run = asyncio.create_task(diagnose(self._enrolment, self._executor, all_paths))
            self._running[all_paths] = run
        return web.json_response(await asyncio.shield(run))
