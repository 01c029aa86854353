"""`jobs`."""

import json
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, zip_longest

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.client.job_lists import (
    PARTIAL,
    JobPage,
    filters,
    get_jobs,
    get_page,
    get_pages,
    kind_of,
)
from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import Json, age_of, json_option, paragraph, remark, show_json, span
from nodeagent.ctl.table import Excerpt, table_lines
from nodeagent.wording import count

SCREENFUL = 30
"""In lines, of which a row may take several."""
FINISHED_SHOWN, FINISHED_AMONG_MANY = 20, 3
_HEADINGS = ("ID", "NAME", "OWNER", "STATE", "EXIT", "NODE", "GPUS", "TIME", "COMMAND OR REASON")
MOST_INDENTED = 500
"""A longer list of JSON has a line for each job, which is several times as quick to write."""
_to_json = json.JSONEncoder(check_circular=False).encode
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
    if everything or limit:
        page = get_jobs(client, wanted, limit, queue)
        shown, lines = page.jobs, _lines(page.jobs, page.jobs)
    elif queue:
        page = get_jobs(client, wanted, SCREENFUL, queue)
        shown, lines = _screenful(page.jobs, page.jobs, page.jobs)
    else:
        bounds = {"placed": SCREENFUL, "waiting": SCREENFUL, "finished": FINISHED_SHOWN}
        page = get_page(client, {**wanted, **bounds})
        shown, lines = _screenful(*_by_kind(page.jobs), page.jobs)
    if page.as_of:
        paragraph(f"! {_without_quorum(page.as_of)}", 2, fg="red")
    click.echo("\n".join(lines))
    if page.partial:
        paragraph(f"! {PARTIAL}", 2, fg="red")
    if not everything:
        _say_what_is_left_out(page, shown, queue)


def _by_kind(listed: list[Json]) -> tuple[list[Json], list[Json]]:
    """In the table's order, and in the order of their claims to a row."""
    finished, placed, waiting = (
        [job for job in listed if kind_of(job) == kind]
        for kind in ("finished", "placed", "waiting")
    )
    finished.sort(key=lambda job: job["ended_at"])
    waiting.sort(key=lambda job: job.get("queue_position") or float("inf"))
    by_id, latest = {job["id"]: job for job in placed}, finished[::-1]
    in_the_way = (by_id[it] for job in waiting for it in job.get("behind", ()) if it in by_id)
    on_hosts = {job["id"]: job for job in chain(in_the_way, placed)}.values()
    in_turn = chain.from_iterable(zip_longest(on_hosts, waiting, latest[:FINISHED_AMONG_MANY]))
    return finished + placed + waiting, [*filter(None, in_turn), *latest[FINISHED_AMONG_MANY:]]


def _screenful(
    in_order: list[Json], by_claim: list[Json], known: list[Json]
) -> tuple[list[Json], list[str]]:
    """The jobs that fit, and their table."""
    ids = [job["id"] for job in by_claim[:SCREENFUL]]
    while True:
        shown = [job for job in in_order if job["id"] in ids]
        lines = _lines(shown, known)
        if (excess := len(lines) - 1 - SCREENFUL) <= 0 or len(ids) <= 1:
            return shown, lines
        del ids[-max(excess * len(ids) // len(lines), 1) :]


def _say_what_is_left_out(page: JobPage, shown: list[Json], queue: bool) -> None:
    if queue:
        if (more := page.total - len(shown)) > 0:
            paragraph(f"Not shown: {more:,} more in the queue. --limit N lists the first N.")
        return
    kinds, parts = Counter(map(kind_of, shown)), list[str]()
    if (placed := page.placed - kinds["placed"]) > 0:
        parts.append(f"{placed:,} on hosts")
    if (waiting := page.waiting - kinds["waiting"]) > 0:
        parts.append(f"{waiting:,} waiting")
    if (finished := page.total - page.placed - page.waiting - kinds["finished"]) > 0:
        parts.append(f"{'' if page.counted_all else 'at least '}{finished:,} finished")
    elif not (page.counted_all or page.partial):
        parts.append("maybe more finished")
    if parts:
        paragraph(f"Not shown: {', '.join(parts)}.")
        paragraph("Pick with --queue, --state or --search, and get more rows with --limit N.")


def _without_quorum(as_of: str) -> str:
    return f"The cluster has no quorum, so this is {age_of(as_of)}. Jobs may have ended since."


def _show_as_json(pages: Iterable[JobPage]) -> None:
    """Page by page, since the history may be larger than this host's memory."""
    separator, as_of, partial = "[\n", None, False
    for page in pages:
        as_of, partial = as_of or page.as_of, partial or page.partial
        if separator == "[\n" and len(page.jobs) <= MOST_INDENTED and page.cursor is None:
            show_json(page.jobs)
            break
        if page.jobs:
            click.echo(separator + ",\n".join(map(_to_json, page.jobs)), nl=False)
            separator = ",\n"
    else:
        click.echo("\n]" if separator == ",\n" else "[]")
    if as_of:
        remark(_without_quorum(as_of))
    if partial:
        remark(PARTIAL)


def job_table(listed: list[Json]) -> None:
    click.echo("\n".join(_lines(listed, listed)))


def _lines(listed: list[Json], known: list[Json]) -> list[str]:
    owners, jobs = {job["id"]: job["owner"] for job in known}, list(map(JobInfo.from_json, listed))
    # In a pipe each line must stand alone.
    on_terminal = sys.stdout.isatty()
    rows = [
        _row(job, owners, on_terminal and above is not None and _waits_as(job, above))
        for above, job in zip([None, *jobs], jobs, strict=False)
    ]
    return table_lines(_HEADINGS, rows)


def _waits_as(job: JobInfo, above: JobInfo) -> bool:
    """For the same reason, and behind nothing that the row above does not tell of."""
    if not (job.queue_position and above.queue_position and job.reason and above.reason):
        return False
    told = {above.id, *above.behind}
    return job.reason.message == above.reason.message and told.issuperset(job.behind[:1])


def _row(job: JobInfo, owners: Mapping[str, str], as_above: bool) -> list[object]:
    nodes = job.nodes or tuple(dict.fromkeys(task.node for task in job.tasks if task.node))
    hosts = job.node_count or len(nodes)
    reason = job.reason if job.reason and job.reason.code != "exited" else None
    notes = ", ".join(_notes(job, owners, as_above))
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
        notes + ("same" if as_above else reason.message)
        if reason
        else Excerpt(command, after=notes),
    ]


def _notes(job: JobInfo, owners: Mapping[str, str], as_above: bool) -> Iterator[str]:
    if job.array:
        for word, states in _TASKS_BY_WORD.items():
            if number := sum(job.counts.get(state, 0) for state in states):
                yield f"{number:,} {word}"
    if job.held:
        yield "held"
    if job.queue_position:
        yield f"#{job.queue_position}" if as_above else f"#{job.queue_position} in queue"
    if job.behind and not as_above:
        first = job.behind[0]
        yield f"behind {first} of {owners[first]}" if first in owners else f"behind {first}"
    if job.expected_start:
        now = datetime.now(UTC)
        yield f"starts in ~{span(now, job.expected_start)}" if job.expected_start > now else "due"
    if job.preemptible and not job.ended:
        yield "preemptible"
