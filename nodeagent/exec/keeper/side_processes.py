"""Commands that run beside a task: `exec` and health checks.

The keeper starts them, so they share the task's user, cgroup and limits, and end with it. The agent
connects to the `control` socket and sends a Command with three descriptors. The answer is one byte,
the exit code. Hanging up kills the command.

They are no reason for a task to last: when its command has ended they get a moment, not its grace.
"""

import _socket
import os
import sys

from nodeagent.exec.keeper import processes, records
from nodeagent.exec.keeper.processes import signal
from nodeagent.exec.keeper.spawn import spawn

_MOST_AT_ONCE = 64
OUTLAST_SECONDS = 2.0


def listen_in(folder: str, name: str) -> _socket.socket:
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        # The folder's own path may be too long for a socket's address.
        os.chdir(folder)
        listener.bind(name)
        listener.listen(_MOST_AT_ONCE)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    finally:
        os.chdir("/")
    return listener


def receive_command(link: _socket.socket) -> tuple[bytes, list[int]]:
    """A Program, and its three descriptors. Raises OSError or EOFError."""
    flags = _socket.MSG_CMSG_CLOEXEC | _socket.MSG_DONTWAIT
    data, extras, _, _ = link.recvmsg(records.COMMAND_BYTES, _socket.CMSG_SPACE(12), flags)
    raw = b"".join(extra[2] for extra in extras)
    stdio = [int.from_bytes(raw[at : at + 4], sys.byteorder) for at in range(0, len(raw), 4)]
    if len(stdio) != 3:
        for received in stdio:
            os.close(received)
        raise EOFError
    return data, stdio


class SideProcesses:
    def __init__(self, plan: records.KeeperPlan) -> None:
        self._plan = plan
        self._listener: _socket.socket | None = None
        self._links: dict[int, _socket.socket] = {}
        self._pids: dict[int, int] = {}
        """By the descriptor of their link."""
        self._on_terminals: set[int] = set()

    def listen(self, folder: str) -> None:
        self.shut()
        if not self._plan.takes_commands:
            return
        try:
            self._listener = listen_in(folder, "control")
        except OSError:
            return  # The task can run without.

    def shut(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def descriptors(self) -> list[int]:
        if self._listener is None or len(self._links) >= _MOST_AT_ONCE:
            return list(self._links)
        return [*self._links, self._listener.fileno()]

    def serve(self, descriptor: int) -> None:
        try:
            if descriptor in self._pids:
                self._kill(self._pids[descriptor])
                self._drop(descriptor)
            elif descriptor in self._links:
                self._start(descriptor)
            elif self._listener is not None and descriptor == self._listener.fileno():
                accepted = self._listener._accept()[0]  # type: ignore[attr-defined]
                self._links[accepted] = _socket.socket(fileno=accepted)
        except (OSError, ValueError, EOFError):
            self._drop(descriptor)

    def hang_up(self) -> None:
        """An interactive shell ignores SIGTERM."""
        if self._on_terminals:
            found = [each for each in processes.living() if each.session in self._on_terminals]
            processes.signal_each(found, signal.SIGHUP)

    def kill_all(self) -> None:
        for pid in self._pids.values():
            self._kill(pid)

    def exited(self, pid: int, code: int) -> None:
        for descriptor in [link for link, each in self._pids.items() if each == pid]:
            try:
                self._links[descriptor].send(bytes([code]))
            except OSError:
                continue
            finally:
                self._drop(descriptor)

    def _start(self, descriptor: int) -> None:
        data, stdio = receive_command(self._links[descriptor])
        try:
            if self._listener is None:
                raise EOFError
            command = records.Program()
            command.load(data)
            self._pids[descriptor], outcome = spawn(self._plan, command, stdio)
            os.close(outcome)
            if command.terminal:
                self._on_terminals.add(self._pids[descriptor])
        finally:
            for received in stdio:
                os.close(received)

    def _kill(self, pid: int) -> None:
        everyone = processes.living()
        session = [process for process in everyone if pid in (process.pid, process.session)]
        processes.signal_each(session + processes.descendants({pid}, everyone), signal.SIGKILL)

    def _drop(self, descriptor: int) -> None:
        self._on_terminals.discard(self._pids.pop(descriptor, 0))
        if link := self._links.pop(descriptor, None):
            link.close()
