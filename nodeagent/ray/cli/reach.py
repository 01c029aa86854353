"""Which agent a `ray` command asks, and of which Ray cluster. With a FILE, the first that fits:

1. that of --socket or --ssh
2. a leading host's in the file's cloud, if this machine has launched or found them with this file,
   or has no usual agent on which `apply` could have run it
3. the usual one, if the file names no hosts
4. this machine's, if one of the file's hosts is in its cluster
5. any of the file's hosts, logged in to with its `auth`

Names are no proof of being in that cluster, as many files call theirs `default`.
"""

import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodeagent.client.choice import local_connection
from nodeagent.client.connection import SYSTEM_SOCKET, AgentConnection, route
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal

if TYPE_CHECKING:
    from nodeagent.ray.file.reader import ClusterFile


@dataclass(frozen=True, slots=True)
class Reached:
    client: AgentConnection
    cluster: str | None
    file: "ClusterFile | None" = None
    by_its_auth: bool = False
    ssh: str | None = None
    """As --ssh had it."""

    def command(self, *words: str, then: str = "") -> str:
        """A `nodeagentctl` command about a job, as it would reach the same cluster from here."""
        if self.by_its_auth and self.file:
            words = ("ray", *words, str(self.file.path))
        elif self.ssh:
            words = ("--ssh", self.ssh, *words)
        return f"{shlex.join(['nodeagentctl', *words])} {then}"


def reach(path: Path | None, cluster: str | None) -> Reached:
    """It logs in nowhere yet."""
    context = click.get_current_context()
    given = context.meta.get("agent_options") or context.find_root().params
    if path is None:
        return Reached(context.obj, cluster, ssh=given.get("ssh"))
    from nodeagent.ray.file.reader import read_cluster_file

    file = read_cluster_file(path)
    name = file.plan.name
    if cluster not in (None, name):
        raise click.UsageError(f"{path} is for the cluster {name}, not {cluster}.")
    is_given = given.get("socket") or given.get("ssh")
    if not is_given and file.plan.cloud and (client := _in_its_cloud(file, context.obj)):
        return Reached(client, name, file, by_its_auth=True)
    if is_given or file.plan.head_host is None:
        return Reached(context.obj, name, file, ssh=given.get("ssh"))
    if _has_a_host_of(local := local_connection(), file):
        return Reached(local, name, file)
    from nodeagent.client.host_list import HostList
    from nodeagent.client.ssh_connection import SshConnection
    from nodeagent.ray.cli.rollout import targets_of

    # `up` needs only sudo of its `ssh_user`, and not the agent's group.
    hosts = HostList(targets_of(file), may_sudo=True)
    return Reached(SshConnection(hosts, remark=remark), name, file, by_its_auth=True)


def _in_its_cloud(file: "ClusterFile", usual: AgentConnection) -> AgentConnection | None:
    from nodeagent.client.ssh_connection import SshConnection
    from nodeagent.ray.cli.cloud_hosts import CloudFile

    hosts = CloudFile(file).hosts()
    has_usual = usual.is_remote or usual.path != SYSTEM_SOCKET or Path(SYSTEM_SOCKET).exists()
    return SshConnection(hosts, remark=remark) if hosts.path.exists() or not has_usual else None


def _has_a_host_of(local: AgentConnection, file: "ClusterFile") -> bool:
    from nodeagent.ray.cli.hosts import match_nodes, nodes_in
    from nodeagent.ray.cli.rollout import hosts_of

    with contextlib.suppress(Refusal):
        status = local.get(route("status"))
        hosts, nodes = hosts_of(file.plan), nodes_in(status)
        return bool(match_nodes(hosts, nodes, status["node"], may_be_elsewhere=True))
    return False
