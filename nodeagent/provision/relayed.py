"""Connections to agents on other hosts, by way of `nodeagentctl relay` there."""

import json
from collections.abc import Mapping, Sequence
from typing import IO, Any

from nodeagent.client.connection import ANSWER_WITHIN, PASSING, AgentConnection, AgentGone
from nodeagent.ctl.relay import GREETING
from nodeagent.errors import Refusal
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteSession, RemoteShell

_RELAY_ANSWERS_WITHIN = ANSWER_WITHIN * 2
Body = bytes | IO[bytes] | None


class RelayedConnection(AgentConnection):
    """It carries whole answers only, so it cannot follow a log."""

    def __init__(self, shell: RemoteShell, command: Sequence[str]) -> None:
        """Raises HostError if the relay does not start."""
        super().__init__(shell.config.hostname)
        self._shell, self._command = shell, command
        self._session: RemoteSession | None = None
        self._start()

    def call(
        self, method: str, target: str, body: Body = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        body = body or b""
        data = body if isinstance(body, bytes) else body.read()
        request = {"method": method, "target": target, "headers": dict(headers or {})}
        line = json.dumps(request | {"length": len(data)}).encode() + b"\n"
        try:
            session = self._session or self._start()
            with self._shell.noticing_loss(_RELAY_ANSWERS_WITHIN):
                outcome = _exchange(session, line + data)
        except HostError as error:
            self.close()
            raise AgentGone(error.code, f"{self.path}: {error.message}") from None
        if "answer" in outcome:
            return outcome["answer"]
        raise (AgentGone if outcome["gone"] else Refusal)(outcome["code"], outcome["message"])

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def _start(self) -> RemoteSession:
        self._session = session = self._shell.open(self._command)
        session.stream.settimeout(_RELAY_ANSWERS_WITHIN)
        with self._shell.noticing_loss(_RELAY_ANSWERS_WITHIN):
            output = b""
            for line in session.output:
                if line == GREETING:
                    return session
                output += line
            output += session.finish()
        self.close()
        message = "nodeagentctl does not work here; if it is too old, upgrade it with --deb."
        raise HostError("no_relay", message, output)


class FailoverConnection(AgentConnection):
    """Asks one of several agents of a cluster, and turns to the next when that one fails."""

    def __init__(self, clients: list[AgentConnection]) -> None:
        """`clients` may grow."""
        super().__init__("any host")
        self._clients, self._turn = clients, 0

    def call(
        self, method: str, target: str, body: Body = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        try:
            return self._clients[self._turn].call(method, target, body, headers)
        except Refusal as refusal:
            if isinstance(refusal, AgentGone) or refusal.code in PASSING:
                self._turn = (self._turn + 1) % len(self._clients)
            raise


def _exchange(session: RemoteSession, request: bytes) -> Any:
    # An upload takes as long as the link needs, and keepalives notice a dead one.
    session.stream.settimeout(None)
    session.stream.sendall(request)
    session.stream.settimeout(_RELAY_ANSWERS_WITHIN)
    try:
        return json.loads(session.output.read(int(session.output.readline())))
    except ValueError:
        raise ConnectionResetError from None
