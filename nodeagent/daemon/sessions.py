"""`exec`: a command beside a task, on whichever host it runs.

After an opening record, both ways carry the frames of `nodeagent.frames`. A session that can be
resumed is between the client and a holder, and the agents on the way keep nothing of it. Any other
is served by the agent on the task's host, and ends with its stream.
"""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, field

import structlog

from nodeagent import frames
from nodeagent.background import Background
from nodeagent.codec import Codec
from nodeagent.daemon.calls import Calls, kept_alive, receive_promptly
from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.executor import Executor
from nodeagent.exec.holder.link import NotHeld
from nodeagent.exec.holder.wire import HolderLink, SessionRequest
from nodeagent.exec.racing import first_of
from nodeagent.exec.session import Session, feed, output_frames
from nodeagent.model.launch import AttemptKey
from nodeagent.net.streams import LinkError, Stream
from nodeagent.net.transport import Transport

SERVICE = "exec"
RESUME_SERVICE = "exec-resume"
ATTACH_SERVICE = "exec-attach"
_HANG_UP_WITHIN = 10.0
_NO_SESSION = (
    "You have no such session on the task's host: it was left for too long, its holder was killed, "
    "or the host has restarted."
)

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Opening:
    key: AttemptKey
    command: tuple[str, ...]
    stdin: bool = False
    rows: int = 0
    """With `columns`, asks for a terminal of that size."""
    columns: int = 0
    env: dict[str, str] = field(default_factory=dict, repr=False)
    resumable_by: str | None = None
    """A user's name. It is granted if a SESSION frame comes before any output."""

    @property
    def request(self) -> SessionRequest:
        return SessionRequest(list(self.command), self.stdin, self.rows, self.columns, self.env)


@dataclass(frozen=True, slots=True)
class Resuming:
    user: str
    secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Attaching:
    """For the session of `run -it`, whose command is the task's own."""

    key: AttemptKey
    user: str


_ATTACHING: Codec[Attaching] = Codec(Attaching)
_OPENING: Codec[Opening] = Codec(Opening)
_RESUMING: Codec[Resuming] = Codec(Resuming)


def node_of(token: str) -> str:
    return token.rpartition(".")[0]


class Sessions:
    def __init__(
        self, executor: Executor, transport: Transport, calls: Calls, background: Background
    ) -> None:
        self._executor, self._calls, self._background = executor, calls, background
        self._node = transport.node_id
        transport.serve(SERVICE, self._serve)
        transport.serve(RESUME_SERVICE, self._serve_again)
        transport.serve(ATTACH_SERVICE, self._serve_task)

    async def open(self, node: str, opening: Opening) -> Stream:
        stream = await self._calls.open(node, SERVICE)
        await stream.send(_OPENING.encode(opening))
        return stream

    async def attach(self, node: str, attaching: Attaching) -> Stream:
        stream = await self._calls.open(node, ATTACH_SERVICE)
        await stream.send(_ATTACHING.encode(attaching))
        return stream

    async def resume(self, token: str, user: str) -> Stream:
        """It needs no ledger, which may have lost its quorum, or the job, in the meantime."""
        stream = await self._calls.open(node_of(token), RESUME_SERVICE)
        await stream.send(_RESUMING.encode(Resuming(user, token.rpartition(".")[2])))
        return stream

    async def _serve(self, stream: Stream) -> None:
        opening = _OPENING.decode(await receive_promptly(stream))
        try:
            if opening.resumable_by is not None:
                try:
                    attempt = self._executor.running(opening.key)
                    return await self._hold(stream, attempt, opening.request, opening.resumable_by)
                except NotHeld as cause:
                    # As on a full disk, where `exec` may be the very way to make room.
                    log.warning("session_not_resumable", attempt=str(opening.key), cause=str(cause))
                    await stream.send(frames.STDOUT)
            # A hang-up waits behind input that the command does not read. Only a send reveals it.
            with kept_alive(stream, frames.STDOUT, self._background):
                await self._run(stream, opening)
        except LinkError:
            raise
        except Refusal as refusal:
            await stream.send(frames.ERROR + refusal.message.encode())

    async def _serve_task(self, stream: Stream) -> None:
        attaching = _ATTACHING.decode(await receive_promptly(stream))
        attempt = self._executor.awaiting_client(attaching.key)
        if attempt is None or (session := attempt.launch.session) is None:
            return await stream.send(frames.LOST + b"The task is not waiting for a client.")
        request = SessionRequest([], session.stdin, session.rows, session.columns, is_the_task=True)
        try:
            await self._hold(stream, attempt, request, attaching.user)
        except LinkError:
            raise
        except NotHeld as cause:
            await stream.send(frames.ERROR + f"{attempt.host} holds no session: {cause}.".encode())
        except Refusal as refusal:
            await stream.send(frames.LOST + refusal.message.encode())

    async def _hold(
        self, stream: Stream, attempt: LocalAttempt, request: SessionRequest, user: str
    ) -> None:
        secret = secrets.token_hex(16)
        with kept_alive(stream, frames.STARTING, self._background):
            link = await self._executor.holders.start(attempt, request, user, secret)
        with contextlib.closing(link):
            await stream.send(frames.SESSION + f"{self._node}.{secret}".encode())
            await _relay(stream, link)

    async def _serve_again(self, stream: Stream) -> None:
        resuming = _RESUMING.decode(await receive_promptly(stream))
        try:
            link = await self._executor.holders.resume(resuming.user, resuming.secret)
        except OSError:
            return  # The client tries again.
        if link is None:
            await stream.send(frames.ERROR + _NO_SESSION.encode())
            return
        with contextlib.closing(link):
            await _relay(stream, link)

    async def _run(self, stream: Stream, opening: Opening) -> None:
        terminal = (opening.rows, opening.columns) if opening.rows else None
        session = await self._executor.open_exec(
            opening.key, opening.command, terminal, opening.stdin, opening.env
        )
        try:
            await first_of(_pass_output(session, stream), _pass_input(stream, session))
        finally:
            # The keep-alive cancels this task once the user has gone, which may be during this.
            await asyncio.shield(self._background.spawn(session.close()))


async def _pass_output(session: Session, stream: Stream) -> None:
    async for frame in output_frames(session):
        await stream.send(frame)


async def _pass_input(stream: Stream, session: Session) -> None:
    while (frame := await stream.receive()) is not None:
        await feed(session, frame)


async def _relay(stream: Stream, link: HolderLink) -> None:
    """A stream that has ended may still hold a hang-up, which must reach the holder."""

    async def inwards() -> None:
        with contextlib.suppress(LinkError, OSError):
            while (frame := await stream.receive()) is not None:
                await link.send(frame)
                if frame == frames.HANG_UP:
                    # The holder closes when it has read this, and would not read it after a close.
                    await asyncio.sleep(_HANG_UP_WITHIN)
                    return

    async def outwards() -> None:
        while (frame := await link.receive()) is not None:
            with contextlib.suppress(LinkError):
                await stream.send(frame)

    await first_of(inwards(), outwards())
