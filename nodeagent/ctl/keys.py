"""`key rotate`."""

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.wording import count, listed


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
    answer = client.post(route("key", "rotate"), {"by_hand": by_hand})
    if as_json:
        return show_json(answer)
    if by_hand:
        say("Only this host has the new key, so it is cut off until others have it too.")
        if missed := answer["missed"]:
            say(f"The old key and tokens still work on {listed(missed, len(missed))}.")
        return say("On each that you trust, `nodeagentctl join` with this host's `token`.")
    say(f"The new key is on {count(len(answer['rotated']), 'host')}. Earlier tokens are void.")
    if missed := answer["missed"]:
        say(f"Without it, and locked out: {listed(missed, len(missed))}.")
        say("To let one in, run `nodeagentctl token` here and `nodeagentctl join TOKEN` there.")
    if unsure := answer["unconfirmed"]:
        remark(f"Warning: the old key may still work on {listed(unsure)}; rotate again.")


COMMANDS = (key,)
