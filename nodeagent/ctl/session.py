"""Joining this terminal to a command that runs elsewhere, through any restarts of the agents.

On a host, the agent takes a connection that the client closes for a hang-up, and ends the command.
So while the session is wanted, only the agent ends a connection, however long it has been silent.

From another machine a close proves nothing, since sshd closes the connection when the link drops.
Such a client is *roaming*: it says HANG_UP when it has done, and leaves a silent connection for a
new one, which may lead through another host.
"""

import asyncio
import contextlib
import os
import signal
import sys
from dataclasses import dataclass

import aiohttp

from nodeagent import clock, frames
from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.client.websocket import locate, open_websocket
from nodeagent.ctl import terminal
from nodeagent.ctl.screen import plain
from nodeagent.ctl.session_watchdog import SessionWatchdog, say_goodbye
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.session_channel import RESUME_WITHIN_SECONDS, BadFrame, SessionChannel
from nodeagent.exec.threads import Threads

SILENT_AFTER = 5
_LEAVE_AFTER = 10
_RETRY_EVERY = 0.2
_REFUSED_LOGIN_PAUSE = 30.0
_AGENT_GONE = "The connection broke."
_SILENT = "The command's host, or the way to it, is silent."
_CTRL_C, _CTRL_D = b"\x03", b"\x04"
_LAST = (frames.EXIT, frames.ERROR)
_FOR_THE_CHANNEL = (frames.STDOUT, frames.STDERR, frames.NEXT, frames.ACK)
_MINUTES = f"{RESUME_WITHIN_SECONDS / 60:g} minutes"


@dataclass(frozen=True, slots=True)
class SessionEnd:
    code: int
    started: bool
    by_command: bool
    """Or else by a signal here."""


async def run_session(
    client: AgentConnection, target: str, with_input: bool, with_terminal: bool
) -> int:
    """`target` is a route to `exec`, with its query. Gives the command's exit code."""
    return (await _Session(client, with_input, with_terminal).run(target, awaits_start=False)).code


async def attach_session(
    client: AgentConnection, target: str, with_input: bool, with_terminal: bool
) -> SessionEnd:
    """To a task's own command. Raises `not_started`, with no input taken, if that did not start."""
    return await _Session(client, with_input, with_terminal).run(target, awaits_start=True)


class _Session:
    def __init__(self, client: AgentConnection, with_input: bool, with_terminal: bool) -> None:
        self._client, self._roaming = client, client.is_remote
        self._with_input, self._with_terminal = with_input, with_terminal
        self._watchdog, self._path = SessionWatchdog(), ""
        self._raw = False
        self._modes = contextlib.ExitStack()
        self._started = asyncio.Event()
        self._channel = SessionChannel()
        # Threads, since these may be files, which the event loop cannot watch. Output that nobody
        # reads, as in a pager, must not keep the session from being resumed.
        self._reading, self._writing = Threads("input", 1), Threads("output", 1)
        self._token: str | None = None
        self._answered = asyncio.Event()
        """Set once it is known whether there is a token."""
        self._resized = asyncio.Event()
        self._heard_at = clock.now()
        self._reconnecting = False
        self._leaving = False
        """The connection is being left for another, so the session is still wanted."""
        self._last: bytes | None = None
        self._code: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self, target: str, awaits_start: bool) -> SessionEnd:
        with self._modes, contextlib.closing(self._watchdog):
            if not awaits_start:
                self._start()
            code = await self._run(target)
        return SessionEnd(code, self._started.is_set(), self._last == frames.EXIT + b"%d" % code)

    def _start(self) -> None:
        """From now on, what is typed is the command's."""
        self._raw = self._with_input and self._with_terminal and os.isatty(terminal.STDIN)
        if self._raw:
            self._modes.enter_context(terminal.raw_mode())
        self._started.set()

    async def _run(self, target: str) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGWINCH, self._resized.set)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, self._end, 128 + number)
        await first_of(
            self._code,
            self._stay_connected(target),
            self._pass_input(),
            self._pass_output(),
            self._notice_silence(),
        )
        code = self._code.result()
        if self._reconnecting:
            said = self._say(f"Gave up. The command is ended within {_MINUTES}.")
            # It may be queued behind output that nobody reads.
            await first_of(said, asyncio.sleep(1))
        return code

    def _end(self, code: int) -> None:
        if not self._code.done():
            self._code.set_result(code)

    async def _pass_input(self) -> None:
        await self._started.wait()
        is_in_a_line = False
        while self._with_input:
            try:
                data = await self._reading(terminal.read_input)
            except OSError as error:
                # The command would take an end of input for the whole of it.
                raise Refusal("no_input", f"Cannot read the input: {error.strerror}.") from None
            if self._raw and self._reconnecting and _CTRL_C in data:
                self._end(128 + signal.SIGINT)
                break
            if not data and is_in_a_line and self._with_terminal and not self._raw:
                # A terminal takes Ctrl-D for the end only at the start of a line.
                await self._channel.put(frames.STDIN + _CTRL_D)
            await self._channel.put(frames.STDIN + data)
            if not data:
                break
            is_in_a_line = not data.endswith(b"\n")
        await for_ever()

    async def _pass_output(self) -> None:
        while True:
            frame = await self._channel.peek()
            if not self._started.is_set():
                self._start()
            stream = terminal.STDOUT if frame[:1] == frames.STDOUT else terminal.STDERR
            if len(frame) > 1:
                await self._writing(terminal.write_all, stream, frame[1:])
            self._channel.used()

    async def _stay_connected(self, target: str) -> None:
        while True:
            cause = await self._connect(target)
            if self._last is not None or self._token is None:
                break
            if not self._reconnecting:
                self._heard_at = clock.now()
                self._begin_reconnecting(cause)
            elif clock.now() - self._heard_at > RESUME_WITHIN_SECONDS:
                self._last = frames.ERROR + f"Gave up after {_MINUTES}. {cause}".encode()
                break
            target = route("sessions", self._token)
            await asyncio.sleep(_RETRY_EVERY)
        self._reconnecting = False
        await self._channel.await_all_used()
        if not self._started.is_set() and (self._token or self._last is None):
            raise Refusal("not_started", cause)
        if self._last is None:
            raise Refusal("link_lost", f"The connection to the command was lost. {cause}")
        if self._last[:1] == frames.ERROR:
            raise Refusal("exec_failed", self._last[1:].decode(errors="replace"))
        self._end(int(self._last[1:]))
        await for_ever()

    async def _connect(self, target: str) -> str:
        """Serves one connection, and returns why it ended."""
        try:
            path = await locate(self._client)
        except Refusal as refusal:
            if self._reconnecting and not isinstance(refusal, AgentGone):
                # No password can be asked for on a raw terminal, and many tries may get us banned.
                advice = "To log in, run `nodeagentctl status` in another window."
                self._say(f"{' '.join(refusal.message.split())} {advice}")
                await asyncio.sleep(_REFUSED_LOGIN_PAUSE)
            return refusal.message
        self._path = path
        self._arm_watchdog()
        if self._roaming:
            target += f"{'&' if '?' in target else '?'}roaming=1"
        self._leaving = False
        talking = asyncio.ensure_future(self._talk(path, target))
        if await first_of(talking, self._leave_when_silent()):
            return _SILENT
        return talking.result()

    async def _talk(self, path: str, target: str) -> str:
        cause = _AGENT_GONE
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with open_websocket(path, target) as socket:
                receiving = asyncio.ensure_future(self._receive(socket))
                try:
                    await first_of(receiving, self._send(socket))
                    self._leaving = self._last is None
                    cause = receiving.result()
                finally:
                    # Any failure of the connection itself is one to come back from.
                    broke = isinstance(sys.exception(), aiohttp.ClientError | OSError)
                    if self._roaming and self._token and not (self._leaving or broke):
                        await say_goodbye(socket)
        return cause

    def _arm_watchdog(self) -> None:
        if self._roaming and self._token:
            self._watchdog.watch(self._path, self._token)

    async def _leave_when_silent(self) -> None:
        await (self._silence(_LEAVE_AFTER) if self._roaming else for_ever())
        self._leaving = True

    async def _receive(self, socket: aiohttp.ClientWebSocketResponse) -> str:
        cause = _AGENT_GONE
        async for message in socket:
            if message.type is not aiohttp.WSMsgType.BINARY:
                break
            frame, kind = message.data, message.data[:1]
            if kind in _LAST:
                self._last = frame
                break
            if kind == frames.LOST:
                cause = frame[1:].decode(errors="replace")
            elif kind == frames.SESSION:
                self._token = frame[1:].decode()
                self._arm_watchdog()
                self._heard()
            elif kind in _FOR_THE_CHANNEL:
                self._heard()
                if self._token is None:
                    await self._channel.await_room()
                try:
                    self._channel.receive(frame)
                except BadFrame:
                    raise Refusal("link_lost", "Another client has used this session.") from None
        return cause

    async def _send(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Never returns, since what the agent sent before it went is still to be read."""

        async def send_sizes() -> None:
            while self._with_terminal:
                self._resized.clear()
                await socket.send_bytes(frames.RESIZE + frames.SIZE.pack(*terminal.size()))
                await self._resized.wait()
            await for_ever()

        await self._answered.wait()
        send = self._channel.send_for_ever if self._token else self._channel.send_once
        with contextlib.suppress(OSError, aiohttp.ClientError):
            await first_of(send_sizes(), send(socket.send_bytes))
        await for_ever()

    def _heard(self) -> None:
        self._heard_at = clock.now()
        self._answered.set()
        if self._reconnecting:
            self._reconnecting = False
            self._say("Reconnected.")

    async def _silence(self, seconds: int) -> None:
        """Counts turns, not time: after Ctrl-Z, what came meanwhile has yet to be read."""
        heard_at, turns = self._heard_at, 0
        while turns < seconds or not self._token:
            await asyncio.sleep(1)
            turns = turns + 1 if self._heard_at == heard_at else 0
            heard_at = self._heard_at

    async def _notice_silence(self) -> None:
        while True:
            await self._silence(SILENT_AFTER)
            if not (self._reconnecting or self._last):
                self._begin_reconnecting(_SILENT)

    def _begin_reconnecting(self, cause: str) -> None:
        self._reconnecting = True
        self._say(f"{cause} Reconnecting; Ctrl-C gives up.")

    def _say(self, text: str) -> "asyncio.Future[None]":
        line = f"[nodeagent: {plain(text)}]"
        # On a terminal the cursor may be anywhere.
        line = f"\r\n{line}\r\n" if self._raw else f"{line}\n"

        def write() -> None:
            with contextlib.suppress(OSError):
                terminal.write_all(terminal.STDERR, line.encode())

        return self._writing.start(write)
