"""The agent of one host, over a shared login. sshd connects to its socket as the user.

A command that finds the login set up only connects to a local socket. Only when that leads to no
agent is the host itself looked at, since sshd gives no reason for a connection that it refuses.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeagent.client.connection import (
    SYSTEM_SOCKET,
    USER_SOCKET,
    AgentConnection,
    AgentGone,
    route,
)
from nodeagent.client.members import ClusterMembers
from nodeagent.errors import Refusal
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.login_folder import name_for
from nodeagent.ssh.shared_login import LoginRules, SharedLogin

if TYPE_CHECKING:
    from nodeagent.ssh.session_relay import SessionRelay

_SUDO = ("sudo", "-n")
_MARK = "nodeagent-survey"
_SURVEY = f"""
path=${{NODEAGENT_SOCKET:-{SYSTEM_SOCKET}}} own=$HOME{USER_SOCKET.removeprefix("~")}
if [ -z "$NODEAGENT_SOCKET" ] && [ ! -e "$path" ] && [ -e "$own" ]; then path=$own; fi
if [ -w "$path" ]; then access=open; elif [ -e "$path" ]; then access=closed; else access=none; fi
printf '\\n%s\\n' {_MARK}
printf '%s\\n' "$path" "$access" "$(id -un)" "$(stat -Lc '%G' "$path")" "$(stat -Lc '%A' "$path")"
"""


@dataclass(frozen=True, slots=True)
class _Survey:
    """The agent's socket, as `nodeagentctl` on that host would find it."""

    path: str = SYSTEM_SOCKET
    access: str = "unknown"
    user: str = ""
    group: str = ""
    mode: str = ""


class _Tunnel(AgentConnection):
    """Its `path`, which messages show, is the host."""

    is_remote = True

    def __init__(self, name: str, local: str, socket_class: type[socket.socket]) -> None:
        super().__init__(name)
        self._local, self._socket_class = local, socket_class

    def locate(self) -> str:
        return self._local

    def _connect(self, timeout: float | None) -> socket.socket:
        try:
            return super()._connect(timeout)
        except AgentGone:
            raise AgentGone("no_agent", f"The login to {self.path} has ended.") from None

    def _require_open(self) -> None:
        if self._closed:
            raise self.lost()


class SshHost:
    """One thread at a time may call `check`."""

    def __init__(self, target: SshTarget, name: str, may_sudo: bool) -> None:
        self._may_sudo = may_sudo
        self.target, self.name, self.login = target, name, SharedLogin(target)
        self._relay: SessionRelay | None = None
        self._socket_class = _noting_traffic()
        self._bodies: set[object] = set()
        self._use(str(self._forwarded))

    @property
    def _forwarded(self) -> Path:
        return self.login.folder / "agent"

    @property
    def _relayed(self) -> Path:
        return self.login.folder / "relayed"

    def is_transferring(self, since: float) -> bool:
        """That can fill a slow link, and keep `check` waiting.

        Megabytes of a body can be in the buffers of `ssh`, so there only its answer tells.
        """
        return bool(self._bodies) or self._socket_class.used_at > since

    @contextlib.contextmanager
    def sending_a_large_body(self) -> Iterator[None]:
        self._bodies.add(body := object())
        try:
            yield
        finally:
            self._bodies.discard(body)

    def check(self, rules: LoginRules, within: float) -> ClusterMembers:
        """Logs in if need be. Raises a Refusal that names the host and the cause."""
        self.login.trim_log()
        if members := self._ask(within):
            return members
        try:
            if self.login.is_up():
                try:
                    return self._reach(rules, within)
                except Refusal as refusal:
                    # That login has been ended, and may have been older than the user's groups.
                    if refusal.code != "forbidden":
                        raise
            # `ssh` reads the configuration as it is now, and a login is named for that.
            self.login, self._relay = SharedLogin(self.target), None
            return self._reach(rules, within)
        except HostError as error:
            raise HostError(error.code, f"{self.name}: {error.message}") from None

    def _reach(self, rules: LoginRules, within: float) -> ClusterMembers:
        with self.login.held(rules):
            return self._ask_as_set_up(within) or self._set_up(within)

    def _use(self, local: str) -> None:
        self.local = local
        self.repeatable = _Tunnel(self.name, local, self._socket_class)
        """For requests that may be cut off and sent to another host."""
        self.once = _Tunnel(self.name, local, self._socket_class)
        self._checks = _Tunnel(self.name, local, socket.socket)

    def _ask(self, within: float) -> ClusterMembers | None:
        """None if the connection is refused, at either end."""

        def get(name: str) -> Any:
            with self._checks.open("GET", route(name), timeout=within) as response:
                return json.load(response)

        try:
            try:
                return ClusterMembers.from_json(get("members"))
            except Refusal as refusal:
                if refusal.code != "not_found":
                    raise
            return ClusterMembers.from_status(get("status"))
        except AgentGone as gone:
            if gone.code == "agent_silent":
                message = (
                    f"{self.name} does not answer; it may be out of reach, or its agent frozen."
                )
                raise AgentGone(gone.code, message) from None
            return None

    def _ask_as_set_up(self, within: float) -> ClusterMembers | None:
        """By another command, perhaps while we waited for the login."""
        if not self._relayed.exists():
            self._lead_to(str(self._forwarded))
        elif self._relay is None or not self._relay.path.exists():
            from nodeagent.ssh.session_relay import SessionRelay

            self._relay = SessionRelay(self.login, os.fsdecode(self._relayed.read_bytes()))
            self._lead_to(str(self._relay.path))
        return self._ask(within)

    def _lead_to(self, local: str) -> None:
        if local != self.local:
            self._use(local)

    def _set_up(self, within: float) -> ClusterMembers:
        survey = self._survey()
        if survey.access == "closed":
            if self._may_sudo and (members := self._ask_as_root(survey, within)):
                return members
            self.login.end()  # A login keeps the groups that it began with.
            raise Refusal("forbidden", self._who_may(survey))
        if survey.access == "none":
            raise self._no_agent(survey)
        self.login.forward(local := self.login.folder / name_for(survey.path), survey.path)
        self._relay = None
        self._relayed.unlink(missing_ok=True)
        self._forwarded.unlink(missing_ok=True)
        self._forwarded.symlink_to(local)
        return self._ask_as_set_up(within) or self._set_up_relay(survey, within)

    def _ask_as_root(self, survey: _Survey, within: float) -> ClusterMembers | None:
        """None if sudo is refused. Other commands find nothing in the login that leads this way."""
        from nodeagent.ssh.session_relay import SessionRelay

        self._relay = SessionRelay(self.login, survey.path, _SUDO)
        self._lead_to(str(self._relay.path))
        members = self._ask(within)
        if members is None and self.login.run([*_SUDO, "true"]).returncode == 0:
            raise self._no_agent(survey)
        return members

    def _set_up_relay(self, survey: _Survey, within: float) -> ClusterMembers:
        from nodeagent.ssh.session_relay import NOTHING_LISTENS, has_greeted, relay_command

        trial = self.login.run(relay_command(survey.path))
        if not self.login.is_up():
            raise HostError("ssh_lost", "The SSH session was lost.")
        if trial.returncode == NOTHING_LISTENS:
            raise self._no_agent(survey)
        if not has_greeted(trial.stdout):
            raise Refusal(
                "no_forwarding",
                f"{self.name}: sshd does not connect to {survey.path}, and `python3` cannot be run "
                "there to look. If the agent is up and you are in its group, ask an admin to allow "
                "forwarding (AllowStreamLocalForwarding, AllowTcpForwarding, DisableForwarding, "
                "or `restrict` on your key).",
            )
        if members := self._ask(within):  # The agent has only just begun to listen.
            return members
        self._relayed.write_bytes(os.fsencode(survey.path))
        if members := self._ask_as_set_up(within):
            return members
        raise self._no_agent(survey)

    def _survey(self) -> _Survey:
        """An account with no shell may still forward."""
        lines = os.fsdecode(self.login.run(["sh"], _SURVEY.encode()).stdout).splitlines()
        with contextlib.suppress(ValueError):
            return _Survey(*lines[lines.index(_MARK) + 1 :][:5])
        return _Survey()

    def _no_agent(self, survey: _Survey) -> AgentGone:
        remedy = "start it there with `systemctl start nodeagent`"
        return AgentGone(
            "no_agent", f"{self.name}: No agent is listening at {survey.path}; {remedy}."
        )

    def _who_may(self, survey: _Survey) -> str:
        if survey.mode[4:6] == "rw":
            return (
                f"{self.name}: {survey.user} is not in the group {survey.group}, which alone may "
                f"use the agent; ask an admin for `usermod -aG {survey.group} {survey.user}`."
            )
        return (
            f"{self.name}: {survey.user} may not use {survey.path}; it is for root, the agent's "
            "own user and, if it existed when the agent started, the group nodeagent."
        )


def _noting_traffic() -> Any:
    """A class of sockets whose `used_at` is when any of them last received bytes."""

    class NotingSocket(socket.socket):
        used_at = float("-inf")

        def recv_into(self, *arguments: Any, **options: Any) -> int:
            if size := super().recv_into(*arguments, **options):
                NotingSocket.used_at = time.monotonic()
            return size

    return NotingSocket
