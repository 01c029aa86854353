"""Routes for `exec` and `run -it`: joining a command, and taking it up again after a break."""

import asyncio
import contextlib
import select
import socket
from collections.abc import Awaitable, Callable

from aiohttp import WSMsgType, web

from nodeagent import clock, frames, values
from nodeagent.api import requests
from nodeagent.api.output import attempt_query
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import ATTEMPT
from nodeagent.daemon.sessions import Attaching, Opening, node_of
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.model.permissions import LOOK_INSIDE
from nodeagent.model.reports import Phase
from nodeagent.net.streams import LinkError, Stream

MAX_TERMINAL_SIDE = 65535
FROZEN_AFTER = 15.0


class SessionRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", requests.JOB_PATH + "/exec", LOOK_INSIDE, self._exec, streams=True),
            Route("GET", requests.JOB_PATH + "/attach", LOOK_INSIDE, self._attach, streams=True),
            Route("GET", "/v1/sessions/{token}", LOOK_INSIDE, self._resume, streams=True),
        ]

    async def _exec(self, request: web.Request) -> web.StreamResponse:
        services, parameters, caller = self._services(), request.query, requests.caller(request)
        (place,) = await services.cluster.query(ATTEMPT, attempt_query(request))
        key = place.report.key
        if place.report.phase is not Phase.RUNNING:
            raise Refusal("not_running", f"Task {key.rank} of job {key.job} is not running.")
        words = parameters.getall("command", [])
        if not words or any("\0" in word for word in words):
            raise Refusal("bad_request", "command: give one for each word, with no NUL.")
        term = requests.field(parameters, "term", values.line)
        opening = Opening(
            key,
            tuple(words),
            requests.switch(parameters, "stdin"),
            requests.number(parameters, "rows", MAX_TERMINAL_SIDE) or 0,
            requests.number(parameters, "columns", MAX_TERMINAL_SIDE) or 0,
            {"TERM": term} if term else {},
            caller.name if requests.switch(parameters, "resumable") else None,
        )
        relay = _Relay(request, place.host, held=False)
        if not relay.is_websocket:
            # A plain GET tells the caller whether the WebSocket would be accepted.
            return web.json_response({"job": key.job, "rank": key.rank, "node": place.host})
        return await relay.run(lambda: services.sessions.open(place.node, opening))

    async def _attach(self, request: web.Request) -> web.StreamResponse:
        services = self._services()
        (place,) = await services.cluster.query(ATTEMPT, attempt_query(request))
        attaching = Attaching(place.report.key, requests.caller(request).name)
        relay = _Relay(request, place.host, held=True)
        if not relay.is_websocket:
            raise Refusal("bad_request", "This is a WebSocket, for a job that has a session.")
        return await relay.run(lambda: services.sessions.attach(place.node, attaching))

    async def _resume(self, request: web.Request) -> web.StreamResponse:
        services, token = self._services(), request.match_info["token"]
        user = requests.caller(request).name
        relay = _Relay(request, services.cluster.peers.name_of(node_of(token)), held=True)
        if not relay.is_websocket or not node_of(token):
            raise Refusal("bad_request", "This is a WebSocket, and takes a SESSION frame's token.")
        return await relay.run(lambda: services.sessions.resume(token, user))


class _Relay:
    """Joins a client's WebSocket to a stream to the task's host."""

    def __init__(self, request: web.Request, host: str, *, held: bool) -> None:
        self._request, self._host = request, host
        self._held = held
        """The command has a holder, so that it takes a hang-up to end it."""
        self._roaming = requests.switch(request.query, "roaming")
        """The client is behind sshd, which closes the connection when the link drops."""
        self._client = web.WebSocketResponse()
        self._heard_at = clock.now()
        self._said_goodbye = False
        self.is_websocket = self._client.can_prepare(request).ok

    async def run(self, connect: Callable[[], Awaitable[Stream]]) -> web.StreamResponse:
        if self._request.transport is None:
            raise ConnectionResetError
        with self._request.transport.get_extra_info("socket").dup() as connection:
            await self._client.prepare(self._request)
            try:
                stream = await connect()
            except Refusal:
                # In a frame, since a WebSocket client is not given the body of a failed handshake.
                await self._tell_loss(f"The task is on {self._host}, which is not answering.")
                return self._client
            try:
                with contextlib.suppress(ConnectionError):
                    await first_of(self._inwards(stream), self._outwards(stream), self._silence())
                has_gone = not self._roaming and _peer_has_closed(connection)
                if self._held and (self._said_goodbye or has_gone):
                    with contextlib.suppress(LinkError, TimeoutError):
                        async with asyncio.timeout(FROZEN_AFTER):
                            await stream.send(frames.HANG_UP)
                        stream.close()
            finally:
                # A close would queue behind input that is unread.
                stream.abort()
        return self._client

    async def _inwards(self, stream: Stream) -> None:
        while (message := await self._client.receive()).type in (WSMsgType.BINARY, WSMsgType.TEXT):
            self._heard_at = clock.now()
            if message.data == frames.HANG_UP:
                self._said_goodbye = True
                return
            if message.type is WSMsgType.BINARY:
                # What came before the stream's end is still to be passed outwards.
                with contextlib.suppress(LinkError):
                    await stream.send(message.data)
        self._said_goodbye = message.type is WSMsgType.CLOSE

    async def _silence(self) -> None:
        """sshd may keep a dead link for hours, and a holder's wait for its client begins after."""
        heard_at = None
        while not (self._roaming and self._held and heard_at == self._heard_at):
            heard_at = self._heard_at if self._held else None
            await asyncio.sleep(FROZEN_AFTER)

    async def _outwards(self, stream: Stream) -> None:
        try:
            while True:
                async with asyncio.timeout(FROZEN_AFTER):
                    frame = await stream.receive()
                if frame is None:
                    return
                self._held = self._held or frame[:1] == frames.SESSION
                await self._client.send_bytes(frame)
        except (LinkError, TimeoutError):
            stream.abort()
            await self._tell_loss(f"{self._host} stopped answering.")

    async def _tell_loss(self, sentence: str) -> None:
        with contextlib.suppress(ConnectionError):
            kind = frames.LOST if self._held else frames.ERROR
            await self._client.send_bytes(kind + sentence.encode())


def _peer_has_closed(connection: socket.socket) -> bool:
    """Tells a client that has gone from one that this agent dropped, as it does when it stops.

    aiohttp reports both alike. A second descriptor keeps the connection there to be asked.
    """
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))
