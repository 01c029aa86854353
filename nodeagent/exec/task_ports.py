"""Connecting to a port on which a task listens, from inside the task's network.

It asks the kernel which socket it would reach before it connects, and again afterwards, since a
port can change hands.
"""

import asyncio
import contextlib
import ctypes
import os
import socket
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.docker.container import ContainerAttempt
from nodeagent.exec.docker.engine import EngineDown, EngineError
from nodeagent.exec.dying import still_there
from nodeagent.exec.keeper.container import first_process
from nodeagent.exec.task_listeners import ForeignListener, TaskListeners
from nodeagent.exec.tcp_sockets import listener_at
from nodeagent.exec.threads import Threads

CONNECT_SECONDS = 10.0
_CLONE_NEWNET = 0x40000000


class TaskPorts:
    def __init__(self) -> None:
        self._threads = Threads("task-ports", 4)
        self._networks: WeakKeyDictionary[LocalAttempt, _TaskNetwork] = WeakKeyDictionary()

    async def check(self, attempt: LocalAttempt, port: int) -> None:
        """Raises the Refusal that `connect` would, without troubling the server."""
        with _explaining(attempt, port):
            (await self._threads((await self._network_of(attempt)).prepare, port))[0].close()

    async def connect(self, attempt: LocalAttempt, port: int) -> socket.socket:
        with _explaining(attempt, port), contextlib.ExitStack() as undo:
            network = await self._network_of(attempt)
            connection, ip = await self._threads(network.prepare, port)
            undo.enter_context(connection)
            async with asyncio.timeout(CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(connection, (ip, port))
            await self._threads(network.confirm, connection)
            undo.pop_all()
        return connection

    async def _network_of(self, attempt: LocalAttempt) -> "_TaskNetwork":
        if attempt not in self._networks:
            container = None
            if isinstance(attempt, ContainerAttempt):
                if (state := await attempt.inspect()) is None:
                    raise ConnectionRefusedError
                container = state.id
            self._networks[attempt] = await self._threads(_TaskNetwork, attempt, container)
        return self._networks[attempt]


@contextlib.contextmanager
def _explaining(attempt: LocalAttempt, port: int) -> Iterator[None]:
    job, host = attempt.assignment.key.job, attempt.host
    try:
        yield
    except ForeignListener:
        message = (
            f"Port {port} on {host} belongs to another program, not to job {job}'s task. "
            f"If that has taken another port, `nodeagentctl logs {job}` may say which."
        )
        raise Refusal("foreign_port", message) from None
    except (ConnectionError, TimeoutError, FileNotFoundError):
        message = f"Job {job} is not listening on port {port} on {host}."
        raise Refusal("not_listening", message) from None
    except (EngineDown, EngineError) as error:
        raise Refusal("docker_down", f"Docker on {host} is in trouble: {error}.") from None
    except PermissionError:
        message = f"The agent on {host} cannot enter job {job}'s network; run that agent as root."
        raise Refusal("agent_not_root", message) from None
    except OSError as error:
        message = f"{host} cannot connect to port {port} of job {job}: {error.strerror}."
        raise Refusal("host_error", message) from None


class _TaskNetwork:
    """All of it blocks."""

    def __init__(self, attempt: LocalAttempt, container: str | None) -> None:
        self._is_the_hosts = attempt.launch.network_mode == "host"
        if container is not None:
            root = first_process(container)
        else:
            status = attempt.folder.read_status()
            root = still_there(status.pid, status.ticks) if status else None
        if root is None:
            raise ConnectionRefusedError
        self._root = root
        """Docker's init, or the keeper."""
        self._listeners = TaskListeners(root, container)

    def prepare(self, port: int) -> tuple[socket.socket, str]:
        """A socket of the task's network, and the address to connect it to."""
        with self._entered():
            ip, _ = self._listeners.find(port)
            connection = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
        connection.setblocking(False)
        return connection, ip

    def confirm(self, connection: socket.socket) -> None:
        """There may be no listener now: a debugger closes its own at the first connection."""
        with self._entered():
            listener = listener_at(*connection.getpeername()[:2])
        if listener and not self._listeners.holds(listener):
            raise ForeignListener

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Moves only this thread. A socket stays in the network in which it was made."""
        if self._is_the_hosts:
            yield
            return
        with (
            open("/proc/thread-self/ns/net", "rb") as ours,
            open(f"/proc/{self._root.pid}/ns/net", "rb") as theirs,
        ):
            if not still_there(self._root.pid, self._root.ticks):
                raise ConnectionRefusedError
            _set_network(theirs.fileno())
            try:
                yield
            finally:
                _set_network(ours.fileno())


def _set_network(descriptor: int) -> None:
    """Python has `os.setns` only from 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
