"""Talking to an agent's socket. It uses only the standard library, so commands start quickly."""

import contextlib
import grp
import json
import math
import os
import pwd
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

from nodeagent.errors import Refusal
from nodeagent.socket_path import short_path

SYSTEM_SOCKET = "/run/nodeagent/agent.sock"
USER_SOCKET = "~/.local/state/nodeagent/agent.sock"
ANSWER_WITHIN = 45.0
AGENT_RETURNS_WITHIN = 60.0
PASSING = ("no_quorum", "unreachable", "link_lost", "too_busy")
"""What an agent answers during an election, or while it is overloaded."""
READ_PASSING = (*PASSING, "no_agent", "agent_lost", "agent_silent")
CHANGE_PASSING = (*READ_PASSING, "outcome_unknown", "host_silent")
"""For a change that does no harm if it is asked for twice."""
MAX_IDLE_SOCKETS = 8

T = TypeVar("T")
Remark = Callable[[str], object]
"""Takes a sentence for whoever runs the program."""
_Send = Callable[[HTTPConnection], None]


class AgentGone(Refusal):
    """The agent is not there, or went away before it had answered."""


def default_socket() -> str:
    own = os.path.expanduser(USER_SOCKET)
    return own if not os.path.exists(SYSTEM_SOCKET) and os.path.exists(own) else SYSTEM_SOCKET


def route(*parts: str, **query: object) -> str:
    """A path under /v1. Its parts are people's text, so nothing in them may act as syntax."""
    if not all(part.strip() for part in parts):
        raise Refusal("bad_request", "A name is empty.")
    quoted = (quote(part, safe="", errors="replace").replace(".", "%2E") for part in parts)
    given = {name: value for name, value in query.items() if value is not None}
    return "/".join(["/v1", *quoted]) + (f"?{urlencode(given, doseq=True)}" if given else "")


def is_repeatable(method: str, headers: Mapping[str, str] | None) -> bool:
    """Whether the request does no harm if it arrives twice."""
    return method == "GET" or "Idempotency-Key" in (headers or {})


class AgentConnection:
    """It keeps its sockets between requests. A request has one to itself, so threads may share it.

    Its state changes only by single operations on a list or a set. A lock could be left held for
    ever in the child of a fork.
    """

    is_remote = False
    """Whether the agent is on another machine, whose files, users and ports are not ours."""
    _socket_class = socket.socket

    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: list[tuple[tuple[int, int], socket.socket]] = []
        self._busy: set[tuple[tuple[int, int], socket.socket]] = set()
        """Each socket is listed with the `_caller` that opened it."""
        self._reached = self._closed = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, also in another process, opens sockets of its own."""
        return AgentConnection, (self.path,), {"_reached": self._reached}

    def __del__(self) -> None:
        for _, idle in self._idle:
            idle.close()

    @property
    def names_one_host(self) -> bool:
        """Whether the user has said which host is to answer."""
        return True

    def close(self) -> None:
        """Also ends the requests that other threads have open."""
        self._closed = True
        while idle := self._take_idle():
            idle.close()
        for opener, busy in self._busy.copy():
            if opener == _caller():
                with contextlib.suppress(OSError):  # Its request has just ended.
                    busy.shutdown(socket.SHUT_RDWR)

    def locate(self) -> str:
        """The path of a socket that leads to an agent now. Ask again for each new connection.

        It may block while it logs in somewhere, and raises AgentGone if that fails.
        """
        return self.path

    def get(self, target: str) -> Any:
        return self.call("GET", target)

    def post(self, target: str, body: object = None, key: str | None = None) -> Any:
        headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
        # A route that takes no body may answer before one has come, and then has to hang up.
        return self.call("POST", target, json.dumps(body).encode() if body else b"", headers)

    def put(self, target: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        return self.call("PUT", target, json.dumps(body, ensure_ascii=False).encode(), headers)

    def call(
        self,
        method: str,
        target: str,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        with self.open(method, target, body, headers) as response:
            return json.load(response)

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        target: str,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = ANSWER_WITHIN,
    ) -> Iterator[HTTPResponse]:
        def send(connection: HTTPConnection) -> None:
            connection.request(method, target, body, dict(headers or {}))

        repeatable = is_repeatable(method, headers)
        try:
            with contextlib.ExitStack() as stack:
                response = self._request(stack, send, repeatable, timeout)
                if response.status >= 400:
                    error = json.load(response)["error"]
                    raise Refusal(error["code"], error["message"])
                yield response
        except TimeoutError:
            message = f"The agent at {self.path} does not answer; it may be frozen or overloaded."
            raise AgentGone("agent_silent", message) from None
        except (ConnectionResetError, HTTPException):
            raise self.lost() from None
        except (json.JSONDecodeError, KeyError):
            raise Refusal(
                "not_an_agent", f"What answers at {self.path} is not nodeagent."
            ) from None

    def lost(self) -> AgentGone:
        return AgentGone("agent_lost", f"The agent at {self.path} went away.")

    def patiently(self, action: Callable[[], T], remark: Remark) -> T:
        """For following something: it gives up only when the agent has been away for a minute."""
        return self._repeat(
            action, remark, lambda it: isinstance(it, AgentGone) or it.code in PASSING, math.inf
        )

    def retrying(
        self, action: Callable[[], T], remark: Remark, passing: Collection[str] = READ_PASSING
    ) -> T:
        """For one request: it tries for a minute, but not at a path where no agent ever was."""
        return self._repeat(
            action, remark, lambda it: self._reached and it.code in passing, AGENT_RETURNS_WITHIN
        )

    def _repeat(
        self,
        action: Callable[[], T],
        remark: Remark,
        passes: Callable[[Refusal], bool],
        within: float,
    ) -> T:
        """`within` counts from the first failure, since a copy may have been at work for hours."""
        last_contact, give_up_at = time.monotonic(), math.inf
        said = None
        while True:
            try:
                return action()
            except Refusal as refusal:
                now = time.monotonic()
                give_up_at = min(give_up_at, now + within)
                # Our own network may be down for any time, as while a laptop is carried about.
                offline = self._reached and "offline" in refusal.details
                if offline or refusal.code not in ("no_agent", "agent_silent"):
                    last_contact = now
                too_long = now > give_up_at or now - last_contact > AGENT_RETURNS_WITHIN
                if too_long or not passes(refusal):
                    raise
                self._require_open()
                gone = isinstance(refusal, AgentGone)
                awaited = "the cluster to answer" if self.is_remote else "the agent to come back"
                text = f"waiting for {awaited}" if gone else refusal.message
                if text != said:
                    remark(text)
                    said = text
            time.sleep(0.2)

    def _request(
        self, stack: contextlib.ExitStack, send: _Send, repeatable: bool, timeout: float | None
    ) -> HTTPResponse:
        def over(channel: socket.socket) -> HTTPResponse:
            channel.settimeout(timeout)
            return stack.enter_context(self._exchange(channel, send))

        self._require_open()
        kept = self._take_idle()
        # The agent may be closing a kept socket just now, so it carries only what can be repeated.
        if kept and repeatable:
            with contextlib.suppress(ConnectionResetError):
                return over(kept)
            try:
                return over(self._connect(timeout))
            except Refusal:
                # Whatever keeps the second try from being sent, the first may have arrived.
                raise self.lost() from None
        if kept:
            kept.close()
        return over(self._connect(timeout))

    @contextlib.contextmanager
    def _exchange(self, channel: socket.socket, send: _Send) -> Iterator[HTTPResponse]:
        """Keeps the socket afterwards, if the answer was read to its end."""
        connection, response = HTTPConnection("agent"), None
        connection.sock = channel
        self._busy.add(entry := (_caller(), channel))
        try:
            self._require_open()  # `close` may have come too soon to find it among the busy.
            # The agent may refuse, and hang up, before it has read the whole body.
            with contextlib.suppress(BrokenPipeError):
                send(connection)
            yield (response := connection.getresponse())
        finally:
            self._busy.discard(entry)
            finished = response is not None and response.isclosed() and not response.closed
            if response is not None:
                response.close()
            if finished and connection.sock and len(self._idle) < MAX_IDLE_SOCKETS:
                self._idle.append(entry)
            else:
                connection.close()

    def _require_open(self) -> None:
        if self._closed:
            raise Refusal("closed", "This client has been closed.")

    def _take_idle(self) -> socket.socket | None:
        with contextlib.suppress(IndexError):
            while True:
                opener, idle = self._idle.pop()
                if opener == _caller() and _is_open(idle):
                    return idle
                idle.close()
        return None

    def _connect(self, timeout: float | None) -> socket.socket:
        connection = self._socket_class(socket.AF_UNIX)
        # With `settimeout`, a Unix socket does not wait at all for a place in the agent's queue.
        timeval = struct.pack("ll", math.ceil(timeout or 0), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        try:
            with short_path(self.locate()) as name:
                connection.connect(name)
        except OSError as error:
            connection.close()
            if isinstance(error, BlockingIOError):
                raise TimeoutError from None
            if isinstance(error, PermissionError):
                raise Refusal("forbidden", self._who_may()) from None
            remedy = "start it with `systemctl start nodeagent` or `nodeagent run`, or use --socket"
            if self.path == SYSTEM_SOCKET:
                remedy += ". For a cluster elsewhere, run `nodeagentctl connect USER@HOST`"
            raise AgentGone(
                "no_agent", f"No agent is listening at {self.path}; {remedy}."
            ) from None
        self._reached = True
        return connection

    def _who_may(self) -> str:
        with contextlib.suppress(OSError, KeyError):
            status = os.stat(self.path)
            if status.st_mode & 0o060:
                group, user = grp.getgrgid(status.st_gid).gr_name, pwd.getpwuid(os.getuid()).pw_name
                return (
                    f"Only root and the group {group} may use {self.path}; ask an admin for "
                    f"`usermod -aG {group} {user}`, then log in again."
                )
        return (
            f"You may not use {self.path}; it is for root, the agent's own user and, if it existed "
            "when the agent started, the group nodeagent."
        )


def _is_open(idle: socket.socket) -> bool:
    """An idle socket is readable only once the agent has closed it."""
    idle.setblocking(False)
    try:
        idle.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _caller() -> tuple[int, int]:
    """The agent takes a socket's requests to come from the process and the user that opened it."""
    return os.getpid(), os.geteuid()
