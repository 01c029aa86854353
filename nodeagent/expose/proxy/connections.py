"""The connections that the proxy has accepted, and which must go when there are too many.

No timeout closes a quiet one, since its caller might be sending a request at that very moment.
Room is made only when it is needed, and at the cost of whoever holds the most.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from nodeagent.exec.tcp_reset import reset
from nodeagent.forwarding.links import notice_loss
from nodeagent.forwarding.streams import StreamPair

MAX_CONNECTIONS = 8192
_FILES_FOR_EACH = 3
"""Its own, the next hop's, and a share of those that are accepted and not yet counted."""
_SILENT_SECONDS, _KEEPALIVES = 60, 4
_Crowd = OrderedDict["AcceptedConnection", None]
"""The connections from one address to one port, the longest quiet first."""


class AcceptedConnection:
    def __init__(self, streams: StreamPair, ip: str, crowd: _Crowd) -> None:
        self.reader, self.writer = self.streams = streams
        self.ip, self._crowd, self._task = ip, crowd, asyncio.current_task()
        crowd[self] = None

    def note_activity(self, data: bytes = b"") -> None:
        if self in self._crowd:
            self._crowd.move_to_end(self)

    def end(self) -> None:
        reset(self.writer)
        if self._task:
            self._task.cancel()


class Connections:
    def __init__(self, open_files: int) -> None:
        self._most, self._count = min(MAX_CONNECTIONS, open_files // _FILES_FOR_EACH), 0
        self._by_port: dict[int, dict[str, _Crowd]] = {}
        """And then by the caller's address."""

    def __len__(self) -> int:
        return self._count

    async def serve(
        self, streams: StreamPair, handler: Callable[[AcceptedConnection], Awaitable[None]]
    ) -> None:
        """An OSError or an EOFError from the handler resets the connection."""
        writer = streams[1]
        peer, own = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
        if not (peer and own):
            return reset(writer)
        if self._count >= self._most:
            self._make_room()
        crowd = self._by_port.setdefault(own[1], {}).setdefault(peer[0], OrderedDict())
        connection = AcceptedConnection(streams, peer[0], crowd)
        self._count += 1
        try:
            with contextlib.suppress(OSError, EOFError):
                notice_loss(writer, _SILENT_SECONDS, _KEEPALIVES)
                await handler(connection)
                writer.close()
                await writer.wait_closed()  # It counts until its caller has taken the answer.
                return
        finally:
            self._forget(own[1], connection)
        reset(writer)

    def _make_room(self) -> None:
        port = max(self._by_port, key=lambda it: sum(map(len, self._by_port[it].values())))
        crowd = max(self._by_port[port].values(), key=len)
        quietest = next(iter(crowd))
        self._forget(port, quietest)
        quietest.end()

    def _forget(self, port: int, connection: AcceptedConnection) -> None:
        callers = self._by_port.get(port, {})
        if (crowd := callers.get(connection.ip)) and connection in crowd:
            del crowd[connection]
            self._count -= 1
            if not crowd:
                del callers[connection.ip]
            if not callers:
                del self._by_port[port]
