"""A task that a host cannot start goes to another, and uses no retry.

A host that fails each start at once always has room, and would eat a whole sweep. No list of causes
would be complete, so a failure is taken for the host's doing unless it is plainly the job's.

- The job's other tasks keep off that host too, until the leader readmits it.
- The task fails when no host is left to try. What looks like a typing error is tried only a few
  times, unless the job is known to start somewhere.
- A sweep gets further chances, since one mishap on each host must not end all of it.
"""

import itertools
import math
from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.reports import JOBS_OWN_REFUSALS, TOO_LITTLE_DISK, AttemptReport, Ending, Phase
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.feasibility import never_fits
from nodeagent.state.fit import Need, Presence, Room

TRIES_FOR_A_SLIP = 3
WAITS_OF_A_SWEEP = 3
FAILURES_LOOKED_AT = 16
"""Of a large array's, the last."""
AWAITED_FOR = 600.0
"""A host that is silent or draining still counts as one to try, until it has been so this long."""
HELD_UP = ("path_hung", "host_error", "docker_down")
"""Reasons of a start that neither fails nor gets any further."""
LACKS_FILES = ("no_workdir", "no_environment", "command_not_found", "image_missing")
"""A sound host may well lack what one user has on another."""

_LIKELY_A_SLIP = (
    "command_not_found", "not_executable", "image_missing", "pull_denied", "bad_upload",
    "user_not_allowed", "volume_not_allowed",
)  # fmt: skip
_ONE_TASK_ONLY = ("gpu_lost", "no_room", "port_in_use", TOO_LITTLE_DISK)
"""The host may be able to start the job's next task."""
_MOVED_AT_LEVEL_1 = ("no_nvidia_runtime", "gpu_lost", "unknown_user", "agent_not_root")
PLAINLY_THE_HOSTS = frozenset({*_ONE_TASK_ONLY, *_MOVED_AT_LEVEL_1, "host_error", "docker_down"})
"""Reasons of a failed start that say nothing against a service's new version."""


@dataclass(frozen=True, slots=True)
class Readmit(Command):
    """Waiting tasks may try the hosts again that could not start them."""

    PERMISSION = LEADER_ONLY
    LEVEL = 2
    jobs: tuple[str, ...]

    def apply(self, state: ClusterState, at: float) -> None:
        def readmitted(task: Task) -> Task:
            is_kept_off = task.shunned and task.stage is Stage.WAITING
            return replace(task, shunned=()) if is_kept_off else task

        for job in filter(None, map(state.unfinished.get, self.jobs)):
            state.put_job(replace(job, tasks=job.tasks.with_open(readmitted)))


def hosts_fault(attempt: Attempt) -> Reason | None:
    """Why an attempt that is over never started, if another host might do better."""
    if attempt.stop is not None and attempt.stop.code in HELD_UP:
        return attempt.stop
    reason = attempt.report.reason
    if attempt.report.ending is not Ending.NOT_STARTED or reason is None:
        return None
    return None if reason.code in JOBS_OWN_REFUSALS else reason


def move_on(state: ClusterState, job: Job, report: AttemptReport) -> Job:
    """Call it before the report is recorded. A stop makes the attempt's end use no retry."""
    attempt = job.tasks[report.key.rank].current
    if attempt is None or attempt.key != report.key or attempt.stop is not None:
        return job
    reason = hosts_fault(replace(attempt, report=report))
    if reason is None or (state.level < 2 and reason.code not in _MOVED_AT_LEVEL_1):
        return job
    moved = without_host(state, job, attempt, reason)
    if moved is None and state.level >= 2:
        moved = _another_chance(job, attempt)
    return job if moved is None else lifecycle.evict(moved, report.key.rank, reason)


def without_host(state: ClusterState, job: Job, attempt: Attempt, reason: Reason) -> Job | None:
    """The job kept off the attempt's host, unless the task should try no other."""
    task = _shunning(job.tasks[attempt.key.rank], attempt.host)
    hosts = list(state.members())
    if state.level >= 2:
        is_slip = reason.code in _LIKELY_A_SLIP and not _may_start_elsewhere(job, task)
        tries = max(len(task.shunned), refusals_in_a_row(task.attempts[:-1]) + 1)
        if (is_slip and tries >= TRIES_FOR_A_SLIP) or _would_repeat_a_rank(job):
            return None
        since = math.inf if is_slip else state.event_log.now - AWAITED_FOR
        hosts = [host for host in hosts if _away_since(host) >= since]
    rooms = (Room.of(host, Presence(), ()) for host in hosts)
    if never_fits(Need.of(job.spec_of(task.version), task), rooms):
        return None
    if state.level < 2 or reason.code in _ONE_TASK_ONLY or job.spec.service:
        return job.with_task(task)
    return _all_shunning(job, task.rank, attempt.host)


def refusals_in_a_row(attempts: tuple[Attempt, ...]) -> int:
    return len(list(itertools.takewhile(hosts_fault, reversed(attempts))))


def _away_since(host: Host) -> float:
    return min(host.silent_since or math.inf, host.draining_since or math.inf)


def _would_repeat_a_rank(job: Job) -> bool:
    if not job.spec.gang or job.spec.service or job.spec.retries:
        return False
    return any(task.current and lifecycle.succeeded(task.current) for task in job.tasks)


def _all_shunning(job: Job, rank: int, host: str) -> Job:
    if job.tasks.large:
        # A host fails many starts together, and the first has seen to the tasks that wait.
        last = next(job.tasks.in_stage(Stage.WAITING, backwards=True), job.tasks[rank])
        if host in last.shunned and host in job.tasks[rank].shunned:
            return job
    tasks = job.tasks.with_open(lambda task: _shunning(task, host) if task.pinned is None else task)
    return replace(job, tasks=tasks)


def _shunning(task: Task, host: str) -> Task:
    return task if host in task.shunned else replace(task, shunned=(*task.shunned, host))


def _may_start_elsewhere(job: Job, task: Task) -> bool:
    untried = (attempt for attempt in job.live_attempts() if attempt.host not in task.shunned)
    return job.started_at is not None or (not job.spec.gang and any(untried))


def _another_chance(job: Job, attempt: Attempt) -> Job | None:
    """For a task of a sweep that has no host left to try."""
    task = _shunning(job.tasks[attempt.key.rank], attempt.host)
    if job.spec.array == 1 or task.losses >= lifecycle.MAX_LOSSES:
        return None
    again = replace(task, losses=task.losses + 1)
    if able := {each.host for each in job.live_attempts() if each.report.phase is Phase.RUNNING}:
        shunned = tuple(host for host in task.shunned if host not in able)
        return job.with_task(replace(again, shunned=shunned))
    failed = job.tasks.in_stage(Stage.FAILED, backwards=True)
    failed = itertools.islice(failed, FAILURES_LOOKED_AT if job.tasks.large else None)
    if any(each.attempts and hosts_fault(each.attempts[-1]) for each in failed):
        return None
    if job.started_at is not None and task.losses < WAITS_OF_A_SWEEP:
        # Until they are readmitted.
        return _all_shunning(job.with_task(again), task.rank, attempt.host)
    if task.losses == 0 and len(task.shunned) > 1:
        return job.with_task(replace(again, shunned=(attempt.host,)))
    return None
