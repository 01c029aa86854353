"""A task's log from any node: from its host, or its last lines from the ledger.

Chunks come in order and never overlap, so a jump in their offsets is output that is missing. An
empty chunk gives only an offset: where a tail begins, or where a log whose end is missing ends.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from nodeagent.cluster.lookup import AttemptLocation
from nodeagent.daemon.calls import Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.last_lines import find_last_lines
from nodeagent.daemon.queries import ATTEMPT, GetAttempt
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.exec.executor import Executor
from nodeagent.exec.folder import name_of
from nodeagent.exec.readers import log_of
from nodeagent.model.launch import AttemptKey
from nodeagent.model.moves import lost_with
from nodeagent.model.reports import AttemptReport, Ending, Phase
from nodeagent.net.streams import LinkError

RETRY_AFTER = (0.02, 1.0)


@dataclass(frozen=True, slots=True)
class ReadLog:
    key: AttemptKey
    offset: int = 0
    follow: bool = False
    tail: int | None = None
    """Starts no further than this from the end. Without `follow`, it also stops at that end."""
    timestamps: bool = False


@dataclass(frozen=True, slots=True)
class Chunk:
    offset: int
    data: bytes
    times: bytes = b""
    """As `log_times` packs them. They may cover less than the data, or more."""


@dataclass(frozen=True, slots=True)
class Missing:
    """Says why the reader does not get what comes next in the log."""

    why: str


Item = Chunk | Missing | str
"""Text is a remark for the reader."""

LOG = Service("log", ReadLog, Chunk)


class Logs:
    def __init__(self, executor: Executor, cluster: Cluster) -> None:
        self._executor, self._cluster = executor, cluster
        cluster.calls.serve(LOG, self._read_own)

    async def _read_own(self, question: ReadLog) -> AsyncGenerator[Chunk, None]:
        with self._executor.work.readers.reading(log_of(name_of(question.key))):
            async with contextlib.aclosing(self._chunks(question)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _chunks(self, question: ReadLog) -> AsyncGenerator[Chunk, None]:
        key, follow, position = question.key, question.follow, question.offset
        # Measured first, or what a running task writes meanwhile would seem to be missing.
        end = await self._executor.log_size(key)
        if question.tail is not None:
            position = max(position, end - question.tail)
        announce = question.tail is not None
        async for offset, data in self._executor.read_log(key, position, follow):
            if announce and offset > position:
                yield Chunk(position, b"")
            position, announce, times = offset + len(data), False, b""
            if question.timestamps:
                times = await self._executor.log_times(key, offset, position)
            yield Chunk(offset, data, times)
            if question.tail is not None and position >= end and not follow:
                return
        if follow:
            end = await self._executor.log_size(key)
        if position < end:
            if announce:
                yield Chunk(position, b"")
            yield Chunk(end, b"")

    async def read(
        self, query: GetAttempt, place: AttemptLocation, wanted: ReadLog, lines: int | None = None
    ) -> AsyncGenerator[Item, None]:
        """Yields the log of the attempt at `place`, or with `lines` only so many of its last."""
        pause, remarked, follow = RETRY_AFTER[0], False, wanted.follow
        query = replace(query, job=wanted.key.job, number=wanted.key.number)
        reading = _Reading(wanted, lines)
        while True:
            from_host = partial(self._read_host, place)
            try:
                async with contextlib.aclosing(reading.go_on(from_host)) as items:
                    async for item in items:
                        remarked = False
                        yield item
                return
            except Refusal as refusal:
                silent = isinstance(refusal, LinkError)
            why = f"{place.host} {'is not answering' if silent else 'no longer has the log'}"
            if place.moves:
                # It may have been moved since it was looked up.
                place = await self._locate_again(query, place)
                why = f"the log was {lost_with(place.host)}" if place.disk_lost else why
            for node, custodian in place.custodians.items():
                from_custodian = partial(self._read_host, replace(place, node=node))
                try:
                    async with contextlib.aclosing(reading.go_on(from_custodian)) as items:
                        async for item in items:
                            yield item
                    return
                except LinkError:
                    why = f"{custodian}, to which the log may have been moved, is not answering"
                except Refusal:
                    continue
            if place.report.phase is Phase.ENDED:
                async for item in reading.go_on(partial(self._read_copy, query, place, why)):
                    yield item
                return
            if silent and not follow:
                raise Refusal("host_silent", f"The log is on {place.host}, which is not answering.")
            if place.abandoned:
                yield Missing(f"{why}, so the rest of this attempt's log cannot be shown")
            if place.abandoned or not follow:
                return
            if silent and not remarked:
                remarked = True
                yield f"{why}; waiting for it"
            await asyncio.sleep(pause)
            pause = min(2 * pause, RETRY_AFTER[1])
            place = await self._locate_again(query, place)

    async def _read_host(
        self, place: AttemptLocation, wanted: ReadLog
    ) -> AsyncGenerator[Item, None]:
        """The host is not asked for what the ledger has."""
        report = place.report
        if report.phase is Phase.ENDED:
            wanted = replace(wanted, offset=_start_of(wanted, report))
            if _has_the_rest(report, wanted):
                data = report.tail[len(report.tail) - (report.log_size - wanted.offset) :]
                yield Chunk(wanted.offset, data, report.times)
                return
        async with contextlib.aclosing(self._cluster.calls.call(place.node, LOG, wanted)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _read_copy(
        self, query: GetAttempt, place: AttemptLocation, why: str, wanted: ReadLog
    ) -> AsyncGenerator[Item, None]:
        """From the history, a piece at a time, since many may be reading."""
        whole, offset = place.report, _start_of(wanted, place.report)
        while True:
            piece = whole
            if offset < whole.log_size and not _has_the_rest(whole, replace(wanted, offset=offset)):
                piece = (await self._locate_again(replace(query, log_from=offset), place)).report
            for item in _kept_by_ledger(piece, offset, why):
                yield item
            if not offset < piece.log_size < whole.log_size:
                return
            offset = piece.log_size

    async def _locate_again(self, query: GetAttempt, known: AttemptLocation) -> AttemptLocation:
        try:
            return (await self._cluster.query(ATTEMPT, query))[0]
        except Refusal as refusal:
            if isinstance(refusal, LinkError) or refusal.code == "no_quorum":
                return known
            raise


_Source = Callable[[ReadLog], AsyncGenerator[Item, None]]


@dataclass
class _Reading:
    """How far one reader has come, so that it can go on from another source."""

    wanted: ReadLog
    lines: int | None
    end: int | None = None
    """Where the last lines ended when they were counted, unless it follows."""

    async def go_on(self, source: _Source) -> AsyncGenerator[Item, None]:
        if self.lines is not None:
            read = partial(self._read_bytes, source)
            start, end = await find_last_lines(read, self.lines, self.wanted.offset)
            self.wanted, self.lines = replace(self.wanted, offset=start), None
            self.end = None if self.wanted.follow or not end else end
            yield Chunk(start, b"")
        if self._is_done():
            return
        async with contextlib.aclosing(source(self.wanted)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    if self.end is not None:
                        item = replace(item, data=item.data[: max(self.end - item.offset, 0)])
                    offset = item.offset + len(item.data)
                    self.wanted = replace(self.wanted, offset=offset, tail=None)
                yield item
                if self._is_done():
                    return

    def _is_done(self) -> bool:
        return self.end is not None and self.wanted.offset >= self.end

    async def _read_bytes(
        self, source: _Source, offset: int, tail: int | None
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        wanted = ReadLog(self.wanted.key, offset, tail=tail)
        async with contextlib.aclosing(source(wanted)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    yield item.offset, item.data


def _start_of(wanted: ReadLog, report: AttemptReport) -> int:
    return max(wanted.offset, 0 if wanted.tail is None else report.log_size - wanted.tail)


def _has_the_rest(report: AttemptReport, wanted: ReadLog) -> bool:
    if not 0 < report.log_size - wanted.offset <= len(report.tail):
        return False
    return not wanted.timestamps or log_times.covers(report.times, wanted.offset, report.log_size)


def _kept_by_ledger(report: AttemptReport, offset: int, why: str) -> Iterator[Item]:
    size = report.log_size
    start = max(offset, size - len(report.tail))
    # The host of a lost attempt may never have said how much it wrote.
    if start > offset or (not size and report.ending is Ending.LOST):
        yield Missing(f"{why}, so this is only what the ledger kept of the log's end")
    if offset < size:
        yield Chunk(start, report.tail[len(report.tail) - (size - start) :], report.times)
