"""What a person sees of a job until its end: its output, why it waits, and what became of it."""

import contextlib
import sys
import time
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.follow import follow
from nodeagent.client.records import JobInfo, ResultsInfo, TaskInfo
from nodeagent.ctl.exposed import exposed_ports
from nodeagent.ctl.log_copy import LogCopy
from nodeagent.ctl.prospect import ProspectNews
from nodeagent.ctl.screen import remark, say, show_json
from nodeagent.ctl.story import last_lines_text
from nodeagent.ctl.sweep import sweep_summary
from nodeagent.errors import Refusal
from nodeagent.sizes import rounded
from nodeagent.wording import count, listed

OWN_FAILURE = 125
_SUCCESS = "exited with code 0 "
_TOO_BRIEF_TO_TELL = ("starting", "being_placed", "queued", "exited", "gang_stopped")
"""Which of a gang's tasks failed first is known only once all have stopped."""
_ASKED_FOR = "array_limit"
"""It comes and goes with each task of a sweep, whose owner has set that limit."""


class Narrator:
    """Tells of a job's changes, on standard error."""

    def __init__(self, job: JobInfo) -> None:
        self._topic: str | None = None
        self._last_told = ""
        self._prospects = ProspectNews()
        self._attempts = {task.rank: task.attempt for task in job.tasks}

    def tell(self, job: JobInfo) -> None:
        """Once for each cause, but each step of a pull, and each turn of a stall."""
        self.tell_restarts(job)
        if (reason := job.reason) is None:
            self._topic = None
        elif reason.code not in (*_TOO_BRIEF_TO_TELL, _ASKED_FOR):
            is_a_step = job.state == "starting" and reason.code != "no_room"
            has_steps = is_a_step or reason.code == "stalled"
            topic = reason.message if has_steps else reason.code
            prospect = (
                "" if job.raw.get("warnings") else self._prospects.take(job, time.monotonic())
            )
            if topic != self._topic and not job.raw.get("warnings"):
                told = (
                    f"{reason.message.rstrip('.')}. It {prospect}" if prospect else reason.message
                )
                remark(f"nodeagent: job {job.id} is {job.state}: {told}")
                self._last_told = reason.message
            elif prospect:
                remark(f"nodeagent: job {job.id} {prospect}")
            self._topic = topic

    def tell_restarts(self, job: JobInfo) -> None:
        causes = {
            task: task.restarted
            for task in job.tasks
            if task.restarted and task.attempt > self._attempts.get(task.rank, 0)
        }
        self._attempts |= {task.rank: task.attempt for task in causes}
        if job.started_at is None:
            return  # It is still looking for a host that can start it.
        if any(cause.code == "gang_stopped" for cause in causes.values()):
            causes = {
                task: cause
                for task, cause in causes.items()
                if cause.code != "gang_stopped" and not cause.message.startswith(_SUCCESS)
            }
        for task, cause in causes.items():
            if self._last_told.endswith(f"after: {cause.message}"):
                self._last_told = ""
                continue
            whose = f"task {task.rank}: " if job.task_count > 1 else ""
            remark(
                f"nodeagent: job {job.id} starts attempt {task.attempt}, "
                f"after: {whose}{cause.message}"
            )


def show_until_end(
    client: AgentConnection,
    job: JobInfo,
    ranks: Collection[int] | None,
    first_attempt: int | None = None,
    lines: int | None = None,
    timestamps: bool = False,
) -> JobInfo:
    open_log, narrator = partial(LogCopy, client, timestamps=timestamps), Narrator(job)
    job = follow(client, job, open_log, remark, ranks, first_attempt, lines, narrator.tell)
    narrator.tell_restarts(job)
    return job


def attend(client: AgentConnection, job: JobInfo, detach: bool, as_json: bool) -> None:
    """Follows a job that was just submitted, and exits with its code."""
    for line in () if as_json else exposed_ports(job):
        remark(line)
    if detach:
        return show_json(job.raw) if as_json else say(job.id)
    try:
        job = show_until_end(client, job, ranks=() if as_json else None, first_attempt=1)
    except (KeyboardInterrupt, OSError):
        remark(f"\nDetached. Job {job.id} goes on; `nodeagentctl cancel {job.id}` stops it.")
        raise
    exit_with_outcome(client, job, as_json)


def exit_with_outcome(client: AgentConnection, job: JobInfo, as_json: bool) -> NoReturn:
    """Says what became of a job that has ended, and exits with its code."""
    if as_json:
        show_json(job.raw)
    # The output and the code of a single task that exited have said it all.
    if job.outcome and job.reason and (job.reason.code != "exited" or job.task_count > 1):
        verb = "was cancelled" if job.state == "cancelled" else "failed"
        remark(f"Job {job.id} {verb}: {job.reason.message.rstrip('.')}.")
    if job.state == "failed" and job.task_count > 1 and job.array is None:
        # The job's code must get through, whatever has become of the agent since.
        with contextlib.suppress(Refusal):
            _show_culprit(JobInfo.from_json(client.get(route("jobs", job.id, story=1))))
    if results := results_of(job):
        remark(results)
    for line in sweep_summary(client, job):
        remark(line)
    sys.exit(job.outcome)


def _show_culprit(job: JobInfo) -> None:
    if job.story and job.story.gang and job.story.last_lines:
        remark("\n".join(last_lines_text(job, job.story.last_lines)))


def results_of(job: JobInfo) -> str | None:
    """What the job has left, and how to get it."""
    if job.started_at and not job.has_every_task:
        return (
            f"`nodeagentctl results {job.id}` lists what its tasks have left, and "
            f"`nodeagentctl cp --all-tasks {job.id}: DEST` gets it."
        )
    left = {task: task.results for task in job.tasks if task.results}
    kept = [task for task, results in left.items() if results.container]
    copied = {task: it for task, it in left.items() if it.files or not (it.container or it.unsaved)}
    sentences = [_how_to_get(job, copied)] if copied else []
    if kept:
        sentences.append(
            f"Job {job.id}'s files could not all be copied out. The rest stay in the container "
            f"{left[kept[0]].container} on {kept[0].node}, for `docker cp`."
        )
    if others := [str(task.rank) for task in kept[1:]]:
        sentences.append(f"These tasks have such a container too: {listed(others)}.")
    if unsaved := [task for task, results in left.items() if results.unsaved]:
        hosts = listed(dict.fromkeys(task.node for task in unsaved if task.node))
        sentences.append(
            f"Not all that job {job.id} wrote on {hosts} could be saved: "
            f"{left[unsaved[0]].unsaved}. Copy it from there before the disk goes."
        )
    return " ".join(sentences) or None


def _how_to_get(job: JobInfo, copied: dict[TaskInfo, ResultsInfo]) -> str:
    files = sum(results.files for results in copied.values())
    size = sum(results.size for results in copied.values())
    hosts = listed(dict.fromkeys(task.node for task in copied if task.node))
    which = "" if job.task_count == 1 else f"--task {next(iter(copied)).rank} "
    which = "--all-tasks " if len(copied) > 1 else which
    if lost := listed(dict.fromkeys(task.node for task in copied if task.node and task.disk_lost)):
        return (
            f"Job {job.id} left results on {hosts}, and the disk of {lost} has since been lost. "
            f"`nodeagentctl results {job.id}` lists those that there still are."
        )
    where = "from" if any(task.results_move for task in copied) else "on"
    return (
        f"Job {job.id} has results {where} {hosts}: {count(files, 'file')}, {rounded(size)}. "
        f"Get them with `nodeagentctl cp {which}{job.id}: DEST`."
    )
