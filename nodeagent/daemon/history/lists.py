"""The history's part of a list of jobs, from a voter that has the whole history.

That is this node, unless it is still copying or cannot read its disk. If no voter has it whole,
this node gives what it has, and says so.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from nodeagent.daemon.calls import Calls, Question, Reply, Service
from nodeagent.daemon.history.copying import Copier
from nodeagent.daemon.history.local import READ_WITHIN, History
from nodeagent.daemon.queries import JobSelection, ListEnd, ListOrder, PageCursor
from nodeagent.errors import Refusal
from nodeagent.history.catalog import Catalog, Submission
from nodeagent.state.views import JobView


@dataclass(frozen=True, slots=True)
class StoredMatches:
    jobs: tuple[PageCursor, ...]
    end: ListEnd


@dataclass(frozen=True, slots=True)
class FindStored:
    selection: JobSelection
    most: int
    last_ended: int | None
    besides: tuple[str, ...]

    def answer(self, catalog: Catalog) -> StoredMatches:
        selection, wanted = self.selection, self.selection.filter
        page = (selection.order is ListOrder.NEWEST, after_cursor(selection), self.most)
        jobs = []
        if self.last_ended != 0:
            jobs = catalog.page(wanted, *page, self.last_ended, self.besides)
        total, whole = catalog.count(wanted, self.besides) if selection.with_total else (0, True)
        return StoredMatches(tuple(PageCursor(*job) for job in jobs), ListEnd(None, total, whole))


@dataclass(frozen=True, slots=True)
class StoredViews:
    by_id: dict[str, JobView | None]


@dataclass(frozen=True, slots=True)
class ViewStored:
    ids: tuple[str, ...]
    tasks: int | None

    def answer(self, catalog: Catalog) -> StoredViews:
        return StoredViews(catalog.views(self.ids, self.tasks))


MATCHES = Service("history.matches", FindStored, StoredMatches)
VIEWS = Service("history.views", ViewStored, StoredViews)


def after_cursor(selection: JobSelection) -> Submission | None:
    cursor = selection.cursor
    return (cursor.submitted_at, cursor.order, cursor.job) if cursor else None


class WholeHistory:
    def __init__(
        self, history: History, copier: Copier, calls: Calls, voters: Callable[[], list[str]]
    ) -> None:
        """`voters` gives the others that are up and keep a history."""
        self._history, self._copier, self._calls, self._voters = history, copier, calls, voters
        self._last_source = ""
        calls.serve(MATCHES, lambda question: self._serve(question.answer))
        calls.serve(VIEWS, lambda question: self._serve(question.answer))

    @property
    def is_here(self) -> bool:
        return not self._copier.lacks_history

    async def matches(self, question: FindStored, within: float) -> tuple[StoredMatches, bool]:
        """With whether the history that they are from is whole."""
        return await self._ask(MATCHES, question, question.answer, within)

    async def views(self, question: ViewStored) -> tuple[StoredViews, bool]:
        return await self._ask(VIEWS, question, question.answer, READ_WITHIN)

    async def _ask(
        self,
        service: Service[Question, Reply],
        question: Question,
        answer: Callable[[Catalog], Reply],
        within: float,
    ) -> tuple[Reply, bool]:
        try:
            return await self._if_whole(answer, within), True
        except Refusal as refusal:
            fault = refusal if refusal.code == "disk_fault" else None
        for node in sorted(self._voters(), key=lambda node: node != self._last_source):
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(within):
                    (reply,) = await self._calls.gather(node, service, question)
                self._last_source = node
                return reply, True
        if fault is not None:
            raise fault
        whole = self.is_here
        return await self._history.search(answer, within), whole and self.is_here

    async def _serve(self, answer: Callable[[Catalog], Reply]) -> AsyncGenerator[Reply, None]:
        if (fault := self._history.fault) is not None:
            # What waits in its memory is not in its file.
            raise Refusal(fault.code, fault.message)
        yield await self._if_whole(answer, READ_WITHIN)

    async def _if_whole(self, answer: Callable[[Catalog], Reply], within: float) -> Reply:
        if self.is_here:
            reply = await self._history.search(answer, within)
            # The file may have been set aside meanwhile.
            if self.is_here:
                return reply
        raise Refusal("history_partial", "That voter is still copying the history.")
