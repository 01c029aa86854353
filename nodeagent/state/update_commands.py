"""The leader's word that a service's new copy has no room to start before the old one stops."""

from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.task import Stage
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
        fault = next(filter(None, map(failed_starts.hosts_fault, reversed(new.own_attempts))), None)
        if not successors.is_for_update(job, new):
            job = successors.call_off(job, new, state.hosts, at)
        elif fault is not None and new.shunned:
            # It may start nowhere, as with a wrong image, and the old copy would stop for nothing.
            job = services.halt(job, fault)
        else:
            job = successors.call_off(job, new, state.hosts, at)
            why = f"there was no room for one more copy, which {self.reason.message}"
            note = Reason(successors.STOPPED_FIRST, f"Task {new.replaces} stopped first: {why}.")
            job = services.restart(replace(job, update_note=note), new.replaces)
        put_rolled(state, job)
