"""How a job changes when something happens to one of its attempts. Jobs go in, jobs come out.

- A task waits again only once its attempt has ended, or has been abandoned.
  `cluster/losses.py` and `state/stuck.py` say when that is safe.
- A failure uses up a retry. A move does not, nor does a loss that is replaced, nor a failure on
  faulty hardware.
- A gang's first bad end stops its other tasks. When all are over, all start again or none does.
- An array has succeeded only if every task has. If none failed and some were cancelled, it ends
  as cancelled.
"""

from collections.abc import Sequence
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.idle_gpus import GPUS_IDLE
from nodeagent.model.jobs import Job
from nodeagent.model.reports import AttemptReport, Ending, Phase
from nodeagent.model.spec import IndexRange, JobSpec
from nodeagent.model.stalls import STALLED
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.model.task_table import Tasks
from nodeagent.state import culprit, kept_output
from nodeagent.wording import count

# A job that brings down every host it lands on must not work through the whole cluster.
MAX_LOSSES = 10
KEPT_ATTEMPTS = 5
STEADY_AFTER = 60.0
HOST_LOST = "host_lost"


def place(job: Job, attempt: Attempt, at: float) -> Job:
    task = job.tasks[attempt.key.rank]
    old, recent = task.attempts[: 1 - KEPT_ATTEMPTS], task.attempts[1 - KEPT_ATTEMPTS :]
    attempts = (*(kept for kept in old if kept.live), *recent, attempt)
    # An offer may have been on its way when the task was suspended.
    placed = replace(task, stage=Stage.PLACED, since=at, attempts=attempts, suspended=None)
    return job.with_task(placed)


def is_news(attempt: Attempt, report: AttemptReport) -> bool:
    """Reports only ever move an attempt forward."""
    if not attempt.live or report.phase is Phase.STARTING:
        return False
    return report.phase is not attempt.report.phase or (report.ready and not attempt.report.ready)


def observe(job: Job, report: AttemptReport, at: float) -> Job:
    known = job.attempt(report.key)
    if known is None or not is_news(known, report):
        return job
    ready = report.ready or known.report.ready
    if known.stuck:
        report = replace(known.report, phase=report.phase)
    if (report.gpus, report.ready) != (known.report.gpus, ready):
        report = replace(report, gpus=known.report.gpus, ready=ready)
    attempt = replace(known, report=report)
    task = job.tasks[report.key.rank].with_attempt(attempt)
    if job.started_at is None and report.started_at is not None:
        job = replace(job, started_at=report.started_at)
    job = job.with_task(task)
    return job if attempt.live or attempt.abandoned else attempt_over(job, task, at)


def void_late_stop(job: Job, report: AttemptReport) -> Job:
    """A task that succeeded before the order to move it reached its host must not run again."""
    attempt = job.attempt(report.key)
    done = report.ending is Ending.EXITED and report.exit_code == 0 and report.reason is None
    if not done or attempt is None or attempt.stop is None or attempt.abandoned:
        return job
    task = job.tasks[report.key.rank]
    if job.spec.gang or job.spec.service or job.cancelled or task.cancelled:
        return job
    return job.with_task(task.with_attempt(replace(attempt, stop=None)))


def lose(job: Job, attempt: Attempt, reason: Reason, at: float) -> Job:
    """Ends an attempt that is certainly gone, though its host will never say how."""
    report = replace(attempt.report, phase=Phase.ENDED, ending=Ending.LOST, reason=reason)
    return observe(job, replace(report, ended_at=at), at)


def stop_task(task: Task, reason: Reason) -> Task:
    attempt = task.current
    if attempt is None or attempt.stop is not None or not attempt.live:
        return task
    return task.with_attempt(replace(attempt, stop=reason))


def evict(job: Job, rank: int, reason: Reason) -> Job:
    task = job.tasks[rank]
    if task.current is None or not task.current.live:
        return job
    job = job.with_task(stop_task(task, reason))
    return _bring_gang_down(job, rank, reason) if job.spec.gang else job


def cancel(job: Job, reason: Reason, at: float) -> Job:
    if job.ended or job.cancelled is not None:
        return job
    tasks = job.tasks.with_open(lambda task: withdraw(task, reason, at))
    return replace(job, cancelled=reason, tasks=tasks, ended_at=None if tasks.any_open else at)


def cancel_tasks(job: Job, ranges: Sequence[IndexRange], reason: Reason, at: float) -> Job:
    """For an array, at level 2. The same job comes back if none of them was left to cancel."""

    def cancelled(task: Task) -> Task:
        return task if task.cancelled else replace(withdraw(task, reason, at), cancelled=reason)

    if job.ended or job.cancelled is not None:
        return job
    tasks = job.tasks.with_open(cancelled, among=ranges)
    return job if tasks is job.tasks else conclude(replace(job, tasks=tasks), at)


def withdraw(task: Task, reason: Reason, at: float) -> Task:
    if task.stage is Stage.WAITING:
        return replace(task, stage=Stage.CANCELLED, since=at)
    return stop_task(task, reason)


def retire(task: Task, reason: Reason, at: float) -> Task:
    """For a copy that its service no longer wants."""
    return replace(withdraw(task, reason, at), retired=True, replaces=None)


def drained(host: str) -> Reason:
    return Reason("drained", f"stopped because {host} is draining")


def acts_on_silence(job: Job, attempt: Attempt) -> bool:
    """Whether `give_up` would change anything."""
    if attempt.abandoned:
        return False
    if _may_replace(job, attempt):
        return True
    return job.spec.gang and attempt.stop is None


def _may_replace(job: Job, attempt: Attempt) -> bool:
    pinned = job.tasks[attempt.key.rank].pinned is not None
    return job.spec_of(attempt.version).replaces_lost and not pinned


def give_up(job: Job, attempt: Attempt, reason: Reason, at: float) -> Job:
    if not attempt.live or not acts_on_silence(job, attempt):
        return job
    abandoned = _may_replace(job, attempt)
    attempt = replace(attempt, stop=attempt.stop or reason, abandoned=abandoned)
    task = job.tasks[attempt.key.rank].with_attempt(attempt)
    job = job.with_task(task)
    return attempt_over(job, task, at) if abandoned else _bring_gang_down(job, task.rank, reason)


def succeeded(attempt: Attempt) -> bool:
    report = attempt.report
    return report.ending is Ending.EXITED and report.exit_code == 0 and attempt.stop is None


def has_retries_left(job: Job, task: Task) -> bool:
    return job.spec.service or task.failures < job.spec.retries


def may_lose_more(spec: JobSpec, task: Task) -> bool:
    return task.losses < max(MAX_LOSSES, spec.retries)


def is_spared_a_retry(spec: JobSpec, task: Task) -> bool:
    """Whether it starts again for nothing after a fault of its hardware."""
    return spec.service or (task.failures < spec.retries and may_lose_more(spec, task))


def has_failed(attempt: Attempt) -> bool:
    """It is over, and was neither lost nor stopped for something else's sake."""
    if (attempt.live and not attempt.stuck) or attempt.report.ending is Ending.LOST:
        return False
    return attempt.stop.code == STALLED if attempt.stop else not succeeded(attempt)


def _fell_to_a_fault(attempt: Attempt) -> bool:
    return attempt.fault is not None and (attempt.stop == attempt.fault or has_failed(attempt))


def attempt_over(job: Job, task: Task, at: float) -> Job:
    if job.spec.gang:
        return conclude(_gang_attempt_over(job, task, at), at)
    is_cancelled = job.cancelled is not None or task.cancelled is not None
    if is_cancelled or task.retired or (job.adopted and task.attempts[-1].stop):
        task = replace(task, stage=Stage.CANCELLED, since=at)
    else:
        task = _verdict(job.spec, task, at)
    return conclude(job.with_task(kept_output.trimmed(job, task)), at)


def _verdict(spec: JobSpec, task: Task, at: float) -> Task:
    """What becomes of a task whose last attempt is over."""
    attempt = task.attempts[-1]
    if _fell_to_a_fault(attempt) and is_spared_a_retry(spec, task):
        return replace(task, stage=Stage.WAITING, since=at, streak=0, losses=task.losses + 1)
    if attempt.stop is not None and attempt.stop.code == GPUS_IDLE:
        return replace(task, stage=Stage.FAILED, since=at)
    if attempt.stop is not None and attempt.stop.code not in (HOST_LOST, STALLED):
        return replace(task, stage=Stage.WAITING, since=at, streak=0)
    given_up = attempt.stop is not None and attempt.stop.code == HOST_LOST
    lost = given_up or attempt.report.ending is Ending.LOST
    steady = at - attempt.placed_at >= STEADY_AFTER
    if attempt.abandoned:
        streak = 0
    elif steady:
        streak = 1
    else:
        streak = task.streak + 1
    task = replace(task, stage=Stage.WAITING, since=at, shunned=(), streak=streak)
    if lost and spec.replaces_lost:
        again = may_lose_more(spec, task)
        task = replace(task, losses=task.losses + 1)
    elif succeeded(attempt) and not spec.service:
        return replace(task, stage=Stage.SUCCEEDED)
    else:
        task = replace(task, failures=task.failures + 1)
        again = task.failures <= spec.retries
    return task if again or spec.service else replace(task, stage=Stage.FAILED)


def _bring_gang_down(job: Job, rank: int, cause: Reason) -> Job:
    if job.culprit is not None:
        return job
    reason = Reason("gang_stopped", f"stopped with the rest of its gang: {cause.message}")
    tasks = job.tasks.with_open(lambda task: stop_task(task, reason))
    return replace(job, culprit=rank, tasks=tasks)


def _gang_attempt_over(job: Job, task: Task, at: float) -> Job:
    """A gang's tasks all stay placed until the last of them is over."""
    if job.spec.service or not succeeded(task.attempts[-1]):
        job = _bring_gang_down(job, task.rank, how_it_ended(task.attempts[-1]))
    if any(not attempt.abandoned for attempt in job.live_attempts()):
        return job
    if job.cancelled is not None:
        model = replace(task, stage=Stage.CANCELLED, since=at)
    else:
        job = culprit.settle(job, how_it_ended, may_lose_more(job.spec, task))
        model = _verdict(job.spec, job.tasks[job.culprit or 0], at)
    tasks = Tasks(
        replace(model, rank=each.rank, attempts=each.attempts, past=each.past) for each in job.tasks
    )
    return replace(job, tasks=tasks, culprit=None if model.open else job.culprit)


def conclude(job: Job, at: float) -> Job:
    endless = job.spec.service and job.cancelled is None
    if job.ended or endless or job.tasks.any_open:
        return job
    return replace(job, ended_at=at, cancelled=job.cancelled or _cancelled_in_part(job))


def _cancelled_in_part(job: Job) -> Reason | None:
    first = next(job.tasks.in_stage(Stage.CANCELLED), None)
    if first is None or first.cancelled is None or job.tasks.count(Stage.FAILED):
        return None
    some, tasks = job.tasks.count(Stage.CANCELLED), len(job.tasks)
    if some == tasks:
        return first.cancelled
    message = f"{some} of its {count(tasks, 'task')} {first.cancelled.message}"
    return Reason(first.cancelled.code, f"{message}; the rest succeeded")


def erase(job: Job) -> Job:
    return replace(job, tasks=job.tasks.without_output(), erased=True)


def how_it_ended(attempt: Attempt) -> Reason:
    report = attempt.report
    if attempt.stop is not None:
        return attempt.stop
    end = report.reason or Reason(
        "exited", f"exited with code {report.exit_code} on {attempt.host}"
    )
    if attempt.fault is not None and has_failed(attempt):
        message = f"{end.message.rstrip('.')}, after a fault: {attempt.fault.message}"
        return Reason(attempt.fault.code, message)
    return end


def back_off(job: Job, task: Task) -> float:
    """Seconds before a waiting task may be placed: 1, 2, 4 and so on up to a minute.

    A job's first retry does not wait, since its GPUs stand idle meanwhile.
    """
    if task.streak < (1 if job.spec.service else 2):
        return 0.0
    return min(2.0 ** min(task.streak - 1, 6), 60.0)
