"""Which jobs wait for which, so that a job's end costs only the jobs that come after it."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from nodeagent.model.dependency import EndNotice
from nodeagent.model.jobs import Job

_Condition = tuple[str, bool]
"""A job's id, and whether it must succeed."""


def _awaited(job: Job | None) -> tuple[str, ...]:
    return () if job is None or job.ended or job.cancelled else job.awaited


class Dependents:
    def __init__(self) -> None:
        self._waiting: dict[_Condition, OrderedDict[str, None]] = {}
        """Oldest first, which is the order in which jobs are stored, also from a snapshot."""
        self.notices: OrderedDict[_Condition, EndNotice] = OrderedDict()
        """Each stays until no job waits for it."""
        self.to_judge: dict[str, Job | None] = {}
        """Awaited jobs that the entry being applied may have ended. It is empty between entries."""

    def restore(self, notices: Iterable[EndNotice]) -> None:
        """Call it once a snapshot's jobs are all stored."""
        self.to_judge.clear()
        for notice in notices:
            self.post(notice)

    def update(self, before: Job | None, after: Job) -> None:
        was, now = _awaited(before), _awaited(after)
        if was is not now and (was or now):
            must_succeed = set(after.spec.after)
            for other in set(now).difference(was):
                condition = (other, other in must_succeed)
                self._waiting.setdefault(condition, OrderedDict())[after.id] = None
            for other in set(was).difference(now):
                condition = (other, other in must_succeed)
                del self._waiting[condition][after.id]
                if not self._waiting[condition]:
                    del self._waiting[condition]
                    self.notices.pop(condition, None)
        if (after.id, True) in self._waiting or (after.id, False) in self._waiting:
            self.to_judge[after.id] = after

    def awaited(self) -> list[str]:
        return sorted({job for job, _ in self._waiting})

    def post(self, notice: EndNotice) -> None:
        if (condition := (notice.ended.job, notice.needs_success)) in self._waiting:
            self.notices.setdefault(condition, notice)

    def next_notice(self, most: int) -> tuple[EndNotice, list[str]]:
        """With some of the jobs that it is for. The notices take turns."""
        condition, notice = next(iter(self.notices.items()))
        self.notices.move_to_end(condition)
        return notice, list(islice(self._waiting[condition], most))
