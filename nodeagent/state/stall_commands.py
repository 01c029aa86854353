"""The commands that record a stall. A gang's is kept on one attempt: that of the odd task."""

from dataclasses import dataclass, replace

from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.stalls import STALLED, Stall
from nodeagent.model.task import Attempt
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command

MOST_TASKS_WITH_STACKS = 8
"""A sweep's tasks hang alike, and a thousand copies would swell the ledger."""


@dataclass(frozen=True, slots=True)
class RecordStall(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    key: AttemptKey
    stall: Stall
    restart: bool = False

    def apply(self, state: ClusterState, at: float) -> None:
        job = state.jobs.get(self.key.job)
        if job is None or (attempt := _undisturbed(job, self.key)) is None:
            return
        rank, reason = self.key.rank, self.stall.reason
        if self.restart and not lifecycle.has_retries_left(job, job.tasks[rank]):
            return
        fellows = job.live_attempts() if job.spec.gang else [attempt]
        earlier = [each for each in fellows if each.stall]
        for each in earlier:
            job = _with_stall(job, each, None)
        job = _with_stall(job, attempt, replace(self.stall, since=min(self.stall.since, at)))
        job = _with_few_stacks(job, self.key)
        if not earlier:
            text = f"{_title(job, rank)} has stalled: {reason.message}"
            state.event_log.note(STALLED, text, attempt.host, job.id, owner=job.owner.name)
        state.put_job(lifecycle.evict(job, rank, reason) if self.restart else job)


@dataclass(frozen=True, slots=True)
class ClearStall(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    key: AttemptKey

    def apply(self, state: ClusterState, at: float) -> None:
        job = state.jobs.get(self.key.job)
        if job and (attempt := _undisturbed(job, self.key)) and attempt.stall:
            text = f"{_title(job, self.key.rank)} shows signs of work again"
            state.event_log.note("stall_over", text, attempt.host, job.id, owner=job.owner.name)
            state.put_job(_with_stall(job, attempt, None))


def _undisturbed(job: Job, key: AttemptKey) -> Attempt | None:
    attempt = job.attempt(key)
    return attempt if attempt and attempt.live and attempt.stop is None else None


def _with_stall(job: Job, attempt: Attempt, stall: Stall | None) -> Job:
    return job.with_task(job.tasks[attempt.key.rank].with_attempt(replace(attempt, stall=stall)))


def _with_few_stacks(job: Job, latest: AttemptKey) -> Job:
    """Those of the task's earlier attempts go, or else the new ones if the job has enough."""
    kept = [
        (attempt, attempt.stall)
        for task in (job.tasks.unsettled() if job.tasks.large else job.tasks)
        for attempt in task.attempts
        if attempt.stall and attempt.stall.stacks
    ]
    enough = len({attempt.key.rank for attempt, _ in kept}) > MOST_TASKS_WITH_STACKS
    for attempt, stall in kept:
        superseded = job.spec.gang or attempt.key.rank == latest.rank
        if enough if attempt.key == latest else superseded:
            job = _with_stall(job, attempt, replace(stall, stacks=""))
    return job


def _title(job: Job, rank: int) -> str:
    name = f"{job.id} ({job.spec.name})" if job.spec.name else job.id
    alone = job.spec.gang or not job.has_several_tasks
    return f"Job {name}" if alone else f"Task {rank} of job {name}"
