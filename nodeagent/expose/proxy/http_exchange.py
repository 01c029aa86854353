"""Carrying a caller's requests of HTTP/1, each on a new connection to a copy.

A connection to a copy is never used twice, so the copy cannot close it just as a request is sent,
and no part of one caller's request can be taken for another's. Only `Connection` and
`X-Forwarded-For` are changed.
"""

import asyncio
import contextlib
import re
from http import HTTPStatus

from nodeagent.exec.racing import first_of, for_ever
from nodeagent.expose.proxy.connections import AcceptedConnection
from nodeagent.expose.proxy.routing import Router
from nodeagent.expose.proxy.upstream import Traffic, Upstream
from nodeagent.forwarding.http_messages import HttpMessage, MalformedHttp, Unsized, read_head
from nodeagent.forwarding.http_reader import HttpReader

SHORT_BODY_BYTES = 64 * 1024
"""Such a body is awaited before a copy is chosen, so that a slow caller holds none."""
_LINGER_SECONDS = 2.0
_REQUEST_LINE = re.compile(rb"([^\x00- ]+) [^\x00- ]+ HTTP/1\.([01])")
_HEADER = re.compile(rb"[^\x00- :]+:[^\r\0]*")
_HTTP_1 = b"HTTP/1."
_NO_BODY = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)


class _MalformedBody(MalformedHttp):
    """The caller's fault, and not the copy's."""


async def serve_requests(router: Router, caller: AcceptedConnection, asked: HttpReader) -> None:
    while not router.is_closed:
        try:
            with router.idling(caller):
                if not (asked.pending or await asked.more()):
                    return
                request = await read_head(asked)
            exchange = HttpExchange(router, caller, asked, request)
        except MalformedHttp as error:
            return await _refuse(caller, asked, HTTPStatus.BAD_REQUEST, str(error))
        if not await exchange.carry_out():
            return


class HttpExchange:
    """One request and its answer."""

    def __init__(
        self, router: Router, caller: AcceptedConnection, asked: HttpReader, request: HttpMessage
    ) -> None:
        """Raises MalformedHttp."""
        self._router, self._caller, self._asked, self._request = router, caller, asked, request
        line = _REQUEST_LINE.fullmatch(request.first_line)
        if line is None or not all(map(_HEADER.fullmatch, request.headers)):
            raise MalformedHttp("this is not a request of HTTP/1")
        self._method, self._length = line[1], request.body_length() or 0
        if self._length is Unsized.UNTIL_CLOSE or (
            self._length is Unsized.CHUNKED and request.values(b"content-length")
        ):
            raise MalformedHttp("the length of the body cannot be told")
        options = request.tokens(b"connection")
        self._keeps_alive = b"close" not in options if line[2] == b"1" else b"keep-alive" in options
        self._may_switch = bool(request.values(b"upgrade")) or self._method == b"CONNECT"
        self._is_sent = self._is_answering = self._has_switched = False

    async def carry_out(self) -> bool:
        """Whether the connection is fit for another request."""
        router, caller, asked = self._router, self._caller, self._asked
        head = await self._head_for_the_copy()
        traffic = Traffic.STREAM if self._method == b"CONNECT" else Traffic.REQUEST
        if (upstream := await router.connect(caller, traffic)) is None:
            why = f"no copy is ready and within reach; see `nodeagentctl explain {router.job}`"
            await _refuse(caller, asked, HTTPStatus.SERVICE_UNAVAILABLE, why)
            return False
        try:
            with contextlib.closing(upstream):
                await first_of(self._send(head, upstream), self._pass_answer(upstream))
                if self._has_switched:
                    upstream.traffic = Traffic.STREAM
                    await upstream.splice(caller, asked.take())
                    return False
        except (OSError, EOFError) as error:
            if self._is_answering or caller.writer.is_closing():
                raise
            if isinstance(error, _MalformedBody):
                await _refuse(caller, asked, HTTPStatus.BAD_REQUEST, str(error))
                return False
            why = "the copy gave no answer, and may have acted on the request"
            await _refuse(caller, asked, HTTPStatus.BAD_GATEWAY, why)
            return False
        if not self._is_sent:
            await _linger(caller, asked)
        return self._keeps_alive

    async def _head_for_the_copy(self) -> bytes:
        request, length = self._request, self._length
        earlier = request.values(b"x-forwarded-for")
        callers = b", ".join([*earlier, self._caller.ip.encode()])
        request = request.with_header(b"x-forwarded-for", callers)
        if isinstance(length, int) and length <= SHORT_BODY_BYTES and not request.values(b"expect"):
            await self._asked.fill(length)
            # The end that closes first keeps its port for a minute, and the copy needs only one.
            # With a long body, a copy that closed on half of it would lose its own answer.
            if not self._may_switch:
                request = request.with_header(b"connection", b"close")
        return request.encoded()

    async def _send(self, head: bytes, upstream: Upstream) -> None:
        """It never returns. A copy learns that its caller has left, and can stop its work."""
        try:
            await self._asked.pass_on(head, self._length, upstream.writer)
            self._is_sent = True
            if not (self._asked.pending or await self._asked.more()):
                upstream.writer.write_eof()
        except MalformedHttp as error:
            raise _MalformedBody(str(error)) from None
        except OSError:
            # A copy that takes no more may yet have answered.
            if self._caller.writer.is_closing():
                raise
        await for_ever()

    async def _pass_answer(self, upstream: Upstream) -> None:
        answered, caller = HttpReader(upstream.reader, self._caller.note_activity), self._caller
        while await _begins_as_http(answered):
            self._router.speaks_http = True
            answer = await read_head(answered)
            is_tunnel = self._method == b"CONNECT" and answer.status // 100 == 2
            if answer.status == HTTPStatus.SWITCHING_PROTOCOLS or is_tunnel:
                caller.writer.write(answer.encoded())
                break
            if answer.status // 100 != 1:
                return await self._pass_final(answer, answered)
            await answered.pass_on(answer.encoded(), 0, caller.writer)
        self._is_answering = self._has_switched = True
        caller.writer.write(answered.take())

    async def _pass_final(self, answer: HttpMessage, answered: HttpReader) -> None:
        has_body = self._method != b"HEAD" and answer.status not in _NO_BODY
        if (length := answer.body_length() if has_body else 0) is None:
            length = Unsized.UNTIL_CLOSE
        if length is Unsized.UNTIL_CLOSE or not self._is_sent or self._router.is_closed:
            self._keeps_alive = False
        option = b"keep-alive" if self._keeps_alive else b"close"
        self._is_answering = True
        head = answer.with_header(b"connection", option).encoded()
        await answered.pass_on(head, length, self._caller.writer)


async def _begins_as_http(answered: HttpReader) -> bool:
    await answered.fill(1)
    while len(answered.pending) < len(_HTTP_1) and _HTTP_1.startswith(answered.pending):
        await answered.fill(len(answered.pending) + 1)
    return answered.pending.startswith(_HTTP_1)


async def _refuse(
    caller: AcceptedConnection, asked: HttpReader, status: HTTPStatus, why: str
) -> None:
    body = f"nodeagent: {why}.\n".encode()
    caller.writer.write(HttpMessage.reply(status, b"text/plain", body).encoded())
    await _linger(caller, asked)


async def _linger(caller: AcceptedConnection, asked: HttpReader) -> None:
    """To close on a caller that is still sending would reset it before it has read its answer."""
    caller.writer.write_eof()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await asked.more():
                asked.take()
