"""Each owner's GPU time, which every replica adds up alike from level 2 on.

- An attempt is charged from its placing for as long as it is known to run. The charge is suspended
  when its host falls silent, or the cluster was long without a leader. It is made up if the
  attempt turns out to have run on, and not if it is lost or given up meanwhile.
- An end is dated by its host's clock, unless the attempt was heard to run after that.
- An attempt that a lost host, a hardware fault or a stall has ended is lost as a whole, and with it
  the rest of its gang. A service has served until then, and loses nothing.
- The accounts' clock follows the leaders' wall clock, but not when that is set back or jumps ahead.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Ending
from nodeagent.model.stalls import STALLED
from nodeagent.model.task import Attempt, Task
from nodeagent.state.gpu_time import MINUTE, SECOND, FrozenGpuTime, GpuTime, Stretch
from nodeagent.state.lifecycle import HOST_LOST, has_failed, succeeded
from nodeagent.state.recent_use import RecentUse

LATE_AFTER = 3 * SECOND
"""A host's word may be this old when the leader writes it down."""
LONGEST_GAP = 5 * MINUTE
"""While anything is charged there is an entry each minute. A longer gap is an outage if it has an
election in it, and otherwise a jump of the clock."""
_BLAMED_WITHIN = 2 * MINUTE
"""An ended charge is kept for so long, since a fault may be told after the end that it caused."""


@dataclass(frozen=True, slots=True)
class Charge:
    """For one attempt. Its times are the accounts' own."""

    key: AttemptKey
    owner: str
    gpus: int
    preemptible: bool
    start: int
    heard: int
    """When the attempt was last known to run, or else when its end was heard of."""
    end: int | None = None
    """Set while it is suspended, and once it has ended."""


@dataclass(frozen=True, slots=True)
class FrozenAccounts:
    began_at: float | None = None
    at: int = 0
    ahead: int = 0
    read_until: float = 0.0
    owners: dict[str, FrozenGpuTime] = field(default_factory=dict)
    recent_use: dict[str, RecentUse] = field(default_factory=dict)
    charges: tuple[Charge, ...] = ()
    ended: tuple[Charge, ...] = ()
    had_election: bool = False
    read_at: int = 0


class Accounts:
    def __init__(self, frozen: FrozenAccounts) -> None:
        self.began_at = frozen.began_at
        """None below level 2."""
        self.at, self._ahead = frozen.at, frozen.ahead
        """Their own clock at the last change, and by how much that is ahead of the wall clock."""
        self.read_until, self.read_at = frozen.read_until, frozen.read_at
        """The GPUs' readings are counted up to this time, on the wall clock and on their own."""
        self.owners = {name: GpuTime(each) for name, each in frozen.owners.items()}
        self.recent_use = dict(frozen.recent_use)
        self.charges = {each.key: each for each in frozen.charges}
        self._ended = {each.key: each for each in frozen.ended}
        """Those that may yet turn out to be lost."""
        self._had_election = frozen.had_election

    def freeze(self) -> FrozenAccounts:
        owners = {name: each.freeze() for name, each in self.owners.items()}
        return FrozenAccounts(
            self.began_at, self.at, self._ahead, self.read_until, owners, dict(self.recent_use),
            _in_order(self.charges), _in_order(self._ended), self._had_election, self.read_at,
        )  # fmt: skip

    def begin(self, now: float) -> None:
        self.began_at = self.read_until = now
        self._advance(now)

    # The clock.

    def note_election(self) -> None:
        self._had_election = self.began_at is not None

    def clock(self, now: float) -> int:
        """Their own time, for a present that the wall clock gives."""
        own = milliseconds(now) + self._ahead
        if self._is_gap(own):
            # The last leader's clock may have been behind, and the new one's be right.
            own = own - max(self._ahead, 0) if self._had_election else self.at
        return max(own, self.at)

    def _is_gap(self, until: int) -> bool:
        return until - self.at > LONGEST_GAP and any(each.gpus for each in self.owners.values())

    def _advance(self, now: float) -> None:
        at = self.clock(now)
        if self._is_gap(at):
            self._suspend(self.charges, self.at)
        self.at, self._ahead, self._had_election = at, at - milliseconds(now), False

    def as_of(self, now: int) -> Iterator[tuple[str, GpuTime]]:
        """Copies, for a time that `clock` gave."""
        until = self.at if self._is_gap(now) else now
        return ((owner, time.as_of(until)) for owner, time in sorted(self.owners.items()))

    # What the ledger learns.

    def follow(self, job: Job, task: Task, now: float) -> None:
        for attempt in task.attempts:
            if holds_gpus(attempt):
                self._open(job, attempt, now)
            elif attempt.key in self.charges:
                self._close(job, attempt, now)

    def suspend(self, keys: Iterable[AttemptKey], since: float, now: float) -> None:
        if charged := [key for key in keys if key in self.charges]:
            self._advance(now)
            self._suspend(charged, min(milliseconds(since) + self._ahead, self.at))

    def confirm(
        self, unheard: Collection[AttemptKey], readings: Mapping[str, Iterable[Stretch]], now: float
    ) -> None:
        """The leader hears that all other attempts run."""
        self._advance(now)
        self.read_at = self.at
        made_up: defaultdict[str, list[Stretch]] = defaultdict(list)
        for key, charge in sorted(self.charges.items()):
            if key not in unheard:
                self.charges[key] = replace(charge, heard=self.at, end=None)
                if charge.end is not None:
                    self._hold(charge, +1)
                    made_up[charge.owner].append(Stretch(charge.end, self.at, charge.gpus))
        holders = (owner for owner, time in self.owners.items() if time.gpus)
        for owner in sorted({*holders, *readings}):
            self._of(owner).add([*made_up[owner], *readings.get(owner, ())])

    def judge(self, job: Job, before: Task, after: Task) -> None:
        """Marks what is lost, once a task or its gang is over, or a fault is told late."""
        is_over = before.current is not None and after.current is None
        is_refunded = after.failures < before.failures and after.losses > before.losses
        over = after.attempts[:-1] if after.current else after.attempts
        if not over or not (is_over or is_refunded) or (job.spec.gang and after.rank):
            return
        tasks, number = job.tasks if job.spec.gang else [after], over[-1].key.number
        attempts = [each for task in tasks for each in task.attempts if each.key.number == number]
        is_lost = is_refunded or any(map(_fell, attempts))
        if is_lost or not after.open:
            ended = [self._ended.pop(each.key) for each in attempts if each.key in self._ended]
            if is_lost and ended:
                lost = (Stretch(it.start, it.end or it.start, lost=it.gpus) for it in ended)
                self._of(job.owner.name).add(lost)

    def drop_ended(self, unfinished: Mapping[str, Job]) -> None:
        """But for those that still wait for the rest of their gang."""
        for key in [it.key for it in self._ended.values() if self.at - it.heard > _BLAMED_WITHIN]:
            task = unfinished[key.job].tasks.get(key.rank) if key.job in unfinished else None
            if task is None or task.current is None or task.current.key != key:
                del self._ended[key]

    # Charges.

    def _open(self, job: Job, attempt: Attempt, now: float) -> None:
        """Whose an adopted job is, is not known."""
        if attempt.key not in self.charges and not job.adopted:
            self._advance(now)
            owner, gpus = job.owner.name, len(attempt.report.gpus)
            charge = Charge(attempt.key, owner, gpus, attempt.preemptible, self.at, self.at)
            self.charges[attempt.key] = charge
            self._hold(charge, +1)

    def _close(self, job: Job, attempt: Attempt, now: float) -> None:
        self._advance(now)
        charge = self.charges.pop(attempt.key)
        charged_until = end = self.at if charge.end is None else charge.end
        told = told_end(attempt)
        if told is not None and attempt.report.ending is not Ending.LOST:
            own = milliseconds(told) + self._ahead
            if own >= charge.heard - LATE_AFTER:
                end = min(max(own, charge.start), self.at)
        if charge.end is None:
            self._hold(charge, -1)
            end = end if end < self.at - LATE_AFTER else self.at
        corrections = [  # One of them is empty.
            Stretch(charged_until, end, +charge.gpus),
            Stretch(end, charged_until, -charge.gpus),
        ]
        self._of(charge.owner).add(corrections)
        if not job.spec.service and (job.spec.gang or not succeeded(attempt)):
            self._ended[attempt.key] = replace(charge, heard=self.at, end=end)

    def _suspend(self, keys: Iterable[AttemptKey], since: int) -> None:
        for charge in [self.charges[key] for key in sorted(keys)]:
            if charge.end is None:
                end = max(since, charge.heard)
                self.charges[charge.key] = replace(charge, end=end)
                self._hold(charge, -1)
                self._of(charge.owner).add([Stretch(end, self.at, -charge.gpus)])

    def _hold(self, charge: Charge, sign: int) -> None:
        owner, wall = charge.owner, (self.at - self._ahead) / SECOND
        self._of(owner).gpus += sign * charge.gpus
        if not charge.preemptible:
            use = self.recent_use.get(owner, RecentUse(0.0, wall)).as_of(wall)
            self.recent_use[owner] = replace(use, gpus=use.gpus + sign * charge.gpus)

    def _of(self, owner: str) -> GpuTime:
        if owner not in self.owners:
            self.owners[owner] = GpuTime(FrozenGpuTime(self.at))
        self.owners[owner].advance(self.at)
        return self.owners[owner]


def milliseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def holds_gpus(attempt: Attempt) -> bool:
    return attempt.live and not attempt.abandoned and bool(attempt.report.gpus)


def told_end(attempt: Attempt) -> float | None:
    """On the leader's wall clock, as far as that is known."""
    ended_at = attempt.report.ended_at
    return None if ended_at is None else ended_at - attempt.clock_ahead


def _in_order(charges: Mapping[AttemptKey, Charge]) -> tuple[Charge, ...]:
    return tuple(charges[key] for key in sorted(charges))


def _fell(attempt: Attempt) -> bool:
    """Whether a lost host, a hardware fault or a stall was the first thing to end it."""
    if (stop := attempt.stop) is not None:
        return stop.code in (HOST_LOST, STALLED) or stop == attempt.fault
    return attempt.report.ending is Ending.LOST or bool(attempt.fault and has_failed(attempt))
