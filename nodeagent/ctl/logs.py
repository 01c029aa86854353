"""`logs` and `wait`."""

import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.logs import require_log_options, require_logs
from nodeagent.client.records import JobInfo
from nodeagent.client.tasks import tasks_of
from nodeagent.ctl.follow import exit_with_outcome, show_until_end
from nodeagent.ctl.job_names import pick_job
from nodeagent.ctl.log_copy import LogCopy
from nodeagent.ctl.screen import (
    json_option,
    remark,
    show_json,
)
from nodeagent.errors import Refusal


def _line_count(_context: click.Context, _parameter: click.Parameter, text: str) -> int | None:
    """As with Docker, -1 also means all."""
    if text in ("all", "-1"):
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise click.BadParameter(f"{text!r} is neither a number of lines nor `all`.")
    return int(text)


@click.command()
@click.argument("job")
@click.option("-f", "--follow", "following", is_flag=True, help="Go on until the job ends.")
@click.option(
    "-n",
    "--tail",
    "lines",
    default="all",
    callback=_line_count,
    metavar="N|all",
    help="Start with each task's last N lines.",
)
@click.option("-t", "--timestamps", is_flag=True, help="Show when each line was written, in UTC.")
@click.option("--task", type=click.IntRange(0), metavar="N", help="Only the task of this index.")
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="This attempt, not the latest."
)
@json_option
@click.pass_obj
def logs(
    client: AgentConnection,
    job: str,
    following: bool,
    lines: int | None,
    timestamps: bool,
    task: int | None,
    attempt: int | None,
    as_json: bool,
) -> None:
    """Print a job's output. With several tasks, each line starts with its task's number."""
    if following and as_json:
        raise click.UsageError("--json prints one document, so it cannot follow.")
    found = pick_job(client, job)
    require_logs(client, found, remark, task)
    if following and attempt is None:
        show_until_end(client, found, None if task is None else [task], None, lines, timestamps)
        return
    tasks = tasks_of(client, found, remark, task, started=True)
    started = {each.rank: attempt or each.attempt for each in tasks}
    tag = task is None and found.task_count > 1
    if not started:
        remark(_not_started(client, found, task))
    failed, texts = False, []
    for rank, number in started.items():
        try:
            if as_json:
                text = _log_text(client, found.id, rank, number, lines, timestamps)
                texts.append({"rank": rank, "attempt": number, "text": text})
                continue
            log = LogCopy(client, found.id, rank, number, tag, lines, timestamps)
            if following:
                log.follow()
            else:
                log.run()
        except Refusal as refusal:
            if len(started) == 1 or refusal.code not in ("host_silent", "no_such_attempt"):
                raise
            remark(f"[{rank}] {refusal.message}")
            failed = True
    if as_json:
        show_json(texts)
    sys.exit(int(failed))


def _not_started(client: AgentConnection, job: JobInfo, rank: int | None) -> str:
    subject, reason = f"Job {job.id}", job.reason
    if rank is not None and (job.task_count > 1 or job.array is not None):
        subject = f"Task {rank} of job {job.id}"
        reason = next(tasks_of(client, job, remark, rank)).reason
    return f"{subject} has not started{f': {reason.message}' if reason else ''}."


def _log_text(
    client: AgentConnection, job: str, rank: int, attempt: int, lines: int | None, timestamps: bool
) -> str:
    options = {"lines": lines, "timestamps": 1 if timestamps else None}
    target = route("jobs", job, "logs", task=rank, attempt=attempt, **options)
    with client.open("GET", target) as response:
        if lines is not None or timestamps:
            require_log_options(response)
        return response.read().decode(errors="replace")


@click.command()
@click.argument("job")
@json_option
@click.pass_obj
def wait(client: AgentConnection, job: str, as_json: bool) -> None:
    """Wait for a job to end, and exit with its code."""
    exit_with_outcome(client, show_until_end(client, pick_job(client, job), ranks=()), as_json)
