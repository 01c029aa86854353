"""A connection that leads to a copy, directly or through another host's proxy."""

import contextlib
import enum
from typing import TypeVar

from nodeagent import clock
from nodeagent.exec.tcp_reset import reset
from nodeagent.expose.proxy.connections import AcceptedConnection
from nodeagent.forwarding.streams import StreamPair, splice_to_the_end

K = TypeVar("K")

STREAM_IDLE_AFTER = 5.0
_SWITCHING = b"HTTP/1.1 101"


class Traffic(bytes, enum.Enum):
    REQUEST = b"r"
    """One request of HTTP/1, which is over when its connection is, unless it switches."""
    STREAM = b"s"
    """Anything else. It may stay open for ever, and only its bytes show whether it is in use."""


class Upstream:
    def __init__(self, streams: StreamPair, traffic: Traffic) -> None:
        self.reader, self.writer = self.streams = streams
        self.opened_at = clock.now()
        self.traffic, self.on_close = traffic, contextlib.ExitStack()
        self._answered_at: float | None = self.opened_at
        """None while the caller has had the last word."""
        self._is_unanswered = True

    @property
    def is_busy(self) -> bool:
        if self.traffic is Traffic.REQUEST or self._answered_at is None:
            return True
        return clock.now() - self._answered_at < STREAM_IDLE_AFTER

    async def splice(self, caller: AcceptedConnection, asked: bytes = b"") -> None:
        """`asked` has been read from the caller already. Raises OSError."""

        def note_question(data: bytes) -> None:
            caller.note_activity()
            self._answered_at = None

        def note_answer(data: bytes) -> None:
            caller.note_activity()
            self._answered_at = clock.now()
            # The second hop reads no HTTP. To miss this only makes a stop wait longer.
            if self._is_unanswered and data.startswith(_SWITCHING):
                self.traffic = Traffic.STREAM
            self._is_unanswered = False

        if asked:
            note_question(asked)
            self.writer.write(asked)
        try:
            await splice_to_the_end(caller.streams, self.streams, note_question, note_answer)
        except BaseException:
            # A request tells its own length. Nothing else would show the copy that a stream is cut.
            if self.traffic is Traffic.STREAM:
                reset(self.writer)
            raise
        self.writer.close()
        await self.writer.wait_closed()  # The last of what the caller sent may be on its way.

    def close(self) -> None:
        self.on_close.close()

    def count_in(self, open_by_key: dict[K, set["Upstream"]], key: K) -> None:
        """Until it is closed."""

        def leave() -> None:
            open_by_key[key].remove(self)
            if not open_by_key[key]:
                del open_by_key[key]

        open_by_key.setdefault(key, set()).add(self)
        self.on_close.callback(leave)
