"""Connecting to a server whose last words must not be lost.

One that refuses an upload answers and closes, which resets the connection. asyncio then raises
at the next read, and drops what it and the kernel have received.
"""

import asyncio
import contextlib
import os

from nodeagent.forwarding.streams import CHUNK_BYTES, StreamPair


async def dial(ip: str, port: int) -> StreamPair:
    """As `asyncio.open_connection`, but `read` raises only after all that arrived."""
    loop, reader = asyncio.get_running_loop(), _LateFailingReader()
    transport, protocol = await loop.create_connection(
        lambda: asyncio.StreamReaderProtocol(reader), ip, port
    )
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


class _LateFailingReader(asyncio.StreamReader):
    _failure: Exception | None = None
    _has_ended = False

    def set_transport(self, transport: asyncio.BaseTransport) -> None:
        super().set_transport(transport)
        self._socket = transport.get_extra_info("socket")

    def feed_eof(self) -> None:
        self._has_ended = True
        super().feed_eof()

    def set_exception(self, exc: Exception) -> None:
        """A transport calls this before it closes its socket."""
        if self._has_ended:
            return
        with contextlib.suppress(OSError):
            while data := os.read(self._socket.fileno(), CHUNK_BYTES):
                self.feed_data(data)
        self._failure = exc
        self.feed_eof()

    async def read(self, n: int = -1) -> bytes:
        if not (data := await super().read(n)) and self._failure:
            raise self._failure
        return data
