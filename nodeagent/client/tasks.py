"""A job's tasks, of which the record of a large array has only some."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from nodeagent.client.connection import AgentConnection, Remark, route
from nodeagent.client.records import FINAL_STATES, JobInfo, TaskInfo

_RANGES_IN_A_REQUEST = 300
"""They must fit in its first line."""


def tasks_of(
    connection: AgentConnection,
    job: JobInfo,
    remark: Remark,
    rank: int | None = None,
    started: bool = False,
) -> Iterator[TaskInfo]:
    """All of them or one, in order. With `started`, only those that have had an attempt."""
    asking = partial(connection.retrying, remark=remark)
    if job.service and rank is not None and all(task.rank != rank for task in job.tasks):
        # A copy that has been replaced is listed only for those who ask for it.
        target = route("jobs", job.id, story=1, task=rank)
        job = JobInfo.from_json(asking(partial(connection.get, target)))
    if job.has_every_task:
        wanted = (task for task in job.tasks if rank in (None, task.rank))
        return (task for task in wanted if task.attempt or not started)
    return _pages(connection, job.id, asking, task=rank, started=int(started))


def ranks_in(
    connection: AgentConnection, job: JobInfo, states: Collection[str] | None
) -> list[int]:
    if job.has_every_task:
        return [task.rank for task in job.tasks if states is None or task.state in states]
    runs = connection.get(route("jobs", job.id, "grid"))["runs"]
    wanted = (run for run in runs if states is None or run[2] in states)
    return [rank for first, last, _ in wanted for rank in range(first, last + 1)]


class EndedTasks:
    """Finds each task that has ended, once, also if no version of the job has listed it."""

    def __init__(self, connection: AgentConnection, remark: Remark) -> None:
        self._connection, self._asking = connection, partial(connection.patiently, remark=remark)
        self._ranks: list[int] = []
        self._found: set[int] = set()

    def new_in(self, job: JobInfo) -> Iterator[TaskInfo]:
        ended = sum(job.counts.get(state, 0) for state in FINAL_STATES)
        if job.has_every_task or ended <= len(self._found):
            return
        if not self._ranks:
            self._ranks = self._asking(partial(ranks_in, self._connection, job, None))
        groups = groupby(self._ranks, self._found.__contains__)
        unfound = [list(ranks) for found, ranks in groups if not found]
        ranges = [f"{ranks[0]}-{ranks[-1]}" for ranks in unfound]
        # At the end, a cancelled array has many that never started, and nothing is left to count.
        filters = {"state": ",".join(FINAL_STATES), "started": int(job.ended)}
        for start in range(0, len(ranges), _RANGES_IN_A_REQUEST):
            among = ",".join(ranges[start : start + _RANGES_IN_A_REQUEST])
            for task in _pages(self._connection, job.id, self._asking, task=among, **filters):
                self._found.add(task.rank)
                yield task


def _pages(
    connection: AgentConnection,
    job: str,
    asking: Callable[[Callable[[], Any]], Any],
    **filters: object,
) -> Iterator[TaskInfo]:
    start = 0
    while start is not None:
        target = route("jobs", job, "tasks", **filters, **{"from": start})
        page = asking(partial(connection.get, target))
        yield from map(TaskInfo.from_json, page["tasks"])
        start = page["next"]
