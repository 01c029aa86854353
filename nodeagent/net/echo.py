"""Sealed datagrams that are sent straight back, to test a path."""

import asyncio
import os
from collections.abc import Callable

from nodeagent import clock
from nodeagent.net.address import Address

MARK = b"\xc1"
"""No msgpack value starts with this byte, so no other datagram does."""
_CALL, _ANSWER = MARK + b"?", MARK + b"!"
_HEADER_BYTES = len(_CALL) + 8


class Echoes:
    def __init__(self, send: Callable[[Address, bytes], None]) -> None:
        self._send = send
        self._awaited: dict[bytes, asyncio.Future[float]] = {}

    async def round_trip(self, address: Address, size: int, within: float) -> float | None:
        """The seconds that a payload of `size` bytes took there and back, if it came back."""
        nonce, sent_at = os.urandom(8), clock.now()
        arrival = self._awaited[nonce] = asyncio.get_running_loop().create_future()
        try:
            self._send(address, (_CALL + nonce).ljust(size))
            await asyncio.wait([arrival], timeout=within)
        finally:
            del self._awaited[nonce]
        return arrival.result() - sent_at if arrival.done() else None

    def receive(self, payload: bytes, source: Address) -> None:
        nonce = payload[len(_CALL) : _HEADER_BYTES]
        if payload.startswith(_CALL):
            self._send(source, _ANSWER + payload[len(_CALL) :])
        elif (arrival := self._awaited.get(nonce)) and not arrival.done():
            arrival.set_result(clock.now())
