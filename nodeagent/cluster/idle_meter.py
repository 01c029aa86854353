"""The leader adds up the hosts' readings of GPUs, and writes them down now and then.

- A reading stands until the next, whose host may date the change to a time that is written down.
- There is an entry each minute while any GPU is charged, and one soon after an attempt has ended,
  or one whose charge is suspended is heard to run.
- A new leader goes on from the last entry, as far back as each host's reading has stood.
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass

from nodeagent.model.idle_gpus import GpuReading
from nodeagent.model.launch import AttemptKey
from nodeagent.model.task import Attempt
from nodeagent.state.accounts import milliseconds, told_end
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.gpu_time import SECOND, Stretch, disjoint
from nodeagent.state.idle_commands import RecordReadings

RECORD_EVERY = 60.0
RECORD_AFTER_AN_END = 2.0
"""Counted from the last entry, so that a sweep's ends share one."""
STANDS_FOR = 2 * SECOND
"""After a reading was last heard, if nothing takes its place."""
REDATED_BY = 30 * SECOND
"""At most. More than that is a step of the host's clock."""
Readings = Mapping[AttemptKey, tuple[Attempt, GpuReading]]


@dataclass(slots=True)
class _Metered:
    owner: str
    since: float
    """The host's, which tells one reading from the next."""
    began: int
    """This and the next two are on the accounts' clock."""
    start: int
    """Of what is not written down. If `end` is earlier, too much was."""
    end: int
    read: int
    idle: int

    def stretch(self) -> Stretch:
        if self.end < self.start:
            return Stretch(self.end, self.start, 0, -self.read, -self.idle)
        return Stretch(self.start, self.end, 0, self.read, self.idle)


class IdleMeter:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._inherited_until = state, state.accounts.read_at
        self._open: dict[AttemptKey, _Metered] = {}
        self._closed: list[_Metered] = []
        self._proposed: RecordReadings | None = None
        self._has_end = False

    def take(self, readings: Readings, wall: float) -> None:
        charges, now = self._state.accounts.charges, self._state.accounts.clock(wall)
        ahead = now - milliseconds(wall)
        for key in sorted(self._open.keys() - charges.keys()):
            job = self._state.jobs.get(key.job)
            told = told_end(attempt) if job and (attempt := job.attempt(key)) else None
            metered, self._has_end = self._open.pop(key), True
            end = now if told is None else min(milliseconds(told) + ahead, now)
            self._close(metered, max(end, metered.start))
        for key in readings.keys() & charges.keys():
            (attempt, reading), known = readings[key], self._open.get(key)
            if known and known.since == reading.since:
                known.end = now
                continue
            earliest = known.began if known else max(charges[key].start, self._inherited_until)
            start = min(
                max(milliseconds(reading.since - attempt.clock_ahead) + ahead, earliest), now
            )
            if known:
                start = max(start, known.end - REDATED_BY)
                self._close(known, start)
            self._open[key] = _Metered(
                charges[key].owner, reading.since, start, start, now, reading.read, reading.idle
            )

    def _close(self, metered: _Metered, end: int) -> None:
        if end - metered.end < STANDS_FOR:
            metered.end = end
        self._closed.append(metered)

    def due(self, heard: Set[AttemptKey], wall: float) -> RecordReadings | None:
        """Ask only once the last one has been applied, and propose what it returns."""
        accounts, self._proposed = self._state.accounts, None
        waited = abs(wall - accounts.read_until)
        resumes = any(it.end is not None and it.key in heard for it in accounts.charges.values())
        if waited < (RECORD_AFTER_AN_END if self._has_end or resumes else RECORD_EVERY):
            return None
        owners = {owner: tuple(each) for owner, each in self.unrecorded().items() if each}
        self.forget()
        if owners or resumes or any(each.gpus for each in accounts.owners.values()):
            unheard = tuple(sorted(accounts.charges.keys() - heard))
            self._proposed = RecordReadings(wall, dict(owners), unheard)
        return self._proposed

    def forget(self) -> None:
        self._closed, self._has_end = [], False
        for each in self._open.values():
            each.start = each.end

    def unrecorded(self) -> dict[str, list[Stretch]]:
        stretches: defaultdict[str, list[Stretch]] = defaultdict(list)
        for each in (*self._closed, *self._open.values()):
            stretches[each.owner].append(each.stretch())
        if self._proposed and self._proposed.until != self._state.accounts.read_until:
            for owner, proposed in self._proposed.owners.items():
                stretches[owner] += (Stretch(*each) for each in proposed)
        return {owner: list(disjoint(each)) for owner, each in stretches.items()}
