"""Each owner's GPU time, which every replica adds up alike from level 2 on.

- An attempt is charged from its placing until it has ended or is abandoned. An end that is heard
  of late is charged only until the time that its host gives.
- An attempt that a lost host, a hardware fault or a stall has ended is lost as a whole, and with it
  the rest of its gang. A service has served until its host fell silent, and loses only the rest.
- The accounts' clock is the leaders' wall clock, but for one thing: when that is set back, this one
  goes on from where it was. So no time is charged twice, and none is erased.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nodeagent.model.jobs import Attempt, Job, Task
from nodeagent.model.reports import Ending
from nodeagent.model.stalls import STALLED
from nodeagent.state.culprit import GANG_STOPPED
from nodeagent.state.gpu_time import MINUTE, SECOND, FrozenGpuTime, GpuTime, Stretch
from nodeagent.state.lifecycle import HOST_LOST, has_failed

LATE_AFTER = 2.0
_SET_RIGHT_AFTER = 5 * MINUTE
"""While GPUs are held there is an entry each minute, so a longer gap may be a clock set right."""


@dataclass(frozen=True, slots=True)
class FrozenAccounts:
    began_at: float | None = None
    at: int = 0
    ahead: int = 0
    read_until: float = 0.0
    owners: dict[str, FrozenGpuTime] = field(default_factory=dict)


class Accounts:
    def __init__(self, frozen: FrozenAccounts) -> None:
        self.began_at = frozen.began_at
        """None below level 2."""
        self.at, self._ahead = frozen.at, frozen.ahead
        """Their own clock at the last change, and by how much that is ahead of the wall clock."""
        self.read_until = frozen.read_until
        """The GPUs' readings are counted up to this time."""
        self.owners = {name: GpuTime(each) for name, each in frozen.owners.items()}

    def freeze(self) -> FrozenAccounts:
        owners = {name: each.freeze() for name, each in self.owners.items()}
        return FrozenAccounts(self.began_at, self.at, self._ahead, self.read_until, owners)

    def begin(self, holders: Iterable[tuple[str, int]], now: float) -> None:
        self.began_at = self.read_until = now
        self.advance(now)
        for owner, gpus in sorted(holders):
            self.of(owner).gpus = gpus

    def clock(self, now: float) -> int:
        """Their own time, for a present that the wall clock gives."""
        own = milliseconds(now) + self._ahead
        if own - self.at > _SET_RIGHT_AFTER:
            own -= self._ahead
        return max(own, self.at)

    def advance(self, now: float) -> None:
        self.at = self.clock(now)
        self._ahead = self.at - milliseconds(now)

    def of(self, owner: str) -> GpuTime:
        """Brought up to the last `advance`."""
        if owner not in self.owners:
            self.owners[owner] = GpuTime(FrozenGpuTime(self.at))
        self.owners[owner].advance(self.at)
        return self.owners[owner]

    def add(self, owner: str, stretches: Iterable[Stretch]) -> None:
        """Their times are the wall clock's."""
        self.of(owner).add(shifted(stretches, self._ahead))

    def hold(self, owner: str, more_gpus: int, now: float) -> None:
        if self.began_at is not None:
            self.advance(now)
            self.of(owner).gpus += more_gpus

    def task_changed(self, job: Job, before: Task, after: Task, now: float) -> None:
        if self.began_at is None or not any(each.report.gpus for each in before.attempts):
            return
        if corrections := [*_releases(job, before, after, now), *_verdict(job, before, after, now)]:
            self.advance(now)
            self.add(job.owner.name, corrections)


def milliseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def shifted(stretches: Iterable[Stretch], by: int) -> Iterator[Stretch]:
    return (Stretch(start + by, end + by, *rates) for start, end, *rates in stretches)


def holds_gpus(attempt: Attempt) -> bool:
    return attempt.live and not attempt.abandoned and bool(attempt.report.gpus)


def end_of(attempt: Attempt, now: float) -> float:
    """By the leader's clock, for one that holds its GPUs no more."""
    ended_at = attempt.report.ended_at
    # Of an attempt that was placed at level 1 it is not known how far its host's clock is off.
    if ended_at is None or attempt.given_up or attempt.level < 2:
        return now
    return min(max(ended_at - attempt.clock_ahead, attempt.placed_at), now)


def _releases(job: Job, before: Task, after: Task, now: float) -> Iterator[Stretch]:
    """For each attempt that has just stopped holding its GPUs."""
    held = {each.key for each in before.attempts if holds_gpus(each)}
    for attempt in after.attempts:
        if attempt.key not in held or holds_gpus(attempt):
            continue
        if (end := end_of(attempt, now)) < now - LATE_AFTER:
            yield Stretch(milliseconds(end), milliseconds(now), held=-len(attempt.report.gpus))
        if attempt.given_up or (_fell(attempt) and not job.spec.gang):
            yield _loss(job, attempt, attempt, now)


def _verdict(job: Job, before: Task, after: Task, now: float) -> Iterator[Stretch]:
    """The losses that are known only later: a gang's, and those to a fault that is told late."""
    over = after.attempts[:-1] if after.current else after.attempts
    is_refunded = after.failures < before.failures and after.losses > before.losses
    is_gang_over = job.spec.gang and before.current is not None and after.current is None
    if not over or not (is_refunded or is_gang_over) or (job.spec.gang and after.rank):
        return
    tasks, number = job.tasks if job.spec.gang else [after], over[-1].key.number
    attempts = [each for task in tasks for each in task.attempts if each.key.number == number]
    if is_refunded:
        was_counted = any(it.given_up or (it.stop and it.stop.code == STALLED) for it in attempts)
        cause = None if was_counted else over[-1]
    else:
        cause = next(filter(_fell, attempts), None)
    if cause is not None:
        yield from (_loss(job, each, cause, now) for each in attempts if not each.given_up)


def _fell(attempt: Attempt) -> bool:
    """Whether a lost host, a hardware fault or a stall has ended it."""
    stop = attempt.stop
    if stop is not None and stop.code == GANG_STOPPED:
        return False
    if attempt.given_up or attempt.report.ending is Ending.LOST:
        return True
    if stop is not None:
        return stop.code in (HOST_LOST, STALLED) or stop == attempt.fault
    return attempt.fault is not None and has_failed(attempt)


def _loss(job: Job, attempt: Attempt, cause: Attempt, now: float) -> Stretch:
    start, end = attempt.placed_at, end_of(attempt, now)
    if job.spec.service:
        start = max(start, (cause.lost_in_silence and cause.silent_since) or end)
    return Stretch(milliseconds(start), milliseconds(end), lost=len(attempt.report.gpus))
