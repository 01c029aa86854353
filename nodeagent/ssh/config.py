"""Whom to log in to, and the little that we must know of the user's configuration (`ssh -G`)."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from nodeagent.ssh.errors import HostError

CONNECT_WITHIN = 10
_READ_WITHIN = 30.0
# `ssh` puts both names, unquoted, into the shell commands of ProxyCommand and `Match exec`.
_HOST = re.compile(r"[\w:][\w.:%-]*")
_USER = re.compile(r"\w[\w.@\\-]*\$?")
# A login carries our commands and nothing else, whatever the user's own sessions do.
_OVERRIDES = {
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "Tunnel": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "ControlPersist": "no",
    "UpdateHostKeys": "no",
    "PreferredAuthentications": "publickey",
    "ServerAliveInterval": "4",
    "ServerAliveCountMax": "4",
}


@dataclass(frozen=True, slots=True)
class SshTarget:
    """What is given here beats the configuration."""

    host: str
    user: str | None = None
    port: int | None = None
    key: Path | None = None
    proxy_command: str | None = None


@dataclass(frozen=True, slots=True)
class SshConfig:
    hostname: str
    port: int
    user: str
    jumps: tuple[SshTarget, ...]
    known_hosts: Path
    """The file that new keys go into."""
    batch: bool
    connect_within: int
    arguments: tuple[str, ...]
    """For `ssh`. They end with the host."""


def read_config(target: SshTarget) -> SshConfig:
    """Raises HostError."""
    arguments = _arguments(target)
    options = _effective_options(arguments)
    # The paths come on one line, with no quotes.
    known_hosts = re.split(r" (?=[/~])", options["userknownhostsfile"])
    for path in known_hosts:
        # `ssh` would pass over it, and take a changed key for a new one.
        if os.path.exists(path) and not os.access(path, os.R_OK):
            raise HostError("ssh_config", f"Cannot read {path}: Permission denied.")
    connect_within = int(options["connecttimeout"].replace("none", "0")) or CONNECT_WITHIN
    overrides = _OVERRIDES | {"ConnectTimeout": str(connect_within)}
    if options["stricthostkeychecking"] == "false":  # That would let a changed key pass.
        overrides["StrictHostKeyChecking"] = "accept-new"
    if "forkafterauthentication" in options:  # An `ssh` before 8.7 refuses the option.
        overrides["ForkAfterAuthentication"] = "no"
    return SshConfig(
        hostname=options["hostname"],
        port=int(options["port"]),
        user=options["user"],
        jumps=tuple(_jump(hop) for hop in options.get("proxyjump", "").split(",") if hop),
        known_hosts=Path(os.devnull if known_hosts == ["none"] else known_hosts[0]),
        batch=options["batchmode"] == "yes",
        connect_within=connect_within,
        arguments=(*(f"-o{name}={value}" for name, value in overrides.items()), *arguments),
    )


def literal(text: object) -> str:
    """`ssh` expands a % in paths and proxy commands."""
    return str(text).replace("%", "%%")


def _arguments(target: SshTarget) -> list[str]:
    if not _HOST.fullmatch(target.host):
        raise HostError("ssh_config", f"{target.host!r} is not a host's name or address.")
    if target.user is not None and not _USER.fullmatch(target.user):
        raise HostError("ssh_config", f"{target.user!r} is not a user's name.")
    given = {"-l": target.user, "-p": target.port, "-oProxyCommand=": target.proxy_command}
    if target.key:
        given["-oIdentityFile="] = '"' + re.sub(r'["\\]', r"\\\g<0>", literal(target.key)) + '"'
    return ["-T", *(f"{flag}{value}" for flag, value in given.items() if value), "--", target.host]


def _effective_options(arguments: list[str]) -> dict[str, str]:
    command = ["ssh", "-G", *arguments]
    try:
        result = subprocess.run(command, input=b"", capture_output=True, timeout=_READ_WITHIN)
    except FileNotFoundError:
        raise HostError("ssh_config", "Install OpenSSH's client; there is no `ssh` here.") from None
    except subprocess.TimeoutExpired:
        raise HostError("ssh_config", "`ssh -G` hangs on your SSH configuration.") from None
    if result.returncode:
        message = "`ssh` refuses this name, or your SSH configuration."
        raise HostError("ssh_config", message, result.stderr)
    lines = (line.partition(" ") for line in os.fsdecode(result.stdout).splitlines())
    return {name: value for name, _, value in lines}


def _jump(hop: str) -> SshTarget:
    """From `[USER@]HOST[:PORT]`."""
    user, _, address = hop.removeprefix("ssh://").rpartition("@")
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        host, port = address, ""
    return SshTarget(host.strip("[]"), user or None, int(port) if port else None)
