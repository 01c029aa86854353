"""Running commands on one host."""

import asyncio
import contextlib
import shlex
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import asyncssh
from asyncssh import SSHClientConnection, SSHClientProcess

from nodeagent.ray.launcher.config import Destination
from nodeagent.ray.launcher.dialer import Dialer
from nodeagent.ray.launcher.fault import HostFault

COMMAND_WITHIN = 60.0
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Done:
    code: int
    output: bytes


class Shell:
    """It logs in when first used, and again after the connection was lost."""

    def __init__(self, dialer: Dialer, destination: Destination) -> None:
        self._dialer, self.destination = dialer, destination
        self._connection: SSHClientConnection | None = None

    def connect(self) -> SSHClientConnection:
        if self._connection is None:
            self._connection = self._dialer.dial(self.destination)
        return self._connection

    def run(
        self, command: Sequence[str], data: bytes = b"", within: float = COMMAND_WITHIN
    ) -> Done:
        process = self.start(command, stderr=asyncssh.STDOUT)

        async def finish() -> Done:
            with contextlib.suppress(BrokenPipeError):  # It may have ended without reading.
                process.stdin.write(data)
                process.stdin.write_eof()
            output = await process.stdout.read()
            await process.wait_closed()
            if process.returncode is None:
                raise ConnectionResetError
            return Done(process.returncode, output)

        return self.wait(finish(), within)

    def start(self, command: Sequence[str], stderr: int = asyncssh.PIPE) -> SSHClientProcess[bytes]:
        """The user's login shell reads the words, and csh takes no newline in one."""
        line = shlex.join(command)
        return self.wait(self.connect().create_process(line, encoding=None, stderr=stderr))

    def wait(self, work: Awaitable[T], within: float | None = COMMAND_WITHIN) -> T:
        try:
            return self._dialer.loop.wait(work, within)
        except TimeoutError:
            fault = HostFault("ssh_lost", f"The host did not finish within {within:g} s.")
        except (OSError, asyncssh.Error, asyncio.IncompleteReadError) as error:
            cause = f" ({error})" if isinstance(error, asyncssh.Error) else ""
            fault = HostFault("ssh_lost", f"The SSH session was lost{cause}.")
        if self._connection is not None:
            self._dialer.loop.wait(_abort(self._connection))
            self._connection = None
        raise fault


async def _abort(connection: SSHClientConnection) -> None:
    connection.abort()
