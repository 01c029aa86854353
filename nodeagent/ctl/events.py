"""`events`."""

import functools
import json
from datetime import datetime

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, columns, json_option, plain, remark, show_json, wrap

SHOWN_BY_DEFAULT = 50
_CODE_WIDTH = len("dependency_failed")
_MARGIN = len("2030-01-01 09:30:00") + 2 + _CODE_WIDTH + 2
_RED = ("node_lost", "task_lost", "no_head", "job_failed", "stalled", "gpu_fault", "network_fault")
_COLOURS = {**dict.fromkeys(_RED, "red"), "new_head": "green"}


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on showing events as they happen.")
@click.option("--all", "everything", is_flag=True, help="Show all that are kept, not the last 50.")
@json_option
@click.pass_obj
def events(client: AgentConnection, follow: bool, everything: bool, as_json: bool) -> None:
    """Show who became head and why, who was lost, what failed and what moved."""
    found = client.get(route("events", last=None if everything or as_json else SHOWN_BY_DEFAULT))
    if as_json and not follow:
        return show_json(found)
    newest = 0
    while True:
        for event in found:
            click.echo(json.dumps(event) if as_json else _line(event))
            newest = event["id"]
        if not follow:
            return
        more = functools.partial(client.get, route("events", after=newest, wait=1))
        found = client.patiently(more, remark)


def _line(event: Json) -> str:
    moment = datetime.fromisoformat(event["at"]).astimezone()
    code, margin = plain(event["code"]), " " * min(_MARGIN, columns() // 2)
    line = f"{moment:%Y-%m-%d %H:%M:%S}  {code:{_CODE_WIDTH}}  {plain(event['message'])}"
    text = "\n".join(wrap(line, columns(), margin))
    return text.replace(code, click.style(code, fg=_COLOURS.get(code)), 1)
