"""Hosts whose addresses change, as a cloud's do. A file has the last, and a program finds others.

The file alone serves while one of its hosts answers, since that program is slow to start.
"""

import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from nodeagent.client.host_list import HostList, HostRoute, require_member
from nodeagent.client.members import ClusterMembers
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal
from nodeagent.files import write_durably
from nodeagent.own_python import own_python
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.login_folder import locked, name_for

FORMAT = 2
"""Of the file in which `connect` remembers them."""
LOOK_UP_EVERY = 15.0
_WRITE_WITHIN = 15.0
_DAMAGED = (OSError, ValueError, KeyError, TypeError, AttributeError)


class ListedHosts(HostList):
    def __init__(self, name: str, path: Path, look_up: Sequence[str]) -> None:
        """`look_up` is a module and its arguments. It rewrites `path`, or prints why it cannot."""
        super().__init__([SshTarget(name, name_for(path))], may_sudo=True)
        self.name, self.path, self._look_up = name, path, tuple(look_up)
        self.machine = socket.gethostname()
        """Where `connect` was run."""
        self._looked_at = -math.inf
        self._failure: Refusal | None = None

    @classmethod
    def remembered(cls, path: Path) -> Self | None:
        """None if `connect` has remembered anything else there."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                return None
            hosts = cls(str(stored["name"]), Path(stored["hosts"]), [*map(str, stored["look_up"])])
            hosts.machine = str(stored["machine"])
        except _DAMAGED:
            return None
        return hosts

    def remember(self, path: Path) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        stored = {"format": FORMAT, "name": self.name, "hosts": str(self.path)}
        stored |= {"look_up": self._look_up, "machine": self.machine}
        write_durably(path, json.dumps(stored, indent=1).encode() + b"\n")

    def routes(self) -> list[HostRoute]:
        """An old address may be a stranger's by now, so no first key is taken from one."""
        return [
            HostRoute(name, target)
            for name, target in read_hosts(self.path).items()
            if self._is_fresh() or (target.own_known_hosts and target.own_known_hosts.exists())
        ]

    def admit(self, host: SshHost, members: ClusterMembers) -> None:
        """Its host key has shown which machine it is."""
        require_member(host, members, None)
        self.members = members

    def look_again(self) -> bool:
        if time.time() < self._looked_at + LOOK_UP_EVERY:
            if self._failure is not None:
                raise self._failure
            return False
        before = self.routes()
        done = subprocess.run(
            [*own_python(), "-m", *self._look_up],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._looked_at, self._failure = time.time(), None
        if done.returncode:
            why = done.stdout.decode(errors="replace").strip()
            self._failure = Refusal("no_hosts", why or f"Cannot find the hosts of {self.name}.")
            raise self._failure
        return self.routes() != before

    def _is_fresh(self) -> bool:
        return self._failure is None and 0 <= time.time() - self._looked_at < 4 * LOOK_UP_EVERY


def read_hosts(path: Path) -> dict[str, SshTarget]:
    """With a file that is missing or damaged there are none, and so they are looked up."""
    try:
        return {
            name: SshTarget(
                str(it["host"]),
                str(it["user"]),
                key=it["key"] and Path(it["key"]),
                proxy_command=it["proxy_command"] and str(it["proxy_command"]),
                own_known_hosts=Path(it["known_hosts"]),
            )
            for name, it in json.loads(path.read_bytes()).items()
        }
    except _DAMAGED:
        return {}


def write_hosts(path: Path, targets: Mapping[str, SshTarget]) -> None:
    stored = {
        name: {"host": it.host, "user": it.user, "key": it.key}
        | {"proxy_command": it.proxy_command, "known_hosts": it.own_known_hosts}
        for name, it in targets.items()
    }
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with locked(path.with_name("lock"), _WRITE_WITHIN):
        write_durably(path, json.dumps(stored, indent=1, default=str).encode() + b"\n")
