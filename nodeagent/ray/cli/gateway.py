"""Lets this machine's programs at Ray's dashboard and Ray Client, without giving them Ray's token.

A shell or a browser keeps an address longer than we keep its port, and whoever has the port next
is sent what they hold. So they get a secret that dies with this process, and it is swapped for the
token here. A caller with neither is refused here too, since a Ray before 2.52 asks for nothing.

The secret may be a bearer token. It may also begin the path, for a browser or such an old Ray.
It is never a cookie, which a browser would send to every other port of this machine.
"""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus

from nodeagent import clock
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.forwarding.http_messages import HttpMessage, read_head
from nodeagent.forwarding.streams import Connect, StreamPair, copy
from nodeagent.ray.parts.jobs_api import carry_request

ASKS_WITHIN = 30.0
_NOT_ADMITTED = (
    "This port leads to Ray only with the secret that nodeagentctl gave for it.\n"
    "In a browser, open the whole address that `nodeagentctl ray dashboard` printed last.\n"
    'For Ray\'s own commands, run eval "$(nodeagentctl ray env)" again.\n'
)
_CREDENTIALS = (b"authorization", b"x-ray-authorization", b"cookie", b"referer")
_PREFACE_BYTES, _FRAME_HEAD_BYTES, _HEADERS_FRAME = 24, 9, 1
"""Of HTTP/2."""


class RayGateway:
    def __init__(self, token: str, to_dashboard: Connect, to_client_server: Connect) -> None:
        """Those two may also raise a Refusal, for what will not pass."""
        self._token = token.encode()
        self._to_dashboard, self._to_client_server = to_dashboard, to_client_server
        # As long as the token, so that a frame of HTTP/2 keeps its lengths.
        self.secret = secrets.token_hex(len(token))[: len(token)]
        self._callers, self._left_at = 0, clock.now()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._callers else clock.now() - self._left_at

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._callers += 1
        try:
            yield
        finally:
            self._callers, self._left_at = self._callers - 1, clock.now()

    async def carry_http(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(ASKS_WITHIN):
                request = await read_head(reader)
            if reply := await self._serve((reader, writer), request):
                writer.write(reply.encoded())
                await writer.drain()

    async def carry_ray_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Only for a Unix socket that is closed to other users: it checks nothing."""
        with (
            self.in_use(),
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, Refusal),
        ):
            async with self._to_client_server() as server:
                await first_of(self._swap_in_frames(reader, server[1]), copy(server[0], writer))

    async def asks_for_token(self) -> bool | None:
        """Whether this Ray has a token. None if its dashboard does not answer."""
        headers = (b"host: 127.0.0.1", b"user-agent: nodeagentctl")
        question = HttpMessage(b"GET /api/authentication_mode HTTP/1.1", headers)
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(ASKS_WITHIN), self._to_dashboard() as (reader, writer):
                writer.write(question.encoded())
                return (await read_head(reader)).status == HTTPStatus.OK
        return None

    async def _serve(self, caller: StreamPair, request: HttpMessage) -> HttpMessage | None:
        """Gives a reply if Ray is not to."""
        method, _, rest = request.first_line.partition(b" ")
        secret = b"/" + self.secret.encode()
        if hmac.compare_digest(rest[: len(secret)], secret):
            rest = rest[len(secret) :]
            if not rest.startswith(b"/"):
                # The page's own links are relative.
                moved = _text(HTTPStatus.TEMPORARY_REDIRECT, "")
                return moved.with_header(b"location", secret + b"/")
        elif not self._has_bearer(request):
            return _text(HTTPStatus.UNAUTHORIZED, _NOT_ADMITTED)
        if rest.startswith(b"/api/authenticate"):
            # Ray would answer with its token, as a cookie.
            return _text(HTTPStatus.FORBIDDEN, _NOT_ADMITTED)
        request = replace(request.without(*_CREDENTIALS), first_line=method + b" " + rest)
        request = request.with_header(b"authorization", b"Bearer " + self._token)
        if not request.values(b"upgrade"):
            # Only a connection's first request is read here.
            request = request.with_header(b"connection", b"close")
        try:
            with self.in_use():
                await carry_request(caller, request, self._to_dashboard)
        except Refusal as refusal:
            return _text(HTTPStatus.BAD_GATEWAY, f"{refusal.message}\n")
        return None

    def _has_bearer(self, request: HttpMessage) -> bool:
        offered = request.values(b"authorization") + request.values(b"x-ray-authorization")
        right = [b"Bearer " + each for each in (self.secret.encode(), self._token)]
        return any(hmac.compare_digest(one, other) for one in offered for other in right)

    async def _swap_in_frames(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """gRPC sends a header's text as it is, with no Huffman code."""
        writer.write(await reader.readexactly(_PREFACE_BYTES))
        while True:
            head = await reader.readexactly(_FRAME_HEAD_BYTES)
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == _HEADERS_FRAME:
                payload = payload.replace(self.secret.encode(), self._token)
            writer.write(head + payload)
            await writer.drain()


def _text(status: HTTPStatus, text: str) -> HttpMessage:
    return HttpMessage.reply(status, b"text/plain; charset=utf-8", text.encode())
