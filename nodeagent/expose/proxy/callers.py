"""A caller's connection. HTTP/1 is routed request by request, and anything else as a whole.

So a connection that is kept alive is tied to no copy, and no update has to close it.
"""

import asyncio
import contextlib
import re

from nodeagent.exec.racing import first_of, for_ever
from nodeagent.expose.proxy.connections import AcceptedConnection
from nodeagent.expose.proxy.http_exchange import serve_requests
from nodeagent.expose.proxy.routing import Router
from nodeagent.expose.proxy.upstream import Traffic
from nodeagent.forwarding.http_reader import MAX_HEAD_BYTES, HttpReader
from nodeagent.forwarding.streams import CHUNK_BYTES

CALLER_SPEAKS_WITHIN = 0.1
COPY_GREETS_WITHIN = 15.0
_REQUEST_LINE_WITHIN = 0.5
_REQUEST_LINE = re.compile(rb"[A-Z-]+ [^\x00- ]+ HTTP/1\.[01]\r?\n")
_START_OF_ONE = re.compile(rb"[A-Z-]+( [^\x00- ]*( [HTP/1.0]{0,8}\r?)?)?")


async def serve_caller(router: Router, caller: AcceptedConnection) -> None:
    asked = HttpReader(caller.reader, caller.note_activity)
    with router.idling(caller):
        if await _is_greeted(router, caller, asked) or not asked.pending:
            return
        is_http = await _is_http(asked)
    if is_http:
        await serve_requests(router, caller, asked)
    elif upstream := await router.connect(caller, Traffic.STREAM):
        with contextlib.closing(upstream):
            await upstream.splice(caller, asked.take())


async def _is_greeted(router: Router, caller: AcceptedConnection, asked: HttpReader) -> bool:
    """Waits for the first word. If that is a copy's, as in MySQL or SMTP, it serves the caller.

    A caller that speaks first after all gets a new connection, and so is not tied to that copy.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if router.speaks_http else CALLER_SPEAKS_WITHIN):
            await asked.more()
            return False
    with contextlib.ExitStack() as closing:
        greetings = []

        async def hear_a_copy() -> None:
            if (upstream := await router.connect(caller, Traffic.STREAM)) is None:
                raise EOFError
            closing.callback(upstream.close)
            with contextlib.suppress(OSError):
                async with asyncio.timeout(COPY_GREETS_WITHIN):
                    if greeting := await upstream.reader.read(CHUNK_BYTES):
                        return greetings.append((upstream, greeting))
            closing.close()
            await for_ever()

        await first_of(asked.more(), hear_a_copy())
        if asked.pending or not greetings:
            return False
        ((upstream, greeting),) = greetings
        # Some servers of HTTP say 408 to a connection that asks nothing.
        if greeting.startswith(b"HTTP/1."):
            closing.close()
            await asked.more()
            return False
        router.idle.discard(caller)
        caller.writer.write(greeting)
        await upstream.splice(caller)
        return True


async def _is_http(asked: HttpReader) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_REQUEST_LINE_WITHIN):
            while len(asked.pending) < MAX_HEAD_BYTES and _START_OF_ONE.fullmatch(asked.pending):
                if not await asked.more():
                    break
    return _REQUEST_LINE.match(asked.pending) is not None
