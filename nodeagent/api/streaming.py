"""Answers that are too large to hold in memory."""

import contextlib
from collections.abc import AsyncGenerator

from aiohttp import web

from nodeagent import frames
from nodeagent.errors import Refusal

Parts = AsyncGenerator[bytes, None]


def frame(kind: bytes, body: bytes = b"", offset: int = 0) -> bytes:
    return frames.LOG_HEADER.pack(kind, offset, len(body)) + body


async def send_parts(
    request: web.Request, response: web.StreamResponse, parts: Parts, framed: bool = False
) -> None:
    """A refusal before the first part is an error like any other. A later one ends the answer."""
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
                await response.write(frame(frames.ERROR, refusal.message.encode()))
            else:
                _cut_short(request)
        except ConnectionError:
            _cut_short(request)


async def streamed(
    request: web.Request, parts: Parts, headers: dict[str, str]
) -> web.StreamResponse:
    """Nothing is sent before the second part, so that a refusal until then is a plain error."""
    async with contextlib.aclosing(parts):
        first, second = await anext(parts), await anext(parts, None)
        if second is None:
            return web.Response(body=first, headers=headers)
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            await response.write(first)
            await response.write(second)
            await send_parts(request, response, parts)
        return response


def _cut_short(request: web.Request) -> None:
    """Ends an answer that has begun, so that a part is not taken for the whole."""
    if request.transport is not None:
        request.transport.close()
