"""How much of its attempts' output the record of a large array keeps. Their hosts have it all.

Only a task's last attempt keeps any. It stays whole while the task goes on, and for the first tasks
that fail. The others have equal shares of a fixed amount, which is larger for those that failed.
"""

from dataclasses import replace

from nodeagent.model.jobs import Job
from nodeagent.model.spec import MAX_TASKS
from nodeagent.model.task import Attempt, Stage, Task

WHOLE_FAILURES = MAX_TASKS
FAILURES_WITH_STACKS = 8
SHARED_BYTES = 4 * 2**20
SHARED_BYTES_OF_FAILURES = 16 * 2**20


def trimmed(job: Job, task: Task) -> Task:
    """For a task whose last attempt has had its verdict, before it is put in the job."""
    if not job.tasks.large:
        return task
    *earlier, last = task.attempts
    if task.stage is Stage.FAILED:
        failures = job.tasks.count(Stage.FAILED)
        if failures >= WHOLE_FAILURES:
            last = _cut(last, SHARED_BYTES_OF_FAILURES // len(job.tasks))
        elif failures >= FAILURES_WITH_STACKS:
            last = _without_stacks(last)
    elif not task.open:
        last = _cut(last, SHARED_BYTES // len(job.tasks))
    return replace(task, attempts=(*(_cut(each, 0) for each in earlier), last))


def _cut(attempt: Attempt, most: int) -> Attempt:
    report, error = attempt.report, attempt.report.error
    if error is not None and error.lines:
        error = replace(error, lines=_last(error.lines, most))
        most -= len(error.lines)
    # Times take several times the room of short lines, and the host is asked for those missing.
    report = replace(report, tail=_last(report.tail, most), times=b"", error=error)
    return _without_stacks(replace(attempt, report=report))


def _last(data: bytes, most: int) -> bytes:
    return data[max(len(data) - most, 0) :]


def _without_stacks(attempt: Attempt) -> Attempt:
    return replace(attempt, stall=replace(attempt.stall, stacks="")) if attempt.stall else attempt
