"""`pool`, and pools in words."""

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, json_option, paragraph, say, show_json, span, with_age
from nodeagent.ctl.table import table

_NUMBERS = ("wanted", "ready", "starting", "stopping")


@click.group()
def pool() -> None:
    """Show or remove a pool. `apply` makes one."""


@pool.command()
@click.argument("name", metavar="POOL")
@json_option
@click.pass_obj
def show(client: AgentConnection, name: str, as_json: bool) -> None:
    """List POOL's hosts, as `explain` does unless a job or a node has the same name."""
    answer = client.get(route("pools", name))
    show_json(answer) if as_json else explain_pool(answer)


@pool.command()
@click.argument("name", metavar="POOL")
@click.pass_obj
def remove(client: AgentConnection, name: str) -> None:
    """Start and stop POOL's hosts no more. Each stays on or off, as it is."""
    client.call("DELETE", route("pools", name))
    say(f"The pool {name} is removed. Its hosts stay as they are.")


def pool_line(pool: Json) -> str:
    numbers = ", ".join(f"{pool[key]} {key}" for key in _NUMBERS)
    return f"{pool['name']}: {numbers} (min {pool['min']}, max {pool['max']})"


def explain_pool(pool: Json) -> None:
    paragraph(f"Pool {pool_line(pool)}", bold=True)
    if pool["reason"]:
        paragraph(with_age(pool["reason"]))
    click.echo()
    rows = [
        [host["name"], host["state"], span(host["since"]), "yes" * host["wanted"], host["note"]]
        for host in pool["hosts"]
    ]
    table(("HOST", "STATE", "FOR", "WANTED", "NOTE"), rows)
    alike: dict[tuple[str, ...], list[str]] = {}
    for host in pool["hosts"]:
        if fault := host["fault"]:
            alike.setdefault((fault["message"], *fault["output"]), []).append(host["name"])
    for (message, *output), names in alike.items():
        click.echo()
        paragraph(f"! {', '.join(names)}: {message}", 2, fg="red")
        for line in output:
            say(f"    | {line.expandtabs()}")


COMMANDS = (pool,)
