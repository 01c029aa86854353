"""When tasks that wait may again try the hosts that could not start them."""

from nodeagent.schedule.lines import Line
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.rests import FIRST_REST
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.failed_starts import Readmit, refusals_in_a_row

LOOK_EVERY = 5.0
MAX_JOBS_AT_ONCE = 500


class Readmission:
    def __init__(self, state: ClusterState, queue: Queue, now: float) -> None:
        self._state, self._queue, self._look_at = state, queue, now
        self._waiting_since: dict[Line, float] = {}

    def due(self, now: float) -> Readmit | None:
        if now < self._look_at or self._state.level < Readmit.LEVEL:
            return None
        self._look_at = now + LOOK_EVERY
        lines = (line for line in self._queue.lines() if line.need.shunned)
        self._waiting_since = {line: self._waiting_since.get(line, now) for line in lines}
        jobs: set[str] = set()
        for line, since in self._waiting_since.items():
            if now - since >= self._back_off(line):
                jobs |= self._queue.jobs_in(line)
        return Readmit(tuple(sorted(jobs)[:MAX_JOBS_AT_ONCE])) if jobs else None

    def _back_off(self, line: Line) -> float:
        """It doubles each time that the first task has been round those hosts."""
        ticket = self._queue.first(line)
        job = self._state.jobs.get(ticket.job) if ticket else None
        attempts = job.tasks[ticket.rank].attempts if job and ticket else ()
        rounds = max(refusals_in_a_row(attempts) // len(line.need.shunned), 1)
        return FIRST_REST * 2.0 ** (rounds - 1)
