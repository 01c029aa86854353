"""The leader adds up the hosts' readings of GPUs, and writes them down now and then.

- A reading stands until the next. No time is counted while its host is silent or cannot tell.
- There is an entry each minute while any GPU is held, and one soon after an attempt has ended.
- A new leader goes on from the last entry, as far back as each host's reading has stood.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nodeagent.model.idle_gpus import GpuReading
from nodeagent.model.jobs import Attempt
from nodeagent.model.launch import AttemptKey
from nodeagent.state.accounts import end_of, holds_gpus, milliseconds
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.gpu_time import Stretch, disjoint
from nodeagent.state.idle_commands import RecordReadings

RECORD_EVERY = 60.0
RECORD_AFTER_AN_END = 2.0
"""Counted from the last entry, so that a sweep's ends share one."""
STANDS_FOR = 2.0
"""After a reading was last heard, if nothing takes its place."""
Readings = Mapping[AttemptKey, tuple[Attempt, GpuReading]]


@dataclass(slots=True)
class _Metered:
    owner: str
    since: float
    """The host's, which tells one reading from the next."""
    start: float
    end: float
    read: int
    idle: int

    def stretch(self) -> Stretch:
        return Stretch(milliseconds(self.start), milliseconds(self.end), 0, self.read, self.idle)


class IdleMeter:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._inherited_until = state, state.accounts.read_until
        self._open: dict[AttemptKey, _Metered] = {}
        self._closed: list[_Metered] = []
        self._proposed: RecordReadings | None = None
        self._has_end = False

    def take(self, readings: Readings, wall: float) -> None:
        for key in sorted(self._open.keys() - readings.keys()):
            self._close_if_over(key, wall)
        for key, (attempt, reading) in readings.items():
            known = self._open.get(key)
            if known and known.since == reading.since:
                known.end = wall
                continue
            earliest = known.end if known else max(attempt.placed_at, self._inherited_until)
            start = min(max(reading.since - attempt.clock_ahead, earliest), wall)
            if known:
                self._close(known, start)
            owner = self._state.jobs[key.job].owner.name
            self._open[key] = _Metered(
                owner, reading.since, start, wall, reading.read, reading.idle
            )

    def _close_if_over(self, key: AttemptKey, wall: float) -> None:
        job = self._state.jobs.get(key.job)
        attempt = job.attempt(key) if job else None
        if attempt is None or not holds_gpus(attempt):
            self._close(self._open.pop(key), end_of(attempt, wall) if attempt else wall)
            self._has_end = True

    def _close(self, metered: _Metered, end: float) -> None:
        if end - metered.end < STANDS_FOR:
            metered.end = end
        self._closed.append(metered)

    def due(self, wall: float) -> RecordReadings | None:
        """Ask only once the last one has been applied, and propose what it returns."""
        accounts, self._proposed = self._state.accounts, None
        waited = abs(wall - accounts.read_until)
        if waited < (RECORD_AFTER_AN_END if self._has_end else RECORD_EVERY):
            return None
        owners = {owner: tuple(each) for owner, each in self.unrecorded().items() if each}
        self.forget()
        if owners or any(each.gpus for each in accounts.owners.values()):
            self._proposed = RecordReadings(wall, dict(owners))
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
