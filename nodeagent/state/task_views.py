"""Any of an array's tasks, or the states of all, at a cost that does not grow with the rest."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from nodeagent.model.jobs import Job
from nodeagent.model.spec import MAX_ARRAY_INDEX, IndexRange
from nodeagent.model.task import Stage
from nodeagent.state.views import STATE_IN_STAGE, State, TaskView, Viewer

LOOKS_IN_A_PAGE = 2500
LOOKS_FOR_A_VIEW = 10
_STAGE_OF = {state: stage for stage, state in STATE_IN_STAGE.items()}

Run = tuple[int, int, State]
"""The first and the last of tasks in one state, with no index missing between them."""


@dataclass(frozen=True, slots=True)
class TaskFilter:
    states: tuple[State, ...] = tuple(State)
    among: tuple[IndexRange, ...] = (IndexRange(0, MAX_ARRAY_INDEX),)
    """Each ends before the next begins."""
    started: bool = False
    """Only those that have had an attempt."""

    def applied_to(self, tasks: Iterable[TaskView], start: int) -> list[TaskView]:
        by_rank = {task.rank: task for task in tasks if task.rank >= start and self.admits(task)}
        ranks = list(by_rank)
        return [by_rank[rank] for rank in ranks_among(ranks, self.among)]

    def admits(self, task: TaskView) -> bool:
        """Whatever its index."""
        return task.state in self.states and (task.attempt > 0 or not self.started)


@dataclass(frozen=True, slots=True)
class TaskPage:
    tasks: tuple[TaskView, ...]
    resume: int | None = None
    """The index from which there may be more."""


def ranks_among(ranks: Sequence[int], ranges: Iterable[IndexRange]) -> Iterator[int]:
    for each in ranges:
        near = ranks[bisect_left(ranks, each.first) : bisect_left(ranks, each.last + 1)]
        yield from filter(each.indexes.__contains__, near)


def page_of(viewer: Viewer, job: Job, wanted: TaskFilter, start: int, most: int) -> TaskPage:
    """It may stop short of `most`, since it shares a thread with the ledger's heartbeats."""
    stages = {_STAGE_OF.get(state, Stage.PLACED) for state in wanted.states}
    view_of, views, looks = viewer.tasks_of(job), list[TaskView](), 0
    for each in wanted.among:
        if each.last < start:
            continue
        ranks = heapq.merge(*(job.tasks.ranks_in(it, max(start, each.first)) for it in stages))
        for rank in takewhile(each.last.__ge__, ranks):
            if looks >= LOOKS_IN_A_PAGE or len(views) >= most:
                return TaskPage(tuple(views), rank)
            looks += 1
            if rank in each.indexes and (not wanted.started or job.tasks.has_run(rank)):
                looks += LOOKS_FOR_A_VIEW
                if wanted.admits(view := view_of(job.tasks[rank])):
                    views.append(view)
    return TaskPage(tuple(views))


def runs_of(viewer: Viewer, job: Job) -> Iterator[Run]:
    """Of a large array as it is at the call, however late they are taken."""
    view_of = viewer.tasks_of(job)
    placed = {task.rank: view_of(task).state for task in job.tasks.in_stage(Stage.PLACED)}

    def pieces() -> Iterator[Run]:
        for stage, ranks in job.tasks.runs():
            if stage is not Stage.PLACED and ranks[-1] - ranks[0] < len(ranks):
                yield ranks[0], ranks[-1], STATE_IN_STAGE[stage]
            else:
                yield from ((it, it, placed.get(it) or STATE_IN_STAGE[stage]) for it in ranks)

    return joined(pieces())


def joined(pieces: Iterable[Run]) -> Iterator[Run]:
    run = None
    for first, last, state in pieces:
        if run and run[1:] == (first - 1, state):
            first = run[0]
        elif run:
            yield run
        run = (first, last, state)
    if run:
        yield run
