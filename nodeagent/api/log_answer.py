"""A log as the API sends it: in frames, or as plain bytes with its gaps marked."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from functools import partial

from aiohttp import web

from nodeagent import frames
from nodeagent.api.streaming import cut_short
from nodeagent.daemon.logs import Chunk, Item, Missing
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.timestamps import Stamper, rfc3339

Parts = AsyncGenerator[bytes, None]


async def framed_parts(log: AsyncGenerator[Item, None], timestamps: bool) -> Parts:
    async with contextlib.aclosing(log):
        async for item in log:
            if not isinstance(item, Chunk):
                remark = item.why if isinstance(item, Missing) else item
                yield _frame(frames.REMARK, 0, remark.encode())
            elif timestamps and item.data:
                yield await log_times.working_on(item.times, partial(_timed_frames, item))
            else:
                yield _frame(frames.STDOUT, item.offset, item.data)
    yield _frame(frames.END, 0, b"")


async def plain_parts(
    log: AsyncGenerator[Item, None], timestamps: bool, position: int | None
) -> Parts:
    """For a reader who sees no offsets. With no `position`, the log begins at its first chunk."""
    stamper = Stamper()
    async with contextlib.aclosing(log):
        async for item in log:
            if isinstance(item, Missing):
                yield frames.gap_line(f"output is missing here: {item.why}")
                position, stamper.mid_line = None, False
            elif isinstance(item, Chunk):
                if position is not None and item.offset > position:
                    yield frames.gap_line(f"output is missing here: {item.offset - position} bytes")
                    stamper.mid_line = False
                position = item.offset + len(item.data)
                if timestamps:
                    yield await log_times.working_on(item.times, partial(_stamped, item, stamper))
                else:
                    yield item.data
    yield b""


async def copy_log(
    parts: Parts, request: web.Request, response: web.StreamResponse, framed: bool
) -> None:
    async with contextlib.aclosing(parts):
        try:
            async for part in parts:
                await response.prepare(request)
                if part:
                    await response.write(part)
        except Refusal as refusal:
            if not response.prepared:
                raise
            if framed:
                await response.write(_frame(frames.ERROR, 0, refusal.message.encode()))
            else:
                cut_short(request)
        except ConnectionError:
            return


def _frame(kind: bytes, offset: int, body: bytes) -> bytes:
    return frames.LOG_HEADER.pack(kind, offset, len(body)) + body


def _timed_frames(chunk: Chunk) -> bytes:
    return b"".join(
        _frame(frames.TIME, offset, timestamp) + _frame(frames.STDOUT, offset, data)
        for offset, data, timestamp in _timed(chunk)
    )


def _stamped(chunk: Chunk, stamper: Stamper) -> bytes:
    return b"".join(stamper.stamp(data, timestamp) for _, data, timestamp in _timed(chunk))


def _timed(chunk: Chunk) -> Iterator[tuple[int, bytes, bytes]]:
    for offset, data, moment in log_times.split(chunk.offset, chunk.data, chunk.times):
        yield offset, data, b"" if moment is None else rfc3339(moment)
