"""A waiting job's place in the queue, and when it should start, in words."""

import math
from datetime import UTC, datetime

from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import duration
from nodeagent.wording import listed

FIRST_PAUSE, LONGEST_PAUSE = 30.0, 900.0
LEAST_SHIFT = 60.0


def prospect_text(job: JobInfo, with_behind: bool = False) -> str:
    """To follow "it". Empty for a job that is not in the queue."""
    if job.queue_position is None:
        return ""
    text = f"is number {job.queue_position} in the queue"
    if with_behind and job.behind:
        text += f", behind {listed(job.behind)}"
    if job.expected_start is None:
        return text
    left = (job.expected_start - datetime.now(UTC)).total_seconds()
    if left < 1:
        return f"{text}, and should start any moment"
    moment = job.expected_start.astimezone().strftime("%b %d %H:%M")
    return f"{text}, and should start by {moment}, in {duration(left)}"


class ProspectNews:
    """Picks the changes that are worth a line. The pause between two grows with the wait."""

    def __init__(self) -> None:
        self._told: tuple[int, datetime | None] | None = None
        self._quiet_until, self._pause = -math.inf, FIRST_PAUSE

    def take(self, job: JobInfo, now: float) -> str:
        if job.state != "pending" or job.queue_position is None or now < self._quiet_until:
            return ""
        if self._told and self._told[0] == job.queue_position:
            before, after = self._told[1], job.expected_start
            shift = abs((after - before).total_seconds()) if before and after else math.inf
            if before == after or shift < LEAST_SHIFT:
                return ""
        self._told = (job.queue_position, job.expected_start)
        self._quiet_until, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        return prospect_text(job)
