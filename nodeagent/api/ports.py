"""The route for `forward`: one TCP connection to a port of a task, in a WebSocket."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import WSMsgType, web

from nodeagent import frames, values
from nodeagent.api import requests
from nodeagent.api.output import attempt_query
from nodeagent.api.routes import Route
from nodeagent.api.sessions import FROZEN_AFTER
from nodeagent.cluster.lookup import AttemptLocation
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.ports import PortRequest
from nodeagent.daemon.queries import ATTEMPT
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.model.permissions import LOOK_INSIDE
from nodeagent.model.reports import Phase
from nodeagent.net.streams import LinkError, Stream

MAX_MESSAGE_BYTES = 128 * 1024


class PortRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        path = requests.JOB_PATH + "/ports/{port}"
        return [Route("GET", path, LOOK_INSIDE, self._port, streams=True)]

    async def _port(self, request: web.Request) -> web.StreamResponse:
        async def connect() -> Stream:
            place, wanted = await self._find(request)
            return await self._services().ports.open(place.node, wanted)

        if web.WebSocketResponse().can_prepare(request).ok:
            return await relay_connection(request, connect)
        place, wanted = await self._find(request)
        await self._services().ports.check(place.node, wanted)
        return web.json_response(
            {"job": wanted.key.job, "rank": wanted.key.rank, "node": place.host}
        )

    async def _find(self, request: web.Request) -> tuple[AttemptLocation, PortRequest]:
        port = requests.field(
            request.match_info, "port", partial(values.integer, least=1, most=65535)
        )
        assert port is not None
        cluster = self._services().cluster
        (place,) = await cluster.query(ATTEMPT, attempt_query(request))
        key, host = place.report.key, cluster.peers.last_overview.host(place.node)
        if place.report.phase is not Phase.RUNNING:
            raise Refusal("not_running", f"Task {key.rank} of job {key.job} is not running.")
        if host is not None and host.facts.level < 2:
            message = f"The agent on {host.name} is too old for `forward`; upgrade it."
            raise Refusal("agent_too_old", message)
        return place, PortRequest(key, port)


async def relay_connection(
    request: web.Request, connect: Callable[[], Awaitable[Stream]]
) -> web.StreamResponse:
    """Joins a client's WebSocket to the stream of a connection on another host."""
    client = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
    await client.prepare(request)

    async def inwards(stream: Stream) -> None:
        while (message := await client.receive()).type is WSMsgType.BINARY:
            # What came before the stream's end is still to be passed outwards.
            with contextlib.suppress(LinkError):
                await stream.send(message.data)

    async def outwards(stream: Stream) -> None:
        while True:
            async with asyncio.timeout(FROZEN_AFTER):
                frame = await stream.receive()
            if frame is None:
                return
            await client.send_bytes(frame)

    with contextlib.suppress(ConnectionError, TimeoutError, LinkError):
        try:
            stream = await connect()
        except Refusal as refusal:
            # In a frame, since a WebSocket client is not given the body of a failed handshake.
            await client.send_bytes(frames.refusal(refusal.code, refusal.message))
            return client
        try:
            await first_of(inwards(stream), outwards(stream))
        finally:
            stream.abort()
    return client
