"""How the user's SSH configuration says to reach a host.

OpenSSH reads it for us (`ssh -G`), so Include, Match and the system's file mean what they mean to
`ssh`. asyncssh's own reader lacks StrictHostKeyChecking, and differs from version to version.
"""

import os
import pwd
import re
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from nodeagent.ray.launcher.fault import HostFault

CONNECT_WITHIN = 10.0
_READ_WITHIN = 30.0
_WITHOUT_SSH = {
    "identityfile": ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"],
    "userknownhostsfile": ["~/.ssh/known_hosts"],
}


@dataclass(frozen=True, slots=True)
class Destination:
    hostname: str
    port: int
    user: str
    identities: tuple[Path, ...]
    certificates: tuple[Path, ...]
    identities_only: bool
    agent: str | None
    known_hosts: tuple[Path, ...]
    """New keys go into the first."""
    key_alias: str | None
    strictness: str
    """`ask`, `accept-new` or `yes`."""
    hash_known_hosts: bool
    batch: bool
    jumps: tuple[str, ...]
    proxy_command: str | None
    connect_within: float

    @property
    def known_as(self) -> str:
        """Its name in known_hosts."""
        name = self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"
        return (self.key_alias or name).lower()


def destination_of(
    host: str, user: str | None = None, key: Path | None = None, proxy_command: str | None = None
) -> Destination:
    """The arguments beat the configuration, as the flags of `ssh` do."""
    options = _options(host, user)

    def one(name: str) -> str | None:
        value = options.get(name, ["none"])[0]
        return None if value == "none" else value

    hostname, port = one("hostname") or host, int(one("port") or 22)
    user = one("user") or user or _own_account().pw_name
    tokens = {"%": "%", "h": hostname, "n": host, "p": str(port), "r": user}
    tokens |= {"d": str(Path.home()), "u": _own_account().pw_name, "i": str(os.getuid())}
    tokens |= {"l": socket.gethostname(), "k": one("hostkeyalias") or host}

    def expand(text: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def paths(texts: list[str]) -> tuple[Path, ...]:
        return tuple(_path(expand(text)) for text in texts if text != "none")

    agent = options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if agent == "SSH_AUTH_SOCK" or re.fullmatch(r"\$\w+", agent):
        agent = os.environ.get(agent.removeprefix("$")) or "none"
    files = (*options.get("userknownhostsfile", ()), *options.get("globalknownhostsfile", ()))
    strictness = {"true": "yes", "false": "accept-new"}.get(
        said := one("stricthostkeychecking") or "ask", said
    )
    jumps = () if proxy_command else tuple(filter(None, (one("proxyjump") or "").split(",")))
    proxy_command = proxy_command or one("proxycommand")
    return Destination(
        hostname=hostname,
        port=port,
        user=user,
        identities=((key,) if key else ()) + paths(options.get("identityfile", [])),
        certificates=paths(options.get("certificatefile", [])),
        identities_only=one("identitiesonly") == "yes",
        agent=None if agent == "none" else str(_path(agent)),
        # The paths of one option come on one line, with no quotes.
        known_hosts=paths([path for line in files for path in re.split(r" (?=[/~])", line)]),
        key_alias=one("hostkeyalias"),
        strictness=strictness,
        hash_known_hosts=one("hashknownhosts") == "yes",
        batch=one("batchmode") == "yes",
        jumps=jumps,
        proxy_command=proxy_command and expand(proxy_command),
        connect_within=float(one("connecttimeout") or 0) or CONNECT_WITHIN,
    )


def _options(host: str, user: str | None) -> dict[str, list[str]]:
    config = Path.home() / ".ssh/config"
    command = ["ssh", "-G", "-T", *(["-l", user] if user else [])]
    if Path.home() != Path(_own_account().pw_dir):
        command += ["-F", str(config) if config.exists() else os.devnull]
    try:
        done = subprocess.run(
            [*command, "--", host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_READ_WITHIN,
        )
    except FileNotFoundError:
        if config.exists():
            raise HostFault("ssh_config", f"Install OpenSSH's client, to read {config}.") from None
        return _WITHOUT_SSH
    except subprocess.TimeoutExpired:
        raise HostFault("ssh_config", "`ssh -G` hangs on your SSH configuration.") from None
    if done.returncode:
        message = "`ssh` refuses this name, or your SSH configuration."
        raise HostFault("ssh_config", message, done.stderr)
    options: dict[str, list[str]] = {}
    for line in os.fsdecode(done.stdout).splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    return options


def _own_account() -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:
        message = f"SSH needs an account on this machine, and uid {os.getuid()} has none."
        raise HostFault("ssh_config", message) from None


def _path(text: str) -> Path:
    """`ssh` spells `~` from the account, while everything else here goes by HOME."""
    path, account = Path(os.path.expanduser(os.path.expandvars(text))), _own_account().pw_dir
    own = Path(account, ".ssh")
    return Path.home() / ".ssh" / path.relative_to(own) if path.is_relative_to(own) else path
