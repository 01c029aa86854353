"""`results`, `cp` and `rm`."""

import json
import signal
import sys
import time
from functools import partial
from typing import NoReturn

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.download import Copied, download, task_folder
from nodeagent.ctl.job_names import pick_id
from nodeagent.ctl.screen import Json, duration, json_option, remark, say, show_json, span
from nodeagent.ctl.table import table
from nodeagent.ctl.transfer_bar import TransferBar
from nodeagent.errors import Refusal
from nodeagent.sizes import rounded
from nodeagent.wording import count, listed

_AGENT_GONE = ("no_agent", "agent_lost", "agent_silent")


@click.command()
@click.argument("job", required=False)
@json_option
@click.pass_obj
def results(client: AgentConnection, job: str | None, as_json: bool) -> None:
    """List your jobs' results on every host. An admin sees everyone's."""
    answer = client.get(route("results") if job is None else route("jobs", job.strip(), "results"))

    def row(it: Json) -> list[object]:
        size = None if it["size"] is None else rounded(it["size"])
        age = "in use" if it["in_use"] else span(it["ended_at"])
        return [
            *(it[key] for key in ("job", "task", "attempt", "owner", "node", "files")),
            size,
            age,
        ]

    headings = ("JOB", "TASK", "ATTEMPT", "OWNER", "NODE", "FILES", "SIZE", "AGE")
    rows = answer["results"]
    show_json(rows) if as_json else table(headings, list(map(row, rows)))
    if answer["silent"]:
        remark(f"{listed(answer['silent'], 20)} did not answer, and may have more.")


@click.command()
@click.argument("source", metavar="JOB:PATH")
@click.argument("destination", metavar="DEST")
@click.option(
    "--task", type=click.IntRange(0), metavar="N", help="From this task. The default is the first."
)
@click.option("--all-tasks", is_flag=True, help="From every task that has results, into DEST/N.")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="The folder that this attempt left behind.",
)
@click.pass_obj
def cp(
    client: AgentConnection,
    source: str,
    destination: str,
    task: int | None,
    all_tasks: bool,
    attempt: int | None,
) -> None:
    """Copy a file or a folder from a task's working folder, while it runs or afterwards.

    JOB: alone is all that the task wrote, and goes into the folder DEST. Otherwise DEST is as for
    `cp -r`.
    """
    if ":" not in source or not destination:
        raise click.UsageError("Write `cp JOB:PATH DEST`, or `cp JOB: DEST` for all that it wrote.")
    if all_tasks and task is not None:
        raise click.UsageError("Give either --task or --all-tasks.")
    if destination == "-":
        raise click.UsageError("DEST must be a file or a folder; write ./- for one named -.")
    job, _, path = source.partition(":")
    job = pick_id(client, job)
    # Exiting in good order removes a partial copy.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))

    bar, began, copies = TransferBar(), time.monotonic(), list[Copied]()
    fetch = partial(download, client, job, remark=remark, passing=_AGENT_GONE, meter=bar)

    def copy(rank: int | None, to: str) -> bool:
        copies.append(copied := fetch(rank, attempt, path, to))
        for caveat in copied.caveats:
            remark(f"{caveat.message}.")
        return not any(caveat.missing for caveat in copied.caveats)

    def end(whole: bool) -> NoReturn:
        if copies and (bar.is_shown or client.is_remote):
            remark(_summary(copies, time.monotonic() - began))
        sys.exit(int(not whole))

    if task is not None:
        end(copy(task, destination))
    list_results = partial(client.get, route("jobs", job, "results"))
    found = client.retrying(list_results, remark, _AGENT_GONE)
    ranks = sorted({it["task"] for it in found["results"]} | set(found["in_containers"]))
    if not all_tasks or not ranks:
        whole = copy(None, destination)
        if len(ranks) > 1:
            first, others = found.get("first_task", ranks[0]), count(len(ranks), "task")
            remark(f"That was task {first}, of {others} with results; see --all-tasks.")
    else:
        whole = not found["silent"]
        for rank in ranks:
            try:
                folder = task_folder(destination, rank)
                whole &= copy(rank, folder)
            except Refusal as refusal:
                remark(f"[{rank}] {refusal.message}")
                whole = False
    if found["silent"]:
        remark(f"{listed(found['silent'], 20)} did not answer, and may have more of this job's.")
    end(whole)


def _summary(copies: list[Copied], seconds: float) -> str:
    files, size = sum(it.files for it in copies), sum(it.size for it in copies)
    again = sum(it.received for it in copies) - size
    extra = f" {rounded(again)} had to be sent again." if again > 0 else ""
    return f"Copied {count(files, 'file')} ({rounded(size)}) in {duration(seconds)}.{extra}"


@click.command()
@click.argument("named", metavar="JOB...", nargs=-1, required=True)
@click.pass_obj
def rm(client: AgentConnection, named: tuple[str, ...]) -> None:
    """Delete finished jobs' results and logs, on every host. Their records stay."""
    failed = False
    for text in named:
        try:
            # Millions of files take minutes.
            with client.open("DELETE", route("jobs", text.strip(), "results"), timeout=None) as it:
                answer = json.load(it)
        except Refusal as refusal:
            remark(refusal.message)
            failed = True
            continue
        job, size = answer["job"], f" ({rounded(answer['size'])})" if answer["size"] else ""
        if answer["problems"]:
            remark(" ".join([f"Job {job} is not all removed.", *answer["problems"]]))
            remark(f"Run `nodeagentctl rm {job}` again to finish.")
            failed = True
        else:
            say(f"Job {job}'s results{size} and logs are deleted.")
    sys.exit(int(failed))
