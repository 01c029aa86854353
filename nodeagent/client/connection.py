"""Talking to the local agent. It uses only the standard library, so that commands start quickly."""

import contextlib
import grp
import http.client
import json
import os
import pwd
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

from nodeagent.errors import Refusal
from nodeagent.socket_path import short_path

SYSTEM_SOCKET = "/run/nodeagent/agent.sock"
USER_SOCKET = "~/.local/state/nodeagent/agent.sock"
ANSWER_WITHIN = 45.0
AGENT_RETURNS_WITHIN = 60.0
PASSING = ("no_quorum", "unreachable", "link_lost", "too_busy")
T = TypeVar("T")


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


class AgentConnection:
    def __init__(self, path: str) -> None:
        self.path = path

    def get(self, target: str) -> Any:
        return self.call("GET", target)

    def post(self, target: str, body: object = None, key: str | None = None) -> Any:
        headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
        return self.call("POST", target, json.dumps(body or {}).encode(), headers)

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
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("agent")
        connection.sock = self._connect(timeout)
        try:
            # The agent may refuse, and hang up, before it has read the whole body.
            with contextlib.suppress(BrokenPipeError):
                connection.request(method, target, body, dict(headers or {}))
            response = connection.getresponse()
            if response.status >= 400:
                error = json.load(response)["error"]
                raise Refusal(error["code"], error["message"])
            yield response
        except TimeoutError:
            message = f"The agent at {self.path} does not answer; it may be frozen or overloaded."
            raise AgentGone("agent_silent", message) from None
        except (ConnectionResetError, http.client.HTTPException):
            raise AgentGone("agent_lost", f"The agent at {self.path} went away.") from None
        except (json.JSONDecodeError, KeyError):
            raise Refusal(
                "not_an_agent", f"What answers at {self.path} is not nodeagent."
            ) from None
        finally:
            connection.close()

    def patiently(
        self,
        action: Callable[[], T],
        remark: Callable[[str], None],
        through_lost_quorum: bool = True,
    ) -> T:
        """Carries a command that follows a job across the agent's restart, and lost quorum."""
        last_contact, said = time.monotonic(), None
        while True:
            try:
                return action()
            except Refusal as refusal:
                gone = isinstance(refusal, AgentGone)
                if not gone and not (through_lost_quorum and refusal.code in PASSING):
                    raise
                if refusal.code not in ("no_agent", "agent_silent"):
                    last_contact = time.monotonic()
                elif time.monotonic() - last_contact > AGENT_RETURNS_WITHIN:
                    raise
                text = "waiting for the agent to come back" if gone else refusal.message
                if text != said:
                    remark(said := text)
            time.sleep(0.2)

    def _connect(self, timeout: float | None) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with short_path(self.path) as name:
                connection.connect(name)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise Refusal("forbidden", self._who_may()) from None
            remedy = "start it with `systemctl start nodeagent` or `nodeagent run`, or use --socket"
            raise AgentGone(
                "no_agent", f"No agent is listening at {self.path}; {remedy}."
            ) from None
        connection.settimeout(timeout)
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
