"""Routes for the Ray cluster."""

import asyncio
import functools
from collections.abc import Mapping

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests, shapes
from nodeagent.api.jobs import submitted
from nodeagent.api.rights import require_ray_user
from nodeagent.api.wishes import ask
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.status import why_no_quorum
from nodeagent.errors import Refusal
from nodeagent.jobfile.keys import to_spec
from nodeagent.ray.changes import Changes, no_ray_cluster
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.leading import RAY, GetRay
from nodeagent.ray.orders import RayCluster
from nodeagent.ray.report import RayReport


class RayRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._seat = enrolment.require_seat
        self._changing = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/ray", self._show),
            web.put("/v1/ray", self._apply),
            web.delete("/v1/ray", self._take_down),
            web.get("/v1/ray/token", self._token),
            web.post("/v1/ray/drivers", self._drive),
        ]

    async def _running(self) -> tuple[RayCluster, RayReport, tuple[str, ...]]:
        seat = self._seat()
        replies = await seat.reader.from_leader(RAY, GetRay(with_report=True))
        if not replies:
            raise Refusal("no_quorum", f"{await why_no_quorum(seat)}, so Ray has no head.")
        if replies[0].cluster is None or replies[0].report is None:
            raise no_ray_cluster()
        return replies[0].cluster, replies[0].report, replies[0].users

    def _changes(self, request: web.Request, deed: str) -> Changes:
        requests.require_admin(request, deed)
        seat = self._seat()
        return Changes(seat, requests.caller(request), functools.partial(ask, seat))

    async def _show(self, request: web.Request) -> web.Response:
        _, report, _ = await self._running()
        return web.json_response(shapes.ray_in_full(report, requests.caller(request).admin))

    async def _token(self, request: web.Request) -> web.Response:
        (ray,) = await self._seat().reader.read(RAY, GetRay())
        if ray.cluster is None:
            raise no_ray_cluster()
        require_ray_user(request, ray.users, "have Ray's token")
        return web.json_response({"token": ray.cluster.token})

    async def _apply(self, request: web.Request) -> web.Response:
        from nodeagent.ray.file.reader import parse_cluster_file

        changes = self._changes(request, "start or change a Ray cluster")
        body = await requests.body(request, "text", "upload", "nodes")
        text = requests.field(body, "text", values.text) or ""
        plan = (await asyncio.to_thread(parse_cluster_file, text)).plan
        upload = requests.field(body, "upload", values.line) if plan.mounts else None
        if plan.mounts and upload is None:
            raise Refusal("bad_request", "upload: is needed, since the file has file_mounts.")
        names = requests.field(body, "nodes", _names) or {}
        async with self._changing:
            applied = await changes.apply(plan, upload, names)
        made = [{"service": name, "action": action} for name, action in applied.actions.items()]
        return web.json_response({"name": plan.name, "changes": made, "warnings": applied.warnings})

    async def _take_down(self, request: web.Request) -> web.Response:
        changes = self._changes(request, "take a Ray cluster down")
        name, answers = await changes.take_down(request.query.get("name"))
        confirmed = [node for node, why in answers.items() if why is None]
        others = [{"node": node, "message": why} for node, why in answers.items() if why]
        return web.json_response({"name": name, "confirmed": confirmed, "unconfirmed": others})

    async def _drive(self, request: web.Request) -> web.Response:
        command = await requests.body_as(
            request, to_spec, "command", "env", "name", "node", "upload"
        )
        cluster, report, users = await self._running()
        require_ray_user(request, users, "run a driver in Ray")
        spec, warnings = driver_spec(command, cluster, report)
        return await submitted(self._seat(), request, spec, warnings=warnings)


def _names(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise values.BadValue("must map each of the file's hosts to a node's name")
    return {values.line(host): values.line(name) for host, name in value.items()}
