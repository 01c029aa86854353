"""This node's copy of the history.

- A job is written as its end is applied, and is on disk before a snapshot can leave it out. So a
  crash loses none: the ledger's entries are applied again.
- On a full disk it waits in memory, and the latest are in the snapshot too.
- The ledger knows nothing of it, and so it needs no feature level.
- Reads have a connection and a thread of their own, and do not wait for a slow write. So have
  lists, so that a slow search holds up no look-up.
"""

import asyncio
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import structlog

from nodeagent import clock
from nodeagent.codec import Malformed
from nodeagent.daemon.notifier import Notifier
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.threads import Threads
from nodeagent.history import store as stores
from nodeagent.history.catalog import Catalog
from nodeagent.history.store import HistoryStore
from nodeagent.model.jobs import Erasure, Job
from nodeagent.state.views import final_state

T = TypeVar("T")

WRITE_EVERY = 0.5
READ_WITHIN = 10.0
PRUNE_EVERY = 600.0
"""Also the wait after a start, by when a clock that was wrong at boot has been set."""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

log = structlog.get_logger()


class _Connection:
    """Opened at its first use, and again after the file was set aside."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._thread = path, Threads(name, 1)
        self._store: HistoryStore | None = None
        self._edition = 0

    async def call(self, work: Callable[[HistoryStore], T], edition: int) -> T:
        def run() -> T:
            if self._store is not None and self._edition != edition:
                self._store.close()
                self._store = None
            if self._store is None:
                self._store, self._edition = HistoryStore(self._path), edition
            return work(self._store)

        return await self._thread(run)

    def close(self) -> None:
        self._thread.close()


class History:
    def __init__(self, path: Path, host: str) -> None:
        self._path, self._host = path, host
        self._writer = _Connection(path, "history-write")
        self._reader = _Connection(path, "history-read")
        self._lister = _Connection(path, "history-list")
        self._queue: list[Job | Erasure] = []
        self._taken = self._written = 0
        self._wanted = asyncio.Event()
        self.written = Notifier()
        self.edition = 0
        """Rises when a damaged file is set aside."""
        self.fault: Reason | None = None
        self.counts: dict[str, int] = {}
        """Jobs by state, as of the last write."""
        self._last_end = 0.0

    def take(self, changes: list[Job | Erasure]) -> None:
        if changes:
            self._queue += changes
            self._taken += len(changes)
            self._wanted.set()

    @property
    def unwritten(self) -> dict[str, Job]:
        return {change.id: change for change in self._queue if isinstance(change, Job)}

    def counts_with_unwritten(self) -> Counter[str]:
        """One that ended no later than a stored one may be stored too, as after a restart."""
        new = (job for job in self.unwritten.values() if (job.ended_at or 0.0) > self._last_end)
        return Counter(self.counts) + Counter(final_state(job).value for job in new)

    async def flush(self) -> None:
        """It gives up on a disk that is full, since the ledger must go on so that jobs can end."""
        taken = self._taken
        while self._written < taken and self.fault is None:
            await self.written.wait()

    def is_being_erased(self, job: Job) -> bool:
        erasures = (change for change in self._queue if isinstance(change, Erasure))
        return any(each.job == job.id and each.by.may_touch(job.owner.name) for each in erasures)

    async def read(self, work: Callable[[HistoryStore], T]) -> T:
        return await self._read(self._reader, work, READ_WITHIN)

    async def search(self, work: Callable[[Catalog], T], within: float = READ_WITHIN) -> T:
        return await self._read(self._lister, lambda store: work(store.catalog), within)

    async def _read(
        self, reader: _Connection, work: Callable[[HistoryStore], T], within: float
    ) -> T:
        try:
            async with asyncio.timeout(within):
                return await self._call(reader, work)
        except TimeoutError:
            raise self._refusal("its disk does not answer") from None

    async def write(self, work: Callable[[HistoryStore], T]) -> T:
        result, self.counts, self._last_end = await self._call(
            self._writer, lambda store: (work(store), store.counts(), store.last_end())
        )
        return result

    async def keep_writing(self) -> None:
        try:
            while await self._wanted.wait():
                self._wanted.clear()
                await self._write_queue()
                await asyncio.sleep(WRITE_EVERY)
        finally:
            self._writer.close()
            self._reader.close()
            self._lister.close()

    async def keep_within_bounds(self) -> None:
        while True:
            await asyncio.sleep(PRUNE_EVERY)
            try:
                if await asyncio.to_thread(self._path.exists):
                    while await self.write(_prune_for_a_moment):
                        pass
            except Refusal as refusal:
                log.warning("cannot prune the history", reason=refusal.message)

    async def _write_queue(self) -> None:
        batch = self._queue[:]
        try:
            await self.write(lambda store: store.apply(batch))
        except Refusal as refusal:
            self.fault = refusal.reason
            self._wanted.set()
        else:
            del self._queue[: len(batch)]
            self._written, self.fault = self._written + len(batch), None
        self.written.notify()

    async def _call(self, connection: _Connection, work: Callable[[HistoryStore], T]) -> T:
        edition = self.edition
        try:
            return await connection.call(work, edition)
        except (sqlite3.Error, OSError, Malformed) as error:
            damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE
            if damaged and edition == self.edition:
                log.error("the history is damaged, and is copied anew", path=str(self._path))
                await asyncio.to_thread(stores.set_aside, self._path)
                self.edition += 1
            raise self._refusal(error) from None

    def _refusal(self, cause: object) -> Refusal:
        message = f"{self._host} cannot use its history of finished jobs, {self._path} ({cause})."
        return Refusal("disk_fault", message)


def _prune_for_a_moment(store: HistoryStore) -> bool:
    until = clock.now() + WRITE_EVERY
    while (more := store.prune(time.time())) and clock.now() < until:
        pass
    return more
