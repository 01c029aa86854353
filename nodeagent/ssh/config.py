"""Whom to log in to, and the little that we must know of the user's configuration (`ssh -G`)."""

import functools
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent.ssh.errors import HostError

CONNECT_WITHIN = 10
OWN_ALIAS = "nodeagent-instance"
"""The name of a host in its `own_known_hosts`."""
_READ_WITHIN = 30.0
# `ssh` puts both names, unquoted, into the shell commands of ProxyCommand and `Match exec`.
_HOST = re.compile(r"[\w:][\w.:%-]*")
_USER = re.compile(r"\w[\w.@\\-]*\$?")
_ANY_HOST = "any-host"
_WAY_TO_A_HOST = ("hostname", "port", "user", "identityfile", "proxyjump", "proxycommand")
# A login carries our commands and nothing else, whatever the user's own sessions do.
_OVERRIDES = {
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "Tunnel": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "UpdateHostKeys": "no",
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
    hostname: str | None = None
    """Where to connect, with all else that the configuration says of `host`."""
    host_keys: tuple[str, ...] = ()
    """Each is `TYPE KEY`. A shared login trusts them for this host, and then takes no new key."""
    own_known_hosts: Path | None = None
    """A file for this host alone, whatever its address. The first key that is met is trusted."""

    def __str__(self) -> str:
        return (f"{self.user}@" if self.user else "") + (self.hostname or self.host)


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
    options: Mapping[str, str]
    """As the user has them, by lower-case name. The values of a repeated one are on lines."""


def parse_targets(text: str) -> list[SshTarget]:
    """From `[USER@]HOST[:PORT][,…]`. A host with no user has that of the one before it."""
    targets: list[SshTarget] = []
    for word in text.split(","):
        target = _parse(word.strip())
        if targets and target.user is None:
            target = replace(target, user=targets[-1].user)
        if fault := fault_in(target):
            raise HostError("bad_request", f"{fault} Write it as [USER@]HOST[:PORT].")
        targets.append(target)
    return list(dict.fromkeys(targets))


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
        jumps=tuple(_parse(hop) for hop in options.get("proxyjump", "").split(",") if hop),
        known_hosts=Path(os.devnull if known_hosts == ["none"] else known_hosts[0]),
        batch=options["batchmode"] == "yes",
        connect_within=connect_within,
        arguments=(*(f"-o{name}={value}" for name, value in overrides.items()), *arguments),
        options=options,
    )


@functools.cache
def is_configured(host: str) -> bool:
    """Whether the user's configuration gives a way to this host that it does not give to all."""
    if fault_in(SshTarget(host)):
        return False
    own, anyones = (_effective_options(["--", name]) for name in (host, _ANY_HOST))
    anyones["hostname"] = anyones["hostname"].replace(_ANY_HOST, host.lower())
    return any(own.get(name) != anyones.get(name) for name in _WAY_TO_A_HOST)


def literal(text: object) -> str:
    """`ssh` expands a % in paths and proxy commands."""
    return str(text).replace("%", "%%")


def fault_in(target: SshTarget) -> str | None:
    for host in (target.host, target.hostname):
        if host is not None and not _HOST.fullmatch(host):
            return f"{host!r} is not a host's name or address."
    if target.user is not None and not _USER.fullmatch(target.user):
        return f"{target.user!r} is not a user's name."
    if target.port is not None and not 0 < target.port < 65536:
        return f"{target.port} is not a port."
    return None


def _arguments(target: SshTarget) -> list[str]:
    if fault := fault_in(target):
        raise HostError("ssh_config", fault)
    given = {"-l": target.user, "-p": target.port, "-oProxyCommand=": target.proxy_command}
    given["-oHostName="] = target.hostname and literal(target.hostname)
    if target.key:
        given["-oIdentityFile="] = _quoted(target.key)
    if target.own_known_hosts:
        given["-oUserKnownHostsFile="] = _quoted(target.own_known_hosts)
        given["-oHostKeyAlias="], given["-oCheckHostIP="] = OWN_ALIAS, "no"
        given["-oStrictHostKeyChecking="] = "accept-new"
    return ["-T", *(f"{flag}{value}" for flag, value in given.items() if value), "--", target.host]


def _quoted(path: Path) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", literal(path)) + '"'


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
    options: dict[str, str] = {}
    for line in os.fsdecode(result.stdout).splitlines():
        name, _, value = line.partition(" ")
        options[name] = f"{options[name]}\n{value}" if name in options else value
    return options


def _parse(word: str) -> SshTarget:
    """From `[USER@]HOST[:PORT]`. An IPv6 address with a port is in brackets."""
    user, at, address = word.removeprefix("ssh://").rpartition("@")
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and host) or (":" in host and not host.endswith("]")):
        host, port = address, ""
    return SshTarget(host.strip("[]"), user if at else None, int(port[:9]) if port else None)
