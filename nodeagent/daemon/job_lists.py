"""Lists of jobs, from the ledger and the history together.

- The ledger is looked at before the history, so a job that moves on meanwhile is not missed.
- A page is worked out from its cursor alone, so any node can give the next.
- Long passes take turns with the loop, and each view is made from the state as it is by then.
"""

import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from operator import attrgetter
from typing import Generic, TypeVar

from nodeagent import clock
from nodeagent.cluster.freshness import known_until
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import on_hosts, states_in, viewer_of
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.history.lists import FindStored, ViewStored, WholeHistory, after_cursor
from nodeagent.daemon.history.local import READ_WITHIN, History
from nodeagent.daemon.queries import JobSelection, ListEnd, ListJobs, ListOrder, Page, PageCursor
from nodeagent.errors import Refusal
from nodeagent.history.catalog import StoredJob, Submission
from nodeagent.history.summaries import without_tasks
from nodeagent.model.jobs import Job
from nodeagent.net.turns import Turns
from nodeagent.schedule.places import Places
from nodeagent.state.job_filter import JobFilter, folded, searched_text
from nodeagent.state.views import JobView, State

TASKS_IN_A_PAGE = 100
JOBS_IN_A_PART = 5000
TASKS_IN_A_PART = 20_000
JOBS_IN_A_STEP = 2000
STEPS_PER_PASS = 1
DISK_SPARED_AFTER = 2.0
FRONT_OF_QUEUE = 30
_FINAL = {State.SUCCEEDED, State.FAILED, State.CANCELLED}

Item = TypeVar("Item", Job, JobView)
Listed = Job | JobView | StoredJob
Sorted = TypeVar("Sorted", bound=Listed)
submission_of: Callable[[Listed], Submission] = attrgetter("submitted_at", "order", "id")


@dataclass(slots=True)
class Matches(Generic[Item]):
    """The jobs that pass a filter, by kind."""

    placed: list[Item] = field(default_factory=list)
    waiting: list[Item] = field(default_factory=list)
    """Those that are to start first are first, as far as the bounds need."""
    finished: list[Item] = field(default_factory=list)
    in_the_way: set[str] = field(default_factory=set)
    """What the first of those that wait are behind."""

    def __len__(self) -> int:
        return len(self.placed) + len(self.waiting) + len(self.finished)

    def counted(self, end: ListEnd) -> ListEnd:
        total = end.total + len(self)
        return replace(end, total=total, placed=len(self.placed), waiting=len(self.waiting))

    def within_bounds(self, selection: JobSelection) -> list[Item]:
        placed = sorted(self.placed, key=submission_of)
        placed = sorted(placed, key=lambda job: job.id not in self.in_the_way)[: selection.placed]
        unfinished = (placed + self.waiting[: selection.waiting])[: selection.unfinished]
        finished = sorted(self.finished, key=attrgetter("ended_at", "order"), reverse=True)
        return finished[: selection.finished] + unfinished


def first_after_cursor(jobs: Sequence[Sorted], selection: JobSelection, most: int) -> list[Sorted]:
    newest_first = selection.order is ListOrder.NEWEST
    if (after := after_cursor(selection)) is not None:
        is_later = after.__gt__ if newest_first else after.__lt__
        jobs = [job for job in jobs if is_later(submission_of(job))]
    return sorted(jobs, key=submission_of, reverse=newest_first)[:most]


def _between(jobs: list[Job], selection: JobSelection, last: Listed | None) -> list[Job]:
    """By the time of submission alone, which spares sorting most of a long queue for each page."""
    start, stop = (it.submitted_at if it else None for it in (selection.cursor, last))
    if selection.order is ListOrder.NEWEST:
        start, stop = stop, start
    low, high = -math.inf if start is None else start, math.inf if stop is None else stop
    return [job for job in jobs if low <= job.submitted_at <= high]


class JobLister:
    def __init__(self, driver: Driver, history: History, whole: WholeHistory) -> None:
        self._driver, self._history, self._whole = driver, history, whole
        self._turns = Turns(STEPS_PER_PASS)

    def _node(self, query: ListJobs) -> Node:
        return query.answerer(self._driver.node)

    async def pages(self, query: ListJobs) -> AsyncGenerator[Page, None]:
        selection = query.selection or JobSelection(
            finished=query.finished, unfinished=query.unfinished
        )
        while True:
            jobs, end = await self._choose(query, selection)
            # The queue moves on between requests, so one that is asked for whole is given whole.
            whole = query.node or (selection.order is ListOrder.QUEUE and selection.limit is None)
            most = len(jobs) if whole else min(len(jobs), _jobs_in_a_part(selection))
            given = tasks = 0
            while given < most and (whole or tasks < TASKS_IN_A_PART):
                next_jobs = jobs[given : min(given + TASKS_IN_A_PAGE, most)]
                taken, page, lacks_some = await self._page(query, selection, next_jobs)
                end = replace(end, partial=True) if lacks_some else end
                given, tasks = given + taken, tasks + sum(len(view.tasks) for view in page.jobs)
                yield page
            resume = None
            if given < len(jobs):
                behind = jobs[given].id if selection.order is ListOrder.QUEUE else ""
                resume = PageCursor(*submission_of(jobs[given - 1]), behind)
            if query.selection is not None:
                yield Page((), replace(end, resume=resume), self._as_of(query))
            if query.selection is not None or resume is None:
                return
            selection = replace(selection, cursor=resume)

    def _as_of(self, query: ListJobs) -> float | None:
        return known_until(self._node(query), clock.now(), time.time())

    async def _choose(
        self, query: ListJobs, selection: JobSelection
    ) -> tuple[Sequence[Listed], ListEnd]:
        """In order. It has one more than fits a part, if there are more."""
        if query.node is not None:
            state = self._node(query).replica.state
            here = {key.job: state.jobs[key.job] for key in state.live_on(query.node)}
            return sorted(here.values(), key=submission_of), ListEnd()
        matches = await self._in_ledger(query, selection)
        if selection.order is ListOrder.QUEUE:
            return await self._in_queue(query, selection, matches)
        if selection.waiting is not None or selection.unfinished is not None:
            await self._bring_forward(query, selection, matches)
        most = _jobs_in_a_part(selection) + 1
        jobs, found = matches.within_bounds(selection), list[Listed]()
        # From the end that is wanted, so that what is kept seldom changes.
        if selection.order is ListOrder.NEWEST:
            jobs.reverse()
        async for some in self._in_steps(jobs):
            if some := _between(some, selection, found[-1] if len(found) == most else None):
                found = first_after_cursor([*found, *some], selection, most)
        stored, end = await self._in_history(query, selection, matches.finished, most)
        known = {job.id for job in found}
        found += (job for job in stored if job.id not in known)
        return first_after_cursor(found, selection, most), matches.counted(end)

    async def _in_steps(
        self, jobs: list[Job], step: int = JOBS_IN_A_STEP
    ) -> AsyncGenerator[list[Job], None]:
        for start in range(0, len(jobs), step):
            await self._turns.wait()
            yield jobs[start : start + step]

    async def _in_ledger(self, query: ListJobs, selection: JobSelection) -> Matches[Job]:
        state, wanted = self._node(query).replica.state, selection.filter
        placed, unfinished = on_hosts(state), dict(state.unfinished)
        others = self._history.unwritten | {job.id: job for job in state.retired()} | placed
        for job_id in others.keys() & unfinished.keys():
            if job_id in placed:
                del unfinished[job_id]
            else:
                del others[job_id]  # A recovery has brought it back.
        matches, state_of = Matches[Job](), states_in(state)
        needs_state = bool(wanted.states or wanted.words)
        async for some in self._in_steps(
            _chosen(selection, list(others.values())), TASKS_IN_A_PAGE
        ):
            for job in some:
                job = job if job.ended else state.jobs.get(job.id) or job
                if _admits(wanted, job, state_of(job) if needs_state else State.UNKNOWN):
                    (matches.finished if job.ended else matches.placed).append(job)
        if wanted.states and State.PENDING not in wanted.states:
            return matches
        async for some in self._in_steps(list(unfinished.values())):
            matches.waiting += _with_text(wanted, _chosen(selection, some))
        return matches

    async def _queued(self, query: ListJobs, jobs: list[Job], most: int | None) -> list[Job]:
        """The first of those that have a place in the queue, in its order."""
        by_id: dict[str, Job] = {}
        async for some in self._in_steps(jobs):
            by_id |= {job.id: job for job in some}
        ids, found = _queue_of(self._node(query)), list[Job]()
        while by_id and (most is None or len(found) < most):
            if not (next_ids := list(islice(ids, JOBS_IN_A_STEP))):
                break
            found += (by_id.pop(job_id) for job_id in next_ids if job_id in by_id)
            await self._turns.wait()
        return found[:most]

    async def _bring_forward(
        self, query: ListJobs, selection: JobSelection, matches: Matches[Job]
    ) -> None:
        most = min(it for it in (selection.waiting, selection.unfinished) if it is not None)
        if most < len(matches.placed) + len(matches.waiting):
            front = await self._queued(query, matches.waiting, most)
            ids = {job.id for job in front}
            others = [job for job in matches.waiting[:most] if job.id not in ids]
            matches.waiting[:most] = (front + others)[:most]
        if selection.placed is not None and selection.placed < len(matches.placed):
            node = self._node(query)
            viewer, jobs = viewer_of(node, clock.now()), node.replica.state.jobs
            for job in matches.waiting[: min(most, FRONT_OF_QUEUE)]:
                matches.in_the_way.update(viewer.prospect(jobs.get(job.id) or job).behind)

    async def _in_queue(
        self, query: ListJobs, selection: JobSelection, matches: Matches[Job]
    ) -> tuple[list[Job], ListEnd]:
        if self._node(query).leader is None:
            raise Refusal("no_quorum", "The cluster has no quorum, so its queue has no order.")
        cursor, most = selection.cursor, None
        if selection.limit is not None and cursor is None and not selection.with_total:
            most = selection.limit + 1
        jobs = await self._queued(query, matches.placed + matches.waiting, most)
        start = 0
        if cursor is not None:
            # If both have left, they have most likely started, and so have those before them.
            ids = [job.id for job in jobs]
            if cursor.job in ids:
                start = ids.index(cursor.job) + 1
            elif cursor.next_job in ids:
                start = ids.index(cursor.next_job)
        return jobs[start:], ListEnd(total=len(jobs))

    async def _in_history(
        self, query: ListJobs, selection: JobSelection, recent: list[Job], most: int
    ) -> tuple[list[StoredJob], ListEnd]:
        """`recent` has the ledger's matches, which are the last to have ended."""
        wanted, besides = selection.filter, [job.id for job in recent]
        room = None if selection.finished is None else max(selection.finished - len(recent), 0)
        none_wanted = selection.blocked or (wanted.states and _FINAL.isdisjoint(wanted.states))
        if none_wanted or (room == 0 and not selection.with_total):
            return [], ListEnd()
        state, history = self._node(query).replica.state, self._history
        written = len(state.jobs) - len(state.unfinished) - len(history.unwritten)
        ledger_has_all = self._whole.is_here and 0 < sum(history.counts.values()) <= written
        enough = ledger_has_all or room == 0
        question = FindStored(selection, most, room, tuple(besides))
        try:
            found, whole = await self._whole.matches(
                question, DISK_SPARED_AFTER if enough else READ_WITHIN
            )
        except Refusal:
            # With a disk in trouble, the everyday list makes do with what the ledger has.
            if enough or (room is not None and not wanted):
                return [], ListEnd(counted_all=ledger_has_all, partial=not enough)
            raise
        jobs = [StoredJob(it.submitted_at, it.order, it.job) for it in found.jobs]
        if whole:
            return jobs, found.end
        return jobs, replace(found.end, counted_all=False, partial=not enough)

    async def _page(
        self, query: ListJobs, selection: JobSelection, jobs: Sequence[Listed]
    ) -> tuple[int, Page, bool]:
        """Of the first few of `jobs`: how many those were, and whether it may lack some of them."""
        await self._turns.wait()
        state, unwritten = self._node(query).replica.state, self._history.unwritten
        stored: dict[str, JobView | None] = {}
        whole = True
        if gone := [it.id for it in jobs if it.id not in state.jobs and it.id not in unwritten]:
            tasks = TASKS_IN_A_PAGE if selection.with_tasks else None
            found, whole = await self._whole.views(ViewStored(tuple(gone), tasks))
            stored = found.by_id
        node, as_of = self._node(query), self._as_of(query)
        viewer, states = viewer_of(node, clock.now()), selection.filter.states
        views, taken, tasks_seen = list[JobView](), 0, 0
        for job in jobs:
            record = node.replica.state.jobs.get(job.id) or unwritten.get(job.id)
            if tasks_seen >= TASKS_IN_A_PAGE or (record is None and job.id not in stored):
                break
            taken += 1
            # A finished job names the hosts of all its tasks, and so takes them all.
            brief = not (selection.with_tasks or (record and record.ended))
            if (view := viewer.job(record, brief=brief) if record else stored[job.id]) is None:
                continue
            tasks_seen += len(view.tasks) or 1
            if not states or view.state in states:
                view = view if selection.with_tasks else without_tasks(view)
                views.append(view if as_of is None else replace(view, as_of=as_of))
        return taken, Page(tuple(views), as_of=as_of), not whole and None in stored.values()


def _jobs_in_a_part(selection: JobSelection) -> int:
    return min(selection.limit or JOBS_IN_A_PART, JOBS_IN_A_PART)


def _queue_of(node: Node) -> Iterator[str]:
    return Places(node.leader.dispatch.scheduler).in_order() if node.leader else iter(())


def _chosen(selection: JobSelection, jobs: list[Job]) -> list[Job]:
    if selection.blocked:
        jobs = [job for job in jobs if (job.hold or job.awaited) and not job.ended]
    owner = selection.filter.owner
    return jobs if owner is None else [job for job in jobs if job.owner.name == owner]


def _with_text(wanted: JobFilter, waiting: list[Job]) -> list[Job]:
    """As `_admits`, at a fraction of its cost for each job of a long queue."""
    if wanted.name:
        waiting = [job for job in waiting if wanted.name in folded(job.spec.name or "")]
    if not wanted.words:
        return waiting
    state = State.PENDING.value
    texts = [
        searched_text(job.id, job.owner.name, job.spec.name, job.spec.launch.command, state)
        for job in waiting
    ]
    for word in wanted.words:
        has_it = [word in text for text in texts]
        waiting, texts = list(compress(waiting, has_it)), list(compress(texts, has_it))
    return waiting


def _admits(wanted: JobFilter, job: Job, state: State) -> bool:
    spec = job.spec
    return wanted.admits(
        job.id, job.owner.name, spec.name, spec.launch.command, state, job.ended_at
    )
