"""From a login on a host to an admin's connection to its agent, installing what is missing."""

import shlex
import time
from collections.abc import Callable

from nodeagent.client.connection import AgentGone, route
from nodeagent.errors import Refusal
from nodeagent.provision.relayed import RelayedConnection
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shared_login import SharedLogin
from nodeagent.ssh.shell import COMMAND_WITHIN, CommandResult, RemoteShell

GROUP = "nodeagent"
APT_WITHIN = 1800.0
APT_LOCK_WITHIN = 600.0
AGENT_STARTS_WITHIN = 30.0

# Each fact is marked, since login scripts and sudo print too.
_MARK = "nodeagent-fact:"
_INSPECT = (
    f'echo; echo "{_MARK}uid=$(id -u)"; echo "{_MARK}ctl=$(command -v nodeagentctl)"; '
    f'echo "{_MARK}socket=$NODEAGENT_SOCKET"; echo "{_MARK}apt=$(command -v apt-get)"; '
    f'echo "{_MARK}user=$(id -un)"; echo "{_MARK}groups=$(id -Gn)"; '
    f'echo "{_MARK}group=$(getent group {GROUP})"; '
    f"dpkg-query -W -f '{_MARK}${{db:Status-Status}}=${{Version}}' nodeagent 2>/dev/null; true"
)
_SCRATCH = 'd=$(mktemp -d) || exit; trap \'rm -rf "$d"\' EXIT; chmod 755 "$d"; '
_RECEIVE = 'cat >"$d/nodeagent.deb" && chmod 644 "$d/nodeagent.deb" || exit; '
_READ_DEB = (
    f"echo; dpkg-deb -W --showformat '{_MARK}${{Package}}=${{Version}}' \"$d/nodeagent.deb\""
)
# apt writes to a file, so that a lost connection cannot stop dpkg half-way. Someone else's broken
# repository fails `update`, and must not stop the install. No user's service is restarted.
_INSTALL = (
    "export LC_ALL=C DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1; "
    'apt-get -q update </dev/null >"$d/log" 2>&1; '
    'if grep "Could not get lock" "$d/log"; then exit 100; fi; '
    "apt-get -q -y --install-recommends --allow-downgrades --no-remove -o Dpkg::Use-Pty=0 "
    "-o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "
    'install {} </dev/null >>"$d/log" 2>&1; code=$?; tail -n 40 "$d/log"; exit $code'
)


class Installer:
    def __init__(self, shell: RemoteShell, step: Callable[[str], None]) -> None:
        """`step` is told each thing that begins."""
        self._shell, self._step = shell, step
        self._may_sudo = False
        self._facts = self._ask(_INSPECT)
        if "uid" not in self._facts:
            raise HostError("no_shell", "The login runs something other than a shell.")

    @property
    def has_nodeagent(self) -> bool:
        return bool(self._facts["ctl"])

    def install(self, deb: bytes | None) -> None:
        """Where it is missing, half installed, or not the version of `deb`."""
        half = self._facts.keys() & {"unpacked", "half-installed", "half-configured"}
        if self.has_nodeagent and not half:
            # With no version it did not come from a package, and is not ours to replace.
            version = self._facts.get("installed")
            if deb is None or version is None or version == self._version_of(deb):
                return
            step = f"replacing nodeagent {version}"
        else:
            step = "installing nodeagent"
        self._step(step)
        if not self._facts["apt"]:
            raise HostError("no_apt", "There is no apt here; install nodeagent by hand.")
        script = _INSTALL.format("nodeagent")
        if deb is not None:
            self._version_of(deb)
            script = _RECEIVE + _INSTALL.format('"$d/nodeagent.deb"')
        give_up_at = time.monotonic() + APT_LOCK_WITHIN
        while (result := self._as_root(_SCRATCH + script, deb or b"", APT_WITHIN)).code:
            if b"Could not get lock" not in result.output or time.monotonic() > give_up_at:
                raise HostError("apt_failed", _why_apt_failed(result), result.output)
            self._step(f"{step}, once another program lets go of apt's lock")
            time.sleep(2)
        self._facts = self._ask(_INSPECT)

    def join_group(self, target: SshTarget) -> str | None:
        """So that `connect` works as this user, who has every right of the group through sudo.

        Only after `connect`, if that took sudo. Gives what to tell the user.
        """
        facts, user = self._facts, self._facts["user"]
        if not (self._may_sudo and facts["group"]) or GROUP in facts["groups"].split():
            return None
        self._step(f"adding {user} to the group {GROUP}")
        if self._shell.run([*self._sudo(), "gpasswd", "--add", user, GROUP]).code:
            return f"Could not add {user} to the group {GROUP}, which `connect` needs"
        SharedLogin(target).end()  # A login keeps the groups that it began with.
        return f"Added {user} to the group {GROUP}, which `connect` needs"

    def connect(self, start: bool) -> RelayedConnection:
        """With `start`, an agent that is stopped is started."""
        socket = ["--socket", self._facts["socket"]] if self._facts["socket"] else []
        command = [self._facts["ctl"] or "nodeagentctl", *socket, "relay"]
        client, give_up_at = RelayedConnection(self._shell, command), None
        elevated = self._facts["uid"] == "0"
        while True:
            try:
                client.get(route("token"))  # Only an admin is given it.
                return client
            except AgentGone as gone:
                if gone.code not in ("no_agent", "agent_lost") or not start:
                    raise
                if give_up_at is None:
                    self._start_agent()
                    give_up_at = time.monotonic() + AGENT_STARTS_WITHIN
                elif time.monotonic() > give_up_at:
                    raise self._agent_fault(b"") from None
                else:
                    time.sleep(0.2)
            except Refusal as refusal:
                if refusal.code != "forbidden":
                    return client
                if elevated:
                    raise
                client.close()
                client, elevated = RelayedConnection(self._shell, [*self._sudo(), *command]), True

    def _start_agent(self) -> None:
        self._step("starting the agent")
        if (result := self._as_root("systemctl start nodeagent")).code:
            raise self._agent_fault(result.output)

    def _agent_fault(self, output: bytes) -> HostError:
        journal = self._as_root("journalctl -q -u nodeagent -n 10 -o cat 2>/dev/null").output
        return HostError(
            "no_agent", "The agent is not running, and does not start.", output + journal
        )

    def _version_of(self, deb: bytes) -> str:
        version = self._ask(_SCRATCH + _RECEIVE + _READ_DEB, deb).get("nodeagent")
        if version is None:
            raise HostError("bad_deb", "The package given with --deb is not nodeagent.")
        return version

    def _ask(self, script: str, data: bytes = b"") -> dict[str, str]:
        result = self._shell.run(["sh", "-c", script], data, APT_WITHIN if data else COMMAND_WITHIN)
        if result.code:
            raise HostError(
                "command_failed", f"A command exited with {result.code}.", result.output
            )
        lines = result.output.decode(errors="replace").splitlines()
        facts = (
            line.removeprefix(_MARK).partition("=") for line in lines if line.startswith(_MARK)
        )
        return {name: value for name, _, value in facts}

    def _as_root(
        self, script: str, data: bytes = b"", within: float = COMMAND_WITHIN
    ) -> CommandResult:
        return self._shell.run([*self._sudo(), "sh", "-c", script], data, within)

    def _sudo(self) -> list[str]:
        if self._facts["uid"] == "0":
            return []
        if not self._may_sudo and (result := self._shell.run(["sudo", "-n", "true"])).code:
            user = shlex.quote(self._shell.config.user)
            remedy = "allow that in /etc/sudoers.d, or set ssh_user to root"
            message = f"{user} cannot use sudo without a password; {remedy}."
            raise HostError("no_sudo", message, result.output)
        self._may_sudo = True
        return ["sudo", "-n"]


def _why_apt_failed(result: CommandResult) -> str:
    if b"Unable to locate package nodeagent" in result.output:
        return "apt does not know nodeagent; add its repository to this host, or use --deb FILE."
    return f"apt exited with {result.code}."
