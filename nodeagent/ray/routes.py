"""Routes for the Ray cluster."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests
from nodeagent.api.jobs import submitted
from nodeagent.api.ports import relay_connection
from nodeagent.api.routes import Route
from nodeagent.api.ulimits import hard_limits
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.ports import PortRequest
from nodeagent.errors import Refusal
from nodeagent.jobfile.keys import to_spec
from nodeagent.model.permissions import ANYONE, require_among
from nodeagent.net.streams import Stream
from nodeagent.ray import cloud
from nodeagent.ray.changes import RayChanges
from nodeagent.ray.choice import chosen, is_owner
from nodeagent.ray.commands import DropRayCluster, SetRayCloud, SetRayCluster
from nodeagent.ray.config import RayCluster
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.entrance import entrance
from nodeagent.ray.queries import RAY, GetRay, Ray
from nodeagent.ray.record import Consent
from nodeagent.ray.report import RayReport
from nodeagent.ray.status import ray_in_full

_MOST_QUESTIONS = 10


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
            Route("GET", "/v1/ray/ports/{port:dashboard|client}", ANYONE, self._port, streams=True),
        ]

    async def _running(self, request: web.Request) -> tuple[Ray, RayCluster, RayReport]:
        cluster, name = self._services().cluster, request.query.get("name")
        if not (rays := await cluster.query_leader(RAY, GetRay(with_report=True, name=name))):
            raise Refusal("no_quorum", f"{await cluster.why_no_quorum()}, so Ray has no head.")
        ray = chosen(rays, name, requests.caller(request))
        assert ray.cluster is not None and ray.report is not None
        return ray, ray.cluster, ray.report

    async def _show(self, request: web.Request) -> web.Response:
        ray, _, report = await self._running(request)
        caller = requests.caller(request)
        owns = caller.admin or is_owner(ray, caller)
        mounts = [asdict(mount) for mount in ray.mounts if owns or caller.name in ray.users]
        return web.json_response(ray_in_full(report, owns) | {"file_mounts": mounts})

    async def _token(self, request: web.Request) -> web.Response:
        rays = await self._services().cluster.query(RAY, GetRay())
        ray = chosen(rays, request.query.get("name"), requests.caller(request))
        assert ray.cluster is not None
        _require_user(request, ray, "have Ray's token")
        return web.json_response({"token": ray.cluster.token})

    async def _apply(self, request: web.Request) -> web.Response:
        from nodeagent.ray.file.job_options import require_job_rights
        from nodeagent.ray.file.reader import parse_cluster_file

        changes = RayChanges(self._services(), requests.caller(request))
        body = await requests.body(request, "text", "upload", "nodes", "yes", "agreed", "cloud")
        text = requests.field(body, "text", values.text) or ""
        if "cloud" in body:
            SetRayCloud.PERMISSION.require(requests.caller(request))
        launch = requests.field(body, "cloud", cloud.unpack)
        file = await asyncio.to_thread(parse_cluster_file, text)
        plan = file.plan
        if not requests.caller(request).admin:
            require_job_rights(plan, hard_limits(request))
        upload = requests.field(body, "upload", values.line) if plan.mounts else None
        if plan.mounts and upload is None:
            raise Refusal("bad_request", "upload: is needed, since the file has file_mounts.")
        names = requests.field(body, "nodes", _names) or {}
        yes = bool(requests.field(body, "yes", values.switch))
        consent = Consent(yes, requests.field(body, "agreed", _questions) or ())
        applied = await changes.apply(file, upload, names, consent, launch)
        made = [
            {"service": name, "action": action, "restart": name in applied.changes.restarted}
            for name, action in applied.changes.actions.items()
        ]
        answer = {"name": plan.name, "changes": made, "warnings": applied.warnings}
        return web.json_response(answer | {"edit": applied.edit, "launched": applied.by_type})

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
        ray, cluster, report = await self._running(request)
        _require_user(request, ray, "run a driver in Ray")
        spec, warnings = driver_spec(command, cluster, report)
        if (
            cluster.owner
            and "name" not in request.query
            and not is_owner(ray, requests.caller(request))
        ):
            warnings.append(f"it runs in {cluster.name}, which is {cluster.owner.name}'s cluster")
        return await submitted(self._services(), request, spec, warnings=warnings)

    async def _port(self, request: web.Request) -> web.StreamResponse:
        """As a job's port: the agent there connects only if the forwarder itself holds it."""
        services = self._services()

        async def find() -> tuple[str, PortRequest]:
            ray, cluster, report = await self._running(request)
            _require_user(request, ray, "reach Ray's ports through the agents")
            for_client = request.match_info["port"] == "client"
            hosts = services.cluster.peers.hosts()
            node, key = entrance(ray, report, hosts, services.cluster.node_id, for_client)
            port = cluster.ports.client if for_client else cluster.ports.dashboard
            return node, PortRequest(key, port)

        async def connect() -> Stream:
            return await services.ports.open(*await find())

        if web.WebSocketResponse().can_prepare(request).ok:
            return await relay_connection(request, connect)
        node, wanted = await find()
        await services.ports.check(node, wanted)
        return web.json_response({"node": services.cluster.peers.name_of(node)})


def _require_user(request: web.Request, ray: Ray, action: str) -> None:
    caller, owner = requests.caller(request), ray.cluster and ray.cluster.owner
    require_among(
        caller,
        ray.users,
        f"Only admins and the users that the cluster.yaml names may {action}; ask "
        f"{owner.name if owner else 'an admin'} to add `nodeagent: {{users: [{caller.name}]}}` to "
        "it and apply it again.",
    )


def _questions(value: object) -> tuple[str, ...]:
    return tuple(map(values.line, values.as_list(value)[-_MOST_QUESTIONS:]))


def _names(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise values.BadValue("must map each of the file's hosts to a node's name")
    return {values.line(host): values.line(name) for host, name in value.items()}
