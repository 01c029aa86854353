"""Reading a request: who sent it, its body, and its parameters."""

import asyncio
import socket
import struct
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar, cast

from aiohttp import web

from nodeagent import textfile, values
from nodeagent.document.from_json import parse_json
from nodeagent.document.tree import MAX_VALUES
from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner

MAX_BODY_BYTES = 512 * 1024
JOB_PATH, NODE_PATH = "/v1/jobs/{job:[^/]+}", "/v1/nodes/{node:[^/]+}"
"""aiohttp's own pattern would not match a name that has braces."""
SMALL_BODY_BYTES = 2 * 1024
MAX_QUEUED_BYTES = 8 * 2**20
_CREDENTIALS = struct.Struct("iII")
T = TypeVar("T")

_reader = ThreadPoolExecutor(1, "bodies")
_queued: dict[int, int] = {}


class Identified(Protocol):
    """A connection, as the gate leaves it before its request is handled."""

    identity: Owner | Refusal


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The uid and gid at the other end."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, uid, gid = _CREDENTIALS.unpack(packed)
    return uid, gid


def caller(request: web.Request) -> Owner:
    """The kernel's word on who is at the other end of the socket."""
    if request.transport is None:
        raise ConnectionResetError
    found = cast(Identified, request.transport.get_protocol()).identity
    if isinstance(found, Refusal):
        raise found
    return found


async def body(request: web.Request, *keys: str) -> Mapping[str, object]:
    """A JSON object whose numbers are still the text that was sent.

    With `keys`, any other key is refused.
    """
    return await body_as(request, lambda document: document, *keys)


async def raw_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise Refusal("too_large", f"A body may be at most {MAX_BODY_BYTES >> 10} KiB.") from None
    except (ConnectionError, asyncio.CancelledError) as error:
        # The request keeps this error, whose frames would keep half a body until a collection.
        traceback.clear_frames(error.__traceback__)
        raise
    except web.RequestPayloadError:
        raise Refusal("bad_request", "The body's chunks are malformed.") from None


async def body_as(
    request: web.Request,
    read: Callable[[Mapping[str, object]], T],
    *keys: str,
    most_values: int = MAX_VALUES,
) -> T:
    """What `read` makes of the body. A large one takes longer than a heartbeat can wait."""
    data = await raw_body(request)
    if len(data) <= SMALL_BODY_BYTES:
        return read(_document(data, keys, most_values))
    if sum(_queued.values()) + len(data) > MAX_QUEUED_BYTES:
        raise Refusal("too_busy", "This agent has too many large requests waiting; try again.")
    reading = asyncio.wrap_future(_reader.submit(lambda: read(_document(data, keys, most_values))))
    _queued[id(request)] = len(data)
    try:
        return await reading
    finally:
        del _queued[id(request)], reading  # An error would hold the body in a cycle through it.


def _document(data: bytes, keys: tuple[str, ...], most_values: int) -> Mapping[str, object]:
    try:
        document = parse_json(textfile.decode(data), most_values).value if data.strip() else {}
    except textfile.BadText as error:
        raise Refusal("bad_request", f"The body is not JSON: {error.cause}.") from None
    if not isinstance(document, dict):
        raise Refusal("bad_request", "The body must be a JSON object.")
    if keys and (unknown := [key for key in document if key not in keys]):
        message = f"{textfile.shown(unknown[0])} is no key of this route; it has {', '.join(keys)}."
        raise Refusal("bad_request", message)
    return document


def field(source: Mapping[str, object], name: str, read: Callable[[object], T]) -> T | None:
    if source.get(name) is None:
        return None
    try:
        return read(source[name])
    except values.BadValue as error:
        raise Refusal("bad_request", f"{name}: {error.message}") from None


def number(source: Mapping[str, object], name: str, most: int = 2**62) -> int | None:
    return field(source, name, lambda value: values.integer(value, 0, most))


def switch(source: Mapping[str, object], name: str) -> bool:
    return bool(field(source, name, values.switch))
