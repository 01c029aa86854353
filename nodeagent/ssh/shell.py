"""Running commands on one host. RemoteShell raises HostError for whatever fails."""

import contextlib
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodeagent.ssh.client import ControlMaster, SshClient
from nodeagent.ssh.config import SshTarget, read_config
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.processes import SshProcesses

COMMAND_WITHIN = 60.0
_SSH_FAILED = 255


@dataclass(frozen=True, slots=True)
class CommandResult:
    code: int
    output: bytes
    """With its standard error."""


class RemoteShell:
    """It logs in when first used, and again after the connection was lost."""

    def __init__(self, client: SshClient, target: SshTarget) -> None:
        self.target, self.config = target, read_config(target)
        self._client = client
        self._master: ControlMaster | None = None

    def connect(self) -> ControlMaster:
        if self._master is None or self._master.process.poll() is not None:
            self._disconnect()
            self._master = self._client.log_in(self.config)
        return self._master

    def run(
        self, command: Sequence[str], data: bytes = b"", within: float = COMMAND_WITHIN
    ) -> CommandResult:
        pipe = subprocess.PIPE
        process = self._start(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        with process, self.noticing_loss(within):
            try:
                output, _ = process.communicate(data, within)
            finally:
                self._client.processes.stop(process)
            _check_exit(process)
        return CommandResult(process.returncode, output)

    def open(self, command: Sequence[str]) -> "RemoteSession":
        ours, theirs = socket.socketpair()
        folder = self._client.processes.folder
        with theirs, tempfile.NamedTemporaryFile(dir=folder, delete=False) as errors:
            process = self._start(command, stdin=theirs, stdout=theirs, stderr=errors)
        return RemoteSession(self._client.processes, process, ours, Path(errors.name))

    @contextlib.contextmanager
    def noticing_loss(self, within: float) -> Iterator[None]:
        """Turns a time-out or a broken stream into `ssh_lost`, and drops the connection."""
        try:
            yield
        except (OSError, subprocess.TimeoutExpired) as error:
            self._disconnect()
            if isinstance(error, TimeoutError | subprocess.TimeoutExpired):
                raise HostError(
                    "ssh_lost", f"The host did not finish within {within:g} s."
                ) from None
            raise HostError("ssh_lost", "The SSH session was lost.") from None

    def _start(self, command: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
        """The user's login shell reads the words, and csh takes no newline in one."""
        words = [*self.connect().command(), shlex.join(command)]
        return self._client.processes.start(words, **streams)

    def _disconnect(self) -> None:
        if self._master is not None:
            self._client.processes.stop(self._master.process)
            self._master = None


class RemoteSession:
    """A command that we talk to. Use it within `RemoteShell.noticing_loss`."""

    def __init__(
        self,
        processes: SshProcesses,
        process: subprocess.Popen[bytes],
        stream: socket.socket,
        errors: Path,
    ) -> None:
        self.stream, self.output = stream, stream.makefile("rb")
        """Its standard input and output. The socket's time-out holds for both."""
        self._processes, self._process, self._errors = processes, process, errors

    def finish(self) -> bytes:
        """Its standard error, once its output has ended."""
        self._process.wait(COMMAND_WITHIN)
        _check_exit(self._process)
        return self._errors.read_bytes()

    def close(self) -> None:
        self.output.close()
        self.stream.close()
        self._processes.stop(self._process)


def _check_exit(process: subprocess.Popen[bytes]) -> None:
    if process.returncode == _SSH_FAILED or process.returncode < 0:
        raise ConnectionResetError
