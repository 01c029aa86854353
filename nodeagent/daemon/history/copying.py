"""Keeping the voters' and learners' histories equal.

A node misses the jobs that ended while a snapshot carried it past their entries. So each asks the
others for what they have written since it last asked. Until it has, it `lacks_history`, and a
learner that does is not promoted.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial

from nodeagent import clock
from nodeagent.cluster.node import Node
from nodeagent.daemon.calls import Calls, Service
from nodeagent.daemon.history.local import History
from nodeagent.errors import Refusal
from nodeagent.history.records import HistoryCursor, Rows, Version, in_pieces, joined
from nodeagent.history.store import HistoryStore

RETRY_AFTER = 0.5
FLUSH_WITHIN = 2.0
COPY_EVERY = 60.0
COPY_AFTER_A_WRITE = 5.0
"""By then the leader has added the job's logs."""


@dataclass(frozen=True, slots=True)
class ListVersions:
    after: HistoryCursor


@dataclass(frozen=True, slots=True)
class Versions:
    cursor: HistoryCursor
    versions: tuple[Version, ...] = ()
    complete: bool = False
    """The sender lacks nothing, as far as it knows."""


@dataclass(frozen=True, slots=True)
class GetRows:
    ids: tuple[str, ...]


VERSIONS = Service("history.versions", ListVersions, Versions)
ROWS = Service("history.rows", GetRows, Rows)


async def versions_of(
    calls: Calls, node: str, after: HistoryCursor
) -> AsyncGenerator[Versions, None]:
    """Page after page. The last is empty."""
    while True:
        (page,) = await calls.gather(node, VERSIONS, ListVersions(after))
        yield page
        if not page.versions:
            return
        after = page.cursor


async def export(calls: Calls, holders: list[str]) -> AsyncGenerator[Rows, None]:
    """Every row, from the first holder that has them all, or else from each that answers."""
    complete, incomplete, causes = list[str](), list[str](), list[str]()
    for node in holders:
        try:
            (first,) = await calls.gather(node, VERSIONS, ListVersions(HistoryCursor()))
        except Refusal as refusal:
            causes.append(refusal.message)
            continue
        (complete if first.complete else incomplete).append(node)
    if not (complete or incomplete):
        raise Refusal("unreachable", f"No voter gives its history of finished jobs. {causes[0]}")
    for node in complete[:1] or incomplete:
        async for page in versions_of(calls, node, HistoryCursor()):
            ids = tuple(each.id for each in page.versions)
            async with contextlib.aclosing(calls.call(node, ROWS, GetRows(ids))) as replies:
                async for rows in joined(replies):
                    yield rows


class Copier:
    def __init__(
        self,
        history: History,
        node: Node,
        calls: Calls,
        peers: Callable[[], list[str]],
        on_change: Callable[[], None],
    ) -> None:
        """`peers` gives the nodes that are up and keep a history."""
        self._history, self._node, self._calls = history, node, calls
        self._peers, self._on_change = peers, on_change
        self._seen: tuple[object, ...] | None = None
        self._copied_for: object = None
        self._generation = node.generation
        self._wanted = asyncio.Event()
        self._due_at = 0.0
        calls.serve(VERSIONS, self._versions)
        calls.serve(ROWS, self._rows)

    @property
    def lacks_history(self) -> bool:
        # The node may not have taken a step since the file was set aside.
        if self._seen is None or self._seen[-1] != self._history.edition:
            return True
        return self._seen != self._copied_for

    def stepped(self, wrote: bool) -> None:
        node = self._node
        # A removed voter's own log still calls it one.
        holds = node.id in node.follower.summary.voters or node.id in node.raft.log.roster.learners
        seen = (id(node.replica), node.generation, self._history.edition) if holds else None
        if seen != self._seen:
            self._seen, self._copied_for, self._due_at = seen, None, 0.0
            self._wanted.set()
            self._on_change()
        elif wrote and self._due_at > clock.now() + COPY_AFTER_A_WRITE:
            self._due_at = clock.now() + COPY_AFTER_A_WRITE
            self._wanted.set()

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            if (seen := self._seen) is not None and clock.now() >= self._due_at:
                self._due_at = clock.now() + COPY_EVERY
                if await self._copy() and seen == self._seen and self.lacks_history:
                    self._copied_for = seen
                    self._on_change()
                if self.lacks_history:
                    self._due_at = min(self._due_at, clock.now() + RETRY_AFTER)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._due_at - clock.now() if self._seen else None):
                    await self._wanted.wait()

    async def _copy(self) -> bool:
        """Whether this node now has all that it can get."""
        node, generation = self._node, self._node.generation
        leader, members = node.raft.leader, node.raft.log.roster.members
        # A recovery may begin on a host that never held the ledger.
        recovered = generation != self._generation
        sources = [peer for peer in self._peers() if recovered or peer in members]
        enough = False
        missed = not sources and leader != node.id
        for source in sorted(sources, key=lambda peer: peer != leader):
            try:
                if await self._copy_from(source) and source == leader:
                    enough = True
            except Refusal:
                missed = True
        if not missed:
            self._generation = generation
        return enough or not missed

    async def _copy_from(self, source: str) -> bool:
        history, complete = self._history, False
        start = await history.read(lambda store: store.cursor_of(source))
        async for page in versions_of(self._calls, source, start):
            complete = page.complete
            if ids := await history.read(partial(_lacking, page.versions)):
                call = self._calls.call(source, ROWS, GetRows(ids))
                async with contextlib.aclosing(call):
                    async for reply in joined(call):
                        await history.write(partial(HistoryStore.merge, rows=reply.rows))
            if page.versions:
                await history.write(
                    partial(HistoryStore.set_cursor, node=source, cursor=page.cursor)
                )
        return complete

    async def _versions(self, question: ListVersions) -> AsyncGenerator[Versions, None]:
        complete = not self.lacks_history
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_WITHIN):
                await self._history.flush()
        cursor, versions = await self._history.read(lambda store: store.versions(question.after))
        yield Versions(cursor, versions, complete)

    async def _rows(self, question: GetRows) -> AsyncGenerator[Rows, None]:
        ids = list(reversed(question.ids))
        while ids:
            for piece in in_pieces(await self._history.read(lambda store: store.rows(ids))):
                yield piece


def _lacking(versions: tuple[Version, ...], store: HistoryStore) -> tuple[str, ...]:
    return tuple(each.id for each in versions if store.lacks(each))
