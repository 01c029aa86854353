"""Answering queries, from this node's copy of the ledger and its history."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial

from nodeagent import clock
from nodeagent.cluster.freshness import known_until
from nodeagent.cluster.lookup import AttemptLocation, as_hosts_are_now, find_attempt
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview, overview_of, viewer_of
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Feature
from nodeagent.daemon.history.lists import WholeHistory
from nodeagent.daemon.history.local import History
from nodeagent.daemon.history.lookup import find
from nodeagent.daemon.job_lists import JobLister
from nodeagent.daemon.queries import (
    ATTEMPT,
    EVENTS,
    JOB,
    JOBS,
    OVERVIEW,
    REPEAT,
    Events,
    FindRepeat,
    GetAttempt,
    GetJob,
    GetOverview,
    LedgerQuery,
    ListEvents,
    revision,
)
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.model.jobs import Job
from nodeagent.model.permissions import LOOK_INSIDE
from nodeagent.model.reports import TAIL_BYTES, AttemptReport
from nodeagent.net.turns import Turns
from nodeagent.state import story
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.views import JobView, with_stacks

MAX_WAIT_FOR_CHANGE = 20.0
LOG_PIECE_BYTES = 128 * 1024
LOOK_FOR_EVENTS_EVERY = 0.2
LOOKS_AT_JOBS_PER_PASS = 2


class QueryService:
    def __init__(
        self, driver: Driver, history: History, whole: WholeHistory, features: Sequence[Feature]
    ) -> None:
        self._lister = JobLister(driver, history, whole)
        self._driver, self._history, self._features = driver, history, features
        self._looks = Turns(LOOKS_AT_JOBS_PER_PASS)

    def serve(self, calls: Calls) -> None:
        calls.serve(OVERVIEW, self._overview)
        calls.serve(JOBS, self._lister.pages)
        calls.serve(JOB, self._job)
        calls.serve(REPEAT, self._repeat)
        calls.serve(ATTEMPT, self._attempt)
        calls.serve(EVENTS, self._events)

    def _node(self, query: LedgerQuery) -> Node:
        return query.answerer(self._driver.node)

    async def _overview(self, query: GetOverview) -> AsyncGenerator[Overview, None]:
        overview = overview_of(self._node(query), query.with_work, clock.now())
        if query.with_work:
            for feature in self._features:
                feature.extend(overview, self._driver.node)
        if query.with_work and overview.index:
            # The history has all that the ledger still counts, unless it is being copied anew.
            counts = Counter(overview.jobs) | self._history.counts_with_unwritten()
            overview = replace(overview, jobs=dict(counts))
        as_of = known_until(self._driver.node, clock.now(), now := time.time())
        yield replace(overview, as_of=as_of, made_at=now)

    async def _job(self, query: GetJob) -> AsyncGenerator[JobView, None]:
        give_up_at, text = clock.now() + MAX_WAIT_FOR_CHANGE, query.job
        while True:
            # All who wait for a job wake together when it changes.
            await self._looks.wait()
            state = self._node(query).replica.state
            job = await find(state, self._history, text, query.caller, newest=query.newest)
            node = self._node(query)
            if (current := _as_it_is_now(job, node.replica.state)) is None:
                continue
            job = current
            view, text = viewer_of(node, clock.now()).job(job, query.rank), job.id
            if (as_of := known_until(node, clock.now(), time.time())) is not None:
                view = replace(view, as_of=as_of)
            if query.after is None or revision(view) != query.after or clock.now() > give_up_at:
                yield _in_depth(view, job, query)
                return
            # A reason can change while the job's record does not, so look again each second.
            look_at, seen = clock.now() + 1, node.replica.state.jobs.get(text)
            while node.replica.state.jobs.get(text) is seen and clock.now() < look_at:
                await self._driver.jobs_changed.wait(look_at - clock.now())
            if query.stale:
                give_up_at = 0
            await asyncio.sleep(0.0005 * (len(view.tasks) - 1))

    async def _repeat(self, query: FindRepeat) -> AsyncGenerator[JobView, None]:
        submit = query.submit
        if submit.job in self._node(query).replica.state.jobs:
            return
        job = self._history.unwritten.get(submit.job)
        # A history that cannot be read must not keep new jobs out.
        with contextlib.suppress(Refusal):
            job = job or await self._history.read(lambda store: store.get(submit.job))
        if job is not None:
            submit.require_same(job)
            yield viewer_of(self._node(query), clock.now()).job(job)

    async def _attempt(self, query: GetAttempt) -> AsyncGenerator[AttemptLocation, None]:
        state = self._node(query).replica.state
        job = await find(state, self._history, query.job, query.caller, query.log_from is not None)
        LOOK_INSIDE.require_on(job.id, job.owner.name, query.caller)
        rank = job.first_rank if query.first else query.rank
        place = as_hosts_are_now(state, find_attempt(job, rank, query.number))
        piece = partial(_with_piece_of_log, place.report, query.log_from)
        yield replace(place, report=await log_times.working_on(place.report.times, piece))

    async def _events(self, query: ListEvents) -> AsyncGenerator[Events, None]:
        # Without a leader the wait is short, so that the caller soon looks for one again.
        longest = 1 if query.stale else MAX_WAIT_FOR_CHANGE
        give_up_at = clock.now() + (longest if query.wait else 0)
        while (event_log := self._node(query).replica.state.event_log).last_id <= query.after:
            if clock.now() >= give_up_at:
                return
            await asyncio.sleep(LOOK_FOR_EVENTS_EVERY)
        events = event_log.after(query.after)
        yield Events(tuple(events if query.last is None else events[::-1][: query.last][::-1]))


def _in_depth(view: JobView, job: Job, query: GetJob) -> JobView:
    private = query.caller.may_touch(job.owner.name)
    if query.stacks and private:
        view = with_stacks(view, job)
    if not query.story:
        return view
    if query.rank is not None and job.tasks.get(query.rank) is None:
        raise Refusal("no_such_task", f"Job {job.id} has no task {query.rank}.")
    return replace(view, story=story.tell(job, query.rank, private, view.as_of or time.time()))


def _as_it_is_now(job: Job, state: ClusterState) -> Job | None:
    """None for one that has ended and left the ledger since it was looked up."""
    return job if job.ended and not any(job.live_attempts()) else state.jobs.get(job.id)


def _with_piece_of_log(report: AttemptReport, offset: int | None) -> AttemptReport:
    if offset is None:
        tail = report.tail[-TAIL_BYTES:]
        times = log_times.for_tail(log_times.unpack(report.times), report.log_size, tail)
        return replace(report, tail=tail, times=times)
    first = report.log_size - len(report.tail)
    start = min(max(offset, first), report.log_size)
    piece = report.tail[start - first :][:LOG_PIECE_BYTES]
    times = log_times.cut(report.times, start, start + len(piece))
    return replace(report, tail=piece, log_size=start + len(piece), times=times)
