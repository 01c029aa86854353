"""From a login on a host to an admin's connection to its agent, installing what is missing."""

import hashlib
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from nodeagent.client.connection import AgentGone, route
from nodeagent.errors import Refusal
from nodeagent.provision.packages import (
    KEPT_FOLDER,
    OLDEST_PYTHON,
    ORDINARY,
    STANDALONE,
    Deb,
    Packages,
)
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
    f'echo "{_MARK}uid=$(id -u)"; echo "{_MARK}ctl=$(command -v nodeagentctl)"; '
    f'echo "{_MARK}socket=$NODEAGENT_SOCKET"; echo "{_MARK}apt=$(command -v apt-get)"; '
    f'echo "{_MARK}user=$(id -un)"; echo "{_MARK}groups=$(id -Gn)"; '
    f'echo "{_MARK}group=$(getent group {GROUP})"; '
    f'echo "{_MARK}architecture=$(dpkg --print-architecture 2>/dev/null)"; '
    f"dpkg-query -W -f '{_MARK}python3 ${{db:Status-Status}}=${{Version}}\\n' python3 2>/dev/null; "
    f"dpkg-query -W -f '{_MARK}${{db:Status-Status}}=${{Version}}\\n' {ORDINARY} {STANDALONE} "
    "2>/dev/null; true"
)
_SCRATCH = 'd=$(mktemp -d) || exit; trap \'rm -rf "$d"\' EXIT; chmod 755 "$d"; '
_RECEIVE = 'cat {} >"$d/nodeagent.deb" && chmod 644 "$d/nodeagent.deb" || exit; '
# A file is named for its digest, and has that name only once it is whole.
_LIST_KEPT = f'cd {KEPT_FOLDER} 2>/dev/null && for f in *.deb; do echo "{_MARK}$f="; done; true'
_KEEP = (
    f"umask 022; mkdir -p {KEPT_FOLDER} && cd {KEPT_FOLDER} && cat >.$$ && "
    'echo "{digest}  .$$" | sha256sum -c --status && sync .$$ && mv .$$ {name} || '
    "{{ rm -f .$$; exit 1; }}"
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
        self._kept: dict[Deb, Path] = {}
        self.inspect()

    def inspect(self) -> None:
        """Again, after something else may have installed packages."""
        self._facts = self._ask(_INSPECT)
        if "uid" not in self._facts:
            raise HostError("no_shell", "The login runs something other than a shell.")

    @property
    def has_nodeagent(self) -> bool:
        return bool(self._facts["ctl"])

    def install(self, packages: Packages) -> None:
        """Where it is missing, half installed, or not the version of preferred packages."""
        half = self._facts.keys() & {"unpacked", "half-installed", "half-configured"}
        if self.has_nodeagent and not half:
            # With no version it did not come from a package, and is not ours to replace.
            version = self._facts.get("installed")
            if not packages.preferred or version in (None, packages.debs[0].version):
                return
            step = f"replacing nodeagent {version}"
        else:
            step = "installing nodeagent"
        self._step(step)
        if not self._facts["apt"]:
            raise HostError("no_apt", "There is no apt here; install nodeagent by hand.")
        found = re.match(r"(\d+)\.(\d+)", self._facts.get("python3 installed", ""))
        python = tuple(map(int, found.groups())) if found else ()
        name = STANDALONE if () < python < OLDEST_PYTHON else ORDINARY
        result = None if packages.preferred else self._apt(step, _INSTALL.format(name))
        if result is not None and not python and b"unmet dependencies" in result.output:
            # It has no Python yet, and its distribution's is too old.
            result = self._apt(step, _INSTALL.format(name := STANDALONE))
        if result is None or (packages.debs and _is_unknown(result)):
            deb = packages.for_host(python, self._facts["architecture"])
            kept = self._kept.get(deb)
            script = _RECEIVE.format(kept or "-") + _INSTALL.format('"$d/nodeagent.deb"')
            result = self._apt(step, script, b"" if kept else deb.path.read_bytes())
        if result.code:
            raise HostError("apt_failed", _why_apt_failed(result, name), result.output)
        self.inspect()

    def add_to_ordinary(self, package: str, unless: str) -> None:
        """One of the distribution's that the self-contained package has no need of.

        `unless` is a shell command.
        """
        has = "dpkg-query -W -f '${{db:Status-Status}}' {} 2>/dev/null | grep -qx installed".format
        needless = f"if {unless} || {has(package)} || ! {has(ORDINARY)}; then exit 0; fi; "
        self._step(step := f"looking for {package}")
        if (result := self._apt(step, needless + _INSTALL.format(package))).code:
            raise HostError("apt_failed", _why_apt_failed(result, package), result.output)

    def keep(self, packages: Packages) -> None:
        """Leaves them in KEPT_FOLDER in place of any others, for the host to install elsewhere."""
        if not packages.debs:
            return
        there = set(self._ask(_LIST_KEPT))
        if there - {"*.deb"} and not packages.preferred:
            return
        for deb in packages.debs:
            digest = hashlib.sha256(data := deb.path.read_bytes()).hexdigest()
            name = f"nodeagent-{digest[:16]}.deb"
            if name not in there:
                script = _KEEP.format(digest=digest, name=name)
                self.do(f"sending {deb.path.name}", script, data, APT_WITHIN)
            self._kept[deb] = KEPT_FOLDER / name
        if old := {KEPT_FOLDER / name for name in there - {"*.deb"}} - set(self._kept.values()):
            self.do("removing earlier packages", shlex.join(["rm", "-f", *map(str, old)]))

    def do(
        self,
        step: str,
        script: str,
        data: bytes = b"",
        within: float = COMMAND_WITHIN,
        as_root: bool = True,
    ) -> None:
        """A step that is one shell script, which gets `data` as its input."""
        self._step(step)
        sudo = self._sudo() if as_root else []
        _require_success(self._shell.run([*sudo, "sh", "-c", script], data, within))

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

    def _apt(self, step: str, script: str, data: bytes = b"") -> CommandResult:
        give_up_at = time.monotonic() + APT_LOCK_WITHIN
        while (result := self._as_root(_SCRATCH + script, data, APT_WITHIN)).code:
            if b"Could not get lock" not in result.output or time.monotonic() > give_up_at:
                break
            self._step(f"{step}, once another program lets go of apt's lock")
            time.sleep(2)
        return result

    def _ask(self, script: str) -> dict[str, str]:
        _require_success(result := self._shell.run(["sh", "-c", f"echo; {script}"]))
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


def _require_success(result: CommandResult) -> None:
    if result.code:
        raise HostError("command_failed", f"A command exited with {result.code}.", result.output)


def _is_unknown(result: CommandResult) -> bool:
    signs = (b"Unable to locate package nodeagent", b"has no installation candidate")
    return bool(result.code) and any(sign in result.output for sign in signs)


def _why_apt_failed(result: CommandResult, package: str) -> str:
    if _is_unknown(result):
        return f"apt does not know {package}; add its repository to this host, or use `up --deb`."
    return f"apt exited with {result.code}."
