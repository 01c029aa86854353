"""GPU caps. An owner's later tasks leave enough of the cap for their first that needs several.

Preemptible tasks are outside every cap.
"""

from collections.abc import Callable, Iterable

from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.rooms import Rooms
from nodeagent.state.cluster_state import ClusterState


class Caps:
    def __init__(self, state: ClusterState, rooms: Rooms, queue: Queue, budget: Budget) -> None:
        self._state, self._rooms, self._queue, self._budget = state, rooms, queue, budget
        self._first: dict[str, Line] = {}

    def of(self, line: Line) -> int | None:
        return self._state.gpu_cap(line.owner) if line.need.gpus and not line.preemptible else None

    def is_over(self, line: Line) -> bool:
        if (cap := self.of(line)) is None:
            return False
        first = self.kept_for(line)
        wanted = line.need.total_gpus + (first.need.total_gpus if first else 0)
        return self._rooms.gpus_held_by(line.owner) + wanted > cap

    def kept_for(self, line: Line) -> Line | None:
        """The owner's earlier line, for whose first task this one must leave part of their cap."""
        first = self._first.get(line.owner)
        if first is None or self._queue.first(first) is None:
            return None
        behind = self._queue.first(line) is None or self._sort_key(first) < self._sort_key(line)
        return first if behind else None

    def review(self, lines: Iterable[Line], is_feasible: Callable[[Line], bool]) -> bool:
        """Returns False if the budget ran out first."""
        self._first.clear()
        if not self._state.gpu_caps:
            return True
        lasting = self._rooms.gpus_held_for_good()
        capped = [x for x in lines if x.need.total_gpus > 1 and self.of(x) is not None]
        for line in sorted(capped, key=self._sort_key):
            spare = (self.of(line) or 0) - lasting[line.owner]
            if line.owner not in self._first and line.need.total_gpus <= spare:
                if self._budget.left <= 0:
                    return False
                if is_feasible(line):
                    self._first[line.owner] = line
        return True

    def _sort_key(self, line: Line) -> tuple[int, int, Ticket | None]:
        return (-line.priority, -line.own_priority, self._queue.first(line))
