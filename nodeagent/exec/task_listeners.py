"""Which socket a connection to a task's port would reach, and whether that is the task's own.

Tasks share a host's loopback with each other and with its services, and the agent is root. So it
leads callers only to a socket that one of the task's own processes holds. All of this blocks, and
looks at the network that the thread is in.
"""

from collections.abc import Callable, Iterator

from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.container import members
from nodeagent.exec.tcp_sockets import (
    LISTENING,
    TcpSocket,
    inodes_held_by,
    listener_at,
    tcp_sockets,
)

_LOOPBACK = ("127.0.0.1", "::1")


class ForeignListener(Exception):
    """Something listens on the port, and it is not the task."""


class TaskListeners:
    def __init__(self, root: processes.Process | None, container: str | None) -> None:
        """`root` is Docker's init or the keeper, or None if that cannot be seen."""
        self.root, self._container = root, container
        self._known: set[int] = set()
        """The inodes of listeners that were found to be the task's."""

    def find(
        self, port: int, is_trusted: Callable[[TcpSocket], bool] = lambda listener: False
    ) -> tuple[str, TcpSocket]:
        """With the address to connect to. Raises ForeignListener or ConnectionRefusedError."""
        taken = False
        for ip in _addresses(port):
            if listener := listener_at(ip, port):
                if is_trusted(listener) or self.holds(listener):
                    return ip, listener
                # One that has closed since it was seen was nobody else's.
                taken = taken or listener_at(ip, port) is not None
        raise ForeignListener if taken else ConnectionRefusedError

    def holds(self, listener: TcpSocket) -> bool:
        # One look may miss a server that forks and exits just then, as a daemon does.
        looks = (inodes_held_by(each.pid for each in self._processes()) for _ in range(2))
        if listener.inode in self._known or any(listener.inode in held for held in looks):
            self._known.add(listener.inode)
            return True
        return False

    def _processes(self) -> list[processes.Process]:
        if self._container is not None:
            return members(self._container)
        # The keeper adopts whatever the command leaves behind.
        everyone, root = processes.living(), self.root
        return processes.descendants({root.pid}, everyone) if root and root in everyone else []


def _addresses(port: int) -> Iterator[str]:
    yield from _LOOPBACK
    others = (it.ip for it in tcp_sockets(LISTENING) if it.port == port)
    yield from (str(ip) for ip in others if not ip.is_unspecified)
