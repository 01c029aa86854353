"""Says goodbye for a roaming client that is killed, which the host would wait for in vain.

A shell waits at a pipe, since a second Python would cost each session its memory. Each line says
how to reach the session now. At the pipe's end it runs this module with the last.
"""

import asyncio
import contextlib
import subprocess
import sys

import aiohttp

from nodeagent import frames
from nodeagent.client.connection import route
from nodeagent.client.websocket import open_websocket
from nodeagent.own_python import own_python

_GOODBYE_WITHIN = 3.0
_SCRIPT = """
last=
while read -r line; do last=$line; done
[ -z "$last" ] || exec "$0" "$1" -m "$2" "$last"
"""


class SessionWatchdog:
    """A session goes on without one, if it cannot be started."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None

    def watch(self, path: str, token: str) -> None:
        with contextlib.suppress(OSError):
            self._shell = self._shell or subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, *own_python(), __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            assert self._shell.stdin is not None
            self._shell.stdin.write(f"{token} {path}\n".encode(errors="surrogateescape"))

    def close(self) -> None:
        if self._shell is not None:
            self._shell.kill()
            self._shell.communicate()


async def say_goodbye(socket: aiohttp.ClientWebSocketResponse) -> None:
    """Reads to the end, or the agent's next write could fail before it had read this."""
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(_GOODBYE_WITHIN):
            await socket.send_bytes(frames.HANG_UP)
            async for _ in socket:
                pass


async def _hang_up(token: str, path: str) -> None:
    async with asyncio.timeout(60), open_websocket(path, route("sessions", token)) as socket:
        await socket.receive()  # The holder is there.
        await say_goodbye(socket)


if __name__ == "__main__":
    asyncio.run(_hang_up(*sys.argv[1].split(" ", 1)))
