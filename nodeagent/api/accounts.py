"""Routes that tell a client on another machine about this host's users, and what they find here."""

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.errors import Refusal
from nodeagent.exec.accounts import exists, is_user, process_account
from nodeagent.exec.lookups import Hung, Lookups
from nodeagent.model.permissions import ANYONE, admins

MAX_PATHS = 16


class AccountRoutes:
    def __init__(self, node: str, lookups: Lookups) -> None:
        self._node, self._lookups = node, lookups

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/me", ANYONE, self._me),
            Route("GET", "/v1/users/{user:[^/]+}", admins("look up a user"), self._user),
        ]

    async def _me(self, request: web.Request) -> web.Response:
        caller, paths = requests.caller(request), request.query.getall("path", [])
        if len(paths) > MAX_PATHS or not all(path.startswith("/") for path in paths):
            raise Refusal("bad_request", f"path: give at most {MAX_PATHS}, and each absolute")
        try:
            account = await self._lookups(process_account, caller, None, self._node)
            missing = [path for path in paths if not await self._lookups(exists, path, account)]
        except Hung as hung:
            raise Refusal("unreachable", hung.reason.message) from None
        shape = {"node": self._node, "name": caller.name, "admin": caller.admin}
        return web.json_response(shape | {"home": account.home, "missing": missing})

    async def _user(self, request: web.Request) -> web.Response:
        name = request.match_info["user"]
        try:
            known = await self._lookups(is_user, name)
        except Hung as hung:
            raise Refusal("unreachable", hung.reason.message) from None
        return web.json_response({"node": self._node, "name": name, "exists": known})
