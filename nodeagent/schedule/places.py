"""The queue as people see it at one moment: in order, but for the holder of the reservation.

That stands before the first job that may not overtake it, since it will start before that.
"""

from collections.abc import Iterator
from itertools import islice

from nodeagent.schedule.reservation import Reservation
from nodeagent.schedule.scheduler import Scheduler

MAX_LOOKED_AT = 100
"""If as many jobs at the front may all overtake it, the holder stays where the order has it."""


class Places:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._positions = scheduler, scheduler.positions
        self._shares = self._positions.shares()
        self._holder, self._was, self._now = "", 0, 0
        held = scheduler.reservation
        if held is not None and held.ticket.job in self._positions:
            self._holder = held.ticket.job
            self._was = self._now = self._positions.of(self._holder, self._shares)
            ahead = islice(self._positions.in_order(), min(self._was - 1, MAX_LOOKED_AT))
            kept_back = (place for place, job in enumerate(ahead, 1) if self._yields(job, held))
            self._now = next(kept_back, self._was)

    def _yields(self, job: str, held: Reservation) -> bool:
        queue, chooser = self._scheduler.queue, self._scheduler.chooser
        ticket = queue.first_of(job)
        line = queue.line_of(job, ticket.rank) if ticket else None
        return bool(ticket and line and not chooser.may_overtake(line, ticket, held))

    def of(self, job: str) -> int:
        """From 1."""
        if job == self._holder:
            return self._now
        place = self._positions.of(job, self._shares)
        return place + (self._now <= place < self._was)

    def in_order(self) -> Iterator[str]:
        """The jobs' ids, for a reader that may let the scheduler work meanwhile."""
        return self._with_holder_moved(self._positions.copy_in_order())

    def _with_holder_moved(self, jobs: Iterator[str]) -> Iterator[str]:
        for place, job in enumerate(jobs, 1):
            if place == self._now:
                yield self._holder
            if job != self._holder:
                yield job
