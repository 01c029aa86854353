"""What a client on another machine needs in order to choose a host, and to log in to it."""

import asyncio
import contextlib

from aiohttp import web

from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.ssh_keys import SSH_KEYS, GetSshKeys
from nodeagent.errors import Refusal
from nodeagent.model.permissions import ANYONE

ELECTION_WITHIN = 1.0
KEYS_WITHIN = 4.0


class MemberRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._enrolment = enrolment

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/members", ANYONE, self._members),
            Route("GET", "/v1/ssh-keys", ANYONE, self._ssh_keys),
        ]

    async def _members(self, request: web.Request) -> web.Response:
        """From this agent's own knowledge, since clients ask every few seconds."""
        node = self._enrolment.settings.name
        if not self._enrolment.joined:
            return web.json_response(
                {"node": node, "cluster": None, "cluster_id": None, "quorum": False, "nodes": []}
            )
        cluster = self._enrolment.services().cluster
        quorum = await cluster.watch(lambda: cluster.leader is not None, ELECTION_WITHIN)
        peers = cluster.peers
        up = {cluster.node_id, *peers.up()}
        nodes = [
            {"id": each, "name": peers.name_of(each), "ip": address.host, "up": each in up}
            for each in up | {host.id for host in peers.hosts()}
            if (address := peers.address_of(each))
        ]
        return web.json_response(
            {
                "node": node,
                "cluster": cluster.summary.name or peers.last_overview.name,
                "cluster_id": cluster.id,
                "quorum": quorum and cluster.admitted is not False,
                "nodes": sorted(nodes, key=lambda each: str(each["name"])),
            }
        )

    async def _ssh_keys(self, request: web.Request) -> web.Response:
        cluster = self._enrolment.services().cluster
        keys: dict[str, tuple[str, ...]] = {}

        async def ask(node: str) -> None:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(KEYS_WITHIN):
                    for reply in await cluster.calls.gather(node, SSH_KEYS, GetSshKeys()):
                        keys[node] = reply.keys

        await asyncio.gather(*map(ask, [cluster.node_id, *cluster.peers.up()]))
        return web.json_response(keys)
