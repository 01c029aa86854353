"""Finding where each message of HTTP/1 ends, while its bytes are passed on as they came."""

import asyncio
import re

from nodeagent.forwarding.http_messages import MAX_HEAD_BYTES, HeadTooLong, MalformedHttp, Unsized
from nodeagent.forwarding.streams import CHUNK_BYTES, Tap

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(;[^\r\n]*)?\r\n")


class HttpReader:
    """Its methods raise OSError or EOFError. `tap` sees what is read."""

    def __init__(self, reader: asyncio.StreamReader, tap: Tap) -> None:
        self._reader, self._tap = reader, tap
        self.pending = bytearray()
        """What is read and not yet taken."""
        self._outgoing = bytearray()

    async def more(self) -> bool:
        """False at the end."""
        self._tap(data := await self._reader.read(CHUNK_BYTES))
        self.pending += data
        return bool(data)

    async def fill(self, size: int) -> None:
        while len(self.pending) < size:
            if not await self.more():
                raise EOFError

    def take(self, size: int | None = None) -> bytes:
        taken = bytes(self.pending[:size])
        del self.pending[:size]
        return taken

    async def readuntil(self, separator: bytes, sink: asyncio.StreamWriter | None = None) -> bytes:
        """As a StreamReader's. What is due to `sink` is sent before any wait."""
        searched = 0
        while (at := self.pending.find(separator, searched, MAX_HEAD_BYTES)) < 0:
            if len(self.pending) >= MAX_HEAD_BYTES:
                raise HeadTooLong
            searched = max(0, len(self.pending) - len(separator))
            if not await (self._flush_and_read(sink) if sink else self.more()):
                raise EOFError
        return self.take(at + len(separator))

    async def pass_on(self, head: bytes, length: int | Unsized, sink: asyncio.StreamWriter) -> None:
        """A head and the body that comes next. Nothing that is here waits for what is to come."""
        self._outgoing = bytearray(head)
        if isinstance(length, int):
            await self._pass_bytes(length, sink)
        elif length is Unsized.CHUNKED:
            await self._pass_chunks(sink)
        else:
            while self.pending or await self._flush_and_read(sink):
                self._outgoing += self.take()
        await self._flush(sink)

    async def _pass_chunks(self, sink: asyncio.StreamWriter) -> None:
        while True:
            if not (size := _CHUNK_SIZE.fullmatch(await self._pass_line(sink))):
                raise MalformedHttp("a chunk has no size")
            if not int(size[1], 16):
                break
            await self._pass_bytes(int(size[1], 16), sink)
            if await self._pass_line(sink) != b"\r\n":
                raise MalformedHttp("a chunk is longer than its size")
        while (await self._pass_line(sink)).strip(b"\r\n"):
            pass  # A trailer.

    async def _pass_line(self, sink: asyncio.StreamWriter) -> bytes:
        line = await self.readuntil(b"\n", sink)
        self._outgoing += line
        return line

    async def _pass_bytes(self, size: int, sink: asyncio.StreamWriter) -> None:
        while size:
            if not (self.pending or await self._flush_and_read(sink)):
                raise EOFError
            piece = self.take(size)
            self._outgoing += piece
            size -= len(piece)

    async def _flush_and_read(self, sink: asyncio.StreamWriter) -> bool:
        await self._flush(sink)
        return await self.more()

    async def _flush(self, sink: asyncio.StreamWriter) -> None:
        if self._outgoing:
            outgoing, self._outgoing = self._outgoing, bytearray()
            sink.write(outgoing)
            await sink.drain()
