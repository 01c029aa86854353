"""Which task of a gang failed first, which need not be the first whose end was heard of.

A follower often ends first, while the culprit's Python or torchrun is still on its way out. So when
all are over, each task's end is weighed as `_Claim` lists. Of equal claims the earliest wins.

- A gang that was stopped on purpose keeps that cause.
- Times are compared across hosts only if no clock among them is known to be off.
- Afterwards the culprit is the only task that neither succeeded nor has the stop `gang_stopped`.
"""

import enum
import signal
from collections.abc import Callable
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.reports import FATAL_GPU_FAULTS, JOBS_OWN_REFUSALS, Ending, ErrorOrigin
from nodeagent.model.stalls import STALLED
from nodeagent.model.task import Attempt
from nodeagent.model.task_table import Tasks

GANG_STOPPED, HOST_LOST = "gang_stopped", "host_lost"
_STOPPED, _EXITED, _SHUTDOWN = "stopped", "exited", "host_shutdown"
_SIGNALS = {each.value: each.name for each in signal.Signals}


class _Claim(enum.IntEnum):
    """To have been the cause, the strongest first."""

    BROKEN = enum.auto()
    """Its GPU has failed, or its host fell silent before any other failure."""
    ERROR = enum.auto()
    """Its log shows an error of its own."""
    AILING = enum.auto()
    """It was lost, could not start, or had some fault of its hardware. An earlier EXIT beats it."""
    EXIT = enum.auto()
    """It failed, and said nothing of another rank. An earlier one beats an ERROR."""
    SUSPECT = enum.auto()
    """It had yet to end, but had logged an error, had stalled, or was all that the others lost."""
    CUT_OFF = enum.auto()
    """A plain connection failed it. Against an error or an exit, the time decides."""
    FOLLOWER = enum.auto()
    NONE = enum.auto()


def settle(job: Job, how_it_ended: Callable[[Attempt], Reason], may_lose_more: bool) -> Job:
    """For a gang whose attempts are all over. Its fate follows the last attempt of `culprit`."""
    attempts = [task.attempts[-1] for task in job.tasks]
    if job.culprit is None or any(attempt.level < 2 for attempt in attempts):
        return job
    heard = attempts[job.culprit]
    if heard.stop is not None and heard.stop.code == STALLED:
        faulty = (each for each in attempts if each.fault and not heard.fault)
        found = next(faulty, heard)
        blamed = replace(found, stop=heard.stop)
    elif heard.stop is not None or heard.report.ending in (Ending.LOST, Ending.NOT_STARTED):
        return job
    else:
        found = _first_to_fail(attempts, heard)
        may_repeat = job.spec.service or job.spec.retries or not any(map(_has_succeeded, attempts))
        blamed = _as_culprit(found, heard, may_lose_more and bool(may_repeat))
    cause, tasks = how_it_ended(blamed), []
    for task, attempt in zip(job.tasks, attempts, strict=True):
        if attempt is found:
            # A start that fails only after the others each time must not be tried for ever.
            moves = blamed.stop is not None and _could_not_start(blamed)
            task = replace(task.with_attempt(blamed), losses=task.losses + moves)
        elif attempt.stop is not None or attempt is heard:
            task = task.with_attempt(replace(attempt, stop=_following(attempt, found, cause)))
        tasks.append(task)
    return replace(job, tasks=Tasks(tasks), culprit=found.key.rank)


def was_cut_short(attempt: Attempt) -> bool:
    """Whether it is a culprit whose exit code comes from our stop, and says nothing."""
    reason = attempt.report.reason
    return attempt.report.ending is Ending.KILLED and reason is not None and reason.code == _EXITED


def failed_by_itself(attempt: Attempt) -> bool:
    return _is_failure(attempt) and not was_cut_short(attempt)


def _first_to_fail(attempts: list[Attempt], heard: Attempt) -> Attempt:
    failures = [each for each in attempts if _is_failure(each) or each is heard]
    first_at = min(map(_failed_at, failures))
    claims = {each.key: _claim(each, each is heard, first_at) for each in attempts}
    exits = [each for each in attempts if claims[each.key] is _Claim.EXIT]
    for each in attempts:
        if claims[each.key] is _Claim.AILING and any(_came_after(each, it, heard) for it in exits):
            claims[each.key] = _Claim.SUSPECT
    best = min(claims.values())
    if best is _Claim.FOLLOWER and (missed := _missed_by_the_others(attempts)):
        return missed
    level = {best, _Claim.EXIT} if best is _Claim.ERROR else {best}
    have_errors = all(_origin(each) for each in attempts if claims[each.key] is best)
    if _Claim.EXIT in level or (best is _Claim.SUSPECT and have_errors):
        level.add(_Claim.CUT_OFF)
    rivals = [each for each in attempts if claims[each.key] in level]
    if any(each.clock_ahead for each in rivals):
        rivals = [each for each in rivals if claims[each.key] is best]
        if heard in rivals:
            return heard
    return min(rivals, key=lambda each: (_failed_at(each), each is not heard))


def _came_after(trouble: Attempt, failure: Attempt, heard: Attempt) -> bool:
    reason = trouble.report.reason
    if _is_lost(trouble) and (reason is None or reason.code != _SHUTDOWN):
        return False  # Any other loss is dated when it is found, which may be much later.
    if trouble.clock_ahead or failure.clock_ahead:
        return failure is heard or _was_stopped(trouble)
    return _was_stopped(trouble) or _failed_at(trouble) >= _failed_at(failure)


def _claim(attempt: Attempt, was_heard: bool, first_at: float) -> _Claim:
    origin, fault = _origin(attempt), attempt.fault
    if _is_lost(attempt):
        if attempt.silent_since is None or not attempt.lost_in_silence:
            return _Claim.AILING
        return _Claim.BROKEN if attempt.silent_since <= first_at else _Claim.SUSPECT
    if _has_succeeded(attempt) and not was_heard:
        return _Claim.NONE
    if fault is not None and fault.code in FATAL_GPU_FAULTS:
        return _Claim.BROKEN
    if origin is ErrorOrigin.OWN or (origin is ErrorOrigin.LOGGED and _is_failure(attempt)):
        return _Claim.ERROR
    if fault is not None or _could_not_start(attempt):
        return _Claim.AILING
    if origin is ErrorOrigin.CONNECTION:
        return _Claim.CUT_OFF
    if origin is not None and origin.is_peer:
        # A worker that is killed says nothing, and its siblings take it for a peer that has gone.
        may_be_first = _is_failure(attempt) or was_heard or origin is ErrorOrigin.PEER_GONE
        return _Claim.FOLLOWER if may_be_first else _Claim.NONE
    if _is_failure(attempt) or was_heard:
        return _Claim.EXIT
    return _Claim.SUSPECT if origin or attempt.stall else _Claim.NONE


def _missed_by_the_others(attempts: list[Attempt]) -> Attempt | None:
    """If every other task says that a peer has gone, and the one that is left says nothing."""
    others = [each for each in attempts if _origin(each) is not ErrorOrigin.PEER_GONE]
    if len(others) == 1 and _origin(others[0]) is None and _was_stopped(others[0]):
        return others[0] if others[0].report.started_at is not None else None
    return None


def _origin(attempt: Attempt) -> ErrorOrigin | None:
    return attempt.report.error.origin if attempt.report.error else None


def _is_lost(attempt: Attempt) -> bool:
    return attempt.given_up or attempt.report.ending is Ending.LOST


def _was_stopped(attempt: Attempt) -> bool:
    """Its host had the order before it had ended."""
    return attempt.report.reason is not None and attempt.report.reason.code == _STOPPED


def _could_not_start(attempt: Attempt) -> bool:
    return attempt.report.ending is Ending.NOT_STARTED and not _was_stopped(attempt)


def _has_succeeded(attempt: Attempt) -> bool:
    report = attempt.report
    return report.ending is Ending.EXITED and report.exit_code == 0 and not _was_stopped(attempt)


def _is_failure(attempt: Attempt) -> bool:
    ran = attempt.report.ending in (Ending.EXITED, Ending.KILLED)
    return ran and not _was_stopped(attempt) and not _has_succeeded(attempt)


def _failed_at(attempt: Attempt) -> float:
    report = attempt.report
    moment = report.error.at if report.error else report.ended_at
    return float("inf") if moment is None else moment - attempt.clock_ahead


def _as_culprit(attempt: Attempt, heard: Attempt, may_move: bool) -> Attempt:
    report, host = attempt.report, attempt.host
    if attempt.given_up:
        return replace(attempt, stop=Reason(HOST_LOST, f"{host} fell silent, and was given up"))
    if report.ending is Ending.LOST:
        return replace(attempt, stop=None)
    if _could_not_start(attempt):
        is_jobs_own = report.reason is None or report.reason.code in JOBS_OWN_REFUSALS
        return replace(attempt, stop=report.reason if may_move and not is_jobs_own else None)
    if _was_stopped(attempt):
        reason = Reason(_EXITED, _before_it_was_stopped(attempt, heard))
        report = replace(report, ending=Ending.KILLED, reason=reason)
    elif report.reason is None and (which := _which_rank(attempt)):
        message = f"exited with code {report.exit_code} on {host}, where {which}"
        report = replace(report, reason=Reason(_EXITED, message))
    return replace(attempt, stop=None, report=report)


def _before_it_was_stopped(attempt: Attempt, heard: Attempt) -> str:
    origin, which = _origin(attempt), ""
    if origin is not None and not origin.is_peer:
        what = f"failed on {attempt.host}"
        which = f", where {words}" if (words := _which_rank(attempt)) else ""
    elif origin is ErrorOrigin.PEER_GONE and attempt.fault is None:
        what = f"was the first to lose a worker, on {attempt.host}"
    elif attempt.stall is not None:
        what = f"had stalled on {attempt.host} until task {heard.key.rank} gave up waiting"
    else:
        what = f"went quiet on {attempt.host}"
    return f"{what}{which}; it was stopped before it had exited"


def _which_rank(attempt: Attempt) -> str | None:
    error = attempt.report.error
    if error is None:
        return None
    who = "it" if error.rank is None else f"rank {error.rank}"
    if error.origin.is_peer:
        return f"{who} lost touch with a peer"
    if error.rank is None:
        return None
    if error.exit_code is not None and error.exit_code < 0:
        name = _SIGNALS.get(-error.exit_code, f"signal {-error.exit_code}")
        return f"{who} failed first, and died of {name}"
    if error.exit_code in (None, attempt.report.exit_code):
        return f"{who} failed first"
    return f"{who} failed first, with code {error.exit_code}"


def _following(attempt: Attempt, culprit: Attempt, cause: Reason) -> Reason:
    if _is_failure(attempt):
        return Reason(GANG_STOPPED, f"failed after task {culprit.key.rank}: {cause.message}")
    return Reason(GANG_STOPPED, f"stopped with the rest of its gang: {cause.message}")
