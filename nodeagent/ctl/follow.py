"""What a person sees of a job until its end: its output, why it waits, and what became of it."""

import sys
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from nodeagent.client.connection import AgentConnection
from nodeagent.client.follow import follow
from nodeagent.client.records import JobInfo, ResultsInfo, TaskInfo
from nodeagent.ctl.log_copy import LogCopy
from nodeagent.ctl.screen import remark, say, show_json
from nodeagent.sizes import rounded
from nodeagent.wording import count, listed

OWN_FAILURE = 125
_TOO_BRIEF_TO_TELL = ("starting", "being_placed", "queued", "exited")


def show_until_end(
    client: AgentConnection,
    job: JobInfo,
    ranks: Collection[int] | None,
    first_attempt: int | None = None,
    lines: int | None = None,
    timestamps: bool = False,
) -> JobInfo:
    told = None

    def tell_why_it_waits(job: JobInfo) -> None:
        """Once for each cause, but a pull's progress at each step."""
        nonlocal told
        if job.reason is None:
            told = None
        elif job.reason.code not in _TOO_BRIEF_TO_TELL:
            topic = job.reason.message if job.state == "starting" else job.reason.code
            if topic != told and not job.raw.get("warnings"):
                remark(f"nodeagent: job {job.id} is {job.state}: {job.reason.message}")
            told = topic

    open_log = partial(LogCopy, client, timestamps=timestamps)
    return follow(client, job, open_log, remark, ranks, first_attempt, lines, tell_why_it_waits)


def attend(client: AgentConnection, job: JobInfo, detach: bool, as_json: bool) -> None:
    """Follows a job that was just submitted, and exits with its code."""
    if detach:
        return show_json(job.raw) if as_json else say(job.id)
    try:
        job = show_until_end(client, job, ranks=() if as_json else None, first_attempt=1)
    except (KeyboardInterrupt, OSError):
        remark(f"\nDetached. Job {job.id} goes on; `nodeagentctl cancel {job.id}` stops it.")
        raise
    exit_with_outcome(job, as_json)


def exit_with_outcome(job: JobInfo, as_json: bool) -> NoReturn:
    """Says what became of a job that has ended, and exits with its code."""
    if as_json:
        show_json(job.raw)
    # The output and the code of a single task that exited have said it all.
    if job.outcome and job.reason and (job.reason.code != "exited" or len(job.tasks) > 1):
        verb = "was cancelled" if job.state == "cancelled" else "failed"
        remark(f"Job {job.id} {verb}: {job.reason.message.rstrip('.')}.")
    if results := results_of(job):
        remark(results)
    sys.exit(job.outcome)


def results_of(job: JobInfo) -> str | None:
    """What the job has left, and how to get it."""
    left = {task: task.results for task in job.tasks if task.results}
    kept = [task for task, results in left.items() if results.container]
    copied = {task: it for task, it in left.items() if it.files or not it.container}
    sentences = [_how_to_get(job, copied)] if copied else []
    if kept:
        sentences.append(
            f"Job {job.id}'s files could not all be copied out. The rest stay in the container "
            f"{left[kept[0]].container} on {kept[0].node}, for `docker cp`."
        )
    if others := [str(task.rank) for task in kept[1:]]:
        sentences.append(f"These tasks have such a container too: {listed(others)}.")
    return " ".join(sentences) or None


def _how_to_get(job: JobInfo, copied: dict[TaskInfo, ResultsInfo]) -> str:
    files = sum(results.files for results in copied.values())
    size = sum(results.size for results in copied.values())
    hosts = listed(dict.fromkeys(task.node for task in copied if task.node))
    which = "" if len(job.tasks) == 1 else f"--task {next(iter(copied)).rank} "
    which = "--all-tasks " if len(copied) > 1 else which
    return (
        f"Job {job.id} has results on {hosts}: {count(files, 'file')}, {rounded(size)}. "
        f"Get them with `nodeagentctl cp {which}{job.id}: DEST`."
    )
