"""`jobs`."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, zip_longest

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.client.job_lists import JobPage, filters, get_jobs, get_page, get_pages
from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import Json, age_of, json_option, paragraph, remark, show_json, span
from nodeagent.ctl.table import Excerpt, table
from nodeagent.wording import count

SCREENFUL = 30
FINISHED_SHOWN = 20
MOST_INDENTED = 500
"""A longer list of JSON has a line for each job, which is several times as quick to write."""
_TASKS_BY_WORD = {
    "done": ("succeeded",),
    "failed": ("failed",),
    "cancelled": ("cancelled",),
    "running": ("starting", "running", "stopping"),
    "unknown": ("unknown",),
    "waiting": ("pending",),
}


@click.command()
@click.option("--mine", is_flag=True, help="Only your own.")
@click.option("--owner", metavar="USER", help="Only that user's.")
@click.option(
    "--state", multiple=True, metavar="STATE", help="Only in these, as in running,failed."
)
@click.option("--name", metavar="TEXT", help="Only with this in the name, in any case.")
@click.option(
    "--since", metavar="TIME", help="Not those that ended before, as in 2h, 7d or 2026-03-01."
)
@click.option(
    "--search", metavar="WORDS", help="Only with each in the id, name, owner, state or command."
)
@click.option("--queue", is_flag=True, help="Only those in the queue, in its order.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help="The newest N, or the first N of the queue.",
)
@click.option("-a", "--all", "everything", is_flag=True, help="Every one, not just a screenful.")
@json_option
@click.pass_obj
def jobs(
    client: AgentConnection,
    mine: bool,
    owner: str | None,
    state: tuple[str, ...],
    name: str | None,
    since: str | None,
    search: str | None,
    queue: bool,
    limit: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """List what runs, the front of the queue, and the latest finished jobs.

    Filters look through every job that is kept. --json lists all that match.
    """
    if everything and limit:
        raise click.UsageError("--all and --limit cannot go together.")
    wanted = filters(mine, owner, state, name, since, search)
    if as_json:
        in_one = limit or queue
        pages = [get_jobs(client, wanted, limit, queue)] if in_one else get_pages(client, wanted)
        return _show_as_json(pages)
    wanted |= {"tasks": 0, "total": None if everything else 1}
    if everything or limit or queue:
        page = get_jobs(client, wanted, None if everything else limit or SCREENFUL, queue)
    else:
        page = _screenful(client, wanted)
    if page.as_of:
        paragraph(f"! {_without_quorum(page.as_of)}", 2, fg="red")
    job_table(page.jobs)
    more = 0 if everything else page.total - len(page.jobs)
    if more > 0 or not page.counted_all:
        number = f"{more:,}" if page.counted_all else f"At least {more:,}" if more > 0 else "Maybe"
        some = f"--limit N the {'first' if queue else 'newest'} N"
        paragraph(f"{number} more {'matches' if more == 1 else 'match'}; --all lists all, {some}.")


def _screenful(client: AgentConnection, wanted: Mapping[str, object]) -> JobPage:
    """The three kinds share its rows equally, and leave to the others what they do not need."""
    bounds = {"placed": SCREENFUL, "waiting": SCREENFUL, "finished": FINISHED_SHOWN}
    page = get_page(client, {**wanted, **bounds})
    finished = [job for job in page.jobs if job["ended_at"]]
    waiting = [job for job in page.jobs if job["state"] == "pending"]
    placed = [job for job in page.jobs if not job["ended_at"] and job["state"] != "pending"]
    finished.sort(key=lambda job: job["ended_at"])
    waiting.sort(key=lambda job: job.get("queue_position") or float("inf"))
    in_turn = filter(None, chain.from_iterable(zip_longest(placed, waiting, finished[::-1])))
    shown = {job["id"] for job in list(in_turn)[:SCREENFUL]}
    return page._replace(jobs=[job for job in finished + placed + waiting if job["id"] in shown])


def _without_quorum(as_of: str) -> str:
    return f"The cluster has no quorum, so this is {age_of(as_of)}. Jobs may have ended since."


def _show_as_json(pages: Iterable[JobPage]) -> None:
    """Page by page, since the history may be larger than this host's memory."""
    separator, as_of = "[\n", None
    for page in pages:
        as_of = as_of or page.as_of
        if separator == "[\n" and len(page.jobs) <= MOST_INDENTED and page.cursor is None:
            show_json(page.jobs)
            break
        if page.jobs:
            click.echo(separator + ",\n".join(map(json.dumps, page.jobs)), nl=False)
            separator = ",\n"
    else:
        click.echo("\n]" if separator == ",\n" else "[]")
    if as_of:
        remark(_without_quorum(as_of))


def job_table(listed: list[Json]) -> None:
    headings = ("ID", "NAME", "OWNER", "STATE", "EXIT", "NODE", "GPUS", "TIME", "COMMAND OR REASON")
    table(headings, [_row(JobInfo.from_json(job)) for job in listed])


def _row(job: JobInfo) -> list[object]:
    nodes = job.nodes or tuple(dict.fromkeys(task.node for task in job.tasks if task.node))
    hosts = job.node_count or len(nodes)
    reason = job.reason if job.reason and job.reason.code != "exited" else None
    notes = ", ".join(_notes(job))
    notes = notes and f"[{notes}] "
    command = shlex.join(job.command) or job.image or ""
    return [
        job.id,
        job.name,
        job.owner,
        f"{job.state}?" if job.as_of and not job.ended else job.state,
        job.exit_code,
        ",".join(nodes) if hosts <= 2 else count(hosts, "host"),
        (sum(len(task.gpus) for task in job.tasks) if job.gpus is None else job.gpus) or None,
        span(job.started_at or job.submitted_at, job.ended_at or job.as_of),
        notes + reason.message if reason else Excerpt(command, after=notes),
    ]


def _notes(job: JobInfo) -> Iterator[str]:
    if job.array:
        for word, states in _TASKS_BY_WORD.items():
            if number := sum(job.counts.get(state, 0) for state in states):
                yield f"{number:,} {word}"
    if job.held:
        yield "held"
    if job.queue_position:
        yield f"#{job.queue_position} in queue"
    if job.expected_start:
        now = datetime.now(UTC)
        yield f"starts in ~{span(now, job.expected_start)}" if job.expected_start > now else "due"
    if job.preemptible and not job.ended:
        yield "preemptible"
