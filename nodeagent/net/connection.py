"""Frames over one TLS connection.

- A frame is a four-byte length and that many bytes. One reserved length says "finished".
- Whoever reads "finished" answers it, and the socket closes once both have said it, so an orderly
  end loses nothing that was in flight. Any other end is a failure.
- TLS runs on memory buffers here because asyncio's own layer keeps 256 KiB for each connection.
- Data is encrypted only as fast as the socket takes it, so a large frame never stalls the loop.
- Where there may be hundreds of connections, their handshakes, reads and writes take turns.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import deque
from collections.abc import Callable
from typing import cast

from nodeagent.codec import Malformed
from nodeagent.net.address import Address
from nodeagent.net.turns import Turns

MAX_FRAME = 64 * 2**20
MAX_HELLO = 4096
MAX_HANDSHAKE = 16 * 2**10
READ_BYTES = 64 * 2**10
LINGER_SECONDS = 60.0

_FINISHED = b"\xff\xff\xff\xff"
_RECORD_BYTES = 16 * 2**10
_BYTES_PER_TURN = 2**20
_UNANSWERED_TRIES = 5


def _ignore(*_: object) -> None:
    return None


class Connection(asyncio.BufferedProtocol):
    """Its owner sets the callbacks. `on_end` is called once, with None for an orderly end."""

    def __init__(
        self, context: ssl.SSLContext, remote: Address, dialled: bool, scratch: memoryview
    ) -> None:
        self.remote = remote
        self.dialled = dialled
        self.peer: str | None = None
        """Its node id, once it has said hello."""
        self.on_secure: Callable[[], None] = _ignore
        self.on_frame: Callable[[bytes], None] = _ignore
        self.on_drained: Callable[[], None] = _ignore
        self.on_end: Callable[[Exception | None], None] = _ignore
        self.on_released: Callable[[Connection], None] = _ignore
        self.handshake_turns: Turns | None = None
        self.data_turns: Turns | None = None
        self.frame_limit = MAX_HELLO
        self.queued_bytes = 0
        self.writable = True
        self._scratch = scratch
        self._loop = asyncio.get_running_loop()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=not dialled)
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._handshake_bytes = 0
        self._queue: deque[bytes | memoryview] = deque()
        self._linger: asyncio.TimerHandle | None = None
        self._secure = self._congested = self._ended = self._closed = False
        self._wants_reading = True
        self._read_queued = self._write_queued = False

    def send(self, *frames: bytes) -> None:
        """Queues without bound, so callers watch `queued_bytes`. Dropped unless `writable`."""
        if not self.writable:
            return
        pieces = [piece for frame in frames for piece in (len(frame).to_bytes(4, "big"), frame)]
        size = sum(map(len, pieces))
        if size <= _RECORD_BYTES:
            # Small frames share a record, and so one system call at each end.
            self._queue.append(b"".join(pieces))
        else:
            self._queue.extend(map(memoryview, pieces))
        self.queued_bytes += size
        self._pump()

    def finish(self) -> None:
        """Ends in order, after what is queued. Frames arrive until the peer has finished too."""
        if self.writable:
            self.writable = False
            self._linger = self._loop.call_later(LINGER_SECONDS, self.abort, TimeoutError())
            self._queue.append(_FINISHED)
            self.queued_bytes += 4
            self._pump()

    def abort(self, error: Exception | None = None) -> None:
        """Ends at once. The peer sees a failure."""
        if self._closed:
            return
        self._closed, self.writable = True, False
        self._queue.clear()
        self._received.clear()
        self.queued_bytes = 0
        if self._linger is not None:
            self._linger.cancel()
        if self._transport is not None:
            self._transport.abort()
        self._end(error or ConnectionAbortedError("it was closed on this host"))
        self.on_released(self)
        # The callbacks refer back to this object, and would leave its buffers to the collector.
        self.on_secure = self.on_frame = self.on_drained = self.on_end = _ignore

    def set_reading(self, wanted: bool) -> None:
        self._wants_reading = wanted
        self._update_reading()

    def give_up_after(self, seconds: int) -> None:
        """Has the kernel end the connection once the peer has taken no data for that long."""
        self._set_option(socket.TCP_USER_TIMEOUT, seconds * 1000)
        self._set_option(socket.TCP_KEEPIDLE, seconds // 2)
        self._set_option(socket.TCP_KEEPINTVL, 1)

    def is_unanswered(self) -> bool:
        """Whether the peer's kernel has fallen silent, as opposed to its program not reading."""
        if self._transport is None or self._closed:
            return False
        tcp = self._transport.get_extra_info("socket")
        _, _, retransmits, probes = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return bool(max(retransmits, probes) >= _UNANSWERED_TRIES)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self._transport.abort()
            return
        self._set_option(socket.SO_KEEPALIVE, 1, socket.SOL_SOCKET)
        self._set_option(socket.TCP_NODELAY, 1)
        self._set_option(socket.TCP_KEEPIDLE, 5)
        self._set_option(socket.TCP_KEEPINTVL, 1)
        self._set_option(socket.TCP_KEEPCNT, _UNANSWERED_TRIES)
        if self.dialled:
            self.buffer_updated(0)  # The dialler speaks first.

    def get_buffer(self, sizehint: int) -> memoryview:
        # All connections share it: the loop fills it and calls `buffer_updated` in one step.
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._incoming.write(self._scratch[:nbytes])
        if not self._secure and not self.dialled:
            self._handshake_bytes += nbytes
            if self._handshake_bytes > MAX_HANDSHAKE:
                return self.abort(Malformed(f"its TLS handshake is over {MAX_HANDSHAKE} bytes"))
        turns = self.data_turns if self._secure else self.handshake_turns
        if turns is None or turns.take_or_queue(self._read_in_turn):
            return self._read()
        self._read_queued = True
        self._update_reading()

    def _read_in_turn(self) -> None:
        if not self._closed:
            self._read_queued = False
            self._update_reading()
            self._read()

    def _update_reading(self) -> None:
        if self._transport is None or self._closed:
            return
        if self._wants_reading and not self._read_queued:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()

    def _read(self) -> None:
        was_secure, failure = self._secure, None
        try:
            self._decrypt()
        except (ssl.SSLError, EOFError) as error:
            failure = error
        self._flush()  # After a failure this is the alert that tells the peer why.
        if self._secure and not was_secure:
            self.on_secure()
        self._deliver()
        if failure is not None:
            self.abort(failure)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(exc or EOFError("the other end closed it"))

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        # Not from here: asyncio is in the middle of a write, and closing under it is unsafe.
        self._loop.call_soon(self._pump)

    def _decrypt(self) -> None:
        try:
            if not self._secure:
                self._tls.do_handshake()
                self._secure = True
            while self._incoming.pending or self._tls.pending():
                if not (plain := self._tls.read(_RECORD_BYTES)):
                    raise EOFError("the other end closed it")
                self._received += plain
        except ssl.SSLWantReadError:
            return

    def _deliver(self) -> None:
        received = self._received
        while len(received) >= 4 and not self._ended:
            if received.startswith(_FINISHED):
                self._end(None)
                self.finish()
                self._pump()
                break
            end = 4 + int.from_bytes(received[:4], "big")
            if end - 4 > self.frame_limit:
                self.abort(Malformed(f"it sent a frame of more than {self.frame_limit} bytes"))
            elif len(received) >= end:
                frame = bytes(memoryview(received)[4:end])
                del received[:end]
                self.on_frame(frame)
            else:
                break
        if self._ended:
            received.clear()

    def _pump(self) -> None:
        if self._write_queued:
            return
        if self.data_turns is None or self.data_turns.take_or_queue(self._write_in_turn):
            self._write()
        else:
            self._write_queued = True

    def _write_in_turn(self) -> None:
        self._write_queued = False
        self._write()

    def _write(self) -> None:
        transport, allowance = self._transport, _BYTES_PER_TURN
        if transport is None or transport.is_closing():
            return
        while self._queue and not self._congested and not transport.is_closing():
            if allowance <= 0:
                self._loop.call_soon(self._pump)
                return
            piece = self._queue.popleft()
            if len(piece) > _RECORD_BYTES:
                self._queue.appendleft(piece[_RECORD_BYTES:])
                piece = piece[:_RECORD_BYTES]
            try:
                self._tls.write(piece)
            except ssl.SSLError as error:
                self._loop.call_soon(self.abort, error)
                return
            self.queued_bytes -= len(piece)
            allowance -= len(piece)
            self._flush()
        if not self._queue:
            self.on_drained()
            if self._ended and not self.writable:
                transport.close()

    def _flush(self) -> None:
        if self._transport is not None and self._outgoing.pending:
            data = self._outgoing.read()
            if not self._transport.is_closing():
                self._transport.write(data)

    def _end(self, error: Exception | None) -> None:
        if not self._ended:
            self._ended = True
            self.on_end(error)

    def _set_option(self, option: int, value: int, level: int = socket.IPPROTO_TCP) -> None:
        if self._transport is not None:
            with contextlib.suppress(OSError):  # Reset already, which the next read reports.
                self._transport.get_extra_info("socket").setsockopt(level, option, value)
