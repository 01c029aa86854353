"""Starting a container's tap, and hearing from it of lines that the engine has not logged yet.

The log is whole without a tap, so nothing here fails an attempt.
"""

import asyncio
import contextlib
import marshal
import os
import socket
import zlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

import structlog

from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.detached import bare_python, start_detached
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.keeper import tap
from nodeagent.exec.threads import Threads
from nodeagent.socket_path import short_path

_READY_WITHIN_SECONDS = 5.0
_LOOK_EVERY_SECONDS = 0.005

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Digest:
    size: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(len(data), zlib.crc32(data))


@dataclass(frozen=True, slots=True)
class Unfinished:
    before: Digest
    """All of the stream that comes before `data`."""
    data: bytes
    began_at: int
    grew_at: int
    """Both in nanoseconds since the epoch."""


async def start_tap(attempt: LocalAttempt, engine: Engine, container: str, signal: int) -> None:
    """For a container that has not been started. Returns once the tap is attached.

    Unless `signal` is 0, the tap also stops the container when the host shuts down.
    """
    context, folder, launch = attempt.context, attempt.folder, attempt.launch
    name = tap.socket_name(container)
    command = [*bare_python(Path(tap.__file__).resolve()), str(folder.path)]
    command += [os.path.abspath(engine.socket), engine.version, container]
    command += [str(signal), str(launch.stop_grace)]
    try:
        async with asyncio.timeout(_READY_WITHIN_SECONDS):
            if await context.disk(_is_listening, folder, name):
                return
            await context.disk(folder.remove, name)
            await start_detached(context, f"{folder.path.name}-{name}", launch, command)
            while not await context.disk(folder.has, name):
                await asyncio.sleep(_LOOK_EVERY_SECONDS)
    except (OSError, Refusal) as error:
        log.warning("tap_not_started", attempt=folder.path.name, error=repr(error))


async def unfinished_lines(
    folder: AttemptFolder, container: str, disk: Threads
) -> AsyncGenerator[dict[int, Unfinished], None]:
    """Each stream's, whenever they have changed. It ends if there is no tap, or no longer."""
    loop = asyncio.get_running_loop()
    with _new_link() as link, contextlib.suppress(OSError):
        await disk.finish(_connect, link, folder, tap.socket_name(container))
        while message := await loop.sock_recv(link, tap.MESSAGE_BYTES):
            streams = marshal.loads(message).items()
            yield {number: Unfinished(Digest(*it[:2]), *it[2:]) for number, it in streams}


def _new_link() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _connect(link: socket.socket, folder: AttemptFolder, name: str) -> None:
    with short_path(str(folder.path / name)) as address:
        link.connect(address)


def _is_listening(folder: AttemptFolder, name: str) -> bool:
    with _new_link() as link, contextlib.suppress(OSError):
        _connect(link, folder, name)
        return True
    return False
