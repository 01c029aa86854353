"""The commands that change when a job may start."""

from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.jobs import Hold, Job
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import LEADER_ONLY, Permission, owners
from nodeagent.state import dependencies, services
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.job_commands import put_rolled


@dataclass(frozen=True, slots=True)
class HoldJob(Command):
    """An admin's hold takes the place of the owner's."""

    PERMISSION = owners("hold it")
    LEVEL = 2
    job: str
    by: Owner

    def apply(self, state: ClusterState, at: float) -> Outcome:
        job = _open_job(state, self.job, self.PERMISSION, self.by)
        if controller := state.controller_of(job.id):
            raise Refusal(
                "cannot_hold",
                f"Job {job.id} is part of {controller.whole_of(job.id)}, which must be able to "
                "start it again at any time.",
            )
        if job.hold is not None and (job.hold.by.admin or not self.by.admin):
            return Outcome("unchanged", job.id)
        state.put_job(replace(job, hold=Hold(self.by, at)))
        return Outcome("done", job.id)


@dataclass(frozen=True, slots=True)
class ReleaseJob(Command):
    PERMISSION = owners("release it")
    LEVEL = 2
    job: str
    by: Owner

    def apply(self, state: ClusterState, at: float) -> Outcome:
        job = _open_job(state, self.job, self.PERMISSION, self.by)
        if job.hold is None:
            return Outcome("unchanged", job.id)
        if job.hold.by.admin and not self.by.admin:
            message = f"Job {job.id} is held by {job.hold.by.name}; only an admin can release it."
            raise Refusal("forbidden", message)
        put_rolled(state, services.evict_unlisted(replace(job, hold=None), state.hosts))
        return Outcome("done", job.id)


@dataclass(frozen=True, slots=True)
class SetPriority(Command):
    PERMISSION = owners("change its priority")
    LEVEL = 2
    job: str
    by: Owner
    priority: int

    def apply(self, state: ClusterState, at: float) -> Outcome:
        job = _open_job(state, self.job, self.PERMISSION, self.by)
        if self.by.admin:
            changed = replace(job, admins_priority=self.priority)
        elif job.admins_priority is None and not job.owner.admin:
            changed = replace(job, owners_priority=self.priority)
        else:
            message = f"An admin gave job {job.id} its priority, so only an admin can change it."
            raise Refusal("forbidden", message)
        state.put_job(changed)
        same = (changed.priority, changed.cluster_priority) == (job.priority, job.cluster_priority)
        return Outcome("unchanged" if same else "done", job.id)


@dataclass(frozen=True, slots=True)
class TellDependents(Command):
    """Lets go or cancels some more of the jobs that wait for one that has ended."""

    PERMISSION = LEADER_ONLY
    LEVEL = 2

    def apply(self, state: ClusterState, at: float) -> None:
        dependencies.tell(state, dependencies.TOLD_IN_AN_ENTRY, at)


def already_ended(job_id: str) -> Refusal:
    return Refusal("already_ended", f"Job {job_id} has already ended.")


def _open_job(state: ClusterState, job_id: str, permission: Permission, by: Owner) -> Job:
    job = state.jobs.get(job_id)
    if job is None:
        raise Refusal("no_such_job", f"There is no job {job_id}.")
    permission.require_on(job.id, job.owner.name, by)
    if job.ended:
        raise already_ended(job.id)
    if job.cancelled is not None:
        raise Refusal("already_ended", f"Job {job.id} was cancelled, and is stopping.")
    return job
