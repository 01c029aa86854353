"""Routes that take an upload, whole or as its difference from an earlier one of the same user."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from nodeagent import frames, values
from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.upload_folder import CHUNK_BYTES
from nodeagent.errors import Refusal
from nodeagent.jobfile.outline import HASH_BYTES, MAX_HASHES_ASKED, SAMPLE_SIZE, ContentSummary
from nodeagent.model.permissions import ANYONE

KEEP_ALIVE_EVERY = 5.0
_BASE_PATH = "/v1/uploads/{base}"
_Handler = Callable[[web.Request], Awaitable[web.Response]]


class UploadRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/uploads", ANYONE, self._kept_alive(self._whole)),
            Route("POST", "/v1/uploads/search", ANYONE, self._kept_alive(self._search)),
            Route("POST", _BASE_PATH + "/offsets", ANYONE, self._kept_alive(self._offsets)),
            Route("POST", _BASE_PATH + "/delta", ANYONE, self._kept_alive(self._delta)),
        ]

    async def _whole(self, request: web.Request) -> web.Response:
        chunks = request.content.iter_chunked(CHUNK_BYTES)
        digest = await self._services().uploads.store(chunks, requests.caller(request).name)
        return web.json_response({"upload": digest}, status=201)

    async def _search(self, request: web.Request) -> web.Response:
        body = await requests.body(request, "content", "sample")
        content = _content_in(requests.field(body, "content", values.line))
        summary = ContentSummary(content, requests.field(body, "sample", _sample) or ())
        found = await self._services().uploads.find(summary, requests.caller(request))
        shape: dict[str, str | None] = {"upload": None, "base": None}
        if found:
            shape["upload" if found.is_same else "base"] = found.digest
        return web.json_response(shape)

    async def _offsets(self, request: web.Request) -> web.Response:
        data = await requests.raw_body(request)
        if len(data) % HASH_BYTES or len(data) > MAX_HASHES_ASKED * HASH_BYTES:
            wanted = f"at most {MAX_HASHES_ASKED} hashes of {HASH_BYTES} bytes each"
            raise Refusal("bad_request", f"The body must be {wanted}.")
        hashes = [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]
        base, caller = request.match_info["base"], requests.caller(request)
        offsets = await self._services().uploads.offsets(base, hashes, caller)
        return web.json_response({"offsets": offsets})

    async def _delta(self, request: web.Request) -> web.Response:
        base, content = request.match_info["base"], _content_in(request.query.get("content"))
        chunks, caller = request.content.iter_chunked(CHUNK_BYTES), requests.caller(request)
        digest = await self._services().uploads.store_delta(base, chunks, content, caller)
        return web.json_response({"upload": digest}, status=201)

    def _kept_alive(self, handler: _Handler) -> _Handler:
        """A caller has long sent its last byte when that has passed SSH's buffers and a slow link.

        So while there is progress, one that asks is sent interim answers, which hold off its
        timeout. They are `100 Continue`, since Python's client skips no other.
        """

        async def keep_alive(request: web.Request) -> None:
            before = None
            while transport := request.transport:
                progress = request.content.total_bytes, self._services().uploads.steps
                if before not in (None, progress) and not transport.get_write_buffer_size():
                    transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                before = progress
                await asyncio.sleep(KEEP_ALIVE_EVERY)

        async def handle(request: web.Request) -> web.Response:
            if frames.KEEP_ALIVE_HEADER not in request.headers:
                return await handler(request)
            keeping = asyncio.ensure_future(keep_alive(request))
            try:
                return await handler(request)
            finally:
                keeping.cancel()
                await asyncio.gather(keeping, return_exceptions=True)

        return handle


def _content_in(text: str | None) -> str:
    if not text or not re.fullmatch(r"[0-9a-f]{64}", text):
        raise Refusal("bad_request", "content: must be the SHA-256 of the tar archive, in hex.")
    return text


def _sample(value: object) -> tuple[str, ...]:
    """It may be kept in a record, which no share bounds."""
    sample = tuple(map(values.line, values.as_list(value)[:SAMPLE_SIZE]))
    if not all(re.fullmatch(r"[0-9a-f]{12}", each) for each in sample):
        raise Refusal("bad_request", "sample: must be a list of hashes, of 12 hex digits each.")
    return sample
