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
from nodeagent.expose.proxy.upstream import Traffic, Upstream
from nodeagent.forwarding.http_messages import MAX_HEAD_BYTES
from nodeagent.forwarding.http_reader import HttpReader
from nodeagent.forwarding.streams import CHUNK_BYTES

CALLER_SPEAKS_WITHIN = 0.1
COPY_GREETS_WITHIN = 15.0
_REQUEST_LINE_WITHIN = 0.5
_REQUEST_LINE = re.compile(rb"(\r?\n)*[A-Z-]+ [^\x00- ]+ HTTP/1\.[01]\r?\n")
_START_OF_ONE = re.compile(rb"[A-Z-]+( [^\x00- ]*( [HTP/1.0]{0,8}\r?)?)?")


async def serve_caller(router: Router, caller: AcceptedConnection) -> None:
    asked = HttpReader(caller.reader, caller.note_activity)
    with contextlib.ExitStack() as closing:
        with router.idling(caller):
            upstream = await _await_first_word(router, caller, asked, closing)
            is_http = await _is_http(asked)
        if is_http:
            return await serve_requests(router, caller, asked)
        if asked.pending and (upstream := await router.connect(caller, Traffic.STREAM)):
            closing.callback(upstream.close)
        if upstream:
            await upstream.splice(caller, asked.take())


async def _await_first_word(
    router: Router, caller: AcceptedConnection, asked: HttpReader, closing: contextlib.ExitStack
) -> Upstream | None:
    """Gives the copy if that speaks first, as in MySQL or SMTP, and has passed its greeting on.

    A caller that speaks first after all gets a new connection, and so is not tied to that copy.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if router.speaks_http else CALLER_SPEAKS_WITHIN):
            await asked.more()
            return None
    greeted: list[tuple[Upstream, bytes]] = []

    async def hear_a_copy() -> None:
        async with router.greetings:
            if not router.speaks_http:
                if (upstream := await router.connect(caller, Traffic.STREAM)) is None:
                    raise EOFError
                closing.callback(upstream.close)
                if greeting := await _greeting_of(upstream):
                    return greeted.append((upstream, greeting))
                closing.close()
        await for_ever()

    await first_of(asked.more(), hear_a_copy())
    if asked.pending or not greeted:
        closing.close()
        return None
    ((upstream, greeting),) = greeted
    caller.writer.write(greeting)
    return upstream


async def _greeting_of(upstream: Upstream) -> bytes | None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(COPY_GREETS_WITHIN):
            said = await upstream.reader.read(CHUNK_BYTES)
            # Some servers of HTTP say 408 to a connection that asks nothing.
            return None if said.startswith(b"HTTP/1.") else said
    return None


async def _is_http(asked: HttpReader) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_REQUEST_LINE_WITHIN):
            while len(asked.pending) < MAX_HEAD_BYTES and _START_OF_ONE.fullmatch(asked.pending):
                if not await asked.more():
                    break
    return _REQUEST_LINE.match(asked.pending) is not None
