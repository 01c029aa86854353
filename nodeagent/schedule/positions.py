"""Each waiting job's place in the queue.

It is the order in which the jobs would start if there were room for one after the other: each
start adds to its owner's share, so owners alternate. A sweep stands where its next task does, and
its other tasks stand before its owner's later jobs.
"""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

from nodeagent.schedule.lines import priority_of
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.state.cluster_state import ClusterState


class _GroupKey(NamedTuple):
    negated_priority: int
    owner: str
    preemptible: bool


class _Entry(NamedTuple):
    negated_own_priority: int
    order: int
    job: str
    step: int
    """What each of its starts adds to its owner's share."""


@dataclass(slots=True)
class _Group:
    """One owner's jobs of one priority, in their order."""

    entries: list[_Entry] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    _sums: list[int] = field(default_factory=lambda: [0])

    def changed_at(self, index: int) -> None:
        del self._sums[index + 1 :]

    def sums(self) -> list[int]:
        """The weight that is ahead of each job, and then that of all."""
        if (known := len(self._sums) - 1) < len(self.weights):
            self._sums[known:] = accumulate(self.weights[known:], initial=self._sums[known])
        return self._sums

    def ahead_of(self, weight: float, order: int) -> int:
        sums = self.sums()
        index = bisect_left(sums, weight, hi=len(self.entries))
        is_level = index < len(self.entries) and sums[index] == weight
        return index + (is_level and self.entries[index].order < order)

    def starts(self, share: float, each_task: bool) -> Iterator[tuple[float, int, str]]:
        for entry, weight in zip(self.entries, self.weights, strict=True):
            for given in range(0, weight if each_task else 1, entry.step):
                yield share + given, entry.order, entry.job
            share += weight


class Positions:
    def __init__(
        self, state: ClusterState, rooms: Rooms, queue: Queue, wall_clock: Callable[[], float]
    ) -> None:
        self._state, self._rooms, self._queue, self._wall_clock = state, rooms, queue, wall_clock
        self._groups: dict[_GroupKey, _Group] = {}
        self._known: dict[str, tuple[_GroupKey, _Entry]] = {}
        self.version = 0

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._known

    def track(self, job_id: str) -> None:
        """Call it when the queue has read the job."""
        if known := self._known.pop(job_id, None):
            group, self.version = self._groups[known[0]], self.version + 1
            index = bisect_left(group.entries, known[1])
            del group.entries[index], group.weights[index]
            group.changed_at(index)
            if not group.entries:
                del self._groups[known[0]]
        job = self._state.placeable(job_id)
        waiting = self._queue.waiting_in(job_id) or int(self._queue.has_offers(job_id))
        if job is None or not waiting:
            return
        spec, self.version = job.spec, self.version + 1
        key = _GroupKey(-priority_of(job), job.owner.name, spec.preemptible)
        entry = _Entry(-job.priority, job.order, job_id, max(spec.gpus * (spec.nodes or 1), 1))
        group = self._groups.get(key) or self._groups.setdefault(key, _Group())
        group.entries.insert(index := bisect_left(group.entries, entry), entry)
        group.weights.insert(index, waiting * entry.step)
        group.changed_at(index)
        self._known[job_id] = (key, entry)

    def shares(self) -> dict[_GroupKey, float]:
        """Each owner's, once their jobs of a higher priority have started."""
        shares, given, found = Shares(self._state, self._rooms), Counter[tuple[str, bool]](), {}
        shares.update(self._wall_clock())
        for key in sorted(self._groups):
            found[key] = shares.of(key.owner, key.preemptible) + given[key.owner, key.preemptible]
            given[key.owner, key.preemptible] += self._groups[key].sums()[-1]
        return found

    def of(self, job_id: str, shares: dict[_GroupKey, float]) -> int:
        """From 1."""
        own, entry = self._known[job_id]
        index = bisect_left(self._groups[own].entries, entry)
        standing, ahead = shares[own] + self._groups[own].sums()[index], index
        for key, group in self._groups.items():
            if key.negated_priority < own.negated_priority:
                ahead += len(group.entries)
            elif key.negated_priority == own.negated_priority and key != own:
                ahead += group.ahead_of(standing - shares[key], entry.order)
        return ahead + 1

    def in_order(self, each_task: bool = False) -> Iterator[str]:
        """The jobs' ids. Take all that you need of them before the scheduler works again."""
        shares = self.shares()
        for _, keys in groupby(sorted(self._groups), key=lambda key: key.negated_priority):
            starts = [self._groups[key].starts(shares[key], each_task) for key in keys]
            yield from (job for *_, job in heapq.merge(*starts))

    def copy_in_order(self) -> Iterator[str]:
        """As `in_order`, for a reader that lets the scheduler work meanwhile."""
        copy = Positions(self._state, self._rooms, self._queue, self._wall_clock)
        for key, group in self._groups.items():
            copy._groups[key] = _Group(group.entries[:], group.weights[:], group.sums()[:])
        return copy.in_order()
