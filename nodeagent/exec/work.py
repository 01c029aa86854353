"""The working folders on this host, from an upload's unpacking to the removal of the results.

- A folder belongs to one task, and to one of its attempts at a time. It keeps the name of the
  attempt that made it, so a retry finds its files at the same path.
- A folder is in the index, with its owner, before it is under its name.
- When an attempt ends, the upload's untouched files go, and the folder too if that is all of it.
- The rest goes only at its owner's word, by the admin's retention, or once another host has it.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import pwd
import threading
import time
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

import structlog

from nodeagent.errors import Reason, Refusal
from nodeagent.exec import tree, upload
from nodeagent.exec.export import Export
from nodeagent.exec.folder import key_of, name_of, outside_folder
from nodeagent.exec.host import HostSettings
from nodeagent.exec.index import WorkFolder
from nodeagent.exec.manifest import Manifest, originals_in, prune, restore
from nodeagent.exec.racing import first_of
from nodeagent.exec.readers import Readers
from nodeagent.exec.space import DiskWatch
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.threads import Threads
from nodeagent.exec.transfer import Batch, TreeWriter
from nodeagent.files import sync_folder
from nodeagent.model.launch import Assignment, AttemptKey, Owner
from nodeagent.model.reports import Written
from nodeagent.sizes import rounded
from nodeagent.wording import listed

BLOCK_BYTES = 4096
_TIDY_SECONDS = 600.0
_RETRY_SECONDS = 2.0
_BATCH = 200
_SIZES_KEPT = 200
_OWNERS_NAMED = 3

log = structlog.get_logger()


class WorkFolders:
    def __init__(
        self,
        host: HostSettings,
        store: AttemptStore,
        running: Callable[[], Iterable[AttemptKey] | None],
    ) -> None:
        """`running` gives the attempts that have not ended, or None while that is not known."""
        self._host, self._store, self._index, self._running = host, store, store.index, running
        self.space = DiskWatch(host.name, store, self._describe_usage)
        self.reads = Threads("exec-index", 4)
        """For look-ups, which must not wait behind writes to a stalled disk."""
        self.readers = Readers(host.name)
        self._copies = Threads("exec-copy", 4)
        self._unpacking = Threads("exec-unpack", 4)
        self._pruning = Threads("exec-prune", 8)
        self._removing = Threads("exec-remove", 4)
        self._locks = weakref.WeakValueDictionary[tuple[str, int], asyncio.Lock]()
        self._upload_sizes: dict[str, tuple[int, int]] = {}
        self._sizing = asyncio.Lock()
        self._old_drafts: list[Path] = []
        self._untidy = asyncio.Event()

    def load(self) -> None:
        """Blocks. It comes before any attempt is taken up."""
        # A full disk must not keep the agent from starting. `keep_tidy` tries again.
        with contextlib.suppress(OSError):
            self._old_drafts = list(self._store.drafts.iterdir())
        with contextlib.suppress(OSError):
            self._adopt()

    def close(self) -> None:
        self.space.close()
        for threads in (self.reads, self._copies, self._unpacking, self._pruning, self._removing):
            threads.close()

    def in_use(self, folder: WorkFolder, besides: AttemptKey | None = None) -> bool:
        if folder.ended_at is not None or folder.key == besides:
            return False
        if (running := self._running()) is None:
            return True
        # A folder that was found without its record may be held by any later attempt.
        task = (folder.key.job, folder.key.rank)
        return any(
            (key.job, key.rank) == task and key >= folder.key and key != besides for key in running
        )

    def runs_task_of(self, folder: WorkFolder) -> bool:
        """Such an attempt may be about to take the folder."""
        running, task = self._running(), (folder.key.job, folder.key.rank)
        return running is None or any((key.job, key.rank) == task for key in running)

    def runs_attempt_before(self, key: AttemptKey) -> bool:
        task = (key.job, key.rank)
        return any((it.job, it.rank) == task and it < key for it in self._running() or ())

    async def latest(self, key: AttemptKey) -> WorkFolder | None:
        """Of the folders that this attempt or an earlier one of its task has had."""
        folders = await self.of_job(key.job, key.rank)
        return max((it for it in folders if it.key <= key), key=lambda it: it.key, default=None)

    async def named(self, name: str) -> WorkFolder | None:
        return await self.reads(self._index.folder, name)

    async def of_job(self, job: str, rank: int | None = None) -> list[WorkFolder]:
        folders = await self.reads(lambda: self._existing(self._index.folders_of(job, rank)))
        return [folder for folder in folders if not self.readers.is_leaving(folder.name)]

    async def pages(self, owner: str | None, most: int) -> AsyncGenerator[list[WorkFolder], None]:
        after = ""
        while folders := await self.reads(self._index.folders_after, after, owner, most):
            after = folders[-1].name
            yield await self.reads(self._existing, folders)

    def _existing(self, folders: Iterable[WorkFolder]) -> list[WorkFolder]:
        """Blocks. An admin may have removed some by hand."""
        return [folder for folder in folders if os.path.lexists(self._store.work / folder.name)]

    # An attempt's own folder

    async def prepared(self, key: AttemptKey) -> Manifest | None:
        """A folder that is ready is left alone, since an earlier agent may have started it."""

        def ready() -> Manifest | None:
            found = self._store.folder(name_of(key)).read_manifest()
            if found and found.whole and os.path.lexists(self._store.work / found.folder):
                return found
            return None

        return await self.reads(ready)

    async def prepare(
        self,
        assignment: Assignment,
        user: tuple[int, int],
        earlier: WorkFolder | None,
        note: str,
        archive: Path | None,
        waiting: Callable[[Reason], None],
    ) -> Manifest:
        """Makes a folder, or takes over `earlier`, and unpacks the upload there."""
        key, digest = assignment.key, assignment.launch.upload
        folder = earlier or WorkFolder(name_of(key), key, assignment.owner, *user, digest)
        async with contextlib.AsyncExitStack() as held:
            if archive and digest:
                size, files = await self._size_of(digest, archive)
                room = self.space.room(size + files * BLOCK_BYTES, files, "The upload", waiting)
                await held.enter_async_context(room)
                waiting(Reason("unpacking_upload", f"{self._host.name} is unpacking the upload."))
            async with self._lock(key):
                abort = threading.Event()
                return await self._unpacking.finish(
                    self._fill, assignment, folder, note, archive, abort, abort=abort
                )

    async def finish(self, assignment: Assignment, rebooted: bool) -> Written | None:
        """For an attempt whose processes are gone. Returns what its task has written here."""
        key, first = assignment.key, assignment.first_number
        for folder in await self.reads(self._index.folders_of, key.job, key.rank):
            if folder.key == key:
                async with self._lock(key):
                    return await self._close(folder, rebooted)
        earlier = await self.latest(key) if key.number > first else None
        return earlier.written if earlier and earlier.key.number >= first else None

    # Copying and removing

    async def export(
        self, folder: WorkFolder, path: bytes | None, with_total: bool = False
    ) -> AsyncGenerator[Batch, None]:
        """With no path, all that the task wrote."""
        attempt = self._store.folder(name_of(folder.key))
        user = None if folder.owner.admin else (folder.uid, folder.gid)
        try:
            without = None if path is not None else await self.reads(attempt.read_manifest)
            export = Export(self._store.work / folder.name, user, outside_folder(folder.key))
            batches = export.batches(path or b"", without, with_total)
            with self.readers.reading(folder.name), contextlib.closing(batches):
                while batch := await self._copies.finish(lambda: next(batches, None)):
                    yield batch
        except FileNotFoundError:
            message = f"The folder has been moved or removed from {self._host.name}; try again."
            raise Refusal("file_changed", message) from None
        except OSError as error:
            message = f"{self._host.name} cannot read the task's folder ({error.strerror})."
            raise Refusal("disk_fault", message) from None

    async def receive(
        self, folder: WorkFolder, batches: AsyncGenerator[Batch, None]
    ) -> tuple[WorkFolder, bool]:
        """Stores a folder from another host or a container. Also says whether all of it came."""
        return await self._receive(folder, batches, self._place)

    async def add_to(self, folder: WorkFolder, batches: AsyncGenerator[Batch, None]) -> bool:
        """The same into a folder that is here. Raises Refusal rather than replace anything."""
        _, whole = await self._receive(folder, batches, self._place_within)
        return whole

    async def take_in(
        self,
        folder: WorkFolder,
        batches: AsyncGenerator[Batch, None],
        check: Callable[[Path], None],
    ) -> WorkFolder:
        """Stores a finished folder for another host, unless `check` raises Refusal. That blocks."""

        def place(folder: WorkFolder, draft: Path) -> WorkFolder:
            check(draft)
            others = (f"{name_of(folder.key)}.{number}" for number in itertools.count(1))
            names = itertools.chain((folder.name, name_of(folder.key)), others)
            free = next(name for name in names if not os.path.lexists(self._store.work / name))
            return self._place(replace(folder, name=free), draft)

        return (await self._receive(folder, batches, place))[0]

    async def write(
        self, folder: WorkFolder, feed: Callable[[TreeWriter], Awaitable[None]], is_new: bool
    ) -> None:
        """As `receive` or `add_to`, for files that are on this host."""
        await self._write(folder, feed, self._place if is_new else self._place_within)

    async def _receive(
        self,
        folder: WorkFolder,
        batches: AsyncGenerator[Batch, None],
        place: Callable[[WorkFolder, Path], WorkFolder],
    ) -> tuple[WorkFolder, bool]:
        async def feed(writer: TreeWriter) -> None:
            async with contextlib.aclosing(batches):
                async for batch in batches:
                    await self._unpacking.finish(writer.take, batch)

        return await self._write(folder, feed, place)

    async def _write(
        self,
        folder: WorkFolder,
        feed: Callable[[TreeWriter], Awaitable[None]],
        place: Callable[[WorkFolder, Path], WorkFolder],
    ) -> tuple[WorkFolder, bool]:
        draft = await self._copies(self._store.new_draft)
        user = None if os.geteuid() else (folder.uid, folder.gid)
        writer = TreeWriter(draft, user=user, sync=True)

        def discard() -> None:
            with contextlib.suppress(OSError):
                writer.close()
            tree.remove_tree(draft)

        try:
            await feed(writer)
            await self._unpacking.finish(writer.finish)
            async with self._lock(folder.key):
                folder = await self._unpacking.finish(place, folder, draft)
        except OSError as error:
            if error.errno in upload.FAULTS_OF_THE_DISK:
                raise
            # Trying again would not help, as with a path that is too long.
            raise Refusal("bad_copy", error.strerror or str(error)) from None
        finally:
            await self._removing.finish(discard)
        return folder, not any(caveat.missing for caveat in writer.caveats)

    async def remove(self, folder: WorkFolder) -> str | None:
        """Does nothing if an attempt has taken the folder since. Says why if anything is left."""
        async with self._lock(folder.key):
            # The lock must outlast the thread, also when whoever asked has gone.
            cause = await self._removing.finish(self._remove, folder)
        self.space.look_again()
        return cause

    async def keep_tidy(self) -> None:
        """Sees to what a crash or a full disk left undone, and to the retention."""
        while self._old_drafts:
            await self._removing(tree.remove_tree, self._old_drafts.pop())
        retention = self._host.results_retention
        while True:
            self._untidy.clear()
            try:
                again = await self._tidy(retention)
            except OSError as error:
                log.warning("tidying_held_up", error=str(error))
                again = True
            rest = _RETRY_SECONDS if again else min(retention or _TIDY_SECONDS, _TIDY_SECONDS)
            await first_of(self._untidy.wait(), asyncio.sleep(rest))

    async def _tidy(self, retention: float | None) -> bool:
        await self._removing(self._adopt)
        for folder in await self.reads(self._index.open_folders):
            async with self._lock(folder.key):
                if not self.in_use(folder):
                    await self._close(folder, rebooted=False)
        while retention is not None:
            expired = await self.reads(self._index.folders_before, time.time() - retention, _BATCH)
            left = [await self.remove(folder) for folder in expired]
            for folder in expired:
                log.info("results_expired", folder=folder.name, owner=folder.owner.name)
            if all(left):
                break
        return self._running() is None

    def _lock(self, key: AttemptKey) -> asyncio.Lock:
        return self._locks.setdefault((key.job, key.rank), asyncio.Lock())

    async def _size_of(self, digest: str, archive: Path) -> tuple[int, int]:
        async with self._sizing:
            if digest not in self._upload_sizes:
                if len(self._upload_sizes) > _SIZES_KEPT:
                    self._upload_sizes.clear()
                abort = threading.Event()
                self._upload_sizes[digest] = await self._unpacking.finish(
                    upload.measure, archive, self._host.name, abort, abort=abort
                )
            return self._upload_sizes[digest]

    async def _close(self, folder: WorkFolder, rebooted: bool) -> Written | None:
        written, recorded = await self._pruning(self._prune, folder, rebooted)
        self.space.look_again()
        if not recorded:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._untidy.set)
        return written

    async def _describe_usage(self) -> str:
        def sizes() -> tuple[Counter[str], int]:
            owners = Counter(self._index.bytes_by_owner())
            for folder in self._index.open_folders():
                owners[folder.owner.name] += tree.measure(self._store.work / folder.name).on_disk
            return +owners, self._index.log_bytes()

        owners, logs = await self._copies(sizes)
        top = [f"{rounded(size)} of {name}'s" for name, size in owners.most_common(_OWNERS_NAMED)]
        results = f"{listed(top)} results" if top else "no results"
        return f"It holds {results}, and {rounded(logs)} of finished tasks' logs. "

    # The rest blocks.

    def _fill(
        self,
        assignment: Assignment,
        folder: WorkFolder,
        note: str,
        archive: Path | None,
        abort: threading.Event,
    ) -> Manifest:
        key, work = assignment.key, self._store.work / folder.name
        attempt, current = self._store.folder(name_of(key)), self._index.folder(folder.name)
        available = current.key in (folder.key, key) if current else folder.key == key
        if not available:
            raise OSError(errno.EBUSY, "its earlier folder has just been taken or removed")
        folder = current or folder
        if (unfinished := attempt.read_manifest()) and not unfinished.whole:
            prune(self._store.work / unfinished.folder, unfinished, None)
        draft = self._store.new_draft()
        try:
            upload.unpack(archive, draft, (folder.uid, folder.gid), self._host.name, abort)
            manifest = Manifest(folder.name, originals_in(draft), note=note)
            held = replace(folder, key=key, written=None, on_disk=0, ended_at=None)
            self._index.put_folder(held)
            if os.path.lexists(work):
                attempt.write_manifest(manifest)
                updated = assignment.service and folder.upload != assignment.launch.upload
                manifest = restore(draft, work, manifest, folder.changed if updated else None)
            manifest = replace(manifest, whole=True, upload=assignment.launch.upload)
            attempt.write_manifest(manifest)
            if not os.path.lexists(work):
                draft.rename(work)
        finally:
            tree.remove_tree(draft)
        return manifest

    def _prune(self, folder: WorkFolder, rebooted: bool) -> tuple[Written | None, bool]:
        """What is left, and whether the index could be told."""
        work, attempt = self._store.work / folder.name, self._store.folder(name_of(folder.key))
        current = self._index.folder(folder.name)
        if current is None or current.key != folder.key or current.ended_at is not None:
            return current.written if current else None, True
        if manifest := attempt.read_manifest():
            ready_ns = (attempt.path / "manifest").stat().st_ctime_ns
            changed = prune(work, manifest, ready_ns if rebooted and manifest.whole else None)
            if manifest.whole:
                folder = replace(folder, changed=changed, upload=manifest.upload)
        with contextlib.suppress(OSError):
            work.rmdir()
        usage = tree.measure(work)
        written = Written(usage.files, usage.size) if os.path.lexists(work) else None
        folder = replace(folder, written=written, on_disk=usage.on_disk, ended_at=time.time())
        try:
            if written:
                self._index.put_folder(folder)
            else:
                self._index.drop_folder(folder.name)
        except OSError as error:
            log.warning("results_not_recorded", folder=folder.name, error=str(error))
            return written, False
        return written, True

    def _place(self, folder: WorkFolder, draft: Path) -> WorkFolder:
        if os.path.lexists(self._store.work / folder.name):
            folder = replace(folder, name=name_of(folder.key))
        self._index.put_folder(folder)
        draft.rename(self._store.work / folder.name)
        sync_folder(self._store.work)
        return folder

    def _place_within(self, folder: WorkFolder, draft: Path) -> WorkFolder:
        work = self._store.work / folder.name
        for new in list(draft.iterdir()):
            if os.path.lexists(work / new.name):
                raise OSError(errno.EEXIST, f"the task's folder has a {new.name} already")
            new.rename(work / new.name)
            sync_folder(work)
        return folder

    def _remove(self, folder: WorkFolder) -> str | None:
        work, current = self._store.work / folder.name, self._index.folder(folder.name)
        if current is None or current.key != folder.key:
            return None
        # Out of its place first, so that nobody takes half of it for the whole.
        draft = self._store.new_draft()
        try:
            work.rename(draft)
        except OSError:
            draft = work
        if cause := tree.remove_tree(draft):
            draft.rename(work)
            usage = tree.measure(work)
            left = replace(current, written=Written(usage.files, usage.size), on_disk=usage.on_disk)
            self._index.put_folder(left)
        else:
            self._index.drop_folder(folder.name)
        return cause

    def _adopt(self) -> None:
        """Lists the folders that are older than the index. They are kept whole."""
        if self._index.has_adopted():
            return
        found = []
        for name in os.listdir(self._store.work):
            path = self._store.work / name
            if name.startswith(".") and key_of(name[1:]):
                tree.remove_tree(path)  # Format 1's half-unpacked upload.
            elif key := key_of(name):
                with contextlib.suppress(FileNotFoundError):
                    status, record = path.lstat(), self._store.folder(name).read_record()
                    owner = record.assignment.owner if record else _owner_of(status)
                    found.append(WorkFolder(name, key, owner, status.st_uid, status.st_gid))
        self._index.adopt_folders(found)


def _owner_of(status: os.stat_result) -> Owner:
    uid, name = status.st_uid, str(status.st_uid)
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
    return Owner(name, uid, status.st_gid, admin=uid == os.geteuid())
