"""A command beside a process task. The keeper starts it, on pipes or a terminal made here."""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import struct
import termios
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.keeper import records
from nodeagent.exec.racing import readable
from nodeagent.exec.session import HANG_UP_SECONDS, STDERR, STDOUT

_READ_BYTES = 64 * 1024

_LATE_BYTES = 1024 * 1024
"""What is read after the exit: all that the pipes held, but not a daemon's output for ever."""
_KILLED = 128 + signal.SIGKILL
_IUTF8 = 0o40000
"""Python names it only from 3.13."""


def connect_to_keeper(folder: Path, host: str, name: str = "control") -> socket.socket:
    """Blocks, since the socket is on the state folder's disk."""
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as closing:
        try:
            link = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            link.setblocking(False)
            # The folder's own path may be too long for a socket's address.
            place = os.open(folder, os.O_PATH)
            closing.callback(os.close, place)
            link.connect(f"/proc/self/fd/{place}/{name}")
        except OSError as error:
            raise _takes_no_command(host, error) from error
        undo.pop_all()
    return link


def _takes_no_command(host: str, error: OSError) -> Refusal:
    message = f"The task on {host} takes no command now, and may be stopping ({error.strerror})."
    return Refusal("exec_failed", message)


def open_process_session(
    link: socket.socket,
    command: tuple[str, ...],
    terminal: tuple[int, int] | None,
    stdin: bool,
    env: dict[str, str],
    host: str,
) -> "ProcessSession":
    request = records.Program()
    request.arguments = tuple(map(os.fsencode, command))
    request.env = tuple((os.fsencode(name), os.fsencode(value)) for name, value in env.items())
    request.terminal = terminal is not None
    if len(request.encode()) > records.COMMAND_BYTES:
        link.close()
        raise Refusal("exec_failed", f"The command is too long to run beside the task on {host}.")
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

        def pair(own: int, other: int) -> tuple[int, int]:
            ours.callback(os.close, own)
            theirs.callback(os.close, other)
            os.set_blocking(own, False)
            return own, other

        try:
            ours.enter_context(link)
            if terminal is not None:
                master, slave = pair(*os.openpty())
                _set_size(master, *terminal)
                _erase_whole_characters(master)
                feed, outputs, stdio = os.dup(master), {master: STDOUT}, [slave] * 3
                ours.callback(os.close, feed)
            else:
                feed, their_input = pair(*reversed(os.pipe()))
                (out, their_out), (err, their_err) = pair(*os.pipe()), pair(*os.pipe())
                outputs, stdio = {out: STDOUT, err: STDERR}, [their_input, their_out, their_err]
            socket.send_fds(link, [request.encode()], stdio)
        except OSError as error:
            raise _takes_no_command(host, error) from error
        ours.pop_all()
    return ProcessSession(link, feed, outputs, terminal is not None, stdin)


def _set_size(terminal: int, rows: int, columns: int) -> None:
    size = [min(max(number, 0), 0xFFFF) for number in (rows, columns)]
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))


def _erase_whole_characters(terminal: int) -> None:
    modes = termios.tcgetattr(terminal)
    modes[0] |= _IUTF8
    termios.tcsetattr(terminal, termios.TCSANOW, modes)


class ProcessSession:
    def __init__(
        self, link: socket.socket, feed: int, outputs: dict[int, int], terminal: bool, stdin: bool
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._link = link
        self._feed: int | None = feed
        self._outputs = outputs
        self._descriptors = list(outputs)
        self._terminal = terminal
        self._code: int = _KILLED
        self._late_bytes = 0
        self._exited = asyncio.Event()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writing = asyncio.Lock()
        self._loop.add_reader(link.fileno(), self._hear_exit)
        if not stdin and not terminal:
            self._close_feed()

    async def read(self) -> tuple[int, bytes] | None:
        while self._outputs and self._late_bytes < _LATE_BYTES:
            # A command that never pauses must not keep the event loop to itself.
            await asyncio.sleep(0)
            if chunk := self._read_now():
                return chunk
            if self._exited.is_set() or not self._outputs:
                break
            self._readable.clear()
            for descriptor in self._outputs:
                self._loop.add_reader(descriptor, self._readable.set)
            try:
                await self._readable.wait()
            finally:
                for descriptor in self._outputs:
                    self._loop.remove_reader(descriptor)
        return None

    async def write(self, data: bytes) -> None:
        async with self._writing:
            while data and self._feed is not None and not self._exited.is_set():
                try:
                    data = data[os.write(self._feed, data) :]
                except BlockingIOError:
                    self._writable.clear()
                    self._loop.add_writer(self._feed, self._writable.set)
                    try:
                        await self._writable.wait()
                    finally:
                        if self._feed is not None:
                            self._loop.remove_writer(self._feed)
                except OSError:
                    self._close_feed()

    async def close_input(self) -> None:
        if self._terminal:
            await self.write(b"\x04")
        async with self._writing:
            self._close_feed()

    async def resize(self, rows: int, columns: int) -> None:
        if self._terminal and self._descriptors:
            _set_size(self._descriptors[0], rows, columns)

    async def wait(self) -> int:
        await self._exited.wait()
        return self._code

    async def close(self) -> None:
        try:
            await self._end_before_its_input()
        finally:
            await self._close()

    async def _end_before_its_input(self) -> None:
        """Or the command would take input that was cut off for the whole of it."""
        if self._feed is not None and not (self._terminal or self._exited.is_set()):
            self._hang_up()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HANG_UP_SECONDS):
                    await readable(self._feed)  # As a pipe's writing end is, once it has no reader.

    async def _close(self) -> None:
        self._close_feed()
        self._outputs = {}
        while self._descriptors:
            descriptor = self._descriptors.pop()
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        try:
            if self._terminal:
                # Closing the terminal has sent SIGHUP.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HANG_UP_SECONDS):
                        await self._exited.wait()
        finally:
            self._hang_up()

    def _read_now(self) -> tuple[int, bytes] | None:
        for descriptor, stream in list(self._outputs.items()):
            try:
                data = os.read(descriptor, _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                # This is how a terminal ends.
                data = b""
            del self._outputs[descriptor]
            if data:
                # Back in at the end, so that the streams take turns.
                self._outputs[descriptor] = stream
                self._late_bytes += len(data) if self._exited.is_set() else 0
                return stream, data
        return None

    def _hear_exit(self) -> None:
        with contextlib.suppress(OSError):
            if answer := self._link.recv(1):
                self._code = answer[0]
        self._hang_up()

    def _hang_up(self) -> None:
        if not self._exited.is_set():
            self._loop.remove_reader(self._link.fileno())
            self._link.close()
        for event in (self._exited, self._readable, self._writable):
            event.set()

    def _close_feed(self) -> None:
        if self._feed is not None:
            self._loop.remove_writer(self._feed)
            os.close(self._feed)
            self._feed = None
            self._writable.set()
