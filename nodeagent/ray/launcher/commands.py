"""`up` and `down`, which reach a cluster.yaml's hosts over SSH and need no agent here."""

import sys
from pathlib import Path

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.screen import json_option

_file = click.argument("file", type=click.Path(readable=False, path_type=Path))
_accept = click.option(
    "--accept-new-host-keys",
    "accept_new",
    is_flag=True,
    help="Trust and remember the keys of hosts that are not known yet. A changed key is refused.",
)


@click.command()
@_file
@click.option(
    "--deb",
    "debs",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Install this package or this folder's, not apt's, and replace any other version.",
)
@_accept
@click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Unasked: launch instances, end running work, and recover if most voters were terminated.",
)
@json_option
def up(file: Path, debs: tuple[Path, ...], accept_new: bool, yes: bool, as_json: bool) -> None:
    """Install nodeagent on a cluster.yaml's hosts over SSH, join them, and start Ray.

    With a file for aws or azure it first says which instances it will launch, and asks.
    """
    from nodeagent.ray.launcher.up import bring_up

    bring_up(file, debs, accept_new, yes, as_json)


@click.command()
@_file
@_accept
@click.option(
    "--terminate",
    is_flag=True,
    help="Delete the instances and their disks, stopped ones too.",
)
@click.option("-y", "--yes", is_flag=True, help="End jobs and delete results there, unasked.")
@json_option
def down(file: Path, accept_new: bool, terminate: bool, yes: bool, as_json: bool) -> None:
    """Stop a cluster.yaml's Ray over SSH. On your own hosts, nodeagent and its cluster stay.

    With a file for aws or azure it stops or terminates every instance, as the file says.
    """
    from nodeagent.ray.launcher.down import take_down

    take_down(file, accept_new, terminate, yes, as_json)


@click.command(hidden=True)
@click.pass_obj
def relay(client: AgentConnection) -> None:
    """Serve the agent's API on standard input and output, for `up` and `down`."""
    from nodeagent.ctl.relay import relay

    relay(client, sys.stdin.buffer, sys.stdout.buffer)
