"""`connect` and `disconnect`: the cluster that commands use on a machine with no agent."""

import os
from pathlib import Path

import click

from nodeagent.client.choice import remembered_path
from nodeagent.client.host_chooser import forget_failures
from nodeagent.client.remembered import RememberedCluster, changing_it
from nodeagent.client.ssh_connection import SshConnection
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.ssh.config import parse_targets
from nodeagent.ssh.shared_login import end_all_logins
from nodeagent.wording import count, listed

_MOST_NAMED = 8


@click.command()
@click.argument("host", metavar="[[USER@]HOST]", required=False)
@click.option(
    "--accept-new-host-keys",
    "accept_new",
    is_flag=True,
    help="Trust and remember this host's key if it is not known yet. A changed key is refused.",
)
@json_option
def connect(host: str | None, accept_new: bool, as_json: bool) -> None:
    """Log in to a host over SSH, and make its cluster the default for every command.

    The cluster's other hosts are remembered too, and used when that one is lost. With no HOST, it
    shows what is remembered.
    """
    path = Path(remembered_path())
    cluster = RememberedCluster.read(path) if host is None else _connect(host, accept_new, path)
    if cluster is None:
        raise Refusal("not_connected", "No cluster is remembered; run `nodeagentctl connect HOST`.")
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
    for variable in ("NODEAGENT_SOCKET", "NODEAGENT_SSH"):
        if os.environ.get(variable):
            remark(f"{variable} is set, so commands use that until you unset it.")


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
