"""What a change to a job's record says of a failure: that the job has failed, or starts again."""

from dataclasses import dataclass
from itertools import islice

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.task import Stage, Task
from nodeagent.state.culprit import GANG_STOPPED
from nodeagent.state.lifecycle import HOST_LOST, how_it_ended, succeeded
from nodeagent.wording import count


@dataclass(frozen=True, slots=True)
class Setback:
    cause: str
    """The code of the reason for which the attempt ended."""
    message: str
    host: str | None


def failure(job: Job) -> Setback | None:
    """Of a job that has ended. A gang's is its culprit's, and an array's is its first."""
    failed = job.tasks.count(Stage.FAILED)
    if job.cancelled is not None or not failed:
        return None
    if job.spec.gang:
        task = job.tasks[job.culprit or 0]
        where = f" in task {task.rank}"
    else:
        compared = 1 if job.tasks.large else None  # Tasks start in order of their indexes.
        task = min(islice(job.tasks.in_stage(Stage.FAILED), compared), key=lambda task: task.since)
        among = f"{failed} of its {count(len(job.tasks), 'task')}"
        where = f" in {among}, first in task {task.rank}" if job.has_several_tasks else ""
    if not task.attempts:
        gone = Reason(HOST_LOST, f"{task.pinned} is no longer in the cluster")
        return _setback(job, f"failed{where}", gone, task.pinned)
    last = task.attempts[-1]
    return _setback(job, f"failed{where}", how_it_ended(last), last.host)


def restart(job: Job, before: Task, after: Task) -> Setback | None:
    """If the task waits again after a failure, a stall or a fault. Rank 0 speaks for a gang."""
    if (before.stage, after.stage) != (Stage.PLACED, Stage.WAITING):
        return None
    # A move, as for a drain, adds to neither.
    is_counted = after.failures > before.failures or after.losses > before.losses
    if not is_counted or (job.spec.gang and after.rank):
        return None
    task = _culprit(job) if job.spec.gang else after
    last = task.attempts[-1]
    if job.spec.gang:
        what = f"starts again after task {task.rank}"
    else:
        what = f"starts task {task.rank} again" if job.has_several_tasks else "starts again"
    return _setback(job, what, how_it_ended(last), last.host)


def _culprit(job: Job) -> Task:
    """A gang that waits again has dropped its `culprit`, but its attempts still tell."""

    def followed(task: Task) -> bool:
        last = task.attempts[-1]
        return succeeded(last) or how_it_ended(last).code == GANG_STOPPED

    return min(job.tasks, key=followed)


def _setback(job: Job, what: str, why: Reason, host: str | None) -> Setback:
    name = f"{job.id} ({job.spec.name})" if job.spec.name else job.id
    return Setback(why.code, f"Job {name} of {job.owner.name} {what}: {why.message}", host)
