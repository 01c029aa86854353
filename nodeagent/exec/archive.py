"""Settled attempts: those whose results the ledger has, kept for 90 days for their logs.

A settled attempt's folder is moved into the index, with its log if that is small. It is in the
index before any of its files go, so a reader who finds nothing in the folder looks there next.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import structlog

from nodeagent.exec.folder import key_of
from nodeagent.exec.index import Archived, StoredLog
from nodeagent.exec.keeper import logfile
from nodeagent.exec.racing import first_of
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.threads import Threads
from nodeagent.exec.tree import remove_tree
from nodeagent.files import sync_folder

LOG_SECONDS = 90 * 24 * 3600
SMALL_LOG_BYTES = 64 * 1024
_BATCH = 200
_SWEEP_SECONDS = 3600.0
_REST_SECONDS = 0.2
_RETRY_SECONDS = 5.0

log = structlog.get_logger()


class Archive:
    def __init__(self, store: AttemptStore) -> None:
        self._store = store
        self._thread = Threads("exec-archive", 1)
        """One, so that archiving and removing never overlap."""
        self._pending: dict[str, None] = {}
        self._changed = asyncio.Event()

    def add(self, names: Iterable[str]) -> None:
        self._pending |= dict.fromkeys(names)
        self._changed.set()

    async def keep(self) -> None:
        await self._thread(remove_tree, self._store.log_drafts)
        while True:
            self._changed.clear()
            names = list(self._pending)[:_BATCH]
            try:
                more = await self._thread.finish(self._tidy, names)
            except OSError as error:
                log.warning("archiving_held_up", error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for name in names:
                del self._pending[name]
            if not (more or self._pending):
                await first_of(self._changed.wait(), asyncio.sleep(_SWEEP_SECONDS))
                await asyncio.sleep(_REST_SECONDS)

    async def remove_logs(self, job: str) -> int:
        """Of a job that has no attempt running here. Returns how many there were."""
        return await self._thread(self._remove_logs, job)

    async def contents(self) -> tuple[list[StoredLog], list[str]]:
        """The logs that are archived, and the job of each attempt that has yet to be."""

        def look() -> tuple[list[StoredLog], list[str]]:
            keys = filter(None, map(key_of, os.listdir(self._store.attempts)))
            return self._store.index.logs(), [key.job for key in keys]

        return await self._thread(look)

    async def take_in(self, attempts: list[Archived], draft: Path | None = None) -> None:
        """Another host's. `draft` has the segments of a large log, which comes alone."""
        await self._thread.finish(self._take_in, attempts, draft)

    async def drop_logs(self, names: list[str]) -> list[str]:
        """Of archived attempts. Returns those that had one."""
        return await self._thread.finish(self._drop_logs, names)

    def close(self) -> None:
        self._thread.close()

    # The rest blocks.

    def owners_of(self, job: str) -> set[str]:
        owners = {self._store.folder(name).read_owner() for name in self._unarchived(job)}
        return (owners | set(self._store.index.logs_of(job).values())) - {""}

    def read(self, name: str, offset: int, most: int) -> tuple[int, bytes] | None:
        """As `logfile.read`, for an attempt that has ended. None if there is no log."""
        found = None
        with contextlib.suppress(FileNotFoundError):
            found = logfile.read(str(self._store.attempts / name), offset, most)
        if (found and found[1]) or (archived := self._store.index.attempt(name)) is None:
            return found
        if archived.log is not None:
            return offset, archived.log[offset : offset + most]
        if archived.log_bytes is None:
            return found
        with contextlib.suppress(FileNotFoundError):
            return logfile.read(str(self._store.logs / name), offset, most)
        return found

    def has_log(self, name: str) -> bool:
        archived = self._store.index.attempt(name)
        return archived is not None and bool(archived.log_bytes)

    def size(self, name: str) -> int:
        if size := max(self._store.from_log_folders(name, logfile.end_offset), default=0):
            return size
        archived = self._store.index.attempt(name)
        return len(archived.log or b"") if archived else 0

    def _tidy(self, names: list[str]) -> bool:
        """True if more logs may have expired."""
        store = self._store
        if expired := store.index.attempts_before(time.time() - LOG_SECONDS, _BATCH):
            for name in expired:
                remove_tree(store.logs / name)
            store.index.drop_attempts(expired)
        attempts = list(filter(None, map(self._gather, names)))
        if attempts:
            store.index.add_attempts(attempts)
        for attempt in attempts:
            self._clear_folder(attempt)
        return bool(expired or attempts)

    def _gather(self, name: str) -> Archived | None:
        folder = self._store.folder(name)
        if not folder.path.is_dir():
            return None
        result = folder.read_bare_result()
        key = result.key if result else key_of(name)
        settled_at = (folder.path / "settled" if folder.has("settled") else folder.path).stat()
        segments = [folder.path / f"log.{start}" for start in logfile.segments(str(folder.path))]
        size = sum(segment.stat().st_size for segment in segments)
        small = size <= SMALL_LOG_BYTES and segments in ([], [folder.path / "log.0"])
        times = folder.read_times(size) if small else b""
        return Archived(
            name,
            key.job if key else "",
            folder.read_owner(),
            settled_at.st_mtime,
            size,
            replace(result, times=times) if result else None,
            b"".join(segment.read_bytes() for segment in segments) if small else None,
        )

    def _clear_folder(self, attempt: Archived) -> None:
        path, kept = self._store.attempts / attempt.name, self._store.logs / attempt.name
        if attempt.log is not None or kept.exists():
            remove_tree(path)
            return
        if not self._store.logs.exists():
            self._store.logs.mkdir(mode=0o700)
            sync_folder(self._store.root)
        path.rename(kept)
        for name in os.listdir(kept):
            if not name.startswith("log."):
                remove_tree(kept / name)

    def _take_in(self, attempts: list[Archived], draft: Path | None) -> None:
        if draft is not None:
            remove_tree(kept := self._store.logs / attempts[0].name)
            draft.rename(kept)
            sync_folder(self._store.logs)
            sync_folder(self._store.root)
        # What they have left on their own host is no reason for this one to stay on.
        logs = [it.without_unsaved(and_container=True) for it in attempts]
        self._store.index.add_attempts(logs, replacing=True)

    def _drop_logs(self, names: list[str]) -> list[str]:
        names = [name for name in names if self.has_log(name)]
        # The index first, so that a crash never leaves a part of a log that passes for the whole.
        self._store.index.drop_logs(names)
        for name in names:
            remove_tree(self._store.logs / name)
        return names

    def _unarchived(self, job: str) -> list[str]:
        names = os.listdir(self._store.attempts)
        return [name for name in names if (key := key_of(name)) and key.job == job]

    def _remove_logs(self, job: str) -> int:
        # Files go first, which on a full disk makes room for the change to the index.
        unarchived, archived = self._unarchived(job), self._store.index.logs_of(job)
        for folder in map(self._store.folder, unarchived):
            folder.remove(*(name for name in os.listdir(folder.path) if name.startswith("log.")))
        for name in archived:
            if cause := remove_tree(self._store.logs / name):
                raise OSError(0, cause)
        if archived:
            self._store.index.drop_logs(archived)
        self._store.index.give_up_unsaved(job)
        return len({*unarchived, *archived})
