"""`backup` and `recover`."""

import json
import os
import shutil
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import IO

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.one_host import require_one_host
from nodeagent.ctl.screen import Json, json_option, remark, say, show_json, span
from nodeagent.errors import Refusal
from nodeagent.files import replacing
from nodeagent.wording import count, listed

ANSWER_WITHIN = 300.0
_TITLE = b"nodeagent backup "


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@json_option
@click.pass_obj
def backup(client: AgentConnection, file: Path, as_json: bool) -> None:
    """Save the cluster's hosts and jobs to FILE, or with - to standard output.

    It holds jobs' environments, so keep it secret.
    """
    piped = str(file) == "-"
    if piped and sys.stdout.isatty():
        raise click.UsageError("A backup is not text; name a file, or use a pipe.")
    if not piped and not _may_replace(file):
        raise Refusal("invalid_file", f"{file} exists and is no backup; choose another name.")
    with client.open("GET", route("backup"), timeout=ANSWER_WITHIN) as response:
        if not (quorum := response.headers["Nodeagent-Quorum"] == "true"):
            remark("Warning: the cluster has no quorum, so this backup may lack the last changes.")
        if piped:
            return shutil.copyfileobj(response, sys.stdout.buffer)
        size = _save(response, file)
    shape = {"file": str(file), "bytes": size, "quorum": quorum}
    show_json(shape) if as_json else say(f"Saved the cluster to {file} ({size:,} bytes).")


def _save(response: IO[bytes], file: Path) -> int:
    try:
        with replacing(file.resolve()) as draft:
            shutil.copyfileobj(response, draft)
            return draft.tell()
    except (ConnectionError, TimeoutError):
        raise
    except OSError as error:
        raise Refusal("disk_fault", f"Cannot write {file}: {error.strerror}.") from None


def _may_replace(file: Path) -> bool:
    if not file.is_file():
        return not file.exists()
    with file.open("rb") as old:
        return old.read(len(_TITLE)) in (b"", _TITLE)


@click.command()
@click.option(
    "--from",
    "file",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="Start from this backup, not from the best copy on the hosts that answer.",
)
@click.option("--yes", is_flag=True, help="Do not ask. The missing hosts are off.")
@json_option
@click.pass_obj
def recover(client: AgentConnection, file: str | None, yes: bool, as_json: bool) -> None:
    """Rebuild a cluster whose quorum is gone for good. It first says what may be lost."""
    require_one_host(client, "recover")
    source = None if file is None else _open_backup(file)

    def ask(confirm: str | None) -> Json:
        target = route("recover", confirm=confirm)
        headers = {"Content-Length": str(source.seek(0, os.SEEK_END) if source else 0)}
        if source:
            source.seek(0)
        # Restoring a long history takes minutes.
        with client.open(
            "POST", target, source, headers, None if source else ANSWER_WITHIN
        ) as response:
            return json.load(response)

    plan = ask(None)
    for line in describe_recovery(plan):
        remark(line)
    asking = not as_json and sys.stdin is not None and sys.stdin.isatty()
    if not (yes or (asking and click.confirm("Are the missing hosts off? Recover?", err=True))):
        if as_json:
            show_json(plan)
        raise Refusal("not_confirmed", "Nothing was changed. With --yes it goes ahead.")
    done = ask(plan["plan"])
    if as_json:
        return show_json(done)
    say(f"The cluster {done['cluster']} is recovered, and takes new jobs.")
    if done["missing"]:
        say("Earlier jobs start nothing until each missing host is back, or is forgotten:")
        for host in done["missing"]:
            say(f"  nodeagentctl node forget {host['name']}")


def _open_backup(file: str) -> IO[bytes]:
    """A copy, since it is sent twice and may be a pipe."""
    with click.open_file(file, "rb") as source:
        if (title := source.read(len(_TITLE))) != _TITLE:
            raise Refusal("invalid_file", f"{file} was not made by `nodeagentctl backup`.")
        copy = click.get_current_context().with_resource(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(title)
        shutil.copyfileobj(source, copy)
        return copy


def describe_recovery(plan: Json) -> list[str]:
    moment = datetime.fromisoformat(plan["as_of"]).astimezone()
    source = f"the ledger of {plan['source']}" if plan["source"] else "the backup"
    known = plan["lost_changes"]
    missing = [
        f"{host['name']} ({count(host['tasks'], 'task')})" if host["tasks"] else host["name"]
        for host in plan["missing"]
    ]
    return [
        f"Recover {plan['cluster']} from {source}, as of {moment:%Y-%m-%d %H:%M:%S} "
        f"({span(plan['as_of'])} ago).",
        f"  Jobs in it:  {plan['running']} running, {plan['waiting']} waiting",
        f"  Answering:   {listed(plan['survivors'], 10) or 'no other host'}",
        f"  Missing:     {', '.join(missing) or 'none'}",
        "Whatever the cluster accepted after that time may be lost"
        + (f", and at least {count(known, 'change')} will be:" if known else ":"),
        "  - A later job that has not started is gone. One that runs is adopted, as root's.",
        "  - Later cancellations, updates, drains and caps are undone.",
        "  - A job that has since run on a missing host may run again.",
        "  - So may one that has since ended, if its host no longer keeps the result.",
        "The missing hosts must be off. If they run on their own, a job may run twice, and there "
        "may be two heads.",
        *(f"Warning: {warning}" for warning in plan["warnings"]),
    ]
