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
from collections.abc import Sequence

from nodeagent.exec.racing import readable
from nodeagent.ray.folder import ClusterFolder
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.sandbox import Invocation
from nodeagent.socket_path import short_path

_ADMITTED = b"+"
RAYS_PYTHON = ""
"""As a command's first word."""
_HANDSHAKE_WITHIN = 10.0


def request(command: Sequence[str], env: dict[str, str], upload_bytes: int = 0) -> bytes:
    """The first line of input for `inside/run_command.py`."""
    return json.dumps({"command": list(command), "env": env, "size": upload_bytes}).encode() + b"\n"


def shell_request(env: dict[str, str], terminal: tuple[int, int] | None) -> bytes:
    """For `inside/shell.py`. A worker that knows of no shell runs the command, and exits with 0."""
    shell = {"terminal": terminal}
    return json.dumps({"command": ["true"], "env": env, "size": 0, "shell": shell}).encode() + b"\n"


def connect(folder: ClusterFolder, token: str, stdin: int, stdout: int) -> socket.socket | None:
    """The exit code will come on the socket. None while the worker is not up."""
    worker = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError), short_path(str(folder.driver_socket)) as address:
        worker.settimeout(_HANDSHAKE_WITHIN)
        worker.connect(address)
        socket.send_fds(worker, [token.encode()], [stdin, stdout])
        if worker.recv(1) == _ADMITTED:
            worker.setblocking(False)
            return worker
    worker.close()
    return None


class DriverSocket:
    def __init__(self, folder: ClusterFolder, token: str) -> None:
        self._path, self._token = folder.driver_socket, token
        self._drivers = 0

    async def serve(self, entry: Invocation) -> None:
        """For as long as Ray is up. Cancelling it ends the drivers, with no exit code."""
        loop = asyncio.get_running_loop()
        self._path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with short_path(str(self._path)) as address:
                listener.bind(address)
            self._path.chmod(0o666)
            listener.listen()
            listener.setblocking(False)
            async with asyncio.TaskGroup() as drivers:
                while True:
                    try:
                        job, _ = await loop.sock_accept(listener)
                        drivers.create_task(self._run_driver(job, entry))
                    except OSError:
                        await asyncio.sleep(1.0)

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
            finally:
                self._drivers -= 1
            # A driver that the sandbox took with it has no exit code of its own.
            await asyncio.sleep(0.1 if code else 0)
            job.send(bytes([code if code >= 0 else 128 - code]))
