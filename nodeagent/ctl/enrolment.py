"""`init`, `token`, `join` and `leave`."""

import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import json_option, remark, say, show_json

MAX_TOKEN_BYTES = 64 * 1024


@click.command()
@click.option("--name", metavar="CLUSTER", help="The cluster's name.")
@click.option(
    "--lease", metavar="TIME", help="How long a lost head is waited for. The default is 3s."
)
@json_option
@click.pass_obj
def init(client: AgentConnection, name: str | None, lease: str | None, as_json: bool) -> None:
    """Found a cluster, and print the command that joins it."""
    answer = client.post(route("init"), {"name": name, "lease": lease})
    if as_json:
        return show_json(answer)
    if not answer["changed"] and (lease or name not in (None, answer["cluster"])):
        remark("Warning: a cluster keeps the name and the lease that it was founded with.")
    deed = "founded" if answer["changed"] else "is already in"
    remark(f"{answer['node']} {deed} the cluster {answer['cluster']}. On each other host, run:")
    say(f"nodeagentctl join {answer['token']}")


@click.command()
@json_option
@click.pass_obj
def token(client: AgentConnection, as_json: bool) -> None:
    """Print the join token. Whoever has it can run anything on every host."""
    answer = client.get(route("token"))
    show_json(answer) if as_json else say(answer["token"])


@click.command()
@click.argument("words", metavar="TOKEN", nargs=-1, required=True)
@json_option
@click.pass_obj
def join(client: AgentConnection, words: tuple[str, ...], as_json: bool) -> None:
    """Join a cluster. With - for TOKEN, read it from standard input."""
    text = " ".join(words)
    if text == "-":
        data = sys.stdin.buffer.read(MAX_TOKEN_BYTES) if sys.stdin else b""
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = data.decode("utf-16" if utf16 else "utf-8", errors="replace")
    answer = client.post(route("join"), {"token": text})
    if as_json:
        return show_json(answer)
    deed = "joined" if answer["changed"] else "is already in"
    say(f"{answer['node']} {deed} the cluster {answer['cluster']}.")


@click.command()
@click.pass_obj
def leave(client: AgentConnection) -> None:
    """Take this host out of its cluster. It must have no tasks, so drain it first."""
    answer = client.post(route("leave"))
    say(f"{answer['node']} {'left the' if answer['changed'] else 'is in no'} cluster.")


COMMANDS = (init, token, join, leave)
