"""The route that makes sshd ready beside a task, for `ssh-proxy` to start with `exec`."""

import re

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.output import attempt_query
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import ATTEMPT
from nodeagent.errors import Refusal
from nodeagent.model.permissions import LOOK_INSIDE
from nodeagent.model.reports import Phase
from nodeagent.net.streams import LinkError

_LOGIN = re.compile(r"\w[\w.@\\ -]{0,63}")
"""It becomes a field of a passwd file."""


class SshdRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [Route("POST", requests.JOB_PATH + "/sshd", LOOK_INSIDE, self._prepare)]

    async def _prepare(self, request: web.Request) -> web.Response:
        services, login = self._services(), request.query.get("login", "")
        (place,) = await services.cluster.query(ATTEMPT, attempt_query(request))
        if not _LOGIN.fullmatch(login):
            rule = "up to 64 letters, digits, spaces and `_.@\\-`"
            raise Refusal("bad_request", f"login: give the name that ssh logs in with, of {rule}.")
        key = place.report.key
        if place.report.phase is not Phase.RUNNING:
            raise Refusal("not_running", f"Task {key.rank} of job {key.job} is not running.")
        host = services.cluster.peers.last_overview.host(place.node)
        if host is not None and host.facts.level < 2:
            message = f"SSH into a job needs a newer nodeagent on {place.host}, where it runs."
            raise Refusal("agent_too_old", message)
        try:
            command = await services.sshd.prepare(place.node, key, login)
        except LinkError as error:
            message = f"The task is on {place.host}, which is not answering."
            raise Refusal(error.code, message) from None
        return web.json_response(
            {"job": key.job, "rank": key.rank, "attempt": key.number, "command": command}
        )
