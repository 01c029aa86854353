"""`connect` and `disconnect`: the cluster that commands use on a machine with no agent."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from click.decorators import pass_meta_key

from nodeagent.client.choice import remembered_path
from nodeagent.client.host_chooser import forget_failures
from nodeagent.client.listed_hosts import ListedHosts, read_hosts
from nodeagent.client.remembered import RememberedCluster, changing_it
from nodeagent.client.ssh_connection import SshConnection
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.ssh.config import parse_targets
from nodeagent.ssh.shared_login import end_all_logins
from nodeagent.wording import count, listed

_MOST_NAMED = 8
_FILE_ENDINGS = (".yaml", ".yml", ".json")


@click.command()
@click.argument("host", metavar="[[USER@]HOST | FILE]", required=False)
@click.option(
    "--accept-new-host-keys",
    "accept_new",
    is_flag=True,
    help="Trust and remember this host's key if it is not known yet. A changed key is refused.",
)
@json_option
@pass_meta_key("hosts_in_file")
def connect(
    hosts_in_file: Callable[[Path], ListedHosts], host: str | None, accept_new: bool, as_json: bool
) -> None:
    """Log in to a host over SSH, and make its cluster the default for every command.

    The cluster's other hosts are remembered too, and used when that one is lost. FILE is the
    cluster.yaml of a cluster that `up` has launched in a cloud. With neither, it shows what is
    remembered.
    """
    path, cluster = Path(remembered_path()), None
    if host is None:
        cluster = ListedHosts.remembered(path) or RememberedCluster.read(path)
    elif "/" in host.removeprefix("ssh://") or host.lower().endswith(_FILE_ENDINGS):
        cluster = _connect_to_listed(hosts_in_file(Path(host)), accept_new, path)
    else:
        cluster = _connect(host, accept_new, path)
    if cluster is None:
        raise Refusal("not_connected", "No cluster is remembered; run `nodeagentctl connect HOST`.")
    _show_listed(cluster, as_json) if isinstance(cluster, ListedHosts) else _show(cluster, as_json)
    for variable in ("NODEAGENT_SOCKET", "NODEAGENT_SSH"):
        if os.environ.get(variable):
            remark(f"{variable} is set, so commands use that until you unset it.")


def _show_listed(cluster: ListedHosts, as_json: bool) -> None:
    targets = read_hosts(cluster.path)
    first = next(iter(targets.values()), None)
    if as_json:
        hosts = [{"name": name, "address": it.host} for name, it in targets.items()]
        shape = {"cluster": cluster.name, "user": first and first.user}
        show_json(shape | {"host": first and first.host, "hosts": hosts})
    elif first:
        ways = listed(f"{name} ({target.host})" for name, target in targets.items())
        say(f"Connected to {cluster.name} as {first.user}, through {ways}.")
    else:
        say(f"Connected to {cluster.name}, of which no host ran when the cloud was last asked.")


def _show(cluster: RememberedCluster, as_json: bool) -> None:
    members = cluster.members
    keyless = [
        node.name
        for node in members.nodes
        if node.name != cluster.first_node and not cluster.host_keys.get(node.id)
    ]
    if as_json:
        hosts = [
            {"name": n.name, "address": n.ip, "host_keys": cluster.host_keys.get(n.id, [])}
            for n in members.nodes
        ]
        shape = {"cluster": members.cluster, "user": cluster.user, "host": cluster.first.host}
        show_json(shape | {"hosts": hosts})
    else:
        say(f"Connected to {members.cluster} as {cluster.user}, through {cluster.first.host}.")
        say(f"Its hosts: {listed((node.name for node in members.nodes), _MOST_NAMED)}.")
    if keyless:
        remark(
            f"No SSH key has come from {listed(keyless)} yet. Until one does, such a host is used "
            "only if `ssh` already knows its key."
        )


def _connect_to_listed(hosts: ListedHosts, accept_new: bool, path: Path) -> ListedHosts:
    SshConnection(hosts, accept_new).host()
    with changing_it():
        hosts.remember(path)
    return hosts


def _connect(host: str, accept_new: bool, path: Path) -> RememberedCluster:
    connection = SshConnection(parse_targets(host), accept_new)
    reached = connection.host()
    assert connection.hosts.members is not None
    cluster = RememberedCluster.learn(reached, connection.hosts.members)
    with changing_it():
        cluster.write(path)
    forget_failures()
    return cluster


@click.command()
def disconnect() -> None:
    """Forget the cluster of `connect`, and end the SSH logins that commands share."""
    path = Path(remembered_path())
    with changing_it():
        was_remembered = path.exists()
        path.unlink(missing_ok=True)
    forgot = "Forgot the cluster" if was_remembered else "No cluster was remembered"
    say(f"{forgot}. Ended {count(end_all_logins(), 'login')}.")
