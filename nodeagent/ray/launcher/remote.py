"""A Client for an agent on another host, by way of `nodeagentctl relay` there."""

import asyncio
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import IO, Any

from asyncssh import SSHClientProcess

from nodeagent.client.connection import ANSWER_WITHIN, PASSING, AgentConnection, AgentGone
from nodeagent.ctl.relay import GREETING
from nodeagent.errors import Refusal
from nodeagent.ray.launcher.fault import HostFault
from nodeagent.ray.launcher.shell import Shell

_CHUNK_BYTES = 256 * 1024
Body = bytes | IO[bytes] | None


class RemoteClient(AgentConnection):
    """It carries whole answers only, so it cannot follow a log."""

    def __init__(self, shell: Shell, command: Sequence[str]) -> None:
        """Raises HostFault if the relay does not start."""
        super().__init__(shell.destination.hostname)
        self._shell, self._command = shell, command
        self._process: SSHClientProcess[bytes] | None = self._start()

    def call(
        self, method: str, target: str, body: Body = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        data = body if isinstance(body, bytes) else body.read() if body else b""
        request = {"method": method, "target": target, "headers": dict(headers or {})}
        line = json.dumps(request | {"length": len(data)}).encode() + b"\n"
        try:
            process, self._process = self._process, None
            process = process or self._start()
            # An upload takes as long as the link needs, and keepalives notice a dead one.
            self._shell.wait(_send(process, line + data), within=None)
            outcome = self._shell.wait(_receive(process), ANSWER_WITHIN * 2)
        except HostFault as fault:
            raise AgentGone(fault.code, f"{self.path}: {fault.message}") from None
        self._process = process
        if "answer" in outcome:
            return outcome["answer"]
        raise (AgentGone if outcome["gone"] else Refusal)(outcome["code"], outcome["message"])

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            self._shell.wait(_hang_up(process))

    def _start(self) -> SSHClientProcess[bytes]:
        process = self._shell.start(self._command)
        if (output := self._shell.wait(_greeting(process))) is not None:
            message = "nodeagentctl does not work here; if it is too old, upgrade it with --deb."
            raise HostFault("no_relay", message, output)
        return process


class AnyOf(AgentConnection):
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


async def _greeting(process: SSHClientProcess[bytes]) -> bytes | None:
    """All that it printed, if it ended without one."""
    output = b""
    while line := await process.stdout.readline():
        if line == GREETING:
            return None
        output += line
    return output + await process.stderr.read()


async def _send(process: SSHClientProcess[bytes], data: bytes) -> None:
    for start in range(0, len(data), _CHUNK_BYTES):
        process.stdin.write(data[start : start + _CHUNK_BYTES])
        await process.stdin.drain()


async def _receive(process: SSHClientProcess[bytes]) -> Any:
    try:
        return json.loads(await process.stdout.readexactly(int(await process.stdout.readline())))
    except ValueError:
        raise asyncio.IncompleteReadError(b"", None) from None


async def _hang_up(process: SSHClientProcess[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write_eof()
