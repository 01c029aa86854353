"""Carries a connection to Ray's dashboard, and holds those of its Jobs API through a takeover.

- A request is sent again until a head answers it. Each goes with the caller's own headers, so it
  is Ray that checks the token.
- A submission gets its id here, so that Ray refuses a second copy.
- A followed log is asked for again from its start, and the caller gets only what is new.
- Any other connection is copied as it is, and ends with the head.
"""

import asyncio
import contextlib
import json
import math
import re
import secrets
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

from nodeagent import clock
from nodeagent.exec.racing import first_of
from nodeagent.forwarding.http_messages import (
    HttpMessage,
    Opcode,
    read_frame,
    read_head,
    server_frame,
)
from nodeagent.forwarding.streams import Connect, StreamPair, copy, splice
from nodeagent.ray.parts.log_position import LogPosition

HOLD_FOR = 120.0
"""A log that is already being followed is held for as long as it takes."""
ASK_AGAIN_AFTER = 0.25
_ASKS_WITHIN = 60.0
_CLOSES_WITHIN = 2.0
_ANSWERS_WITHIN = 30.0
"""At least, however little is left of the hold."""
_HELD_BODIES = asyncio.Semaphore(64)
_TRIES = 3
_MESSAGE_BYTES, _CONTROL_FRAME_BYTES = 16 * 2**20, 125
_NORMAL_CLOSURE = (1000).to_bytes(2)
_HELD = re.compile(rb"(GET|POST|PUT|DELETE) /api/(version|jobs|packages)([/?]\S*)? HTTP/1\.1")
_SUBMIT = re.compile(rb"POST /api/jobs/(\?\S*)? ")
_TAIL = re.compile(rb"GET /api/jobs/([^/ ]+)/logs/tail[? ]")
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


async def carry_to_dashboard(caller: StreamPair, connect: Connect) -> None:
    """Raises OSError or EOFError."""
    async with asyncio.timeout(_ASKS_WITHIN):
        request = await read_head(caller[0])
    await carry_request(caller, request, connect)


async def carry_request(caller: StreamPair, request: HttpMessage, connect: Connect) -> None:
    """For a caller whose request has been read up to its body. Raises OSError or EOFError."""
    if _HELD.fullmatch(request.first_line) and request.held_length is not None:
        # Ray has yet to check the token, so anyone can make these wait.
        async with _HELD_BODIES if request.held_length else contextlib.nullcontext():
            async with asyncio.timeout(_ASKS_WITHIN):
                request = await request.with_body_from(caller[0])
            await _HeldRequest(caller, connect, request).answer()
        return
    async with connect() as head:
        head[1].write(request.encoded())
        await splice(caller, head)


@dataclass(frozen=True, slots=True)
class _Answer:
    reply: HttpMessage
    rest: asyncio.StreamReader | None = None
    """A websocket's frames, or a body that is not held."""
    repeated: bool = False
    """An earlier head may have acted on the request."""


class _HeldRequest:
    def __init__(self, caller: StreamPair, connect: Connect, request: HttpMessage) -> None:
        self._reader, self._writer = caller
        self._connect = connect
        # What is compressed could not be read here.
        self._request = request.without(b"accept-encoding", b"sec-websocket-extensions")
        self._closing = False

    async def answer(self) -> None:
        request = self._request
        if (tail := _TAIL.match(request.first_line)) and request.values(b"sec-websocket-key"):
            await first_of(self._follow_log(tail[1]), self._answer_control_frames())
            return
        request = request.with_header(b"connection", b"close")
        answering = self._submit if _SUBMIT.match(request.first_line) else self._relay
        await first_of(answering(request), self._until_caller_leaves())

    async def _until_caller_leaves(self) -> None:
        while await self._reader.read(4096):
            pass

    async def _relay(self, request: HttpMessage) -> None:
        async with self._asking(request, HOLD_FOR) as answer:
            await self._deliver(answer)

    async def _submit(self, request: HttpMessage) -> None:
        if not (job := _object_in(request.body)):
            return await self._relay(request)
        given = job.get("submission_id") or job.get("job_id")
        name, is_new = str(given or f"raysubmit_{secrets.token_hex(8)}"), not given
        if is_new:
            request = request.having(json.dumps(job | {"submission_id": name}).encode())
        # It may take many times the memory of its text.
        del job, given
        if not is_new:
            quoted = urllib.parse.quote(name, safe="", errors="replace").encode()
            async with self._asking(self._status_request(quoted), HOLD_FOR) as before:
                if before.reply.status == HTTPStatus.SERVICE_UNAVAILABLE:
                    return await self._deliver(before)
                is_new = before.reply.status == HTTPStatus.NOT_FOUND
        async with self._asking(request, HOLD_FOR) as answer:
            if is_new and answer.repeated and b"already exists" in answer.reply.body:
                body = json.dumps({"job_id": name, "submission_id": name}).encode()
                answer = _Answer(HttpMessage.reply(HTTPStatus.OK, b"application/json", body))
            await self._deliver(answer)

    async def _follow_log(self, job: bytes) -> None:
        position, is_open, cut_after_the_end = LogPosition(), False, 0
        while cut_after_the_end < _TRIES:
            async with self._asking(self._request, math.inf if is_open else HOLD_FOR) as answer:
                status, closed = answer.reply.status, False
                if status == HTTPStatus.SWITCHING_PROTOCOLS and answer.rest:
                    self._writer.write(b"" if is_open else answer.reply.encoded())
                    is_open, closed = True, await self._pass_on_log(answer.rest, position)
                elif not is_open:
                    return await self._deliver(answer)
                elif status < HTTPStatus.INTERNAL_SERVER_ERROR:
                    note = f"\n[nodeagent: Ray's head now answers {status} for this job]\n"
                    self._writer.write(server_frame(Opcode.TEXT, note.encode()))
                    break
            # Ray also closes in good order when it has merely lost touch with the job.
            if await self._has_ended(job):
                if closed:
                    break
                cut_after_the_end += 1
            await asyncio.sleep(ASK_AGAIN_AFTER)
        self._close_websocket()
        await asyncio.sleep(_CLOSES_WITHIN)

    async def _pass_on_log(self, frames: asyncio.StreamReader, position: LogPosition) -> bool:
        """Says whether the head closed it in good order."""
        position.rewind()
        with contextlib.suppress(OSError, EOFError):
            while True:
                opcode, payload = await read_frame(frames, _MESSAGE_BYTES)
                if opcode == Opcode.CLOSE:
                    return True
                if opcode == Opcode.TEXT and (news := position.news_in(payload)):
                    self._writer.write(server_frame(Opcode.TEXT, news))
                    await self._writer.drain()
        return False

    async def _has_ended(self, job: bytes) -> bool:
        async with self._asking(self._status_request(job), 0) as answer:
            return _object_in(answer.reply.body).get("status") in _ENDED

    async def _answer_control_frames(self) -> None:
        while True:
            opcode, payload = await read_frame(self._reader, _CONTROL_FRAME_BYTES)
            if opcode == Opcode.CLOSE:
                return self._close_websocket()
            if opcode == Opcode.PING:
                self._writer.write(server_frame(Opcode.PONG, payload))
                await self._writer.drain()

    def _close_websocket(self) -> None:
        if not self._closing:
            self._closing = True
            self._writer.write(server_frame(Opcode.CLOSE, _NORMAL_CLOSURE))

    def _status_request(self, job: bytes) -> HttpMessage:
        plain = self._request.without(b"content-", b"sec-websocket-", b"upgrade")
        asking = replace(plain, first_line=b"GET /api/jobs/%s HTTP/1.1" % job, body=b"")
        return asking.with_header(b"connection", b"close")

    async def _deliver(self, answer: _Answer) -> None:
        self._writer.write(answer.reply.encoded())
        if answer.rest:
            await copy(answer.rest, self._writer)
        await self._writer.drain()

    @contextlib.asynccontextmanager
    async def _asking(self, request: HttpMessage, patience: float) -> AsyncIterator[_Answer]:
        give_up_at, sent, errors = clock.now() + patience, 0, 0
        while True:
            async with contextlib.AsyncExitStack() as connection:
                try:
                    reader, writer = await connection.enter_async_context(self._connect())
                    writer.write(request.encoded())
                    sent += 1
                    # A head that is paused keeps its connections open.
                    left = max(give_up_at - clock.now(), _ANSWERS_WITHIN)
                    async with asyncio.timeout(None if math.isinf(left) else left):
                        reply = await (await read_head(reader)).with_body_from(reader)
                except (OSError, EOFError):
                    answer, is_final = _Answer(_no_dashboard()), False
                else:
                    goes_on = reply.status < HTTPStatus.OK or reply.held_length is None
                    answer = _Answer(reply, reader if goes_on else None, sent > 1)
                    errors += reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR
                    is_final = not _may_pass(request, reply, errors)
                if is_final or clock.now() >= give_up_at:
                    yield answer
                    return
            await asyncio.sleep(ASK_AGAIN_AFTER)


def _may_pass(request: HttpMessage, reply: HttpMessage, errors: int) -> bool:
    """Whether it is an error such as a head gives while it starts or ends."""
    if reply.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return False
    only_reads = request.first_line.startswith(b"GET ")
    return reply.body.startswith(b"No available agent") or (only_reads and errors < _TRIES)


def _no_dashboard() -> HttpMessage:
    cause = f"Ray's dashboard has not answered for {HOLD_FOR:g} s"
    text = f"{cause}; `nodeagentctl ray status` shows the state of its head.\n"
    return HttpMessage.reply(HTTPStatus.SERVICE_UNAVAILABLE, b"text/plain", text.encode())


def _object_in(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(body), dict):
            return found
    return {}
