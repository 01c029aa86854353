"""`pool`, and what `status`, `explain`, `check` and `apply` do with pools."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import (
    Json,
    json_option,
    paragraph,
    remark,
    say,
    show_json,
    span,
    with_age,
)
from nodeagent.ctl.table import table
from nodeagent.wording import listed

if TYPE_CHECKING:
    from nodeagent.ctl.files import FileKind, GivenFile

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


def pool_files() -> "FileKind":
    from nodeagent.ctl.files import CheckReport, FileKind
    from nodeagent.pools.file import describe, is_pool, pool_file_from, public_keys

    def check(file: "GivenFile") -> CheckReport:
        pool = pool_file_from(file.document, file.path)
        return CheckReport(describe(pool.spec), pool.warnings, {"pool": public_keys(pool.spec)})

    def apply(client: AgentConnection, file: "GivenFile", as_json: bool, yes: bool) -> None:
        pool = pool_file_from(file.document, file.path)
        for warning in pool.warnings:
            remark(f"Warning: {warning}")
        answer = client.post(route("pools"), pool.document)
        show_json(answer) if as_json else say(f"Pool {answer['name']} {answer['action']}.")

    return FileKind(lambda file: is_pool(file.document), check, apply)


def pool_rows(pools: list[Json]) -> Iterator[tuple[str, str]]:
    for pool in pools:
        yield "Pool", _pool_line(pool)
        if pool["reason"]:
            yield "", with_age(pool["reason"])


def _pool_line(pool: Json) -> str:
    numbers = ", ".join(f"{pool[key]} {key}" for key in _NUMBERS)
    return f"{pool['name']}: {numbers} (min {pool['min']}, max {pool['max']})"


def explain_pool(pool: Json) -> None:
    paragraph(f"Pool {_pool_line(pool)}", bold=True)
    if pool["reason"]:
        paragraph(with_age(pool["reason"]))
    click.echo()
    rows = [
        [it["name"], it["state"], span(it["since"]), "yes" if it["wanted"] else "", it["note"]]
        for it in pool["hosts"]
    ]
    columns = ["HOST", "STATE", "FOR", "WANTED", "NOTE"]
    if pool.get("node_type"):
        columns.insert(1, "INSTANCE")
        for row, host in zip(rows, pool["hosts"], strict=True):
            row.insert(1, host["instance"])
    table(columns, rows) if rows else say("It has no instance.")
    alike: dict[tuple[str, ...], list[str]] = {}
    if fault := pool.get("fault"):
        alike[fault["message"], *fault["output"]] = []
    for host in pool["hosts"]:
        if fault := host["fault"]:
            alike.setdefault((fault["message"], *fault["output"]), []).append(host["name"])
    for (message, *output), names in alike.items():
        click.echo()
        paragraph(f"! {listed(names, 20) if names else 'Its last launch'}: {message}", 2, fg="red")
        for line in output:
            say(f"    | {line.expandtabs()}")
