"""The life of a holder.

- It starts the command at the client's first ACK. By then the client has the session's token, so
  no command runs that its user could not come back to.
- It serves one connection at a time, the newest.
- It ends, and ends the command, at HANG_UP, at SIGTERM, or when it has long had no connection.
  The command's own end is not enough: the client may have yet to hear of it.
"""

import asyncio
import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent import frames
from nodeagent.errors import Refusal
from nodeagent.exec.docker.exec_session import open_container_session
from nodeagent.exec.holder.task_session import open_task_session
from nodeagent.exec.holder.wire import RESUME, START, HolderLink, SessionRequest
from nodeagent.exec.process_session import connect_to_keeper, open_process_session
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.session import Session, feed, output_frames, size_in
from nodeagent.exec.session_channel import MAX_FRAME_BYTES, BadFrame, SessionChannel
from nodeagent.exec.session_marks import note_hang_up
from nodeagent.socket_path import short_path

_LAST_WORD_SECONDS = 2.0


def hold(path: str, *, fork: bool) -> None:
    listener = socket.socket(socket.AF_UNIX)
    with short_path(path) as address:
        listener.bind(address)
    os.chdir("/")
    listener.listen()
    if fork and os.fork():
        return  # The agent waits for this process, and is not the holder's parent.
    try:
        asyncio.run(SessionHolder().run(listener))
    finally:
        Path(path).unlink(missing_ok=True)


@dataclass
class _Engine:
    socket: str
    version: str


class SessionHolder:
    def __init__(self) -> None:
        self._channel = SessionChannel()
        self._request = SessionRequest()
        self._session: Session | None = None
        self._link: HolderLink | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._exited = self._deserted = False
        self._acknowledged, self._over = asyncio.Event(), asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._over.set)
        # The loop would import its own at first use, which may be after an upgrade.
        loop.set_default_executor(ThreadPoolExecutor(1))
        self._attach(None)
        await asyncio.start_unix_server(self._serve, sock=listener)
        try:
            if await first_of(self._over.wait(), self._acknowledged.wait()):
                # Not raced with the end, which would leave a command that nobody knows of.
                self._session = await self._start()
                await first_of(self._over.wait(), self._pass_output(), self._pass_input())
        finally:
            if self._session is not None:
                if self._request.is_the_task and not self._exited:
                    note_hang_up(Path(self._request.folder), self._deserted)
                await self._session.close()

    async def _start(self) -> Session | None:
        request = self._request
        terminal = (request.rows, request.columns) if request.rows else None
        what = (tuple(request.command), terminal, request.stdin, request.env, request.host)
        engine = _Engine(request.engine_socket, request.engine_version)
        try:
            if request.is_the_task:
                session = await open_task_session(request, engine)
                await self._channel.put(frames.STDOUT)  # It has started.
            elif not request.container:
                return open_process_session(
                    connect_to_keeper(Path(request.folder), request.host), *what
                )
            else:
                session = await open_container_session(engine, request.container, *what)
        except Refusal as refusal:
            await self._channel.put(frames.ERROR + refusal.message.encode())
            return None
        while request != self._request:
            request = self._request
            await session.resize(request.rows, request.columns)
        return session

    async def _pass_output(self) -> None:
        if self._session is not None:
            async for frame in output_frames(self._session):
                self._exited = frame[:1] == frames.EXIT
                await self._channel.put(frame)
        await for_ever()

    async def _pass_input(self) -> None:
        while True:
            frame = await self._channel.peek()
            if self._session is not None:
                await feed(self._session, frame)
            self._channel.used()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Cancelled when the holder ends, which Python 3.11's server would log as a failure.
        with (
            contextlib.closing(HolderLink(reader, writer)) as link,
            contextlib.suppress(asyncio.CancelledError),
        ):
            first = await link.receive() or b""
            if first[:1] == START:
                self._request = SessionRequest.decode(first[1:])
            elif first != RESUME:
                return  # An agent has looked whether this holder is alive.
            self._attach(link)
            try:
                await first_of(self._listen(link), self._speak(link))
            except BadFrame as error:
                await self._end_for_fault(link, error)
            finally:
                if self._link is link:
                    self._attach(None)

    def _attach(self, link: HolderLink | None) -> None:
        if self._link is not None:
            self._link.close()
        if self._expiry is not None:
            self._expiry.cancel()
        self._link = link
        if link is None:
            seconds = self._request.resume_within
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        self._deserted = True
        self._over.set()

    async def _speak(self, link: HolderLink) -> None:
        with contextlib.suppress(OSError):
            await self._channel.send_for_ever(link.send)

    async def _listen(self, link: HolderLink) -> None:
        # What is left in the buffer of a replaced connection would be counted as the new one's.
        while (frame := await link.receive()) is not None and self._link is link:
            kind = frame[:1]
            if len(frame) > MAX_FRAME_BYTES:
                raise BadFrame(f"it sent a frame of more than {MAX_FRAME_BYTES} bytes")
            if kind == frames.HANG_UP:
                self._over.set()
                return
            if kind == frames.RESIZE:
                await self._resize(frame)
            elif kind in (frames.STDIN, frames.NEXT, frames.ACK):
                self._channel.receive(frame)
            if kind == frames.ACK:
                self._acknowledged.set()

    async def _resize(self, frame: bytes) -> None:
        if self._session is not None:
            await feed(self._session, frame)
        elif self._request.rows and (size := size_in(frame)) and size[0]:
            self._request = replace(self._request, rows=size[0], columns=size[1])

    async def _end_for_fault(self, link: HolderLink, fault: BadFrame) -> None:
        """Reads on, or the agent's next write would fail before it had read the sentence."""
        sentence = f"The session is ended, since its client broke the rules: {fault}."
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await link.send(frames.ERROR + sentence.encode())
                while await link.receive() not in (None, frames.HANG_UP):
                    pass
        self._over.set()
