"""Reading the ledger from any node: from the leader, or without quorum from the freshest voter."""

import asyncio
import contextlib
import enum
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from nodeagent import clock
from nodeagent.cluster.freshness import confirmed_until
from nodeagent.cluster.lookup import AttemptLocation
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview
from nodeagent.codec import Codec
from nodeagent.daemon.calls import Calls, Reply, Service
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.net.streams import LinkError
from nodeagent.state.events import Event
from nodeagent.state.job_commands import Submit
from nodeagent.state.job_filter import JobFilter
from nodeagent.state.views import JobView

# Long enough for an election, which a reader should see as a pause.
WAIT_FOR_LEADER = 2.0
WAIT_FOR_VOTERS = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class LedgerQuery:
    stale: bool = False
    """An answer from a node that does not lead is wanted too."""

    def answerer(self, node: Node) -> Node:
        """The node, as long as it may answer."""
        if node.leader is None and not self.stale:
            raise Refusal("not_leader", "That node no longer leads.")
        return node


@dataclass(frozen=True, slots=True)
class GetOverview(LedgerQuery):
    with_work: bool = True


@dataclass(frozen=True, slots=True)
class PageCursor:
    """The last job of a page. It means the same on every node."""

    submitted_at: float
    order: int
    job: str
    next_job: str = ""
    """In the queue, the one that was behind it."""


class ListOrder(enum.StrEnum):
    OLDEST = "oldest"
    NEWEST = "newest"
    QUEUE = "queue"


@dataclass(frozen=True, slots=True)
class JobSelection:
    """The filter comes first, then the bounds on each kind of job, and then the page."""

    filter: JobFilter = field(default_factory=JobFilter)
    finished: int | None = None
    """At most this many finished jobs, those that ended last."""
    placed: int | None = None
    """At most this many of the others that are on hosts: those that the queue is behind first."""
    waiting: int | None = None
    """At most this many of the rest: the front of the queue, and then the oldest."""
    unfinished: int | None = None
    """At most this many of those two kinds together, in that order."""
    order: ListOrder = ListOrder.OLDEST
    cursor: PageCursor | None = None
    limit: int | None = None
    with_tasks: bool = True
    with_total: bool = False
    blocked: bool = False
    """Only the jobs that are held, or wait for others to end."""


@dataclass(frozen=True, slots=True)
class ListJobs(LedgerQuery):
    finished: int | None = None
    node: str | None = None
    unfinished: int | None = None
    selection: JobSelection | None = None
    """In place of the others. The answer may stop early, and its end says where to go on."""


@dataclass(frozen=True, slots=True)
class GetJob(LedgerQuery):
    job: str
    caller: Owner
    after: str | None = None
    """Waits, for a while, until the job's revision is no longer this."""
    newest: bool = False
    """A name that several unfinished jobs share means the newest, and is not refused."""
    stacks: bool = False
    """With its tasks' stacks, if the caller may look inside it."""
    story: bool = False
    rank: int | None = None
    """The story is to be of this task alone."""


@dataclass(frozen=True, slots=True)
class FindRepeat(LedgerQuery):
    """Has no reply unless the history has a job of that id."""

    submit: Submit


@dataclass(frozen=True, slots=True)
class GetAttempt(LedgerQuery):
    job: str
    caller: Owner
    rank: int = 0
    number: int | None = None
    log_from: int | None = None
    """The report's `tail` and `log_size` are to be of the next piece of the history's copy."""
    first: bool = False
    """No task was named, so it is the first, whatever its index."""


@dataclass(frozen=True, slots=True)
class ListEvents(LedgerQuery):
    after: int = 0
    last: int | None = None
    wait: bool = False
    """Waits, for a while, until there is one."""


@dataclass(frozen=True, slots=True)
class Events:
    events: tuple[Event, ...]


@dataclass(frozen=True, slots=True)
class ListEnd:
    resume: PageCursor | None = None
    total: int = 0
    """How many pass the filter, if that was asked."""
    counted_all: bool = True
    """Or else there may be more."""
    placed: int = 0
    waiting: int = 0
    """These two are parts of `total`."""
    partial: bool = False
    """Finished jobs may be missing, since no voter has given its whole history."""


@dataclass(frozen=True, slots=True)
class Page:
    jobs: tuple[JobView, ...]
    end: ListEnd | None = None
    """On the last page for a selection. An agent that knows of none lists all that it has."""
    as_of: float | None = None


Query = TypeVar("Query", bound=LedgerQuery)
OVERVIEW = Service("overview", GetOverview, Overview)
JOBS = Service("jobs", ListJobs, Page)
JOB = Service("job", GetJob, JobView)
REPEAT = Service("repeat", FindRepeat, JobView)
ATTEMPT = Service("attempt", GetAttempt, AttemptLocation)
EVENTS = Service("events", ListEvents, Events)
_VIEW: Codec[JobView] = Codec(JobView)


def revision(view: JobView) -> str:
    """It leaves out what only some callers get, and the clock's part in `as_of`."""
    if view.as_of is not None:
        view = replace(view, as_of=0.0)
    if view.story or any(task.stacks for task in view.tasks):
        tasks = tuple(replace(task, stacks="") for task in view.tasks)
        view = replace(view, tasks=tasks, story=None)
    return f"{zlib.crc32(_VIEW.encode(view)):08x}"


class LedgerReader:
    def __init__(self, driver: Driver, calls: Calls, voters: Callable[[], set[str]]) -> None:
        self._driver, self._calls, self._voters = driver, calls, voters
        self._started_at = clock.now()

    async def from_leader(self, service: Service[Query, Reply], query: Query) -> list[Reply] | None:
        driver, give_up_at = self._driver, None
        while True:
            if leader := driver.leader:
                replies = await self._while_leading(leader, service, query)
                if replies is not None:
                    return replies
            heard_at = max(driver.node.follower.heard_at, self._started_at)
            give_up_at = give_up_at or min(clock.now(), heard_at + 1) + WAIT_FOR_LEADER
            if clock.now() >= give_up_at:
                return None
            if driver.leader == leader:
                await driver.changed.wait(0.1)

    async def _while_leading(
        self, leader: str, service: Service[Query, Reply], query: Query
    ) -> list[Reply] | None:
        """A frozen leader is given up as soon as there is another, not when the call times out."""

        async def deposed() -> None:
            while self._driver.leader == leader:
                await self._driver.changed.wait(0.25)

        asking = asyncio.ensure_future(self._calls.gather(leader, service, query))
        watching = asyncio.ensure_future(deposed())
        both: list[asyncio.Future[Any]] = [asking, watching]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            return asking.result() if asking.done() else None
        except Refusal as refusal:
            if isinstance(refusal, LinkError) or refusal.code == "not_leader":
                return None
            raise
        finally:
            asking.cancel()
            watching.cancel()

    async def poll(self, nodes: Iterable[str]) -> dict[str, Overview]:
        """Those that answer, each with its own copy of the ledger, which may be empty."""
        answers: dict[str, Overview] = {}

        async def ask(node: str) -> None:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(WAIT_FOR_VOTERS):
                    query = GetOverview(stale=True)
                    (answers[node],) = await self._calls.gather(node, OVERVIEW, query)

        await asyncio.gather(*map(ask, nodes))
        return answers

    async def poll_voters(self) -> dict[str, Overview]:
        """Each copy says how old it is."""
        copies = await self.poll(self._voters())
        return {node: self.dated(copy) for node, copy in copies.items() if copy.index}

    def dated(self, copy: Overview) -> Overview:
        """For one that does not know its own age: it is as good as the last beat that it has."""
        if copy.as_of is not None:
            return copy
        if copy.leader is not None:
            return replace(copy, as_of=time.time())
        confirmed = confirmed_until(self._driver.node, copy.freshness, clock.now(), time.time())
        return replace(copy, as_of=max(confirmed, copy.head_since) or None)

    async def _from_other_histories(
        self, service: Service[Query, Reply], query: Query, refusal: Refusal
    ) -> list[Reply] | None:
        """For a leader that is still copying its own, cannot read it, or is too old to have one."""
        summary = self._driver.node.follower.summary
        missed = refusal.code == "no_such_job" and not summary.whole_history
        if isinstance(query, GetJob | GetAttempt) and (missed or refusal.code == "disk_fault"):
            for node in sorted(set(summary.voters) - {self._driver.leader}):
                with contextlib.suppress(Refusal, TimeoutError):
                    async with asyncio.timeout(WAIT_FOR_VOTERS):
                        found = await self._calls.gather(node, service, replace(query, stale=True))
                    return [_for_the_leader(reply) for reply in found]
        return None

    async def read(self, service: Service[Query, Reply], query: Query) -> list[Reply]:
        try:
            replies = await self.from_leader(service, query)
        except Refusal as refusal:
            if found := await self._from_other_histories(service, query, refusal):
                return found
            raise
        if replies is not None:
            return replies
        copies = await self.poll_voters()
        if not copies:
            raise Refusal(
                "no_quorum",
                "No voter answers, so the ledger cannot be read; `nodeagentctl status` says "
                "which are missing.",
            )
        freshest = max(copies, key=lambda node: copies[node].freshness)
        try:
            replies = await self._calls.gather(freshest, service, replace(query, stale=True))
        except Refusal as refusal:
            if refusal.code != "no_such_job":
                raise
            message = "The cluster has no quorum, and the voters that answer do not know that job."
            raise Refusal("no_quorum", message) from None
        return [_with_age(reply, copies[freshest].as_of) for reply in replies]


def _for_the_leader(reply: Any) -> Any:
    """A job that the leader's ledger no longer has is finished, so no copy of it is old."""
    finished = isinstance(reply, JobView) and reply.ended_at is not None
    return replace(reply, as_of=None) if finished else reply


def _with_age(reply: Any, as_of: float | None) -> Any:
    """An agent of level 1 gives none."""
    if not isinstance(reply, JobView | Page) or reply.as_of is not None:
        return reply
    if isinstance(reply, Page):
        reply = replace(reply, jobs=tuple(_with_age(view, as_of) for view in reply.jobs))
    return replace(reply, as_of=as_of)
