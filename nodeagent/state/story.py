"""A job's story: each attempt, why it ended, and the time that was lost before the next.

- A gang has one story, which its first task keeps. Any other task has its own.
- An attempt that makes room for a later one is kept in brief. The oldest of those live on in the
  totals alone.
- An attempt's work is over at its last sign of work: the start of its stall, the moment when its
  host fell silent, or else its end. The time from there to the next attempt's start is lost.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nodeagent.errors import Reason
from nodeagent.excerpt import LINE_CHARACTERS, tidy
from nodeagent.model.jobs import Job
from nodeagent.model.reports import FATAL_GPU_FAULTS, SHOWN_LINES, TAIL_BYTES, AttemptReport, Ending
from nodeagent.model.story import AttemptSummary, AttemptTotals, Past
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.culprit import GANG_STOPPED, HOST_LOST

SUMMARIES_OF_A_TASK = 50
SUMMARIES_OF_A_JOB = 1000
TOLD_OF_A_LARGE_ARRAY = 100
"""So many of its failed tasks, and as many of those that have yet to end."""
NAMED_HOSTS = 4
CLOCKS_AGREE_WITHIN = 0.05
_NOT_NEEDED = ("retired", "idle")
"""Stops after which a service has no use for the task, so that no time is lost."""

Round = Sequence[Attempt]
"""The attempts that began together: one, or a gang's."""


@dataclass(frozen=True, slots=True)
class TaskStory:
    rank: int | None
    """None for a gang."""
    attempts: tuple[AttemptSummary, ...]
    totals: AttemptTotals
    """Also of the attempts that are not listed."""
    retries_used: int = 0
    retries_left: int | None = None
    """None for a service, which always starts again."""


@dataclass(frozen=True, slots=True)
class LastLines:
    task: int
    attempt: int
    node: str
    lines: tuple[str, ...]
    rank: int | None = None
    """PyTorch's global rank."""


@dataclass(frozen=True, slots=True)
class Story:
    tasks: tuple[TaskStory, ...] = ()
    last_lines: LastLines | None = None


# What the ledger notes, from level 2 on.


def remember(job: Job, rank: int) -> Job:
    """Call it before the task is placed again, which drops its oldest attempt."""
    keeper = job.tasks[0 if job.spec.gang else rank]
    leaving = job.tasks[rank].attempts[: 1 - lifecycle.KEPT_ATTEMPTS]
    if not leaving or leaving[-1].key.number <= keeper.past.last_number:
        return job
    summaries = keeper.past.summaries + tuple(
        replace(each, end=each.end and Reason(each.end.code, each.end.message[:LINE_CHARACTERS]))
        for each in _summaries(job, keeper, keeper.since)
        if each.number <= leaving[-1].key.number
    )
    share = SUMMARIES_OF_A_JOB // (1 if job.spec.gang else len(job.tasks))
    kept = max(min(SUMMARIES_OF_A_TASK, share), 1)
    past = Past(summaries[-kept:], keeper.past.dropped.plus(*summaries[:-kept]))
    return job.with_task(replace(keeper, past=past))


def note_silence(state: ClusterState, node: str, since: float) -> None:
    for key, attempt in sorted(state.live_on(node).items()):
        if not attempt.abandoned:
            state.put_job(_with(state.jobs[key.job], replace(attempt, silent_since=since)))


def note_giving_up(state: ClusterState, attempt: Attempt, at: float) -> Attempt:
    """A head job is given up with its lease, which may be before its host counts as silent."""
    host = state.hosts.get(attempt.node)
    return replace(attempt, silent_since=(host and host.silent_since) or at)


def note_clock(job: Job, report: AttemptReport, at: float) -> Job:
    """An attempt starts after it is placed, and before the leader hears that it has."""
    attempt = job.attempt(report.key)
    if attempt is None or attempt.report.started_at is not None or report.started_at is None:
        return job
    ahead = report.started_at - min(max(report.started_at, attempt.placed_at), at)
    if abs(ahead) <= CLOCKS_AGREE_WITHIN or attempt.level < 2:
        return job
    return _with(job, replace(attempt, clock_ahead=ahead))


def _with(job: Job, attempt: Attempt) -> Job:
    return job.with_task(job.tasks[attempt.key.rank].with_attempt(attempt))


# Telling it.


def tell(job: Job, rank: int | None, private: bool, now: float) -> Story:
    """Of several tasks, and with no `rank`, only those that had trouble, and only the latest."""
    chosen = _chosen(job, rank)
    if job.spec.gang or (len(chosen) == 1 and (rank is not None or not job.tasks.large)):
        stories = [_task_story(job, job.tasks[0] if job.spec.gang else chosen[0], now)]
    else:
        troubled = (task for task in chosen if _had_trouble(task))
        stories = [_latest_only(_task_story(job, task, now)) for task in troubled]
    shown = _attempt_to_show(job, rank) if private else None
    return Story(tuple(it for it in stories if it.attempts), _last_lines(shown) if shown else None)


def _chosen(job: Job, rank: int | None) -> list[Task]:
    if rank is not None:
        return [task] if (task := job.tasks.get(rank)) else []
    if not job.tasks.large:
        return [task for task in job.tasks if not (job.spec.service and task.vacant)]
    failed = islice(job.tasks.in_stage(Stage.FAILED), TOLD_OF_A_LARGE_ARRAY)
    troubled = islice(filter(_had_trouble, job.tasks.unsettled()), TOLD_OF_A_LARGE_ARRAY)
    return sorted(
        {task.rank: task for task in (*failed, *troubled)}.values(), key=lambda it: it.rank
    )


def _had_trouble(task: Task) -> bool:
    if len(attempts := task.own_attempts) != 1:
        return bool(attempts)
    return task.stage in (Stage.WAITING, Stage.FAILED) or attempts[0].stall is not None


def _latest_only(story: TaskStory) -> TaskStory:
    setbacks = [each for each in story.attempts if each.end is not None]
    return replace(story, attempts=tuple(setbacks or story.attempts)[-1:])


def _task_story(job: Job, task: Task, now: float) -> TaskStory:
    summaries = (*task.past.summaries, *_summaries(job, task, now))
    dropped = task.past.dropped
    if task.first_number > 1 and summaries and summaries[0].number <= task.first_number:
        summaries = tuple(each for each in summaries if each.number >= task.first_number)
        dropped = AttemptTotals()
    rank, totals = None if job.spec.gang else task.rank, dropped.plus(*summaries)
    if job.spec.service:
        return TaskStory(rank, summaries, totals)
    used = min(task.failures, job.spec.retries)
    return TaskStory(rank, summaries, totals, used, job.spec.retries - used)


def _rounds(job: Job, task: Task) -> list[Round]:
    by_number: dict[int, list[Attempt]] = {}
    for each in job.tasks if job.spec.gang else [task]:
        for attempt in each.attempts:
            if attempt.key.number > task.past.last_number:
                by_number.setdefault(attempt.key.number, []).append(attempt)
    return [by_number[number] for number in sorted(by_number)]


def _summaries(job: Job, task: Task, now: float) -> list[AttemptSummary]:
    """Of the attempts whose full records are at hand."""
    if not (rounds := _rounds(job, task)):
        return []
    starts = [_start(each) for each in rounds]
    if task.stage is Stage.PLACED and any(_is_starting(attempt) for attempt in rounds[-1]):
        starts[-1] = max(starts[-1], now)
    # While a successor waits, the old copy serves.
    is_missed = task.stage is Stage.WAITING and task.replaces is None
    resumed: list[float | None] = [*starts[1:], now if is_missed else None]
    summaries = [
        _ended(job, attempts, start, until)
        for attempts, start, until in zip(rounds, starts, resumed, strict=True)
    ]
    if task.stage is Stage.PLACED:
        summaries[-1] = _lasting(rounds[-1], summaries[-1], now)
    return summaries


def _is_starting(attempt: Attempt) -> bool:
    return attempt.live and not attempt.abandoned and attempt.report.started_at is None


def _start(attempts: Round) -> float:
    """A gang starts with its last task."""
    return max(
        max((each.report.started_at or 0.0) - each.clock_ahead, each.placed_at) for each in attempts
    )


def _ended(job: Job, attempts: Round, start: float, resumed: float | None) -> AttemptSummary:
    cause = _cause(attempts)
    end = None if lifecycle.succeeded(cause) and not job.spec.service else _why(cause)
    ran = all(each.report.started_at is not None for each in attempts)
    last_work = _last_work(attempts, cause) if end else max(map(_end, attempts))
    last_work = max(min(last_work, resumed or math.inf), start) if ran else start
    is_wanted = resumed is not None and not (end and end.code in _NOT_NEEDED)
    hosts = list(dict.fromkeys(each.host for each in (cause, *attempts)))
    return AttemptSummary(
        number=cause.key.number,
        hosts=tuple(hosts[:NAMED_HOSTS]),
        started_at=start,
        host_count=len(hosts),
        ran=last_work - start,
        end=end,
        culprit=cause.key.rank if len(attempts) > 1 and end and end != job.cancelled else None,
        used_retry=resumed is not None and _uses_a_retry(job, attempts, cause),
        lost=max(resumed - last_work, 0.0) if resumed is not None and is_wanted else None,
    )


def _lasting(attempts: Round, summary: AttemptSummary, now: float) -> AttemptSummary:
    stalled_since = min((each.stall.since for each in attempts if each.stall), default=None)
    ran = max((stalled_since or now) - summary.started_at, 0.0)
    lost = stalled_since and max(now - stalled_since, 0.0)
    hosts = tuple(each.host for each in attempts[:NAMED_HOSTS])
    return replace(summary, hosts=hosts, ran=ran, end=None, culprit=None, lost=lost, over=False)


def _cause(attempts: Round) -> Attempt:
    def followed(attempt: Attempt) -> tuple[bool, bool]:
        was_stopped = attempt.stop is not None and attempt.stop.code == GANG_STOPPED
        return was_stopped, lifecycle.succeeded(attempt)

    return min(attempts, key=followed)


def _why(attempt: Attempt) -> Reason:
    end, fault = lifecycle.how_it_ended(attempt), attempt.fault
    if fault is None or fault.message in end.message:
        return end
    return Reason(end.code, f"{end.message.rstrip('.')}, after a fault: {fault.message}")


def _end(attempt: Attempt) -> float:
    ended_at = attempt.report.ended_at
    return attempt.placed_at if ended_at is None else ended_at - attempt.clock_ahead


def _last_work(attempts: Round, cause: Attempt) -> float:
    signs = [each.stall.since for each in attempts if each.stall]
    if cause.silent_since is not None and cause.lost_in_silence:
        return min([cause.silent_since, *signs])
    if len(attempts) > 1 and cause.report.error and lifecycle.has_failed(cause):
        signs.append(cause.report.error.at - cause.clock_ahead)
    return min([_end(cause), *signs])


def _uses_a_retry(job: Job, attempts: Round, cause: Attempt) -> bool:
    if job.spec.service:
        return False
    if _was_lost(cause):
        return not job.spec.replaces_lost
    # A fault that is reported after the crash gives the retry back, whichever task it lay under.
    refunded = any(each.fault and each.fault.code in FATAL_GPU_FAULTS for each in attempts)
    return lifecycle.has_failed(cause) and cause.fault is None and not refunded


def _was_lost(attempt: Attempt) -> bool:
    if attempt.stop is not None:
        return attempt.stop.code == HOST_LOST
    return attempt.report.ending is Ending.LOST


def _attempt_to_show(job: Job, rank: int | None) -> Attempt | None:
    """The last that went wrong, and in an array that of the first task to have failed for good."""
    chosen = _chosen(job, rank)
    if job.spec.gang:
        rounds = _rounds(job, job.tasks[0])
        over = rounds[:-1] if job.tasks[0].stage is Stage.PLACED else rounds
        failure = next((it for it in map(_cause, reversed(over)) if _went_wrong(it)), None)
        if failure is None or rank is None:
            return failure
        return job.attempt(replace(failure.key, rank=rank))
    tasks = [task for task in chosen if task.stage is Stage.FAILED][:1] or chosen
    failures = (each for task in tasks for each in task.own_attempts if _went_wrong(each))
    return max(failures, key=lambda each: each.placed_at, default=None)


def _went_wrong(attempt: Attempt) -> bool:
    fell_to_a_fault = attempt.fault is not None and attempt.stop == attempt.fault
    return lifecycle.has_failed(attempt) or _was_lost(attempt) or fell_to_a_fault


def _before_torchrun_was_stopped(lines: list[bytes]) -> list[bytes]:
    """It answers a stop with a long traceback of its own, which may fill the whole tail."""
    for number, line in enumerate(lines):
        if b" death signal, shutting down" in line:
            return lines[:number]
    is_all_its_own = any(b"torch.distributed.elastic.multiprocessing" in line for line in lines)
    return [] if is_all_its_own else lines


def _last_lines(attempt: Attempt) -> LastLines | None:
    report, error = attempt.report, attempt.report.error
    if error is not None and error.lines:
        lines = error.lines.split(b"\n")
    else:
        lines = report.tail[-TAIL_BYTES:].split(b"\n")
        if report.log_size > min(len(report.tail), TAIL_BYTES) and any(lines[1:]):
            del lines[0]
        lines = _before_torchrun_was_stopped(lines) if attempt.stop else lines
    texts = [text[:LINE_CHARACTERS] for text in map(tidy, lines) if text][-SHOWN_LINES:]
    if not texts:
        return None
    key, rank = attempt.key, error.rank if error else None
    return LastLines(key.rank, key.number, attempt.host, tuple(texts), rank)
