"""Letting a task go on without an attempt that its host cannot get rid of.

- The attempt counts as over, with the result that its host gave, whatever it reports later.
- It stays live, and so keeps its GPUs, until its host reports its end.
"""

from dataclasses import dataclass, replace

from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.stuck import TASK_STUCK, StuckAttempt
from nodeagent.model.task import Attempt
from nodeagent.state import lifecycle, services
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.job_commands import put_rolled
from nodeagent.wording import count


@dataclass(frozen=True, slots=True)
class LeaveStuck(Command):
    PERMISSION = LEADER_ONLY
    LEVEL = 2
    node: str
    stuck: StuckAttempt

    def apply(self, state: ClusterState, at: float) -> None:
        result = self.stuck.result
        known = state.live_on(self.node).get(result.key)
        if known is None or known.stuck:
            return
        job = lifecycle.void_late_stop(state.jobs[result.key.job], result)
        task = job.tasks[result.key.rank]
        report = replace(
            result, phase=known.report.phase, gpus=known.report.gpus, ready=known.report.ready
        )
        attempt = job.attempt(result.key) or known
        attempt = replace(attempt, report=report, abandoned=True, stuck=self.stuck.processes)
        task = task.with_attempt(attempt)
        job = job.with_task(task)
        state.event_log.note(TASK_STUCK, why_stuck(attempt), attempt.host, job.id)
        if not known.abandoned:
            job = lifecycle.attempt_over(job, task, at)
            job = services.note_failure(job, task.rank) if job.spec.service else job
        put_rolled(state, job)


def why_stuck(attempt: Attempt) -> str:
    gpus = len(attempt.report.gpus)
    held = f", and holds {count(gpus, 'GPU')}" if gpus else ""
    return (
        f"{attempt.host} cannot kill {attempt.stuck} of job {attempt.key.job}, which is stuck in "
        f"the kernel{held}. The job no longer waits for it. If it stays, reboot {attempt.host}."
    )
