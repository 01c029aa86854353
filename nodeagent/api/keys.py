"""The route that changes the cluster's key."""

from dataclasses import asdict

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.background import Background
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.rotation import rotate, rotate_by_hand
from nodeagent.state.cluster_commands import Rotated


class KeyRoutes:
    def __init__(self, enrolment: Enrolment, background: Background) -> None:
        self._enrolment, self._background = enrolment, background

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/key/rotate", Rotated.PERMISSION, self._rotate),
        ]

    async def _rotate(self, request: web.Request) -> web.Response:
        by_hand = requests.switch(await requests.body(request, "by_hand"), "by_hand")
        work = (rotate_by_hand if by_hand else rotate)(self._enrolment.services())
        return web.json_response(asdict(await self._background.see_through(work)))
