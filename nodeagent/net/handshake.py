"""From a bare socket to a connection with a known peer.

- After TLS the dialler says hello and the acceptor answers. TLS 1.3 lets a rejected client finish
  its handshake, so only the answer proves that a connection is up.
- The hello names the node that is wanted, because an address may have passed to another.
- Connections that have not said hello are bounded in number and in time. The oldest makes room
  for the newest, so that idle strangers cannot keep a peer out.
- All handshakes take turns, and so does the data of streams. Callers have one queue and each lane's
  dials another, so that no crowd delays the dial of a control link.
"""

import asyncio
import dataclasses
import enum
import functools
import math
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.codec import Codec, Malformed
from nodeagent.net.address import Address
from nodeagent.net.certificates import make_contexts
from nodeagent.net.connection import MAX_FRAME, READ_BYTES, Connection
from nodeagent.net.keys import KeyRing
from nodeagent.net.port import Port, source_address
from nodeagent.net.streams import LinkError, describe
from nodeagent.net.throttled_log import ThrottledLog
from nodeagent.net.turns import Turns

WIRE_VERSION = 1
OLDEST_WIRE_VERSION = 1
NOT_OFFERED = "does not offer"
MAX_STRANGERS = 256
STRANGER_SECONDS = 5.0
HANDSHAKE_STEPS_PER_PASS = 4
STREAM_STEPS_PER_PASS = 8

_ACCEPTS_PER_TURN = 16
_KEY_ALERTS = ("UNKNOWN_CA", "BAD_CERTIFICATE", "DECRYPT_ERROR")

T = TypeVar("T")


class Lane(enum.StrEnum):
    CONTROL = "control"
    BULK = "bulk"
    STREAM = "stream"


@dataclass(frozen=True, slots=True)
class Hello:
    version: int
    oldest_version: int
    cluster_id: str
    node_id: str
    run: bytes
    """New at each start, so that a peer can tell which of its links are stale."""
    lane: Lane = Lane.CONTROL
    service: str = ""
    wanted: str | None = None
    accepted: bool = True


HELLO: Codec[Hello] = Codec(Hello)


class Handshakes:
    """Dials and accepts, and knows every open connection."""

    def __init__(
        self,
        port: Port,
        cluster_id: str,
        node_id: str,
        keys: KeyRing,
        background: Background,
        offers: Callable[[str], bool],
        on_accepted: Callable[[Connection, Hello], None],
    ) -> None:
        self.connections: set[Connection] = set()
        self.on_call: Callable[[Address], None] = lambda source: None
        self._port = port
        self._hello = Hello(WIRE_VERSION, OLDEST_WIRE_VERSION, cluster_id, node_id, os.urandom(8))
        self._background = background
        self._offers = offers
        self._on_accepted = on_accepted
        self._scratch = memoryview(bytearray(READ_BYTES))
        self._strangers: dict[Connection, asyncio.TimerHandle] = {}
        self._caller_turns = Turns(HANDSHAKE_STEPS_PER_PASS)
        self._dial_turns = {lane: Turns(HANDSHAKE_STEPS_PER_PASS) for lane in Lane}
        self._stream_turns = Turns(STREAM_STEPS_PER_PASS)
        self._warnings = ThrottledLog()
        self._listening = self._closed = False
        self.wrong_key_at = -math.inf
        self.use_keys(keys)

    def use_keys(self, keys: KeyRing) -> None:
        self._contexts = make_contexts(keys)

    def listen(self) -> None:
        if not self._closed:
            self._listening = True
            asyncio.get_running_loop().add_reader(self._port.tcp.fileno(), self._accept)

    def close(self) -> None:
        if self._listening and self._port.tcp.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._port.tcp.fileno())
        self._listening, self._closed = False, True
        for connection in list(self.connections):
            connection.abort()

    async def dial(
        self,
        address: Address,
        lane: Lane,
        wanted: str | None,
        attach: Callable[[Connection, Hello], T],
        *,
        service: str = "",
        connect_seconds: float,
        hello_seconds: float,
    ) -> T:
        """Calls `attach` as the answer is read, since frames may be right behind it."""
        if self._closed:
            raise LinkError("unreachable", f"Cannot reach {address} (this agent is stopping).")
        loop = asyncio.get_running_loop()
        hello = dataclasses.replace(self._hello, lane=lane, service=service, wanted=wanted)
        connection = self._connection(self._contexts.dialling, address, dialled=True)
        connection.handshake_turns = self._dial_turns[lane]
        outcome: asyncio.Future[T | LinkError] = loop.create_future()

        def answered(frame: bytes) -> None:
            try:
                answer = HELLO.decode(frame)
                self._check_answer(hello, answer, address)
            except (Malformed, LinkError) as error:
                connection.abort(error)
                return
            if not outcome.done():
                self._admit(connection, answer.node_id, lane)
                outcome.set_result(attach(connection, answer))

        def ended(error: Exception | None) -> None:
            if not outcome.done():
                outcome.set_result(_dial_error(address, error or EOFError("it hung up")))

        connection.on_secure = lambda: connection.send(HELLO.encode(hello))
        connection.on_frame, connection.on_end = answered, ended
        try:
            tcp = await self._connect(address, connect_seconds)
            await loop.create_connection(lambda: connection, sock=tcp)
            await asyncio.wait([outcome], timeout=hello_seconds)
            if not outcome.done():
                raise TimeoutError
        except OSError as error:
            connection.abort(error)
        except asyncio.CancelledError:
            connection.abort()
            raise
        if isinstance(result := outcome.result(), LinkError):
            if result.code == "wrong_key":
                self.wrong_key_at = clock.now()
            raise result
        return result

    async def _connect(self, address: Address, seconds: float) -> socket.socket:
        tcp = self._port.socket_towards(address)
        try:
            async with asyncio.timeout(seconds):
                await asyncio.get_running_loop().sock_connect(tcp, (address.host, address.port))
        except BaseException:
            tcp.close()
            raise
        return tcp

    def _check_answer(self, hello: Hello, answer: Hello, address: Address) -> None:
        if answer.cluster_id != hello.cluster_id:
            raise LinkError("wrong_key", f"The agent at {address} belongs to another cluster.")
        if not _compatible(answer):
            problem = "runs a release that is too far from this one; upgrade the older of the two"
        elif hello.wanted not in (None, answer.node_id):
            problem = f"is node {answer.node_id}, not node {hello.wanted}"
        elif not answer.accepted:
            problem = f"{NOT_OFFERED} {hello.service!r}; it may be starting, or an older release"
        else:
            return
        raise LinkError("unreachable", f"The agent at {address} {problem}.")

    def _connection(self, context: ssl.SSLContext, remote: Address, dialled: bool) -> Connection:
        connection = Connection(context, remote, dialled, self._scratch)
        connection.on_released = self._released
        self.connections.add(connection)
        return connection

    def _admit(self, connection: Connection, peer: str, lane: Lane) -> None:
        connection.frame_limit, connection.peer = MAX_FRAME, peer
        if lane is Lane.STREAM:
            connection.data_turns = self._stream_turns

    def _released(self, connection: Connection) -> None:
        self.connections.discard(connection)
        if timer := self._strangers.pop(connection, None):
            timer.cancel()

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        # Fewer than take a step, or a peer would have to make room before its turn came.
        for _ in range(1 if self._caller_turns.has_queue else _ACCEPTS_PER_TURN):
            try:
                tcp, name = self._port.tcp.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Out of descriptors. The socket stays readable, and would spin the loop.
                self._warnings.warn("cannot accept connections", error=describe(error))
                loop.remove_reader(self._port.tcp.fileno())
                loop.call_later(0.25, self.listen)
                return
            self.on_call(source_address(name))
            if len(self._strangers) >= MAX_STRANGERS:
                next(iter(self._strangers)).abort(OSError("too many await their handshake"))
            connection = self._connection(self._contexts.accepting, source_address(name), False)
            connection.handshake_turns = self._caller_turns
            connection.on_frame = functools.partial(self._answer_hello, connection)
            connection.on_end = functools.partial(self._log_refusal, connection.remote)
            timer = loop.call_later(STRANGER_SECONDS, connection.abort, TimeoutError())
            self._strangers[connection] = timer
            self._background.spawn(self._adopt(tcp, connection))

    async def _adopt(self, tcp: socket.socket, connection: Connection) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, tcp)
        except OSError as error:
            tcp.close()
            connection.abort(error)

    def _answer_hello(self, connection: Connection, frame: bytes) -> None:
        try:
            hello = HELLO.decode(frame)
        except Malformed as error:
            connection.abort(error)
            return
        accepted = (
            _compatible(hello)
            and hello.cluster_id == self._hello.cluster_id
            and hello.wanted in (None, self._hello.node_id)
            and (hello.lane is not Lane.STREAM or self._offers(hello.service))
        )
        connection.send(HELLO.encode(dataclasses.replace(self._hello, accepted=accepted)))
        if accepted:
            self._strangers.pop(connection).cancel()
            self._admit(connection, hello.node_id, hello.lane)
            self._on_accepted(connection, hello)
        else:
            connection.on_frame = lambda frame: None
            connection.on_end = lambda error: None
            connection.finish()

    def _log_refusal(self, remote: Address, error: Exception | None) -> None:
        # A dialler that gives up, or a port scan, is not worth a line.
        if error is not None and not isinstance(error, EOFError | ConnectionError):
            cause = "it has another cluster key" if _is_wrong_key(error) else describe(error)
            self._warnings.warn("refused a connection", source=remote.host, cause=cause)


def _compatible(hello: Hello) -> bool:
    return hello.version >= OLDEST_WIRE_VERSION and hello.oldest_version <= WIRE_VERSION


def _is_wrong_key(error: Exception) -> bool:
    return isinstance(error, ssl.SSLCertVerificationError) or (
        isinstance(error, ssl.SSLError) and any(alert in str(error) for alert in _KEY_ALERTS)
    )


def _dial_error(address: Address, error: Exception) -> LinkError:
    if isinstance(error, LinkError):
        return error
    if _is_wrong_key(error):
        return LinkError("wrong_key", f"The agent at {address} has a different cluster key.")
    foreign = isinstance(error, ssl.SSLError | Malformed)
    cause = "what answers there is not a nodeagent" if foreign else describe(error)
    return LinkError("unreachable", f"Cannot reach {address} ({cause}).")
