"""The cluster that `connect` has made the default, and the ways to its hosts."""

import contextlib
import ipaddress
import json
import re
import socket
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from nodeagent.client.connection import route
from nodeagent.client.host_list import HostList, HostRoute, require_member
from nodeagent.client.listed_hosts import FORMAT as LISTED_FORMAT
from nodeagent.client.members import ClusterHost, ClusterMembers
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal, newer_format
from nodeagent.files import write_durably
from nodeagent.ssh.config import SshTarget, fault_in, is_configured
from nodeagent.ssh.login_folder import locked, login_folder

FORMAT = 1
ASK_FOR_KEYS_EVERY = 3600.0
"""While some host has given none."""
_KEY = re.compile(r"[\w@.-]+ [A-Za-z0-9+/=]+", re.ASCII)
_WRITE_WITHIN = 15.0


@dataclass(frozen=True, slots=True)
class RememberedCluster:
    first: SshTarget
    """As the user named it."""
    first_node: str
    first_hostname: str
    """Where the user's configuration led."""
    user: str
    """On every host, since a job belongs to whoever submitted it."""
    machine: str
    """Where `connect` was run. Its home may be shared with the cluster's hosts."""
    members: ClusterMembers
    host_keys: dict[str, list[str]]
    """By node id. Only `connect` replaces a host's keys."""
    keys_asked_at: float

    @classmethod
    def learn(cls, host: SshHost, members: ClusterMembers) -> Self:
        require_member(host, members, None)
        config, machine = host.login.config, socket.gethostname()
        bare = cls(host.target, members.node, config.hostname, config.user, machine, members, {}, 0)
        return bare.with_keys(host)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            stored = json.loads(path.read_bytes())
            if (found := stored.pop("format")) > LISTED_FORMAT:
                raise newer_format(path, found, LISTED_FORMAT)
            first, user = stored["first"], stored["user"]
            target = SshTarget(first["host"], first["user"], first["port"] and int(first["port"]))
            if not user or fault_in(target) or fault_in(replace(target, user=user)):
                raise ValueError
            return cls(
                target,
                str(stored["first_node"]),
                str(stored["first_hostname"]),
                user,
                str(stored["machine"]),
                ClusterMembers.from_json(stored["members"]),
                {node: _valid(keys) for node, keys in stored["host_keys"].items()},
                float(stored["keys_asked_at"]),
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            remedy = "run `nodeagentctl connect USER@HOST` again, or `nodeagentctl disconnect`"
            raise Refusal("bad_connection", f"Cannot read {path} ({cause}); {remedy}.") from None

    def write(self, path: Path) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        first = {"host": self.first.host, "user": self.first.user, "port": self.first.port}
        text = json.dumps({"format": FORMAT, **asdict(self), "first": first}, indent=1)
        write_durably(path, text.encode() + b"\n")

    def with_keys(self, host: SshHost) -> Self:
        """The hosts tell their keys over the cluster's own links, and `host` over our login."""
        told = {}
        with contextlib.suppress(Refusal):  # The user's known_hosts may have them.
            told = host.repeatable.get(route("ssh-keys"))
        ids = [node.id for node in self.members.nodes]
        keys = {each: self.host_keys.get(each) or _valid(told.get(each, [])) for each in ids}
        return replace(self, host_keys=keys, keys_asked_at=time.time())


def changing_it() -> contextlib.AbstractContextManager[None]:
    """Held around a write. Raises TimeoutError."""
    return locked(login_folder() / "remembered.lock", _WRITE_WITHIN)


class RememberedHosts(HostList):
    def __init__(self, cluster: RememberedCluster, path: Path) -> None:
        super().__init__([cluster.first])
        self.cluster, self._path = cluster, path

    def routes(self) -> list[HostRoute]:
        """Each host's likeliest ways come before any host's last resort."""
        cluster = self.cluster
        first = replace(cluster.first, user=cluster.user)
        likely, others = [], []
        if any(node.name == cluster.first_node for node in cluster.members.nodes):
            likely.append(HostRoute(cluster.first_node, first))
        for node in sorted(cluster.members.nodes, key=lambda node: not node.up):
            keys = tuple(cluster.host_keys.get(node.id, ()))
            hostnames = self._hostnames(node)
            names = dict.fromkeys([node.name, *hostnames])
            own = [SshTarget(name, cluster.user, host_keys=keys) for name in names]
            like_first = replace(first, host_keys=keys)
            best, *rest = (replace(like_first, hostname=it) for it in hostnames)
            if node.name != cluster.first_node:
                likely += [HostRoute(node.name, target, if_configured=True) for target in own]
                likely.append(HostRoute(node.name, best))
            elif best.hostname != cluster.first_hostname:
                rest.insert(0, best)  # The user named an address that moves, such as the head's.
            others += [HostRoute(node.name, target) for target in rest]
        return likely + others

    def is_usable(self, route: HostRoute) -> bool:
        return not route.if_configured or is_configured(route.target.host)

    def admit(self, host: SshHost, members: ClusterMembers) -> None:
        require_member(host, members, self.cluster.members)
        self.members = members
        # An agent that knows no ids would part the hosts from their keys.
        if members.quorum and (members.cluster_id or not self.cluster.members.cluster_id):
            self._refresh(host, members)

    def _refresh(self, host: SshHost, members: ClusterMembers) -> None:
        old = self.cluster
        keyless = [n.id for n in members.nodes if n.up and not old.host_keys.get(n.id)]
        is_due = bool(keyless) and time.time() > old.keys_asked_at + ASK_FOR_KEYS_EVERY
        if members.nodes == old.members.nodes and not is_due:
            return
        with contextlib.suppress(OSError, Refusal), changing_it():
            # The user may have connected again or disconnected since this program began.
            stored = RememberedCluster.read(self._path)
            is_same_way = stored and (stored.first, stored.user) == (old.first, old.user)
            is_ours = stored and is_same_way and stored.members.is_of(members)
            self.cluster = replace(stored if stored and is_ours else old, members=members)
            if keyless:
                self.cluster = self.cluster.with_keys(host)
            if is_ours:
                self.cluster.write(self._path)

    def _hostnames(self, node: ClusterHost) -> list[str]:
        """In the manner of the first host's. A cluster's own addresses may be out of our reach."""
        cluster, first = self.cluster, self.cluster.first_hostname
        if any(each.ip == first for each in cluster.members.nodes):
            return [node.ip]
        # A cluster on one machine has addresses that mean ourselves, or the jump host.
        addresses = [] if node.ip.startswith("127.") or node.ip == "::1" else [node.ip]
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(first)
            return [*addresses, node.name]
        label, dot, domain = first.partition(".")
        named = node.name if "." in node.name else node.name + dot + domain
        is_alike = label == cluster.first_node.partition(".")[0].lower()
        return [named, *addresses] if is_alike else [*addresses, named]


def _valid(keys: list[str]) -> list[str]:
    """They go into a file that `ssh` reads."""
    return list(filter(_KEY.fullmatch, keys))
