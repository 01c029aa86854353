"""Whom to log in to, and the little that we must know of the user's configuration (`ssh -G`)."""

import os
import pwd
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
    host: str
    hostname: str
    port: int
    user: str
    jumps: tuple[SshTarget, ...]
    has_proxy_command: bool
    known_hosts: str
    """The file that new keys go into."""
    strict_host_keys: str
    """`ask`, `accept-new` or `yes`. Never `no`, which would let a changed key pass."""
    batch: bool
    connect_within: int
    arguments: tuple[str, ...]
    """For `ssh`, before the host."""


def read_config(target: SshTarget) -> SshConfig:
    """Raises HostError."""
    arguments = _arguments(target)
    options = _effective_options([*arguments, "--", target.host])

    def one(name: str, default: str = "") -> str:
        value = options.get(name, ["none"])[0]
        return default if value == "none" else value

    # Naming a key makes `ssh` forget its default ones, so all are named.
    keys = [str(target.key).replace("%", "%%")] if target.key else []
    keys += [_under_home(path) for path in options.get("identityfile", ())]
    # The paths come on one line, with no quotes.
    known_hosts = [_under_home(path) for path in re.split(r" (?=[/~])", one("userknownhostsfile"))]
    for path in known_hosts:
        # `ssh` would pass over it, and take a changed key for a new one.
        if os.path.exists(path) and not os.access(path, os.R_OK):
            raise HostError("ssh_config", f"Cannot read {path}: Permission denied.")
    connect_within = int(one("connecttimeout", "0")) or CONNECT_WITHIN
    arguments += [f"-oIdentityFile={_quoted(key)}" for key in keys]
    if any(known_hosts):
        arguments += [f"-oUserKnownHostsFile={' '.join(map(_quoted, known_hosts))}"]
    arguments += [f"-oConnectTimeout={connect_within}"]
    arguments += [f"-o{name}={value}" for name, value in _OVERRIDES.items()]
    if one("forkafterauthentication") == "yes":  # An `ssh` before 8.7 refuses the option.
        arguments += ["-oForkAfterAuthentication=no"]
    strictness = one("stricthostkeychecking")
    return SshConfig(
        host=target.host,
        hostname=one("hostname"),
        port=int(one("port")),
        user=one("user"),
        jumps=tuple(_jump(hop) for hop in one("proxyjump").split(",") if hop),
        has_proxy_command=bool(one("proxycommand")),
        known_hosts=known_hosts[0] or os.devnull,
        strict_host_keys={"true": "yes", "false": "accept-new"}.get(strictness, strictness),
        batch=one("batchmode") == "yes",
        connect_within=connect_within,
        arguments=tuple(arguments),
    )


def _arguments(target: SshTarget) -> list[str]:
    if not _HOST.fullmatch(target.host):
        raise HostError("ssh_config", f"{target.host!r} is not a host's name or address.")
    if target.user is not None and not _USER.fullmatch(target.user):
        raise HostError("ssh_config", f"{target.user!r} is not a user's name.")
    arguments = ["-T"]
    if Path.home() != _account_home():
        config = Path.home() / ".ssh/config"
        arguments += ["-F", str(config) if config.exists() else os.devnull]
    given = {"-l": target.user, "-p": target.port, "-oProxyCommand=": target.proxy_command}
    return arguments + [f"{flag}{value}" for flag, value in given.items() if value]


def _effective_options(arguments: list[str]) -> dict[str, list[str]]:
    try:
        result = subprocess.run(
            ["ssh", "-G", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_READ_WITHIN,
        )
    except FileNotFoundError:
        raise HostError("ssh_config", "Install OpenSSH's client; there is no `ssh` here.") from None
    except subprocess.TimeoutExpired:
        raise HostError("ssh_config", "`ssh -G` hangs on your SSH configuration.") from None
    if result.returncode:
        message = "`ssh` refuses this name, or your SSH configuration."
        raise HostError("ssh_config", message, result.stderr)
    options: dict[str, list[str]] = {}
    for line in os.fsdecode(result.stdout).splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    return options


def _jump(hop: str) -> SshTarget:
    """From `[USER@]HOST[:PORT]`."""
    user, _, address = hop.removeprefix("ssh://").rpartition("@")
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        host, port = address, ""
    return SshTarget(host.strip("[]"), user or None, int(port) if port else None)


def _quoted(path: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", path) + '"'


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        message = f"SSH needs an account on this machine, and uid {os.getuid()} has none."
        raise HostError("ssh_config", message) from None


def _under_home(text: str) -> str:
    """`ssh` takes `~` from the account, while everything else here goes by HOME."""
    path, own = Path(os.path.expanduser(text)), _account_home() / ".ssh"
    if path.is_relative_to(own):
        return str(Path.home() / ".ssh" / path.relative_to(own))
    return os.path.expanduser(text)
