"""The commands that record idle GPUs. A gang's notice is kept on one of its attempts."""

from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.idle_gpus import GPUS_IDLE, IdleNotice
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.task import Attempt
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.gpu_time import Stretch


@dataclass(frozen=True, slots=True)
class RecordReadings(Command):
    """It also brings the accounts up to its own time."""

    PERMISSION = LEADER_ONLY
    LEVEL = 2
    until: float
    owners: dict[str, tuple[tuple[int, ...], ...]]
    """Each one's stretches, on the accounts' clock."""
    unheard: tuple[AttemptKey, ...] = ()
    """The charged attempts that the leader does not hear to run."""

    def apply(self, state: ClusterState, at: float) -> None:
        readings = {owner: [Stretch(*it) for it in each] for owner, each in self.owners.items()}
        state.accounts.confirm({*self.unheard}, readings, at)
        state.accounts.read_until = self.until
        state.accounts.drop_ended(state.unfinished)


@dataclass(frozen=True, slots=True)
class NoteIdleGpus(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    key: AttemptKey
    notice: IdleNotice | None
    """None when they are in use again."""

    def apply(self, state: ClusterState, at: float) -> None:
        if (found := _undisturbed(state, self.key)) is None:
            return
        (job, attempt), notice = found, self.notice
        before = attempt.idle
        # A warning that they will be taken back is news even after a mere report.
        if notice and (before is None or notice.rule not in (None, before.rule)):
            text = idle_sentence(job, self.key.rank, notice.reason)
            state.event_log.note(GPUS_IDLE, text, attempt.host, job.id, owner=job.owner.name)
        task = job.tasks[self.key.rank].with_attempt(replace(attempt, idle=notice))
        state.put_job(job.with_task(task))


@dataclass(frozen=True, slots=True)
class ReclaimGpus(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    key: AttemptKey
    reason: Reason

    def apply(self, state: ClusterState, at: float) -> None:
        if (found := _undisturbed(state, self.key)) is None:
            return
        (job, attempt), rule = found, state.policy.reclaim_idle_after
        if rule is None or attempt.idle is None or attempt.idle.rule != rule or attempt.fault:
            return
        text = idle_sentence(job, self.key.rank, self.reason)
        state.event_log.note("gpus_reclaimed", text, attempt.host, job.id, owner=job.owner.name)
        state.put_job(lifecycle.evict(job, self.key.rank, self.reason))


def idle_sentence(job: Job, rank: int, reason: Reason) -> str:
    name = f"{job.id} ({job.spec.name})" if job.spec.name else job.id
    what = f"Task {rank} of job" if job.has_several_tasks and not job.spec.gang else "Job"
    return f"{what} {name} of {job.owner.name}: {reason.message}"


def _undisturbed(state: ClusterState, key: AttemptKey) -> tuple[Job, Attempt] | None:
    job = state.jobs.get(key.job)
    attempt = job.attempt(key) if job else None
    if job is None or attempt is None or not attempt.live or attempt.abandoned or attempt.stop:
        return None
    return job, attempt
