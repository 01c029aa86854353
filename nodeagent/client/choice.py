"""Which agent a command or a Client talks to. The first of these that is given counts:

1. --socket or --ssh, and a Client's arguments of those names
2. NODEAGENT_SOCKET or NODEAGENT_SSH
3. the cluster of `connect`, unless that was run on another machine and this one has an agent
4. this machine's agent
"""

import os
import socket as sockets

from nodeagent.client.connection import AgentConnection, Remark, default_socket
from nodeagent.errors import Refusal


def remembered_path() -> str:
    config = os.environ.get("XDG_CONFIG_HOME", "")
    folder = config if os.path.isabs(config) else os.path.expanduser("~/.config")
    return os.path.join(folder, "nodeagent", "connection.json")


def local_connection(socket: str | None = None) -> AgentConnection:
    return AgentConnection(socket or os.environ.get("NODEAGENT_SOCKET") or default_socket())


def choose_connection(socket: str | None, ssh: str | None, remark: Remark) -> AgentConnection:
    """A bad argument is refused at once, and a bad default only when it is used."""
    if socket and ssh is not None:
        raise Refusal("bad_request", "Give a socket or a host for SSH, not both.")
    if ssh is not None:
        return _over_ssh(ssh, remark)
    if socket:
        return AgentConnection(socket)
    try:
        return _by_default(remark)
    except Refusal as refusal:
        return _Unusable(refusal)


def _by_default(remark: Remark) -> AgentConnection:
    socket, ssh = os.environ.get("NODEAGENT_SOCKET"), os.environ.get("NODEAGENT_SSH")
    if socket and ssh:
        message = "Both NODEAGENT_SOCKET and NODEAGENT_SSH are set; unset one of them."
        raise Refusal("bad_request", message)
    if ssh:
        try:
            return _over_ssh(ssh, remark)
        except Refusal as refusal:
            raise Refusal(refusal.code, f"NODEAGENT_SSH: {refusal.message}") from None
    if socket or not os.path.exists(path := remembered_path()):
        return local_connection()
    return _remembered(path, remark) or local_connection()


def _over_ssh(hosts: str, remark: Remark) -> AgentConnection:
    from nodeagent.client.ssh_connection import SshConnection
    from nodeagent.ssh.config import parse_targets

    return SshConnection(parse_targets(hosts), remark=remark)


def _remembered(path: str, remark: Remark) -> AgentConnection | None:
    from pathlib import Path

    from nodeagent.client.listed_hosts import ListedHosts
    from nodeagent.client.remembered import RememberedCluster, RememberedHosts
    from nodeagent.client.ssh_connection import SshConnection

    cluster = ListedHosts.remembered(Path(path)) or RememberedCluster.read(Path(path))
    if cluster is None:
        return None
    if cluster.machine != sockets.gethostname() and os.path.exists(default_socket()):
        return None
    hosts = cluster if isinstance(cluster, ListedHosts) else RememberedHosts(cluster, Path(path))
    return SshConnection(hosts, remark=remark)


class _Unusable(AgentConnection):
    """So that a command that needs no agent, or that names one, works all the same."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__("")
        self._refusal = refusal

    def __reduce__(self) -> tuple[object, ...]:
        return _Unusable, (self._refusal,)

    def locate(self) -> str:
        raise self._refusal

    def _connect(self, timeout: float | None) -> sockets.socket:
        raise self._refusal
