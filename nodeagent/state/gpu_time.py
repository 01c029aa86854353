"""One owner's GPU time, in buckets that grow coarser with age.

- Times are milliseconds and amounts GPU-milliseconds. Both are whole, so that replicas agree.
- A bucket lies within one cell of its age's size, and spans only the part of it with any use.
- Its amounts are exact. Only a question that cuts through it takes them to be spread evenly.
- No other amount of a bucket exceeds `held`, so that holds for any stretch of time.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import add, attrgetter, sub
from typing import NamedTuple

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
CELLS = (SECOND, 10 * SECOND, MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY, 30 * DAY)
"""Each divides the next."""
KEPT_FOR = (2 * MINUTE, 20 * MINUTE, 2 * HOUR, 26 * HOUR, 8 * DAY, 35 * DAY, 400 * DAY)
"""For each size of cell but the last."""
_START, _END = attrgetter("start"), attrgetter("end")


class Bucket(NamedTuple):
    start: int
    end: int
    held: int
    read: int = 0
    """Of `held`, what the driver told the use of."""
    idle: int = 0
    lost: int = 0


class Amounts(NamedTuple):
    held: int = 0
    read: int = 0
    idle: int = 0
    lost: int = 0


class Stretch(NamedTuple):
    """So many GPUs to add to each amount, from `start` to `end`."""

    start: int
    end: int
    held: int = 0
    read: int = 0
    idle: int = 0
    lost: int = 0


@dataclass(frozen=True, slots=True)
class FrozenGpuTime:
    at: int = 0
    gpus: int = 0
    """What the owner has held since `at`."""
    buckets: tuple[tuple[int, ...], ...] = ()
    peak: tuple[int, ...] = ()
    """The sums of the amounts, before a correction last lowered them."""


class GpuTime:
    def __init__(self, frozen: FrozenGpuTime) -> None:
        self.at, self.gpus, self._peak = frozen.at, frozen.gpus, frozen.peak
        self._buckets = [Bucket(*each) for each in frozen.buckets]
        self._sums = _sum(self._buckets)

    def freeze(self) -> FrozenGpuTime:
        return FrozenGpuTime(self.at, self.gpus, tuple(self._buckets), self._peak)

    def as_of(self, now: int) -> "GpuTime":
        """A copy, which has gone on holding its GPUs until then."""
        copy = GpuTime(FrozenGpuTime(self.at, self.gpus, peak=self._peak))
        copy._buckets, copy._sums = self._buckets.copy(), self._sums
        copy.advance(now)
        return copy

    def advance(self, now: int) -> None:
        if now <= self.at:
            return
        horizons = _horizons(now)
        if self.gpus:
            new = _spread(self.at, now, self.gpus, horizons)
            self._buckets[-1:] = _in_cells([*self._buckets[-1:], *new], horizons)
        if now // CELLS[1] != self.at // CELLS[1]:
            for was, horizon, cell in zip(_horizons(self.at), horizons, CELLS[1:], strict=True):
                self._coarsen(was, horizon, cell)
        self.at, self._sums = now, self._sums_at(now)

    def _sums_at(self, now: int) -> Amounts:
        held, *others = self._sums
        return Amounts(held + self.gpus * (now - self.at), *others)

    def _coarsen(self, start: int, end: int, cell: int) -> None:
        first, last = (bisect_left(self._buckets, each, key=_START) for each in (start, end))
        cells = groupby(self._buckets[first:last], lambda bucket: bucket.start // cell)
        self._buckets[first:last] = [_merged(list(alike)) for _, alike in cells]

    def add(self, stretches: Iterable[Stretch]) -> None:
        """They are to lie before `at`. What is not `held` counts only where GPUs were held."""
        for stretch in disjoint(stretches):
            if stretch.held < 0:
                self._peak = tuple(self.ever(self.at))
            elif stretch.held > 0:
                self._make_room(stretch.start, stretch.end)
            first = bisect_right(self._buckets, stretch.start, key=_END)
            last = bisect_left(self._buckets, stretch.end, key=_START)
            old = self._buckets[first:last]
            changed = (_with(bucket, stretch) for bucket in old)
            self._buckets[first:last] = new = [bucket for bucket in changed if bucket.held > 0]
            self._sums = Amounts(*map(add, self._sums, map(sub, _sum(new), _sum(old))))

    def _make_room(self, start: int, end: int) -> None:
        first = max(bisect_right(self._buckets, start, key=_END) - 1, 0)
        last, horizons = bisect_left(self._buckets, end, key=_START) + 1, _horizons(self.at)
        both = sorted([*self._buckets[first:last], *_spread(start, end, 0, horizons)])
        self._buckets[first:last] = _in_cells(both, horizons)

    def between(self, start: int, end: int) -> Amounts:
        first = bisect_right(self._buckets, start, key=_END)
        buckets = self._buckets[first : bisect_left(self._buckets, end, key=_START)]
        if not buckets or end <= start:
            return Amounts()
        for edge in (0, -1):
            buckets[edge] = _cut(buckets[edge], start, end)
        return _sum(buckets)

    def held_in_steps(self, edges: Sequence[int]) -> list[int]:
        """From each edge to the next."""
        buckets = self._buckets[bisect_right(self._buckets, edges[0], key=_END) :]
        ends, sums = list(map(_END, buckets)), [0, *accumulate(each.held for each in buckets)]

        def held_until(edge: int) -> int:
            whole = bisect_right(ends, edge)
            is_cut = whole < len(buckets) and buckets[whole].start < edge
            return sums[whole] + (_cut(buckets[whole], 0, edge).held if is_cut else 0)

        return [after - before for before, after in pairwise(map(held_until, edges))]

    def ever(self, now: int) -> Amounts:
        """For counters. They do not follow a correction down, but wait for the sums."""
        return Amounts(*map(max, self._sums_at(now), Amounts(*self._peak)))


def disjoint(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    """The same amounts, in order, and with no two stretches at one time."""
    steps: dict[int, Counter[int]] = {}
    for start, end, *rates in stretches:
        for moment, sign in ((start, +1), (end, -1)) if start < end else ():
            step = steps.setdefault(moment, Counter())
            for column, rate in enumerate(rates):
                step[column] += sign * rate
    level = [0] * len(Amounts._fields)
    for start, end in pairwise(sorted(at for at, step in steps.items() if any(step.values()))):
        level = [rate + steps[start][column] for column, rate in enumerate(level)]
        if any(level):
            yield Stretch(start, end, *level)


def _horizons(now: int) -> list[int]:
    """For each size of cell but the last, the time before which the next is used."""
    return [(now - age) // cell * cell for age, cell in zip(KEPT_FOR, CELLS[1:], strict=True)]


def _cell(moment: int, horizons: Sequence[int]) -> tuple[int, int]:
    """The start and the end of the one that it lies in."""
    size = CELLS[sum(moment < horizon for horizon in horizons)]
    return moment - moment % size, moment - moment % size + size


def _spread(start: int, end: int, gpus: int, horizons: Sequence[int]) -> Iterator[Bucket]:
    while start < end:
        edge = min(_cell(start, horizons)[1], end)
        yield Bucket(start, edge, gpus * (edge - start))
        start = edge


def _in_cells(buckets: Iterable[Bucket], horizons: Sequence[int]) -> list[Bucket]:
    cells = groupby(buckets, lambda bucket: _cell(bucket.start, horizons))
    return [_merged(list(alike)) for _, alike in cells]


def _sum(buckets: Sequence[Bucket]) -> Amounts:
    return Amounts(*map(sum, list(zip(*buckets, strict=True))[2:]))


def _merged(buckets: Sequence[Bucket]) -> Bucket:
    return Bucket(buckets[0].start, max(map(_END, buckets)), *_sum(buckets))


def _with(bucket: Bucket, stretch: Stretch) -> Bucket:
    start, end, held, read, idle, lost = bucket
    length = min(end, stretch.end) - max(start, stretch.start)
    held += stretch.held * length
    read = min(max(read + stretch.read * length, 0), held)
    idle = min(max(idle + stretch.idle * length, 0), read)
    return Bucket(start, end, held, read, idle, min(lost + stretch.lost * length, held))


def _cut(bucket: Bucket, start: int, end: int) -> Bucket:
    start, end, whole = max(bucket.start, start), min(bucket.end, end), bucket.end - bucket.start
    return Bucket(start, end, *(amount * (end - start) // whole for amount in bucket[2:]))
