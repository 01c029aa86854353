"""One end of an `exec` session that outlives its connections. The client and the holder have one.

- STDIN, STDOUT, STDERR and the closing EXIT or ERROR are numbered frames, counted from 0 each way.
- A sender keeps each until an ACK covers it, and keeps no more than a window. So a receiver always
  has room, and a hang-up never waits behind input that the command does not read.
- On each connection a sender says NEXT and repeats what it keeps. The receiver drops what it has.
- An ACK goes each second at least, which tells a quiet session from a broken one.

A holder may be older than the client, so a released frame keeps its meaning.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

from nodeagent import clock, frames

RESUME_WITHIN_SECONDS = 600.0
WINDOW_BYTES = 1024 * 1024
MAX_FRAME_BYTES = 128 * 1024
_FRAME_COST = 64
"""Charged for each frame, so that many small ones are bounded too."""
_ACK_EVERY_SECONDS = 1.0


class BadFrame(ValueError):
    """The other end has broken the rules."""


def _cost(frame: bytes) -> int:
    return len(frame) + _FRAME_COST


class SessionChannel:
    def __init__(self) -> None:
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._first_kept = 0
        self._unused: deque[bytes] = deque()
        self._unused_bytes = 0
        self._used = 0
        self._unacknowledged_bytes = 0
        self._arriving = 0
        self._changed = asyncio.Event()

    async def put(self, frame: bytes) -> None:
        """Waits while the other end is a window behind."""
        await self._until(lambda: self._kept_bytes < WINDOW_BYTES)
        self._kept.append(frame)
        self._kept_bytes += _cost(frame)
        self._notify()

    async def send_for_ever(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Serves one connection."""
        number, ack_at = self._first_kept, 0.0

        def owes_ack() -> bool:
            return self._unacknowledged_bytes >= WINDOW_BYTES // 4 or clock.now() >= ack_at

        def has_more() -> bool:
            return number < self._first_kept + len(self._kept)

        await send(frames.NEXT + b"%d" % number)
        while True:
            if owes_ack():
                self._unacknowledged_bytes, ack_at = 0, clock.now() + _ACK_EVERY_SECONDS
                await send(frames.ACK + b"%d" % self._used)
            elif number < self._first_kept:
                # They had arrived on an earlier connection.
                number = self._first_kept
                await send(frames.NEXT + b"%d" % number)
            elif has_more():
                number += 1
                await send(self._kept[number - 1 - self._first_kept])
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ack_at - clock.now()):
                        await self._until(lambda: has_more() or owes_ack())

    async def send_once(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """In place of `send_for_ever`, where the other end knows nothing of resuming."""
        while True:
            await self._until(lambda: bool(self._kept))
            await send(self._kept[0])
            self._forget_before(self._first_kept + 1)

    def receive(self, frame: bytes) -> None:
        """Takes NEXT, ACK or a numbered frame."""
        kind, body, expected = frame[:1], frame[1:], self._used + len(self._unused)
        if kind in (frames.NEXT, frames.ACK):
            most = expected if kind == frames.NEXT else self._first_kept + len(self._kept)
            if not body.isdigit() or len(body) > 20 or int(body) > most:
                raise BadFrame("it counted frames that were never sent")
            if kind == frames.NEXT:
                self._arriving = int(body)
            else:
                self._forget_before(int(body))
            return
        self._arriving += 1
        if self._arriving > expected:
            if self._unused_bytes >= WINDOW_BYTES:
                raise BadFrame("it sent more than a window without waiting for an ACK")
            self._unused.append(frame)
            self._unused_bytes += _cost(frame)
            self._notify()

    async def await_room(self) -> None:
        """Goes before `receive`, where the other end keeps to no window."""
        await self._until(lambda: self._unused_bytes < WINDOW_BYTES)

    async def await_all_used(self) -> None:
        await self._until(lambda: not self._unused)

    async def peek(self) -> bytes:
        """The next frame to use. It counts against the other end's window until `used`."""
        await self._until(lambda: bool(self._unused))
        return self._unused[0]

    def used(self) -> None:
        cost = _cost(self._unused.popleft())
        self._used += 1
        self._unused_bytes -= cost
        self._unacknowledged_bytes += cost
        self._notify()

    def _forget_before(self, number: int) -> None:
        while self._first_kept < number:
            self._kept_bytes -= _cost(self._kept.popleft())
            self._first_kept += 1
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
