"""Taking a service's task out of the queue while there is no use for it, and putting it back."""

from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.task import Stage, Task
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.services import is_being_updated


@dataclass(frozen=True, slots=True)
class Suspend(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    job: str
    rank: int
    next_number: int
    """The task's, when this was decided. A later attempt may have work, and is left alone."""
    reason: Reason

    def apply(self, state: ClusterState, at: float) -> None:
        job, task = _open_task(state, self.job, self.rank)
        if job is None or task is None or task.next_number != self.next_number:
            return
        if is_being_updated(task):
            # It would otherwise come back ahead of the whole queue.
            task = task.with_attempt(replace(task.attempts[-1], stop=self.reason))
        task = replace(task, suspended=self.reason, since=at, streak=0)
        state.put_job(job.with_task(lifecycle.stop_task(task, self.reason)))


@dataclass(frozen=True, slots=True)
class Wake(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    job: str
    rank: int

    def apply(self, state: ClusterState, at: float) -> None:
        job, task = _open_task(state, self.job, self.rank)
        if job and task and task.suspended:
            since = at if task.stage is Stage.WAITING else task.since
            state.put_job(job.with_task(replace(task, suspended=None, since=since)))


def _open_task(state: ClusterState, job_id: str, rank: int) -> tuple[Job | None, Task | None]:
    job = state.services.get(job_id)
    task = job.tasks.get(rank) if job and job.cancelled is None else None
    return job, task if task and not task.retired else None


def suspend_newcomers(state: ClusterState, before: Job, job: Job) -> Job:
    """A host that is switched on for other work must not lose its GPUs to an on-demand service."""
    on_demand = state.holding_of(job.id).on_demand
    if job is before or on_demand is None:
        return job
    known = {task.pinned for task in before.tasks if not task.retired}
    hosts = {host.name: host for host in state.members() if host.allowed_by(on_demand.hosts)}
    awake = [t for t in job.tasks if t.pinned in hosts and not (t.retired or t.suspended)]
    new = [t for t in awake if t.pinned not in known and state.may_be_switched_off(t.pinned or "")]
    for task in new[: max(len(awake) - on_demand.least, 0)]:
        job = job.with_task(replace(task, suspended=on_demand.reason))
    return job
