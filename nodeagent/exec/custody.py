"""Finished tasks' folders and logs: what this host holds, giving them up, and keeping another's.

- A copy counts once it is synced, has been read back, and is in the index. Owner and age stay.
- Nothing is given up while it is being read, or while an attempt of its task runs here.
"""

import contextlib
import hashlib
import os
import secrets
import stat
from collections.abc import AsyncGenerator, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent.errors import Reason, Refusal
from nodeagent.exec import tree
from nodeagent.exec.archive import Archive
from nodeagent.exec.export import Export
from nodeagent.exec.index import Archived, StoredLog, WorkFolder
from nodeagent.exec.readers import log_of
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.threads import Threads
from nodeagent.exec.transfer import Batch, Caveat, Data, FileEntry, TreeWriter
from nodeagent.exec.work import WorkFolders
from nodeagent.model.reports import Written
from nodeagent.sizes import rounded

Batches = AsyncGenerator[Batch, None]
_PAGE = 500


@dataclass(frozen=True, slots=True)
class Holdings:
    folders: list[WorkFolder]
    logs: list[StoredLog]
    unfinished: int
    """Attempts that run, or whose folders and logs are still being put away, and moves to here."""
    unsaved: list[Archived]


@dataclass(frozen=True, slots=True)
class GivenUp:
    """The rest of what was asked for has been removed."""

    busy: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    """Something else removed or took these first."""


class _TreeDigest:
    """Of the names, kinds and contents in a stream, however that is cut into batches."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def take(self, batch: Batch) -> None:
        for it in batch.pieces:
            if isinstance(it, FileEntry):
                self._hash.update(
                    repr((it.path, stat.S_IFMT(it.mode), it.size, it.target)).encode()
                )
            elif isinstance(it, Data):
                self._hash.update(it.data)
            elif isinstance(it, Caveat) and it.missing:
                # The file's name is its owner's to know, and this is shown to everyone.
                raise Refusal("bad_copy", "some of it is not its owner's to read")

    async def passing(self, batches: Batches) -> Batches:
        async with contextlib.aclosing(batches):
            async for batch in batches:
                self.take(batch)
                yield batch

    def check(self, top: Path) -> None:
        """Blocks."""
        stored = _TreeDigest()
        for batch in Export(top, None, b"").batches(b"", None):
            stored.take(batch)
        if stored._hash.digest() != self._hash.digest():
            raise Refusal("bad_copy", "the copy differs from what was sent")


class Custody:
    def __init__(self, host: str, store: AttemptStore, work: WorkFolders, archive: Archive) -> None:
        self._host, self._store, self._work, self._archive = host, store, work, archive
        self._threads = Threads("exec-custody", 2)
        self._arriving = 0

    def close(self) -> None:
        self._threads.close()

    async def holdings(self, without: Collection[str]) -> Holdings:
        """Less empty folders and logs, and those of the jobs `without`."""
        arriving = self._arriving
        # Logs first: an attempt that is archived has its folder in the index already.
        logs, unarchived = await self._archive.contents()
        folders = [it async for page in self._work.pages(None, _PAGE) for it in page]
        folders = [it for it in folders if it.key.job not in without]
        unfinished = arriving + sum(job not in without for job in unarchived)
        return Holdings(
            [it for it in folders if it.ended_at is not None and it.written and it.written.files],
            [it for it in logs if it.job not in without],
            unfinished or sum(it.ended_at is None for it in folders),
            await self._work.reads(self._store.index.unsaved),
        )

    # Giving up

    async def archived(self, name: str) -> Archived | None:
        """None unless it has a log."""
        found = await self._work.reads(self._store.index.attempt, name)
        return found if found and found.log_bytes else None

    async def export_log(self, name: str) -> Batches:
        """The segments of a large one."""
        batches = Export(self._store.logs / name, None, b"").batches(b"", None)
        with self._work.readers.reading(log_of(name)), contextlib.closing(batches):
            while batch := await self._threads.finish(lambda: next(batches, None)):
                yield batch

    async def give_up_folder(self, folder: WorkFolder) -> GivenUp:
        work, current = self._work, await self._work.named(folder.name)
        if current is None or (current.key, current.ended_at) != (folder.key, folder.ended_at):
            return GivenUp(missing=(folder.name,))
        if work.runs_task_of(folder) or not work.readers.is_free(folder.name):
            return GivenUp(busy=(folder.name,))
        with work.readers.leaving([folder.name]):
            if await work.remove(current):
                raise Refusal("not_removed", f"{self._host} cannot remove its own copy")
        return GivenUp()

    async def give_up_logs(self, names: Collection[str]) -> GivenUp:
        readers = self._work.readers
        free = [name for name in names if readers.is_free(log_of(name))]
        with readers.leaving(map(log_of, free)):
            dropped = await self._archive.drop_logs(free)
        return GivenUp(tuple(set(names) - set(free)), tuple(set(free) - set(dropped)))

    # Keeping

    @contextlib.contextmanager
    def arriving(self) -> Iterator[None]:
        """Meanwhile this host is not taken to be empty."""
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    async def has_folder(self, folder: WorkFolder) -> bool:
        here = await self._work.of_job(folder.key.job, folder.key.rank)
        return any((it.key, it.ended_at) == (folder.key, folder.ended_at) for it in here)

    async def keep_folder(
        self, folder: WorkFolder, user: tuple[int, int], batches: Batches
    ) -> WorkFolder:
        digest, own = _TreeDigest(), replace(folder, uid=user[0], gid=user[1])
        written = folder.written or Written()
        # A sparse file is sent whole, so one that no disk could hold would never arrive.
        async with self._room(max(folder.on_disk, written.size), written.files):
            return await self._work.take_in(own, digest.passing(batches), digest.check)

    async def keep_small_logs(self, attempts: list[Archived]) -> None:
        if attempts:
            async with self._room(sum(it.log_bytes or 0 for it in attempts), 0):
                await self._archive.take_in(attempts)

    async def keep_large_log(self, attempt: Archived, batches: Batches) -> None:
        draft = self._store.log_drafts / secrets.token_hex(8)
        writer, digest = TreeWriter(draft, sync=True), _TreeDigest()

        def begin() -> None:
            for folder in (self._store.logs, draft.parent):
                folder.mkdir(mode=0o700, exist_ok=True)

        def discard() -> None:
            with contextlib.suppress(OSError):
                writer.close()
            if os.path.lexists(draft):
                tree.remove_tree(draft)

        async with self._room(attempt.log_bytes or 0, 0):
            try:
                await self._threads(begin)
                async with contextlib.aclosing(digest.passing(batches)) as passing:
                    async for batch in passing:
                        await self._threads.finish(writer.take, batch)
                await self._threads.finish(writer.finish)
                await self._threads.finish(digest.check, draft)
                await self._archive.take_in([attempt], draft)
            finally:
                await self._threads.finish(discard)

    def _room(self, size: int, files: int) -> contextlib.AbstractAsyncContextManager[None]:
        """It does not wait, since another host may have room now."""

        def refuse(_: Reason) -> None:
            raise Refusal("no_room", f"{self._host} has no room for {rounded(size)}")

        return self._work.space.room(size, files, "What is to be moved", refuse)
