"""Lasting links that carry one-way messages, dialled on demand and used in both directions.

- Sending never blocks. A message that cannot be queued, or whose dial fails, is dropped.
- Each peer has a control link and a bulk link, so a snapshot never delays a heartbeat.
- When both ends dial at once, both keep the link that the smaller node id dialled.
- A link that is idle or a duplicate is finished in order, which is not reported. Any other end of
  the current control link is reported, because the peer may be gone.
"""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.net.address import Address
from nodeagent.net.connection import MAX_FRAME, Connection
from nodeagent.net.handshake import Handshakes, Hello, Lane
from nodeagent.net.streams import LinkError
from nodeagent.net.throttled_log import ThrottledLog

CONNECT_SECONDS = 1.0
HELLO_SECONDS = 1.5
FIRST_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 0.25
IDLE_SECONDS = 60.0
SILENCE_SECONDS = {Lane.CONTROL: 4, Lane.BULK: 10}
# A message of any size is taken while less than this waits.
MAX_QUEUED_BYTES = {Lane.CONTROL: 4 * 2**20, Lane.BULK: 16 * 2**20}
MAX_WAITING_MESSAGES = 256


@dataclass(slots=True)
class _Route:
    """All that is known of one lane to one peer."""

    node_id: str
    lane: Lane
    used_at: float
    address: Address | None = None
    link: Connection | None = None
    linked_at: float = 0.0
    peer_run: bytes = b""
    dial: "asyncio.Task[None] | None" = None
    waiting: deque[bytes] = field(default_factory=deque)
    backoff_seconds: float = 0.0
    next_dial_at: float = 0.0


class Links:
    def __init__(
        self,
        node_id: str,
        handshakes: Handshakes,
        background: Background,
        on_message: Callable[[str, bytes], None],
        on_closed: Callable[[str], None],
    ) -> None:
        self._node_id = node_id
        self._handshakes = handshakes
        self._background = background
        self._on_message = on_message
        self._on_closed = on_closed
        self._routes: dict[tuple[str, Lane], _Route] = {}
        self._warnings = ThrottledLog()

    def send(
        self, node_id: str, address: Address | None, payloads: Sequence[bytes], lane: Lane
    ) -> None:
        if (size := max(map(len, payloads))) > MAX_FRAME:
            self._warnings.warn("dropped an oversized message", to=node_id, size=size)
            return
        route = self._route(node_id, lane)
        if address is not None and address != route.address:
            self._readdress(route, address)
        if route.link is not None:
            if route.link.queued_bytes < MAX_QUEUED_BYTES[lane]:
                route.link.send(*payloads)
        elif route.address is not None:
            waiting = route.waiting
            for payload in payloads:
                # The newest message of a protocol is worth more than the oldest.
                while (
                    len(waiting) >= MAX_WAITING_MESSAGES
                    or sum(map(len, waiting)) >= MAX_QUEUED_BYTES[lane]
                ):
                    waiting.popleft()
                waiting.append(payload)
            if route.dial is None:
                route.dial = self._background.spawn(self._dial(route, route.address))

    def attach(self, connection: Connection, hello: Hello, lane: Lane) -> None:
        route = self._route(hello.node_id, lane)
        connection.give_up_after(SILENCE_SECONDS[lane])
        connection.on_frame = functools.partial(self._arrived, route)
        connection.on_end = functools.partial(self._ended, route, connection)
        old = route.link
        if old is not None and self._keeps_old(route, old, connection, hello):
            connection.finish()
            return
        route.link, route.linked_at, route.peer_run = connection, clock.now(), hello.run
        route.backoff_seconds = route.next_dial_at = 0.0
        if old is not None:
            old.finish()
        while route.waiting:
            connection.send(route.waiting.popleft())

    def close_idle(self) -> None:
        now = clock.now()
        for key, route in list(self._routes.items()):
            busy = route.dial is not None or bool(route.link and route.link.queued_bytes)
            if now - route.used_at >= IDLE_SECONDS and not busy:
                del self._routes[key]
                self._retire(route)

    def _route(self, node_id: str, lane: Lane) -> _Route:
        now = clock.now()
        if (route := self._routes.get((node_id, lane))) is None:
            route = self._routes[node_id, lane] = _Route(node_id, lane, now)
        route.used_at = now
        return route

    def _keeps_old(self, route: _Route, old: Connection, new: Connection, hello: Hello) -> bool:
        # Unless the dials crossed, the peer dialled because its end of the old link is gone.
        crossed = (
            old.dialled != new.dialled
            and hello.run == route.peer_run
            and clock.now() - route.linked_at < CONNECT_SECONDS + HELLO_SECONDS
        )
        has_smaller_id = self._node_id < route.node_id
        return crossed and old.dialled == has_smaller_id

    def _readdress(self, route: _Route, address: Address) -> None:
        previous, route.address = route.address, address
        if previous is None:
            return
        if route.dial is not None:
            route.dial.cancel()
            route.dial = None
        route.backoff_seconds = route.next_dial_at = 0.0
        link = route.link
        if link is not None and (link.dialled or link.remote.host != address.host):
            self._retire(route)

    def _retire(self, route: _Route) -> None:
        link, route.link = route.link, None
        if link is not None:
            link.finish()

    async def _dial(self, route: _Route, address: Address) -> None:
        this_dial = asyncio.current_task()

        def attach(connection: Connection, hello: Hello) -> None:
            if route.dial is this_dial:
                route.dial = None
                self.attach(connection, hello, route.lane)

        try:
            if (pause := route.next_dial_at - clock.now()) > 0:
                await asyncio.sleep(pause)
            if route.link is None:
                await self._handshakes.dial(
                    address,
                    route.lane,
                    route.node_id,
                    attach,
                    connect_seconds=CONNECT_SECONDS,
                    hello_seconds=HELLO_SECONDS,
                )
        except LinkError as error:
            route.waiting.clear()
            doubled = max(FIRST_BACKOFF_SECONDS, 2 * route.backoff_seconds)
            route.backoff_seconds = min(doubled, MAX_BACKOFF_SECONDS)
            route.next_dial_at = clock.now() + route.backoff_seconds
            self._warnings.warn("cannot link to a peer", peer=route.node_id, cause=error.message)
        finally:
            if route.dial is this_dial:
                route.dial = None

    def _arrived(self, route: _Route, frame: bytes) -> None:
        route.used_at = clock.now()
        self._on_message(route.node_id, frame)

    def _ended(self, route: _Route, connection: Connection, error: Exception | None) -> None:
        if route.link is connection:
            route.link = None
            if error is not None and route.lane is Lane.CONTROL:
                self._on_closed(route.node_id)
