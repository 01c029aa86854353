"""Copying bytes between two connections."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from nodeagent.exec.racing import first_of

CONNECT_WITHIN = 3.0
CHUNK_BYTES = 256 * 1024

StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]
ConnectionHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
Connect = Callable[[], AbstractAsyncContextManager[StreamPair]]
"""Opens a connection to where the port leads now, or raises OSError or EOFError."""
Tap = Callable[[bytes], None]


async def splice(one: StreamPair, other: StreamPair, tap: Tap | None = None) -> None:
    """Returns when either end has closed. `tap` sees what `one` sends."""
    for _, writer in (one, other):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    await first_of(copy(one[0], other[1], tap), copy(other[0], one[1]))


async def splice_to_the_end(
    caller: StreamPair, server: StreamPair, asked: Tap, answered: Tap
) -> None:
    """Either end may finish sending and go on receiving. Raises OSError if the answer is cut."""

    async def one_way(source: StreamPair, sink: StreamPair, tap: Tap) -> None:
        await copy(source[0], sink[1], tap)
        sink[1].write_eof()

    async def ask() -> None:
        try:
            await one_way(caller, server, asked)
        except OSError:
            # A server that takes no more may yet have answered.
            if caller[1].is_closing():
                raise

    ways = (asyncio.create_task(ask()), asyncio.create_task(one_way(server, caller, answered)))
    try:
        await asyncio.gather(*ways)
    finally:
        for way in ways:
            way.cancel()


async def copy(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tap: Tap | None = None
) -> None:
    while chunk := await reader.read(CHUNK_BYTES):
        if tap:
            tap(chunk)
        writer.write(chunk)
        await writer.drain()
