"""Listening on a port, and copying bytes between two connections."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from nodeagent.exec.racing import first_of
from nodeagent.ray.parts.context import PartFailure

CONNECT_WITHIN = 3.0
_CHUNK_BYTES = 256 * 1024

StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]
ConnectionHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
Connect = Callable[[], AbstractAsyncContextManager[StreamPair]]
"""Opens a connection to the present head, or raises OSError or EOFError."""
Tap = Callable[[bytes], None]


async def listen(handler: ConnectionHandler, host: str, port: int) -> asyncio.Server:
    try:
        return await asyncio.start_server(handler, host, port, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = "stop what listens there, such as a Ray that was started by hand"
            raise PartFailure("port_in_use", f"port {port} is in use; {remedy}") from None
        cause = os.strerror(error.errno) if error.errno else error
        raise PartFailure("cannot_listen", f"cannot listen on {host}:{port}: {cause}") from None


async def splice(one: StreamPair, other: StreamPair, tap: Tap | None = None) -> None:
    """Returns when either end has closed. `tap` sees what `one` sends."""
    for _, writer in (one, other):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    await first_of(copy(one[0], other[1], tap), copy(other[0], one[1]))


async def copy(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tap: Tap | None = None
) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        if tap:
            tap(chunk)
        writer.write(chunk)
        await writer.drain()
