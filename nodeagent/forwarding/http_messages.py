"""The little of HTTP and of websockets that a forwarder reads, to route or to repeat a request.

aiohttp would add 10 MB to a process that every host keeps.
"""

import asyncio
import enum
import itertools
import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Protocol

HELD_BYTES = 1024 * 1024
"""A longer body is passed on as it comes, so it cannot be sent again."""
MAX_HEAD_BYTES = 64 * 1024
_EMPTY_LINES = (b"\r\n", b"\n")
_LINE_BREAK = re.compile(rb"\r?\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_FINAL, _MASKED = 0x80, 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


class MalformedHttp(EOFError):
    """Where the message ends cannot be told, so nothing more can be read."""


class HeadTooLong(MalformedHttp):
    def __init__(self) -> None:
        super().__init__(f"the headers are longer than {MAX_HEAD_BYTES // 1024} KiB")


class Unsized(enum.Enum):
    """A body whose length is not told ahead."""

    CHUNKED = enum.auto()
    UNTIL_CLOSE = enum.auto()


@dataclass(frozen=True, slots=True)
class HttpMessage:
    """A request or a reply."""

    first_line: bytes
    headers: tuple[bytes, ...]
    body: bytes = b""

    @classmethod
    def reply(cls, status: HTTPStatus, content_type: bytes, body: bytes) -> "HttpMessage":
        first_line = f"HTTP/1.1 {status.value} {status.phrase}".encode()
        return cls(first_line, (b"content-type: " + content_type, b"connection: close")).having(
            body
        )

    @property
    def status(self) -> int:
        found = _STATUS_LINE.match(self.first_line)
        return int(found[1]) if found else HTTPStatus.BAD_GATEWAY

    def body_length(self) -> int | Unsized | None:
        """None if the headers do not say. Raises MalformedHttp."""
        if codings := self.tokens(b"transfer-encoding"):
            return Unsized.CHUNKED if codings[-1] == b"chunked" else Unsized.UNTIL_CLOSE
        if not (lengths := set(self.tokens(b"content-length"))):
            return None
        length = lengths.pop()
        if lengths or not length.isdigit() or len(length) > 19:
            raise MalformedHttp("Content-Length is not one number")
        return int(length)

    @property
    def held_length(self) -> int | None:
        """None for a body that is too long to hold, or whose length is not told."""
        try:
            length = self.body_length() or 0
        except MalformedHttp:
            return None
        if isinstance(length, Unsized) or length > HELD_BYTES or self.values(b"expect"):
            return None
        return length

    def values(self, name: bytes) -> list[bytes]:
        return [line.partition(b":")[2].strip() for line in self.headers if _name_in(line) == name]

    def tokens(self, name: bytes) -> list[bytes]:
        """Of a header that is a list, in lower case."""
        return [it.strip().lower() for value in self.values(name) for it in value.split(b",")]

    def without(self, *beginnings: bytes) -> "HttpMessage":
        kept = (line for line in self.headers if not _name_in(line).startswith(beginnings))
        return replace(self, headers=tuple(kept))

    def with_header(self, name: bytes, value: bytes) -> "HttpMessage":
        others = (line for line in self.headers if _name_in(line) != name)
        return replace(self, headers=(*others, name + b": " + value))

    def having(self, body: bytes) -> "HttpMessage":
        return replace(self.with_header(b"content-length", b"%d" % len(body)), body=body)

    def encoded(self) -> bytes:
        return b"\r\n".join((self.first_line, *self.headers, b"", self.body))

    async def with_body_from(self, reader: asyncio.StreamReader) -> "HttpMessage":
        return replace(self, body=await reader.readexactly(self.held_length or 0))


def _name_in(header: bytes) -> bytes:
    return header.partition(b":")[0].lower()


class LineSource(Protocol):
    async def readuntil(self, separator: bytes, /) -> bytes: ...


async def read_head(source: LineSource) -> HttpMessage:
    """Takes nothing that follows the head. Raises OSError or EOFError.

    Empty lines may come first, and a line may end without its CR.
    """
    head, size = bytearray(), 0
    while True:
        try:
            line = await source.readuntil(b"\n")
        except asyncio.LimitOverrunError:
            raise HeadTooLong from None
        if (size := size + len(line)) > MAX_HEAD_BYTES:
            raise HeadTooLong
        if line not in _EMPTY_LINES:
            head += line
        elif head:
            first_line, *headers, _ = _LINE_BREAK.split(bytes(head))
            return HttpMessage(first_line, tuple(headers))


class Opcode(enum.IntEnum):
    TEXT = 1
    CLOSE = 8
    PING = 9
    PONG = 10


async def read_frame(reader: asyncio.StreamReader, most_bytes: int) -> tuple[int, bytes]:
    """A websocket's next opcode and payload. Raises OSError or EOFError."""
    first, second = await reader.readexactly(2)
    if (length := second & ~_MASKED) in _LENGTH_BYTES:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES[length]))
    if length > most_bytes:
        raise EOFError("the frame is too long")
    mask = await reader.readexactly(4) if second & _MASKED else b""
    payload = await reader.readexactly(length)
    if mask:
        payload = bytes(byte ^ key for byte, key in zip(payload, itertools.cycle(mask)))
    return first & 0x0F, payload


def server_frame(opcode: Opcode, payload: bytes) -> bytes:
    if len(payload) < 126:
        return bytes([_FINAL | opcode, len(payload)]) + payload
    code = 126 if len(payload) < 2**16 else 127
    return bytes([_FINAL | opcode, code]) + len(payload).to_bytes(_LENGTH_BYTES[code]) + payload
