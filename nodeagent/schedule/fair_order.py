"""The lines that a pass has yet to try.

They go by an admin's priority, then the owner's share, then the owner's own priority, then first
come. An owner's own priority chooses only which of their lines stands against other owners'.
"""

import heapq
from collections.abc import Iterable

from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.shares import Shares


class FairOrder:
    """Each offer changes its owner's share. With a heap for each owner, that moves no line."""

    def __init__(self, queue: Queue, shares: Shares) -> None:
        self._queue, self._shares = queue, shares
        self._lines: dict[str, list[tuple[int, int, Ticket | None, Line]]] = {}
        self._owners: list[tuple[int, float, Ticket | None, str]] = []

    def clear(self) -> None:
        self._lines.clear()
        self._owners.clear()

    def add(self, lines: Iterable[Line]) -> None:
        """Also takes note of every owner's present share."""
        for line in lines:
            entry = (-line.priority, -line.own_priority, self._queue.first(line), line)
            heapq.heappush(self._lines.setdefault(line.owner, []), entry)
        self._owners = sorted(map(self._heap_entry, self._lines))

    def pop(self) -> Line | None:
        if not self._owners:
            return None
        *_, owner = heapq.heappop(self._owners)
        *_, line = heapq.heappop(self._lines[owner])
        if self._lines[owner]:
            heapq.heappush(self._owners, self._heap_entry(owner))
        else:
            del self._lines[owner]
        return line

    def _heap_entry(self, owner: str) -> tuple[int, float, Ticket | None, str]:
        negated_priority, _, ticket, line = self._lines[owner][0]
        return (negated_priority, self._shares.of(owner, line.preemptible), ticket, owner)
