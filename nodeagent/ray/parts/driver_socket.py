"""The socket through which a driver's job gets a command into the worker's sandbox.

The job sends Ray's token with two descriptors, its input and its output, and gets back an exit
code. Whoever has the token can already run anything there, through Ray.

The executor's `exec` cannot stand in for it. The job runs as its owner, who must not reach a
keeper's socket, and a session through the agent would stall the driver while the agent is stopped.
"""

import asyncio
import contextlib
import hmac
import json
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeagent.exec.racing import first_of, readable
from nodeagent.ray.config import digest
from nodeagent.ray.folder import ClusterFolder, make_passable
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.sandbox import SHARED, Invocation
from nodeagent.socket_path import short_path

_ADMITTED = b"+"
RAYS_PYTHON = ""
"""As a command's first word."""
_CANNOT_START = 126
_HANDSHAKE_WITHIN = 10.0


def request(command: Sequence[str], env: dict[str, str], upload_bytes: int = 0) -> bytes:
    """The first line of input for `inside/run_command.py`."""
    return json.dumps({"command": list(command), "env": env, "size": upload_bytes}).encode() + b"\n"


@contextlib.contextmanager
def request_pipe(command: Sequence[str], env: dict[str, str]) -> Iterator[int]:
    """The whole input of a command with no upload. Leaving the block ends the command."""
    out, into = os.pipe()
    try:
        os.write(into, request(command, env))
        yield out
    finally:
        os.close(out)
        os.close(into)


def shell_request(env: dict[str, str], terminal: tuple[int, int] | None) -> bytes:
    """For `inside/shell.py`. A worker that knows of no shell runs the command, and exits with 0."""
    shell = {"terminal": terminal}
    return json.dumps({"command": ["true"], "env": env, "size": 0, "shell": shell}).encode() + b"\n"


def connect(folder: ClusterFolder, token: str, stdin: int, stdout: int) -> socket.socket | None:
    """The exit code will come on the socket. None while the worker is not up."""
    for path in (folder.driver_socket, _in_run(folder.driver_socket)):
        worker = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError), short_path(str(path)) as address:
            worker.settimeout(_HANDSHAKE_WITHIN)
            worker.connect(address)
            socket.send_fds(worker, [token.encode()], [stdin, stdout])
            if worker.recv(1) == _ADMITTED:
                worker.setblocking(False)
                return worker
        worker.close()
    return None


def _in_run(path: Path) -> Path:
    """A second socket, since a parent of the state folder may be closed to a job's owner."""
    return Path(SHARED, digest(str(path)))


class DriverSocket:
    def __init__(self, folder: ClusterFolder, token: str) -> None:
        self._path, self._token = folder.driver_socket, token
        self._drivers = 0

    async def serve(self, entry: Invocation) -> None:
        """For as long as Ray is up. Cancelling it ends the drivers, with no exit code."""
        # The jobs of an agent that is not root run as its own user.
        if os.geteuid():
            return await self._listen(self._path, entry)
        make_passable(Path(SHARED))
        try:
            await first_of(*(self._listen(it, entry) for it in (self._path, _in_run(self._path))))
        finally:
            _in_run(self._path).unlink(missing_ok=True)

    async def _listen(self, path: Path, entry: Invocation) -> None:
        loop = asyncio.get_running_loop()
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with short_path(str(path)) as address:
                listener.bind(address)
            path.chmod(0o666)
            listener.listen()
            listener.setblocking(False)
            async with asyncio.TaskGroup() as drivers:
                while True:
                    try:
                        job, _ = await loop.sock_accept(listener)
                    except OSError:
                        await asyncio.sleep(1.0)
                        continue
                    # The agent keeps new drivers out by moving the first socket aside.
                    if path == self._path or self._path.exists():
                        drivers.create_task(self._run_driver(job, entry))
                    else:
                        job.close()

    async def drivers_ended(self) -> None:
        while self._drivers:
            await asyncio.sleep(0.2)

    async def _run_driver(self, job: socket.socket, entry: Invocation) -> None:
        with job, contextlib.ExitStack() as closing, contextlib.suppress(OSError):
            async with asyncio.timeout(_HANDSHAKE_WITHIN):
                await readable(job.fileno())
            token, descriptors, _, _ = socket.recv_fds(job, 256, 2)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                closing.callback(os.close, descriptor)
            if not hmac.compare_digest(token, self._token.encode()) or len(descriptors) != 2:
                return
            stdin, out = descriptors
            job.send(_ADMITTED)
            self._drivers += 1
            try:
                async with programs.running(entry.words, entry.env, out, out, stdin) as driver:
                    closing.close()
                    code = await driver.wait()
            except OSError:
                # A socket that merely closed would say that the worker has ended.
                code = _CANNOT_START
            finally:
                self._drivers -= 1
            # A driver that the sandbox took with it has no exit code of its own.
            await asyncio.sleep(0.1 if code else 0)
            job.send(bytes([code if code >= 0 else 128 - code]))
