"""Routes that show and set the cluster's policy."""

from dataclasses import asdict
from functools import partial

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import OVERVIEW, GetOverview
from nodeagent.errors import Refusal
from nodeagent.model.permissions import ANYONE
from nodeagent.model.policy import POLICY_KEYS, shortest
from nodeagent.state.cluster_commands import SetPolicy


class PolicyRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/policy", ANYONE, self._show),
            Route("POST", "/v1/policy", SetPolicy.PERMISSION, self._set),
        ]

    async def _show(self, request: web.Request) -> web.Response:
        # A leader that knows no policy has a ledger that cannot have one.
        (overview,) = await self._services().cluster.query(OVERVIEW, GetOverview(with_work=False))
        more = {"gpu_caps": overview.gpu_caps, "quorum": overview.leader is not None}
        return web.json_response(asdict(overview.policy) | more)

    async def _set(self, request: web.Request) -> web.Response:
        body = await requests.body(request, *POLICY_KEYS)
        if not body:
            raise Refusal("bad_request", f"Give one or more of {', '.join(POLICY_KEYS)}.")
        changes = {key: requests.field(body, key, partial(_seconds, key)) for key in body}
        await self._services().cluster.submit(SetPolicy(changes, requests.caller(request).name))
        return web.json_response(changes)


def _seconds(key: str, value: object) -> float | None:
    if values.text(value).strip().lower() in ("off", "none"):
        return None
    try:
        return values.duration(value, shortest(key))
    except values.BadValue as error:
        raise values.BadValue(f"{error.message}; or write off") from None
