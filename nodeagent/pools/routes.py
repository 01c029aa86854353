"""Routes for pools."""

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.errors import Refusal
from nodeagent.model.permissions import ANYONE
from nodeagent.pools import cloud_commands  # noqa: F401
from nodeagent.pools.commands import DropPool, SetPool
from nodeagent.pools.status import pool_json, pools_in

_POOL_PATH = "/v1/pools/{pool:[^/]+}"


class PoolRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/pools", SetPool.PERMISSION, self._apply),
            Route("GET", _POOL_PATH, ANYONE, self._show),
            Route("DELETE", _POOL_PATH, DropPool.PERMISSION, self._remove),
        ]

    async def _apply(self, request: web.Request) -> web.Response:
        from nodeagent.pools.file import to_pool

        spec = await requests.body_as(request, to_pool)
        action = (await self._services().cluster.submit(SetPool(spec))).outcome.action
        status = 201 if action == "created" else 200
        return web.json_response({"name": spec.name, "action": action}, status=status)

    async def _show(self, request: web.Request) -> web.Response:
        """A host's name finds its pool."""
        name = request.match_info["pool"]
        status = await self._services().status.read()
        pools = pools_in(status.overview, requests.caller(request).admin)
        found = [pool for pool in pools if pool.name == name]
        found += [pool for pool in pools if any(each.name == name for each in pool.machines)]
        if not found:
            raise Refusal("no_such_pool", f"There is no pool named {name!r}, or with such a host.")
        return web.json_response(pool_json(found[0]))

    async def _remove(self, request: web.Request) -> web.Response:
        await self._services().cluster.submit(DropPool(request.match_info["pool"]))
        return web.json_response({"name": request.match_info["pool"]})
