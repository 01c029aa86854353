"""Routes for pools."""

import asyncio

from aiohttp import web

from nodeagent import clock
from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.errors import Refusal
from nodeagent.model.permissions import ANYONE, admins
from nodeagent.pools.cloud_commands import NO_CLOUD, StopLaunching
from nodeagent.pools.cloud_view import CloudView
from nodeagent.pools.commands import DropPool, SetPool
from nodeagent.pools.status import CLOUD, cloud_json, pool_json, pools_in

_POOL_PATH = "/v1/pools/{pool:[^/]+}"
CALLS_END_WITHIN, _LOOK_EVERY = 20.0, 0.2


class PoolRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/pools", SetPool.PERMISSION, self._apply),
            Route("GET", _POOL_PATH, ANYONE, self._show),
            Route("DELETE", _POOL_PATH, DropPool.PERMISSION, self._remove),
            Route("GET", "/v1/cloud", admins("see the cloud's settings"), self._cloud),
            Route("DELETE", "/v1/cloud", StopLaunching.PERMISSION, self._stop_launching),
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

    async def _cloud(self, request: web.Request) -> web.Response:
        cloud = await self._leaders_cloud()
        node_types = [
            {"name": it.name, "pool": it.pool, "min": it.least, "max": it.most}
            | {"instance_type": it.instance_type, "spot": it.spot}
            for it in cloud.node_types
        ]
        settings = {"launch_key": cloud.launch_key, "max_workers": cloud.max_workers}
        return web.json_response(cloud_json(cloud) | settings | {"node_types": node_types})

    async def _stop_launching(self, request: web.Request) -> web.Response:
        """It waits for the calls that are under way, so that a listing then shows their results."""
        await self._services().cluster.submit(StopLaunching())
        give_up_at = clock.now() + CALLS_END_WITHIN
        while True:
            cloud = await self._leaders_cloud()
            if not cloud.unanswered or clock.now() >= give_up_at:
                return web.json_response({"cluster": cloud.cluster, "unanswered": cloud.unanswered})
            await asyncio.sleep(_LOOK_EVERY)

    async def _leaders_cloud(self) -> CloudView:
        """An older copy might say that there is none."""
        cluster = self._services().cluster
        if (overview := await cluster.overview()) is None:
            raise Refusal("no_quorum", f"{await cluster.why_no_quorum()}.")
        if (cloud := CLOUD.of(overview)) is None:
            raise Refusal("no_cloud", NO_CLOUD)
        return cloud
