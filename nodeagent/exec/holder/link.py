"""The agent's side of a holder: starting it, and finding it again.

A holder's socket is named for its user and a secret that only the client is given. So the agent
remembers nothing, and to any other user the session does not exist, even with the secret.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
from dataclasses import replace
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.context import ExecContext
from nodeagent.exec.detached import bare_python, start_detached
from nodeagent.exec.docker.container import ContainerAttempt
from nodeagent.exec.holder.wire import RESUME, START, HolderLink, SessionRequest
from nodeagent.model.launch import Launch
from nodeagent.socket_path import short_path

MOST_FOR_A_USER = 32
"""A holder's memory counts against no job's limit."""
_SCRIPT = Path(__file__).resolve().with_name("__main__.py")
_START_SECONDS = 10.0
_LOOK_EVERY_SECONDS = 0.01


class NotHeld(Exception):
    """The command has not been started, and can still run without a holder."""


class Holders:
    def __init__(self, context: ExecContext) -> None:
        self._context = context
        self._folder = context.store.root / "sessions"
        self._starting: set[str] = set()

    async def start(
        self, attempt: LocalAttempt, request: SessionRequest, user: str, secret: str
    ) -> HolderLink:
        request = replace(request, host=attempt.host, folder=str(attempt.folder.path))
        if isinstance(attempt, ContainerAttempt):
            engine = attempt.engine
            if engine.fault:
                raise Refusal(engine.fault.code, engine.fault.message)
            request = replace(
                request,
                container=attempt.container,
                engine_socket=engine.socket,
                engine_version=engine.version,
            )
        name = _name(user, secret)
        self._starting.add(name)
        starting = set(self._starting)
        try:
            if await self._context.disk(self._count, user, starting) > MOST_FOR_A_USER:
                raise NotHeld(f"{user} has {MOST_FOR_A_USER} sessions here already")
            async with self._context.starts:
                await self._launch(attempt, name)
            async with asyncio.timeout(_START_SECONDS):
                while (link := await self._attach(name, START + request.encode())) is None:
                    await asyncio.sleep(_LOOK_EVERY_SECONDS)
            return link
        except (OSError, Refusal) as error:
            raise NotHeld(str(error) or "its holder did not start") from error
        finally:
            self._starting.remove(name)

    async def resume(self, user: str, secret: str) -> HolderLink | None:
        """None if there is no such session. Raises OSError if that cannot be told for now."""
        return await self._attach(_name(user, secret), RESUME)

    async def _launch(self, attempt: LocalAttempt, name: str) -> None:
        command = [*bare_python(_SCRIPT), str(self._folder / name)]
        # Without the job's limits, which its command has already.
        await start_detached(self._context, f"{attempt.name}-exec-{name[-12:]}", Launch(), command)

    async def _attach(self, name: str, first: bytes) -> HolderLink | None:
        if (connection := await self._context.disk(self._connect, name)) is None:
            return None
        with contextlib.ExitStack() as undo:
            link = HolderLink(*await asyncio.open_unix_connection(sock=connection))
            undo.callback(link.close)
            await link.send(first)
            undo.pop_all()
        return link

    def _connect(self, name: str) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            with short_path(str(self._folder / name)) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                return None
            raise
        return connection

    def _count(self, user: str, starting: set[str]) -> int:
        """That user's holders. It removes the sockets of those that a kill or a reboot ended."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        names = {*os.listdir(self._folder), *starting}
        names = {name for name in names if name.startswith(_digest(user))}
        for name in names - starting:
            with contextlib.suppress(BlockingIOError):
                if connection := self._connect(name):
                    connection.close()
                # One that began since may have yet to listen.
                elif name not in self._starting:
                    (self._folder / name).unlink(missing_ok=True)
                    names.remove(name)
        return len(names)


def _name(user: str, secret: str) -> str:
    return f"{_digest(user)}-{_digest(secret)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
