"""Using reserved room for a task that will have left it before it is wanted.

A time limit counts from the task's start, which an image or an upload can put off. So a task that
has not started by the last moment from which it would end in time goes back to the queue.
"""

import math
from collections.abc import Iterable

from nodeagent.errors import Reason
from nodeagent.model.jobs import BACKFILL_MISSED
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Phase
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.reservation import Reservation
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.job_commands import Evict

TIME_TO_START = 2.0
"""What a task is allowed at the least, from the offer until it runs."""


def latest_start(line: Line, held: Reservation | None) -> float:
    if held is None or line.preemptible:
        return -math.inf
    return held.hosts.backfill_until - line.longest_run


def may_backfill(line: Line, held: Reservation | None, wall: float) -> bool:
    return wall + TIME_TO_START <= latest_start(line, held)


class Backfills:
    """The tasks in reserved room that have yet to start."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._starting: dict[AttemptKey, tuple[Ticket, float]] = {}

    def add(self, keys: Iterable[AttemptKey], line: Line, held: Reservation) -> None:
        self._starting |= dict.fromkeys(keys, (held.ticket, latest_start(line, held)))

    def discard(self, key: AttemptKey) -> None:
        self._starting.pop(key, None)

    def is_late(self, key: AttemptKey, held: Reservation | None, wall: float) -> bool:
        holder, start_by = self._starting.get(key, (None, math.inf))
        return held is not None and held.ticket == holder and wall > start_by

    def too_late(self, held: Reservation | None, wall: float) -> list[Evict]:
        orders = []
        for key, (holder, _) in list(self._starting.items()):
            job = self._state.unfinished.get(key.job)
            attempt = job.attempt(key) if job else None
            if job is None or (attempt and attempt.report.phase is not Phase.STARTING):
                del self._starting[key]
            elif attempt and not attempt.stop and self.is_late(key, held, wall):
                why = f"it did not start in time to end before job {holder.job} needs its room"
                orders.append(Evict(key, Reason(BACKFILL_MISSED, why)))
        return orders
