"""Which of its GPUs each task on this host leaves idle. It is handed the probes and the time.

- A GPU is idle in a reading if it shows no use and draws no working power. That is for `usage`
  and for reports. A change is dated midway between two readings.
- It is unused while it is idle in every reading, and its memory, its processes and its power stay
  as they were, since a burst between two probes may leave no other trace. Only then is it
  taken back.
- Only time between two readings counts as unused. A gap, a GPU that does not tell, and whatever
  else may excuse the task all start the count afresh. An excused task has no GPU read.
"""

import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nodeagent.exec.stalls.activity import PROBE_STALE_AFTER
from nodeagent.exec.stalls.gpu_activity import STEADY_WITHIN, WORKING_POWER
from nodeagent.model.idle_gpus import GpuReading
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, GpuUse

EARLY_PROBES = (0.5, 4.0, 8.0)
"""At these ages, so that a short task is read too, and not only while it starts up. None is asked
for once the task is at work, or if another probe has come in the last quarter of that time."""
CLOSE_PROBES_WITHIN = 2.0
"""At random, so that they cannot keep step with a program's own rhythm."""
STEADY_WATTS = 5
_SEEN_AT_ONCE = 3.0


@dataclass(slots=True)
class _Holder:
    seen_at: float
    """When it was first seen running, or when its last reading was given up."""
    seen_on_wall: float
    early: list[float]
    probed_at: float | None = None
    reading: GpuReading | None = None
    idle: dict[str, tuple[float, float, GpuUse]] = field(default_factory=dict)
    """For each GPU, since when it has been idle, since when unused, and its latest reading."""


class IdleWatch:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._holders: dict[AttemptKey, _Holder] = {}
        self._close_probe_at = 0.0

    @property
    def readings(self) -> tuple[GpuReading, ...]:
        return tuple(each.reading for each in self._holders.values() if each.reading)

    @property
    def awaits_first_reading(self) -> bool:
        return any(each.early and not each.reading for each in self._holders.values())

    def look(
        self,
        running: Iterable[AttemptReport],
        excused: Collection[AttemptKey],
        uses: Iterable[GpuUse],
        probed_at: float | None,
        now: float,
        wall: float,
    ) -> None:
        known, self._holders = self._holders, {}
        told = {use.uuid: use for use in uses if use.percent is not None}
        for report in (each for each in running if each.gpus):
            holder = self._holders[report.key] = known.get(report.key) or _met(report, now, wall)
            latest = holder.seen_at if holder.probed_at is None else holder.probed_at
            if now - latest > PROBE_STALE_AFTER:
                self._holders[report.key] = _Holder(now, wall, [])
            elif report.key in excused:
                _take(holder, report, {}, now, wall - now)
            elif probed_at is not None and probed_at > latest:
                _take(holder, report, told, probed_at, wall - now)

    def wants_probe(self, closely: bool, now: float) -> bool:
        """`closely` is for when idle GPUs are taken back, and a missed burst would cost work."""
        wanted = False
        for each in self._holders.values():
            if each.early and now - each.seen_at >= each.early[0]:
                is_fresh = (each.probed_at or 0.0) >= each.seen_at + 0.75 * each.early.pop(0)
                wanted |= not is_fresh and (each.reading is None or each.reading.idle > 0)
        if closely and now >= self._close_probe_at:
            self._close_probe_at = now + self._rng.uniform(0, CLOSE_PROBES_WITHIN)
            wanted |= any(each.idle == each.read > 0 for each in self.readings)
        return wanted


def _met(report: AttemptReport, now: float, wall: float) -> _Holder:
    """One that an earlier agent started has been unread since."""
    age = wall - (report.started_at or wall)
    age = age if 0 <= age < _SEEN_AT_ONCE else 0.0
    return _Holder(now - age, wall - age, list(EARLY_PROBES))


def _take(
    holder: _Holder,
    report: AttemptReport,
    told: Mapping[str, GpuUse],
    probed_at: float,
    wall_ahead: float,
) -> None:
    uses = [told[gpu] for gpu in report.gpus if gpu in told]
    earlier, holder.idle = holder.idle, {}
    for use in filter(_is_idle, uses):
        idle_at, unused_at, last_use = earlier.get(use.uuid, (probed_at, probed_at, use))
        holder.idle[use.uuid] = (idle_at, unused_at if _is_as(use, last_use) else probed_at, use)
    runs, counts = holder.idle.items(), (len(uses), len(holder.idle))
    idle_for = {gpu: int(probed_at - at) for gpu, (at, _, _) in runs if at < probed_at}
    unused_for = {gpu: int(probed_at - at) for gpu, (_, at, _) in runs if at < probed_at}
    since = holder.seen_on_wall
    if (last := holder.reading) and holder.probed_at is not None:
        midway = (holder.probed_at + probed_at) / 2 + wall_ahead
        since = last.since if (last.read, last.idle) == counts else midway
    holder.reading = GpuReading(report.key, since, *counts, unused_for, idle_for)
    holder.probed_at = probed_at


def _is_idle(use: GpuUse) -> bool:
    at_work = use.watts and use.limit_watts and use.watts >= WORKING_POWER * use.limit_watts
    return use.percent == 0 and not at_work


def _is_as(use: GpuUse, last: GpuUse) -> bool:
    """Power is not held against it for falling, as it does for minutes after work."""
    leeway = max(STEADY_WATTS, STEADY_WITHIN * (use.limit_watts or 0))
    is_steady = (use.watts or 0) <= (last.watts or 0) + leeway
    return is_steady and (use.memory_mib, use.computing) == (last.memory_mib, last.computing)
