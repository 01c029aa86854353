"""The little of HTTP and of websockets that a forwarder reads, to route or to repeat a request.

aiohttp would add 10 MB to a process that every host keeps.
"""

import asyncio
import enum
import itertools
import re
from dataclasses import dataclass, replace
from http import HTTPStatus

HELD_BYTES = 1024 * 1024
"""A longer body is passed on as it comes, so it cannot be sent again."""
END_OF_HEAD = b"\r\n\r\n"
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_FINAL, _MASKED = 0x80, 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


@dataclass(frozen=True, slots=True)
class HttpMessage:
    """A request or a reply."""

    first_line: bytes
    headers: tuple[bytes, ...]
    body: bytes = b""

    @classmethod
    def of_head(cls, head: bytes) -> "HttpMessage":
        first_line, *headers = head.removesuffix(END_OF_HEAD).split(b"\r\n")
        return cls(first_line, tuple(headers))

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

    @property
    def held_length(self) -> int | None:
        """None for a body that is too long to hold, or whose length is not told."""
        lengths = self.values(b"content-length") or [b"0"]
        if self.values(b"transfer-encoding") or self.values(b"expect") or len(lengths) > 1:
            return None
        is_number = lengths[0].isdigit() and len(lengths[0]) < 20
        return int(lengths[0]) if is_number and int(lengths[0]) <= HELD_BYTES else None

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
        return b"\r\n".join((self.first_line, *self.headers)) + END_OF_HEAD + self.body

    async def with_body_from(self, reader: asyncio.StreamReader) -> "HttpMessage":
        return replace(self, body=await reader.readexactly(self.held_length or 0))


def _name_in(header: bytes) -> bytes:
    return header.partition(b":")[0].lower()


async def read_head(reader: asyncio.StreamReader) -> HttpMessage:
    """Raises OSError or EOFError."""
    try:
        return HttpMessage.of_head(await reader.readuntil(END_OF_HEAD))
    except asyncio.LimitOverrunError:
        raise EOFError("the headers are too long") from None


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
