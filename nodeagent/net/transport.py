"""All traffic between agents, behind one object: datagrams, links and streams."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import ParamSpec

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.codec import Malformed
from nodeagent.net.address import Address
from nodeagent.net.connection import Connection
from nodeagent.net.datagrams import MAX_DATAGRAM, Sealer
from nodeagent.net.echo import MARK, Echoes
from nodeagent.net.handshake import Handshakes, Hello, Lane
from nodeagent.net.keys import KeyRing
from nodeagent.net.links import Links
from nodeagent.net.port import Port, source_address
from nodeagent.net.streams import LinkError, Stream, describe
from nodeagent.net.throttled_log import ThrottledLog

__all__ = ["Port", "Transport"]

STREAM_CONNECT_SECONDS = 2.0
STREAM_HELLO_SECONDS = 3.0
SWEEP_SECONDS = 5.0
WRONG_KEY_SECONDS = 15.0

_DATAGRAMS_PER_TURN = 64

P = ParamSpec("P")
StreamHandler = Callable[[Stream], Awaitable[None]]


class Transport:
    """A callback that raises Malformed drops that message. Any other error stops the agent."""

    def __init__(
        self, port: Port, cluster_id: str, node_id: str, keys: KeyRing, background: Background
    ) -> None:
        self.port = port
        self.cluster_id = cluster_id
        self.node_id = node_id
        self.keys = keys
        self.on_datagram: Callable[[bytes, Address], None] = lambda payload, source: None
        self.on_message: Callable[[str, bytes], None] = lambda node_id, payload: None
        self.on_link_closed: Callable[[str], None] = lambda node_id: None
        self.echoes = Echoes(self.send_datagram)
        self._background = background.child()
        self._services: dict[str, StreamHandler] = {}
        self._warnings = ThrottledLog()
        self._sealer = Sealer(cluster_id, keys)
        self._handshakes = Handshakes(
            port,
            cluster_id,
            node_id,
            keys,
            self._background,
            offers=self._services.__contains__,
            on_accepted=self._accepted,
        )
        self._links = Links(
            node_id, self._handshakes, self._background, self._message, self._link_closed
        )
        self._reading = self._closed = False

    def on_call(self, callback: Callable[[Address], None]) -> None:
        """It hears of every connection to the port, before the caller has shown a key."""
        self._handshakes.on_call = callback

    async def start(self) -> None:
        self._reading = True
        asyncio.get_running_loop().add_reader(self.port.udp.fileno(), self._read_datagrams)
        self._handshakes.listen()
        self._background.spawn(self._sweep())

    async def close(self) -> None:
        """Peers see their links close. The port stays open for another Transport."""
        if self._reading and self.port.udp.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self.port.udp.fileno())
        self._reading, self._closed = False, True
        self._handshakes.close()
        await asyncio.sleep(0)  # Sockets that were just accepted reach their owners, and close.
        await self._background.close()

    def use_keys(self, keys: KeyRing) -> None:
        """Applies to datagrams and new connections. Open connections stay."""
        self.keys = keys
        self._sealer.use_keys(keys)
        self._handshakes.use_keys(keys)

    def hang_up_on_all_but(self, peers: Collection[str]) -> None:
        """With some peers to keep, a connection that has yet to say hello is spared too."""
        for connection in list(self._handshakes.connections):
            spared = bool(peers) if connection.peer is None else connection.peer in peers
            if not spared:
                connection.abort()

    @property
    def meets_other_keys(self) -> bool:
        """Whether an agent that was dialled of late had another key."""
        return clock.now() - self._handshakes.wrong_key_at < WRONG_KEY_SECONDS

    def send_datagram(self, address: Address, payload: bytes) -> None:
        if not self._closed:
            self._put(address, self._sealer.seal(address, payload))

    def send(
        self, node_id: str, address: Address | None, *payloads: bytes, bulk: bool = False
    ) -> None:
        """Never blocks, and may drop. With no address it uses the link or address that it has."""
        if self._closed:
            return
        if node_id == self.node_id:
            for payload in payloads:
                asyncio.get_running_loop().call_soon(self._message, node_id, payload)
        else:
            self._links.send(node_id, address, payloads, Lane.BULK if bulk else Lane.CONTROL)

    def serve(self, service: str, handler: StreamHandler) -> None:
        """The stream is closed when the handler returns, and aborted if it raises."""
        self._services[service] = handler

    async def open_stream(
        self,
        address: Address,
        service: str,
        node_id: str | None = None,
        hello_seconds: float | None = None,
    ) -> Stream:
        return await self._handshakes.dial(
            address,
            Lane.STREAM,
            node_id,
            lambda connection, hello: Stream(connection, hello.node_id),
            service=service,
            connect_seconds=STREAM_CONNECT_SECONDS,
            hello_seconds=hello_seconds or STREAM_HELLO_SECONDS,
        )

    def _accepted(self, connection: Connection, hello: Hello) -> None:
        if hello.lane is Lane.STREAM:
            self._background.spawn(self._handle(hello.service, Stream(connection, hello.node_id)))
        else:
            self._links.attach(connection, hello, hello.lane)

    async def _handle(self, service: str, stream: Stream) -> None:
        try:
            async with stream:
                await self._services[service](stream)
        except LinkError:
            return
        except Malformed as error:
            self._warnings.warn(
                "ended a malformed stream", peer=stream.peer, service=service, error=str(error)
            )

    def _read_datagrams(self) -> None:
        for _ in range(_DATAGRAMS_PER_TURN):
            try:
                datagram, name = self.port.udp.recvfrom(MAX_DATAGRAM + 1)
            except OSError:
                return
            source = source_address(name)
            try:
                opened = self._sealer.open(datagram, source)
            except Malformed as error:
                self._warnings.warn("dropped a datagram", source=str(source), cause=str(error))
                continue
            if opened.answer is not None:
                self._put(*opened.answer)
            if opened.payload is not None:
                receive = self.echoes.receive if opened.payload[:1] == MARK else self.on_datagram
                self._call(receive, opened.payload, source)

    def _put(self, address: Address, datagram: bytes) -> None:
        try:
            self.port.send_datagram(address, datagram)
        except OSError as error:
            self._warnings.warn("cannot send a datagram", to=str(address), cause=describe(error))

    def _message(self, node_id: str, payload: bytes) -> None:
        self._call(self.on_message, node_id, payload)

    def _link_closed(self, node_id: str) -> None:
        self._call(self.on_link_closed, node_id)

    def _call(self, callback: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        if self._closed:
            return
        try:
            callback(*args, **kwargs)
        except Malformed as error:
            self._warnings.warn("dropped a malformed message", error=str(error))
        except Exception as error:  # noqa: BLE001 - asyncio would only log it and go on
            self._background.on_failure(error)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._links.close_idle()
            # Streams have no TCP_USER_TIMEOUT, which would also cut off a reader that is slow.
            for connection in list(self._handshakes.connections):
                if connection.is_unanswered():
                    connection.abort(TimeoutError())
