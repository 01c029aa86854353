"""Routes for pools."""

from aiohttp import web

from nodeagent.api import requests, shapes
from nodeagent.api.rights import status_for
from nodeagent.api.wishes import ask
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.errors import Refusal
from nodeagent.pools.commands import DropPool, SetPool

_POOL_PATH = "/v1/pools/{pool:[^/]+}"


class PoolRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._seat = enrolment.require_seat

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/pools", self._apply),
            web.get(_POOL_PATH, self._show),
            web.delete(_POOL_PATH, self._remove),
        ]

    async def _apply(self, request: web.Request) -> web.Response:
        from nodeagent.pools.file import to_pool

        requests.require_admin(request, "apply a pool")
        spec = await requests.body_as(request, to_pool)
        action = (await ask(self._seat(), SetPool(spec))).outcome.action
        status = 201 if action == "created" else 200
        return web.json_response({"name": spec.name, "action": action}, status=status)

    async def _show(self, request: web.Request) -> web.Response:
        """A host's name finds its pool."""
        name = request.match_info["pool"]
        pools = (await status_for(request, self._seat())).overview.pools
        found = [pool for pool in pools if pool.name == name]
        found += [pool for pool in pools if any(each.name == name for each in pool.machines)]
        if not found:
            raise Refusal("no_such_pool", f"There is no pool named {name!r}, or with such a host.")
        return web.json_response(shapes.pool(found[0]))

    async def _remove(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "remove a pool")
        await ask(self._seat(), DropPool(request.match_info["pool"]))
        return web.json_response({"name": request.match_info["pool"]})
