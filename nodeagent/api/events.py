"""The route that tells what has happened."""

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import EVENTS, ListEvents
from nodeagent.model.permissions import ANYONE


class EventRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._enrolment = enrolment

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/events", ANYONE, self._events),
        ]

    async def _events(self, request: web.Request) -> web.Response:
        query = ListEvents(
            after=requests.number(request.query, "after") or 0,
            last=requests.number(request.query, "last"),
            wait=requests.switch(request.query, "wait"),
        )
        events = await self._enrolment.services().cluster.query(EVENTS, query)
        return web.json_response([shapes.event(each) for page in events for each in page.events])
