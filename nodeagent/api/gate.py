"""What stands between a listening socket and aiohttp, so that no caller can exhaust the agent.

- A connection carries one request. aiohttp sees it only once its head is whole.
- Connections that have not sent a head are bounded in number and in time. The oldest makes room.
- Requests begin one to a turn of the loop, so heartbeats get their turns in between.
- Requests in progress are bounded. No user may take more than half, and root's half is extra.
- Memory that waits on callers, as half a body or an unread answer, has one budget. Beyond it, the
  connection that has gone longest without progress is closed.
"""

import asyncio
import contextlib
import json
import logging
import re
import socket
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
_ACCEPTS_PER_TURN = 16
_END_OF_HEAD = re.compile(rb"\n\r?\n")

RequestHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, most_requests: int
) -> AsyncIterator[None]:
    """Closes `listener` at the end."""
    gate = _Gate(listener, most_requests)
    app.middlewares.insert(0, gate.middleware)
    libraries = logging.Logger("aiohttp.server", logging.WARNING)
    libraries.addHandler(_Complaining(gate.complaints))
    runner = web.AppRunner(app, access_log=None, logger=libraries, auto_decompress=False)
    await runner.setup()
    assert runner.server is not None
    gate.open(runner.server)
    try:
        yield
    finally:
        gate.close()
        await runner.server.shutdown(SHUTDOWN_WITHIN)
        await runner.cleanup()


class _Complaining(logging.Handler):
    """aiohttp would log a traceback for each request that it cannot parse."""

    def __init__(self, complaints: ThrottledLog) -> None:
        super().__init__()
        self._complaints = complaints

    def emit(self, record: logging.LogRecord) -> None:
        cause = record.exc_info[1] if record.exc_info else record.getMessage()
        self._complaints.warn("dropped a bad HTTP request", cause=repr(cause)[:200])


class _Gate:
    def __init__(self, listener: socket.socket, most_requests: int) -> None:
        self.complaints = ThrottledLog()
        self.scratch = memoryview(bytearray(MAX_HEAD_BYTES))
        self._listener, self._most_requests = listener, most_requests
        self._loop = asyncio.get_running_loop()
        self._server: web.Server | None = None
        self._greeting: set[asyncio.Task[object]] = set()
        # Each of these is in order, oldest first.
        self._waiting: dict[_Caller, asyncio.TimerHandle] = {}
        self._ready: dict[_Caller, None] = {}
        self._holding: dict[_Caller, int] = {}
        self._held_bytes = 0
        self._admitted: set[_Caller] = set()
        self._requests_of: Counter[int | None] = Counter()
        self._admitting = False
        self._callers = Callers()

    def open(self, server: web.Server) -> None:
        self._server = server
        self._listener.setblocking(False)
        self._listener.listen(socket.SOMAXCONN)
        self._listen()

    def close(self) -> None:
        self._server = None
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self._callers.close()
        for caller in [*self._waiting, *self._admitted]:
            caller.transport.close()

    def _listen(self) -> None:
        if self._server is not None:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        # While requests queue for their turn, further callers wait in the kernel.
        for _ in range(_ACCEPTS_PER_TURN if len(self._ready) < _ACCEPTS_PER_TURN else 0):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Out of descriptors. The socket stays readable, and would spin the loop.
                self.complaints.warn("cannot accept HTTP connections", error=str(error))
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(1, self._listen)
                return
            greeting = self._loop.create_task(self._greet(connection))
            self._greeting.add(greeting)
            greeting.add_done_callback(self._greeting.discard)

    async def _greet(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: _Caller(self), connection)
        except OSError:
            connection.close()

    def arrived(self, caller: "_Caller") -> None:
        self._waiting[caller] = self._loop.call_later(HEAD_WITHIN, caller.transport.abort)
        if len(self._waiting) > MAX_WAITING:
            self.complaints.warn("closing idle HTTP connections", limit=MAX_WAITING)
            self._drop(next(iter(self._waiting)))

    def has_head(self, caller: "_Caller") -> None:
        self._ready[caller] = None
        if not self._admitting:
            self._admitting = True
            self._loop.call_soon(self._admit_one)

    def _admit_one(self) -> None:
        self._admitting = bool(self._ready)
        if not self._ready or self._server is None:
            return
        self._loop.call_soon(self._admit_one)
        caller = next(iter(self._ready))
        self.forget(caller)
        if not self._has_room_for(caller.uid):
            self.complaints.warn("refusing HTTP requests, as too many are open", uid=caller.uid)
            message = "This agent has too many requests open; end some, or ask another node."
            caller.refuse("429 Too Many Requests", "too_busy", message)
            return
        self._admitted.add(caller)
        self._requests_of[caller.uid] += 1
        caller.hand_to(self._server())

    def _has_room_for(self, uid: int | None) -> bool:
        others = len(self._admitted) - self._requests_of[0]
        within_share = self._requests_of[uid] < self._most_requests // 2
        return within_share and (uid == 0 or others < self._most_requests)

    def hold(self, caller: "_Caller", size: int) -> None:
        """Says that `caller` has made progress, and how much memory now waits on it."""
        self._held_bytes += size - self._holding.pop(caller, 0)
        if size:
            self._holding[caller] = size
        while self._held_bytes > MAX_HELD_BYTES and len(self._holding) > 1:
            self.complaints.warn("closing stalled HTTP connections", limit=MAX_HELD_BYTES)
            self._drop(next(iter(self._holding)))

    def _drop(self, caller: "_Caller") -> None:
        self.forget(caller)
        caller.transport.abort()

    def forget(self, caller: "_Caller") -> None:
        if timer := self._waiting.pop(caller, None):
            timer.cancel()
        self._ready.pop(caller, None)
        self._held_bytes -= self._holding.pop(caller, 0)
        if caller in self._admitted:
            self._admitted.remove(caller)
            self._requests_of[caller.uid] -= 1

    @web.middleware
    async def middleware(self, request: web.Request, handler: RequestHandler) -> web.StreamResponse:
        if request.transport is None:
            raise asyncio.CancelledError
        caller = cast(_Caller, request.transport.get_protocol())
        caller.begin(request)
        if caller.peer is not None:
            caller.identity = await self._callers.identify(caller.peer)
        response = await handler(request)
        response.force_close()
        return response


class _Caller(asyncio.BufferedProtocol):
    def __init__(self, gate: _Gate) -> None:
        self._gate = gate
        self._early = bytearray()
        self._head = b""
        self._body_bytes = 0
        self._handler: web.RequestHandler | None = None
        self._request: web.Request | None = None
        self._stalled = False
        self.identity: Owner | Refusal = Refusal("forbidden", "A caller here has no name.")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        connection = transport.get_extra_info("socket")
        self.peer = (
            SocketPeer(*credentials(connection)) if connection.family == socket.AF_UNIX else None
        )
        self.uid = self.peer.uid if self.peer else None
        self._gate.arrived(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._gate.scratch

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._gate.scratch[:nbytes])
        if self._request is not None:
            return self._feed(data)
        seen = max(len(self._early) - 2, 0)
        self._early += data
        if end := _END_OF_HEAD.search(self._early, seen, MAX_HEAD_BYTES):
            self._head, self._early = bytes(self._early[: end.end()]), self._early[end.end() :]
            self.transport.pause_reading()
            self._gate.has_head(self)
        elif len(self._early) >= MAX_HEAD_BYTES:
            message = f"A request's line and headers may be at most {MAX_HEAD_BYTES >> 10} KiB."
            self.refuse("431 Request Header Fields Too Large", "too_large", message)

    def refuse(self, status: str, code: str, message: str) -> None:
        body = json.dumps({"error": {"code": code, "message": message}})
        head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        self.transport.write(f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()

    def hand_to(self, handler: web.RequestHandler) -> None:
        self._handler = handler
        handler.connection_made(self.transport)
        handler.data_received(self._head)

    def begin(self, request: web.Request) -> None:
        self._request, self._head = request, b""
        early, self._early = bytes(self._early), bytearray()
        self.transport.resume_reading()
        self._feed(early)

    def _feed(self, data: bytes) -> None:
        assert self._handler is not None and self._request is not None
        if not data:
            return
        if not self._request.content.is_eof():
            self._body_bytes += len(data)
        elif self._request.headers.get("Upgrade", "").lower() != "websocket":
            return  # A further request, which would only queue.
        self._handler.data_received(data)
        self._account()

    def _account(self) -> None:
        assert self._request is not None
        size = 0 if self._request.content.is_eof() else min(self._body_bytes, MAX_BODY_BYTES)
        if self._stalled:
            size += self.transport.get_write_buffer_size() + _STREAM_BYTES
        self._gate.hold(self, size)

    def pause_writing(self) -> None:
        self._stall(True)

    def resume_writing(self) -> None:
        self._stall(False)

    def _stall(self, stalled: bool) -> None:
        self._stalled = stalled
        if self._handler is not None:
            self._handler.pause_writing() if stalled else self._handler.resume_writing()
        if self._request is not None:
            self._account()

    def connection_lost(self, error: Exception | None) -> None:
        self._gate.forget(self)
        handler, self._handler, self._request = self._handler, None, None
        if handler is not None:
            handler.connection_lost(error)
