"""A port on this machine's loopback that only this user may connect to.

- It listens on both 127.0.0.1 and ::1, since `localhost` may mean either. If another program has
  the port on one of them, it is refused on both, or a browser might be sent to that program.
- Loopback is open to all of a machine's users. So each connection's caller is checked.
"""

import asyncio
import contextlib
import errno
import functools
import os
import resource
import socket
from collections.abc import Awaitable, Callable
from typing import Self

from nodeagent.client.callers import CallerCheck
from nodeagent.client.connection import Remark
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.exec.tcp_reset import reset

MAX_CONNECTIONS = 400
"""For all of a program's ports. More wait their turn. An agent takes 512 requests of one user."""
_OPEN_FILES = 8192
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_TRIES_FOR_ANY_PORT = 20


class LocalPort:
    def __init__(self, port: int) -> None:
        """Listens at once, or raises `port_in_use`. With 0, on any port that is free."""
        for _ in range(1 if port else _TRIES_FOR_ANY_PORT):
            try:
                self._listeners = _listen(port)
            except OSError as error:
                cause = os.strerror(error.errno or 0)
            else:
                self.port: int = self._listeners[0].getsockname()[1]
                return
        raise Refusal("port_in_use", f"Cannot listen on port {port} of this machine ({cause}).")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()

    async def serve(
        self, handle: Callable[[socket.socket], Awaitable[None]], remark: Remark
    ) -> None:
        """Never returns. `handle` gets each connection, non-blocking, in a task of its own."""
        _allow_open_files()
        slots, callers = _slots_of(asyncio.get_running_loop()), CallerCheck(self.port)

        async def serve_one(connection: socket.socket) -> None:
            with connection:
                try:
                    await callers.require_own(connection)
                except Refusal as refusal:
                    remark(f"Refused a connection to port {self.port}: {refusal.message}.")
                    reset(connection)
                else:
                    await handle(connection)

        async def accept(listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    await asyncio.sleep(0.1)  # Out of descriptors, or the caller has gone.
                    continue
                await slots.acquire()
                # A task that is cancelled before it begins runs no `finally`.
                task = tasks.create_task(serve_one(connection))
                task.add_done_callback(lambda _: slots.release())

        async with asyncio.TaskGroup() as tasks:
            await first_of(*(accept(listener, tasks) for listener in self._listeners))


@functools.cache
def _slots_of(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(MAX_CONNECTIONS)


def _listen(port: int) -> list[socket.socket]:
    with contextlib.ExitStack() as undo:
        first = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        listeners = [undo.enter_context(first)]
        try:
            address = ("::1", first.getsockname()[1])
            second = socket.create_server(address, family=socket.AF_INET6, backlog=socket.SOMAXCONN)
            listeners.append(second)
        except OSError as error:
            if error.errno not in _NO_IPV6:
                raise
        undo.pop_all()
    for listener in listeners:
        listener.setblocking(False)
    return listeners


def _allow_open_files() -> None:
    """Each connection takes two, and macOS begins with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
