"""The leader's word that a service's new copy has no room to start before the old one stops."""

from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey, Launch
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.task import Stage, Task
from nodeagent.state import failed_starts, services, successors
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.job_commands import put_rolled


@dataclass(frozen=True, slots=True)
class StopFirst(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    key: AttemptKey
    """Of the attempt that the successor would have had."""
    version: int
    reason: Reason
    """Why it cannot be placed."""

    def apply(self, state: ClusterState, at: float) -> None:
        job = state.placeable(self.key.job)
        new = job.tasks.get(self.key.rank) if job else None
        if job is None or new is None or new.replaces is None or new.suspended:
            return
        wanted = (Stage.WAITING, self.key.number, self.version)
        if (new.stage, new.next_number, new.version) != wanted:
            return
        if not successors.is_for_update(job, new):
            job = successors.call_off(job, new, state.hosts, at)
        elif fault := _doubt_about(job, new):
            # It may start nowhere, as with a wrong image, and the old copy would stop for nothing.
            job = services.halt(job, fault)
        else:
            job = successors.call_off(job, new, state.hosts, at)
            # Otherwise another new copy has yet to be ready, and this one's turn comes again.
            if services.lacks_only_room(job):
                why = f"there was no room for one more copy, which {self.reason.message}"
                told = f"Task {new.replaces} stopped first: {why.rstrip('.')}."
                job = replace(job, update_note=Reason(successors.STOPPED_FIRST, told))
                job = services.restart(job, new.replaces)
        put_rolled(state, job)


def _doubt_about(job: Job, new: Task) -> Reason | None:
    """Why a host could not start the successor, unless the old copy's host would do better."""
    assert new.replaces is not None
    old = job.tasks[new.replaces]
    before, after = (job.spec_of(task.version).launch for task in (old, new))
    excused = failed_starts.PLAINLY_THE_HOSTS
    if _files_of(before) == _files_of(after):
        excused = excused.union(failed_starts.LACKS_FILES)
    for attempt in reversed(new.own_attempts if new.shunned else []):
        is_elsewhere = old.current is None or attempt.node != old.current.node
        fault = failed_starts.hosts_fault(attempt)
        if fault is not None and not (is_elsewhere and fault.code in excused):
            return fault
    return None


def _files_of(launch: Launch) -> tuple[object, ...]:
    """What decides which files a host must have for it to start."""
    program = launch.command[0] if launch.command else ""
    is_uploaded = "/" in program and not program.startswith("/")
    found_by = (launch.workdir, launch.env.get("PATH"), launch.inherited)
    return launch.image, launch.entrypoint, program, found_by, is_uploaded and launch.upload
