"""The socket through which a driver's job gets into the worker's sandbox.

The job sends Ray's token with two descriptors, its input and its output, and gets back an exit
code. Whoever has the token can already run anything there, through Ray.
"""

import asyncio
import contextlib
import hmac
import json
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeagent.exec.racing import readable
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.post import Post
from nodeagent.ray.parts.sandbox import Call, Sandbox

ADMITTED = b"+"
RAYS_PYTHON = ""
"""As a command's first word."""
_KNOCK_WITHIN = 10.0


@contextlib.contextmanager
def door_address(home: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and the state folder can be anywhere."""
    folder = os.open(home, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/door"
    finally:
        os.close(folder)


def request(command: Sequence[str], env: dict[str, str], upload_bytes: int = 0) -> bytes:
    return json.dumps({"command": list(command), "env": env, "size": upload_bytes}).encode() + b"\n"


def beside(sandbox: Sandbox, python: str) -> Call:
    return sandbox.call([python, "-I", f"{sandbox.shared}/beside.py"], {})


def enter(home: Path, token: str, stdin: int, stdout: int) -> socket.socket | None:
    """The exit code will come on the socket. None while the worker is not up."""
    door = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError), door_address(home) as address:
        door.settimeout(_KNOCK_WITHIN)
        door.connect(address)
        socket.send_fds(door, [token.encode()], [stdin, stdout])
        if door.recv(1) == ADMITTED:
            door.setblocking(False)
            return door
    door.close()
    return None


class Door:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._beside: Call | None = None
        self._guests = 0

    @contextlib.contextmanager
    def leading_to(self, sandbox: Sandbox, python: str) -> Iterator[None]:
        self._beside = beside(sandbox, python)
        try:
            yield
        finally:
            self._beside = None

    async def attend(self) -> None:
        path, loop = self._post.home / "door", asyncio.get_running_loop()
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with door_address(self._post.home) as address:
                listener.bind(address)
            path.chmod(0o666)
            listener.listen()
            listener.setblocking(False)
            async with asyncio.TaskGroup() as guests:
                while True:
                    try:
                        guests.create_task(self._admit((await loop.sock_accept(listener))[0]))
                    except OSError:
                        await asyncio.sleep(1.0)

    async def emptied(self) -> None:
        while self._guests:
            await asyncio.sleep(0.2)

    async def run(self, command: Sequence[str]) -> int:
        """For a command of our own."""
        if self._beside is None:
            return 1
        out, into = os.pipe()
        try:
            os.write(into, request(command, {}))
            return await programs.run(self._beside.words, self._beside.env, programs.Output(), out)
        finally:
            os.close(out)
            os.close(into)

    async def _admit(self, guest: socket.socket) -> None:
        with guest, contextlib.ExitStack() as closing, contextlib.suppress(OSError):
            async with asyncio.timeout(_KNOCK_WITHIN):
                await readable(guest.fileno())
            token, descriptors, _, _ = socket.recv_fds(guest, 256, 2)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                closing.callback(os.close, descriptor)
            known = hmac.compare_digest(token, self._post.cluster.token.encode())
            if not known or len(descriptors) != 2 or (call := self._beside) is None:
                return
            stdin, stdout = descriptors
            guest.send(ADMITTED)
            self._guests += 1
            try:
                async with programs.running(call.words, call.env, stdout, stdout, stdin) as driver:
                    closing.close()
                    code = await driver.wait()
            finally:
                self._guests -= 1
            # A driver that the sandbox took with it has no exit code of its own.
            await asyncio.sleep(0.1 if code else 0)
            if self._beside is call:
                guest.send(bytes([code if code >= 0 else 128 - code]))
