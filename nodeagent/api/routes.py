"""How a route is declared. It must say who may call it, and that is checked before it runs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from nodeagent.api import requests
from nodeagent.model.permissions import Permission, Who


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    permission: Permission
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    streams: bool = False
    """Its answer is long or endless, so it takes no HEAD."""

    def add_to(self, app: web.Application) -> None:
        async def checked(request: web.Request) -> web.StreamResponse:
            self.permission.require(requests.caller(request))
            return await self.handler(request)

        handler = self.handler if self.permission.who is Who.ANYONE else checked
        app.router.add_route(self.method, self.path, handler)
        if self.method == "GET" and not self.streams:
            app.router.add_route("HEAD", self.path, handler)
