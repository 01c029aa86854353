"""The small tasks that others are starving, and that may therefore have the reservation.

A task of one GPU or CPU fits the first gap, so it mostly needs none. It is passed over once a
later wide task has taken a gap that would have done for it, or once it has stood at the front of
its line while the cluster's GPUs were all given out twice or so.
"""

from collections.abc import Iterable

from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.state.fit import Room, obstacle

TURNOVERS = 2
LEAST_ROUND = 16
"""In GPUs. On a very small cluster, a shorter round would leave nothing of fair share."""


class PassedOver:
    def __init__(self, queue: Queue, budget: Budget) -> None:
        self._queue, self._budget = queue, budget
        self._passed: dict[Line, Ticket] = {}
        self._fronts: dict[Line, Ticket | None] = {}
        self._given = 0

    def lines(self) -> Iterable[Line]:
        holds = self._queue.holds
        self._passed = {line: it for line, it in self._passed.items() if holds(line, it)}
        return self._passed

    def note_offer(self, line: Line, ticket: Ticket, room: Room, cluster_gpus: int) -> None:
        """`room` is one that it takes, as it was before."""
        if line.need.wide:
            self._note_wide(line, ticket, room)
        self._given += max(line.need.total_gpus, 1)
        if self._given >= max(TURNOVERS * cluster_gpus, LEAST_ROUND):
            self._end_round()

    def _note_wide(self, line: Line, ticket: Ticket, room: Room) -> None:
        self._budget.left -= len(self._queue.narrow)
        for other in self._queue.narrow:
            first = self._queue.first(other)
            if first is None or first >= ticket or other.priority != line.priority:
                continue
            if not obstacle(other.need, room):
                self._passed[other] = first

    def _end_round(self) -> None:
        self._budget.left -= len(self._queue.narrow)
        fronts = {line: self._queue.first(line) for line in self._queue.narrow}
        for line, ticket in fronts.items():
            if ticket is not None and self._fronts.get(line) == ticket:
                self._passed[line] = ticket
        self._fronts, self._given = fronts, 0
