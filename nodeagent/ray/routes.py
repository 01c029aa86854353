"""Routes for the Ray cluster."""

import asyncio
from collections.abc import Collection, Mapping

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests
from nodeagent.api.jobs import submitted
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.errors import Refusal
from nodeagent.jobfile.keys import to_spec
from nodeagent.model.permissions import ANYONE, require_among
from nodeagent.ray.changes import RayChanges, no_ray_cluster
from nodeagent.ray.config import RayCluster
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.queries import RAY, GetRay
from nodeagent.ray.record import DropRayCluster, SetRayCluster
from nodeagent.ray.report import RayReport
from nodeagent.ray.status import ray_in_full


class RayRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/ray", ANYONE, self._show),
            Route("PUT", "/v1/ray", SetRayCluster.PERMISSION, self._apply),
            Route("DELETE", "/v1/ray", DropRayCluster.PERMISSION, self._take_down),
            Route("GET", "/v1/ray/token", ANYONE, self._token),
            Route("POST", "/v1/ray/drivers", ANYONE, self._drive),
        ]

    async def _running(self) -> tuple[RayCluster, RayReport, tuple[str, ...]]:
        cluster = self._services().cluster
        replies = await cluster.query_leader(RAY, GetRay(with_report=True))
        if not replies:
            raise Refusal("no_quorum", f"{await cluster.why_no_quorum()}, so Ray has no head.")
        if replies[0].cluster is None or replies[0].report is None:
            raise no_ray_cluster()
        return replies[0].cluster, replies[0].report, replies[0].users

    async def _show(self, request: web.Request) -> web.Response:
        _, report, _ = await self._running()
        return web.json_response(ray_in_full(report, requests.caller(request).admin))

    async def _token(self, request: web.Request) -> web.Response:
        (ray,) = await self._services().cluster.query(RAY, GetRay())
        if ray.cluster is None:
            raise no_ray_cluster()
        _require_user(request, ray.users, "have Ray's token")
        return web.json_response({"token": ray.cluster.token})

    async def _apply(self, request: web.Request) -> web.Response:
        from nodeagent.ray.file.reader import parse_cluster_file

        changes = RayChanges(self._services(), requests.caller(request))
        body = await requests.body(request, "text", "upload", "nodes")
        text = requests.field(body, "text", values.text) or ""
        plan = (await asyncio.to_thread(parse_cluster_file, text)).plan
        upload = requests.field(body, "upload", values.line) if plan.mounts else None
        if plan.mounts and upload is None:
            raise Refusal("bad_request", "upload: is needed, since the file has file_mounts.")
        names = requests.field(body, "nodes", _names) or {}
        actions, warnings = await changes.apply(plan, upload, names)
        made = [{"service": name, "action": action} for name, action in actions.items()]
        return web.json_response({"name": plan.name, "changes": made, "warnings": warnings})

    async def _take_down(self, request: web.Request) -> web.Response:
        changes = RayChanges(self._services(), requests.caller(request))
        name, answers = await changes.take_down(request.query.get("name"))
        confirmed = [node for node, why in answers.items() if why is None]
        others = [{"node": node, "message": why} for node, why in answers.items() if why]
        return web.json_response({"name": name, "confirmed": confirmed, "unconfirmed": others})

    async def _drive(self, request: web.Request) -> web.Response:
        command = await requests.body_as(
            request, to_spec, "command", "env", "name", "node", "upload"
        )
        cluster, report, users = await self._running()
        _require_user(request, users, "run a driver in Ray")
        spec, warnings = driver_spec(command, cluster, report)
        return await submitted(self._services(), request, spec, warnings=warnings)


def _require_user(request: web.Request, users: Collection[str], action: str) -> None:
    caller = requests.caller(request)
    require_among(
        caller,
        users,
        f"Only admins and the users that the cluster.yaml names may {action}; ask an admin to "
        f"add `nodeagent: {{users: [{caller.name}]}}` to it and apply it again.",
    )


def _names(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise values.BadValue("must map each of the file's hosts to a node's name")
    return {values.line(host): values.line(name) for host, name in value.items()}
