"""`init`, `token`, `join`, `leave` and `key`."""

import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.one_host import require_one_host
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.wording import count, listed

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
    require_one_host(client, "init")
    answer = client.post(route("init"), {"name": name, "lease": lease})
    if as_json:
        return show_json(answer)
    if not answer["changed"] and (lease or name not in (None, answer["cluster"])):
        remark("Warning: a cluster keeps the name and the lease that it was founded with.")
    verb = "founded" if answer["changed"] else "is already in"
    where = "On each other host" + (", or here with --ssh root@HOST" if client.is_remote else "")
    remark(f"{answer['node']} {verb} the cluster {answer['cluster']}. {where}, run:")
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
    require_one_host(client, "join")
    text = " ".join(words)
    if text == "-":
        data = sys.stdin.buffer.read(MAX_TOKEN_BYTES) if sys.stdin else b""
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = data.decode("utf-16" if utf16 else "utf-8", errors="replace")
    answer = client.post(route("join"), {"token": text})
    if as_json:
        return show_json(answer)
    verb = "joined" if answer["changed"] else "is already in"
    say(f"{answer['node']} {verb} the cluster {answer['cluster']}.")


@click.command()
@click.pass_obj
def leave(client: AgentConnection) -> None:
    """Take this host out of its cluster. It must have no tasks, so drain it first."""
    require_one_host(client, "leave")
    answer = client.post(route("leave"))
    say(f"{answer['node']} {'left the' if answer['changed'] else 'is in no'} cluster.")


@click.group()
def key() -> None:
    """Change the cluster's key."""


@key.command()
@click.option(
    "--by-hand",
    is_flag=True,
    help="Give only this host the new key, for you to carry to each host that you trust.",
)
@json_option
@click.pass_obj
def rotate(client: AgentConnection, by_hand: bool, as_json: bool) -> None:
    """Give every host that is up a new key. Old tokens, and hosts that are off, are locked out."""
    if by_hand:
        require_one_host(client, "key rotate --by-hand")
    answer = client.post(route("key", "rotate"), {"by_hand": by_hand})
    if as_json:
        return show_json(answer)
    if by_hand:
        host = client.path if client.is_remote else "this host"
        say(f"Only {host} has the new key, so it is cut off until others have it too.")
        if missed := answer["missed"]:
            say(f"The old key and tokens still work on {listed(missed, len(missed))}.")
        return say(f"On each that you trust, `nodeagentctl join` with {host}'s `token`.")
    say(f"The new key is on {count(len(answer['rotated']), 'host')}. Earlier tokens are void.")
    if missed := answer["missed"]:
        say(f"Without it, and locked out: {listed(missed, len(missed))}.")
        say("To let one in, run `nodeagentctl token` here and `nodeagentctl join TOKEN` there.")
    if unsure := answer["unconfirmed"]:
        remark(f"Warning: the old key may still work on {listed(unsure)}; rotate again.")
