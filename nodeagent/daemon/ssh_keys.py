"""A host's public SSH keys, so that whoever has logged in to one host can recognise the others."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from nodeagent.daemon.calls import Service

SSH_FOLDER = Path("/etc/ssh")
_HOST_KEY_LINE = re.compile(r'^[ \t]*HostKey[ \t=]+"?([^"\r\n]+?)"?[ \t\r]*$', re.I | re.M)


@dataclass(frozen=True, slots=True)
class GetSshKeys:
    pass


@dataclass(frozen=True, slots=True)
class SshKeys:
    keys: tuple[str, ...] = ()
    """Each is `TYPE KEY`."""


SSH_KEYS = Service("ssh-keys", GetSshKeys, SshKeys)


async def own_ssh_keys(_: GetSshKeys) -> AsyncGenerator[SshKeys, None]:
    yield SshKeys(await asyncio.to_thread(read_ssh_keys, SSH_FOLDER))


def read_ssh_keys(folder: Path) -> tuple[str, ...]:
    """Those that sshd's configuration names, or else its usual ones. Only `.pub` files are read."""
    configs = [folder / "sshd_config", *sorted(folder.glob("sshd_config.d/*.conf"))]
    names = [name for config in configs for name in _HOST_KEY_LINE.findall(_text_of(config))]
    named = [folder / f"{name.removesuffix('.pub')}.pub" for name in names]
    words = (_text_of(path).split() for path in named or sorted(folder.glob("ssh_host_*_key.pub")))
    return tuple(" ".join(each[:2]) for each in words if len(each) >= 2)


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
