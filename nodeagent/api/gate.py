"""aiohttp's server, with the limits that it lacks, so that no caller can exhaust the agent.

- Connections that wait for a request are bounded in number and in time. The oldest makes room.
- A request's head is bounded, and one that is sent early is not parsed before its turn.
- Requests begin in separate turns of the loop, so heartbeats get their turns in between.
- Requests in progress are bounded. No user may take more than half, and root's half is extra.
- Memory that waits on callers, as half a body or an unread answer, has one budget. Beyond it, the
  connection that has gone longest without progress is closed.

A middleware alone cannot do this: it never sees an idle connection, half a head, a queue of
pipelined requests or an answer that nobody reads.
"""

import asyncio
import contextlib
import json
import logging
import re
import socket
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

from aiohttp import web

from nodeagent.api.callers import Callers, SocketPeer
from nodeagent.api.requests import MAX_BODY_BYTES, credentials
from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.net.throttled_log import ThrottledLog

MAX_WAITING = 1024
MAX_HEAD_BYTES = 16 * 1024
HEAD_WITHIN = 30.0
MAX_HELD_BYTES = 64 * 2**20
# Streams of logs never end by themselves, so they are cut. nodeagentctl picks them up again.
SHUTDOWN_WITHIN = 0.2

# What may be on its way through the buffers behind an answer that is a stream.
_STREAM_BYTES = 2**20
_END_OF_HEAD = re.compile(rb"\n\r?\n")

RequestHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, max_requests: int
) -> AsyncIterator[None]:
    """Closes `listener` at the end."""
    gate = _Gate(max_requests)
    app.middlewares.insert(0, gate.middleware)
    app.on_response_prepare.append(_notice_websocket)
    logger = _BadRequestLog(gate.warnings)
    runner = web.AppRunner(app, access_log=None, logger=logger, auto_decompress=False)
    await runner.setup()
    assert runner.server is not None
    listener.setblocking(False)
    listener.listen(socket.SOMAXCONN)
    accepting = asyncio.create_task(gate.accept(listener, runner.server))
    try:
        yield
    finally:
        asyncio.get_running_loop().remove_reader(listener)
        accepting.cancel()
        listener.close()
        gate.close()
        await runner.server.shutdown(SHUTDOWN_WITHIN)
        await runner.cleanup()


class _BadRequestLog(logging.Logger):
    """aiohttp would log a traceback for each request that it cannot parse."""

    def __init__(self, warnings: ThrottledLog) -> None:
        super().__init__("aiohttp.server", logging.WARNING)
        self._warnings = warnings

    def handle(self, record: logging.LogRecord) -> None:
        cause = record.exc_info[1] if record.exc_info else record.getMessage()
        self._warnings.warn("dropped a bad HTTP request", cause=repr(cause)[:200])


class _Gate:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._loop = asyncio.get_running_loop()
        self.warnings = ThrottledLog()
        self.read_buffer = memoryview(bytearray(MAX_HEAD_BYTES))
        # Both are in order, oldest first.
        self._waiting: dict[_Connection, asyncio.TimerHandle] = {}
        self._holding: dict[_Connection, int] = {}
        self._held_bytes = 0
        self._admitted: set[_Connection] = set()
        self._requests_of: Counter[int | None] = Counter()
        self._turn = asyncio.Lock()
        self._callers = Callers()

    async def accept(self, listener: socket.socket, server: web.Server) -> None:
        """One at a time, so that a crowd waits in the kernel."""
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(listener)
                await self._loop.connect_accepted_socket(
                    lambda: _Connection(self, server()), accepted
                )
            except OSError as error:
                # Out of descriptors. The socket stays readable, and would spin the loop.
                self.warnings.warn("cannot accept HTTP connections", error=str(error))
                await asyncio.sleep(1)

    def close(self) -> None:
        self._callers.close()
        for connection in [*self._waiting, *self._admitted]:
            connection.transport.close()

    def await_request(self, connection: "_Connection") -> None:
        self._release(connection)
        self._waiting[connection] = self._loop.call_later(HEAD_WITHIN, connection.transport.close)
        if len(self._waiting) > MAX_WAITING:
            self.warnings.warn("closing idle HTTP connections", limit=MAX_WAITING)
            self._drop(next(iter(self._waiting)))

    @web.middleware
    async def middleware(self, request: web.Request, handler: RequestHandler) -> web.StreamResponse:
        connection = _connection_of(request)
        if not self._admit(connection):
            raise asyncio.CancelledError
        async with self._turn:
            await asyncio.sleep(0)
        if connection.peer is not None:
            connection.identity = await self._callers.identify(connection.peer)
        return await _connection_of(request).serve(request, handler)

    def _admit(self, connection: "_Connection") -> bool:
        uid, others = connection.uid, len(self._admitted) - self._requests_of[0]
        within_share = self._requests_of[uid] < self._max_requests // 2
        if not (within_share and (uid == 0 or others < self._max_requests)):
            self.warnings.warn("refusing HTTP requests, as too many are open", uid=uid)
            message = "This agent has too many requests open; end some, or ask another node."
            connection.refuse("429 Too Many Requests", "too_busy", message)
            return False
        self._release(connection)
        self._admitted.add(connection)
        self._requests_of[uid] += 1
        return True

    def hold(self, connection: "_Connection", size: int) -> None:
        """Says that `connection` has made progress, and how much memory now waits on it."""
        self._held_bytes += size - self._holding.pop(connection, 0)
        if size:
            self._holding[connection] = size
        while self._held_bytes > MAX_HELD_BYTES and len(self._holding) > 1:
            self.warnings.warn("closing stalled HTTP connections", limit=MAX_HELD_BYTES)
            self._drop(next(iter(self._holding)))

    def forget(self, connection: "_Connection") -> None:
        self._release(connection)
        self._held_bytes -= self._holding.pop(connection, 0)

    def _drop(self, connection: "_Connection") -> None:
        self.forget(connection)
        connection.transport.abort()

    def _release(self, connection: "_Connection") -> None:
        """Gives up its place among those that wait, or those that are served."""
        if timer := self._waiting.pop(connection, None):
            timer.cancel()
        if connection in self._admitted:
            self._admitted.remove(connection)
            self._requests_of[connection.uid] -= 1


class _Connection(asyncio.BufferedProtocol):
    """Stands before aiohttp's protocol, and passes it one request at a time."""

    def __init__(self, gate: _Gate, http: web.RequestHandler) -> None:
        self.identity: Owner | Refusal = Refusal("forbidden", "A caller here has no name.")
        self.is_websocket = False
        self._gate, self._http = gate, http
        self._unparsed = bytearray()
        self._expects_head = True
        self._request: web.Request | None = None
        self._body_received = self._body_left = 0
        self._stalled = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        accepted = transport.get_extra_info("socket")
        self.peer = (
            SocketPeer(*credentials(accepted)) if accepted.family == socket.AF_UNIX else None
        )
        self.uid = self.peer.uid if self.peer else None
        self._http.connection_made(transport)
        self._gate.await_request(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._gate.forget(self)
        self._request = None
        self._http.connection_lost(error)

    async def serve(self, request: web.Request, handler: RequestHandler) -> web.StreamResponse:
        # Only aiohttp finds where these end, so no request may follow them.
        is_last = "Transfer-Encoding" in request.headers or "Upgrade" in request.headers
        self._request, self._body_received = request, 0
        self._body_left = sys.maxsize if is_last else request.content_length or 0
        self.resume()
        response = await handler(request)
        if self._body_left or not request.content.is_eof():
            response.force_close()
        elif task := asyncio.current_task():
            request.content.read_nowait()  # An unread body would jam aiohttp's flow control.
            # aiohttp writes the answer in this same task.
            task.add_done_callback(lambda _: self._answered(response))
        return response

    def _answered(self, response: web.StreamResponse) -> None:
        if response.keep_alive and not self.transport.is_closing():
            self._request, self._expects_head = None, True
            self._gate.await_request(self)
            self.resume()

    def refuse(self, status: str, code: str, message: str) -> None:
        body = json.dumps({"error": {"code": code, "message": message}})
        head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        self.transport.write(f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._gate.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._unparsed += self._gate.read_buffer[:nbytes]
        self._pass_on()

    def resume(self) -> None:
        self.transport.resume_reading()
        self._pass_on()

    def _pass_on(self) -> None:
        if self._expects_head:
            if end := _END_OF_HEAD.search(self._unparsed, 0, MAX_HEAD_BYTES):
                self._expects_head = False
                self._feed(end.end())
            elif len(self._unparsed) >= MAX_HEAD_BYTES:
                message = f"A request's line and headers may be at most {MAX_HEAD_BYTES >> 10} KiB."
                self.refuse("431 Request Header Fields Too Large", "too_large", message)
        elif self._expects_body() or self.is_websocket:
            size = min(self._body_left, len(self._unparsed))
            self._body_left -= size
            self._body_received += size
            self._feed(size)
            self._account()
        if len(self._unparsed) >= MAX_HEAD_BYTES:
            self.transport.pause_reading()

    def _expects_body(self) -> bool:
        return self._request is not None and not self._request.content.is_eof()

    def _feed(self, size: int) -> None:
        data, self._unparsed = bytes(self._unparsed[:size]), self._unparsed[size:]
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._stalled = True
        self._account()

    def resume_writing(self) -> None:
        self._http.resume_writing()
        self._stalled = False
        self._account()

    def _account(self) -> None:
        size = min(self._body_received, MAX_BODY_BYTES) if self._expects_body() else 0
        if self._stalled:
            size += self.transport.get_write_buffer_size() + _STREAM_BYTES
        self._gate.hold(self, size)


def _connection_of(request: web.Request) -> _Connection:
    """Ends the request if its caller has gone."""
    if request.transport is None or request.transport.is_closing():
        raise asyncio.CancelledError
    return cast(_Connection, request.transport.get_protocol())


async def _notice_websocket(request: web.Request, response: web.StreamResponse) -> None:
    if isinstance(response, web.WebSocketResponse):
        connection = _connection_of(request)
        connection.is_websocket = True
        connection.resume()
