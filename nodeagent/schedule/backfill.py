"""Using reserved room for a task that will have left it before it is wanted.

A time limit counts from the task's start, which an image or an upload can put off. So a task that
has not started by the last moment from which it would end in time goes back to the queue.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Phase
from nodeagent.model.task import BACKFILL_MISSED
from nodeagent.schedule.fits import Fits
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.reservation import Reservation
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.job_commands import Allocation, Evict

TIME_TO_START = 2.0
"""What a task is allowed at the least, from the offer until it runs or has been called off."""
TIME_TO_CALL_OFF = 0.3
"""The leader looks for late tasks only four times a second, and one that has begun is let be."""


def latest_start(line: Line, held: Reservation | None) -> float:
    if held is None or line.preemptible:
        return -math.inf
    return held.hosts.backfill_until - line.longest_run


def may_backfill(line: Line, held: Reservation | None, wall: float) -> bool:
    return wall + TIME_TO_START <= latest_start(line, held)


class _Starting(NamedTuple):
    line: Line
    node: str
    holder: Ticket
    start_by: float


class Backfills:
    """The tasks in reserved room that have yet to start."""

    def __init__(self, state: ClusterState, fits: Fits) -> None:
        self._state, self._fits = state, fits
        self._starting: dict[AttemptKey, _Starting] = {}

    def note(self, line: Line, allocations: Iterable[Allocation], backfills: bool) -> None:
        for each in allocations:
            self._starting.pop(each.key, None)
            if backfills and (held := self._fits.on.get(each.node)):
                self._starting[each.key] = _Starting(
                    line, each.node, held.ticket, latest_start(line, held)
                )

    def is_late(self, key: AttemptKey, wall: float) -> bool:
        """The reservation may have gone, moved or been put off since."""
        starting = self._starting.get(key)
        held = self._fits.on.get(starting.node) if starting else None
        if starting is None or held is None or held.ticket != starting.holder:
            return False
        return wall + TIME_TO_CALL_OFF > max(starting.start_by, latest_start(starting.line, held))

    def too_late(self, wall: float) -> list[Evict]:
        orders = []
        for key, starting in list(self._starting.items()):
            job = self._state.unfinished.get(key.job)
            attempt = job.attempt(key) if job else None
            if job is None or (attempt and attempt.report.phase is not Phase.STARTING):
                del self._starting[key]
            elif attempt and not attempt.stop and self.is_late(key, wall):
                holder = starting.holder.job
                why = f"it did not start in time to end before job {holder} needs its room"
                orders.append(Evict(key, Reason(BACKFILL_MISSED, why)))
        return orders
