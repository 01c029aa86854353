"""Moving a host's results and logs to a custodian, which fetches them.

- The custodian has each on disk before the source is told to give it up. So whatever is cut short
  leaves two copies or the first, and the next move carries on from there.
- What `rm` or a retry removed from the source meanwhile is dropped again, if this move brought it.
  An older copy stays: it may be the reason why the source has none.
"""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import dataclass, field

from nodeagent.daemon.calls import Calls, Service, next_within
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.results import FETCH, Handed, with_disk_faults
from nodeagent.daemon.worker import Worker
from nodeagent.errors import Refusal
from nodeagent.exec.accounts import same_user, user_name
from nodeagent.exec.custody import Batches, GivenUp
from nodeagent.exec.index import Archived, WorkFolder
from nodeagent.exec.transfer import Batch
from nodeagent.net.streams import LinkError
from nodeagent.state.moves import AddCustodian

JOBS_NAMED = 20
LOGS_AT_ONCE = 200
FOLDERS_AT_ONCE = 100
BATCH_WITHIN = 120.0


@dataclass(frozen=True, slots=True)
class UsersOnly:
    without: tuple[str, ...] = ()
    """The jobs whose folders and logs are no user's results."""


@dataclass(frozen=True, slots=True)
class OwnersShare:
    owner: str
    folders: int
    logs: int
    size: int


@dataclass(frozen=True, slots=True)
class Unsaved:
    """A job has files in the host's own folders that could not be made its results."""

    job: str
    owner: str
    why: str


@dataclass(frozen=True, slots=True)
class Held:
    shares: tuple[OwnersShare, ...] = ()
    jobs: tuple[str, ...] = ()
    """Those that take the most room."""
    containers: tuple[str, ...] = ()
    """They hold files that could not be copied out, and cannot be moved."""
    unfinished: int = 0
    unsaved: tuple[Unsaved, ...] = ()


@dataclass(frozen=True, slots=True)
class Movable:
    folders: tuple[WorkFolder, ...] = ()
    users: dict[int, str] = field(default_factory=dict)
    """The name of each one's uid."""
    logs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class LogNames:
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TakeFrom:
    node: str
    host: str
    only: UsersOnly


@dataclass(frozen=True, slots=True)
class Taken:
    failure: str | None = None
    """The first. All else has been tried."""


HELD = Service("moves.held", UsersOnly, Held)
TAKE = Service("moves.take", TakeFrom, Taken)
_MOVABLE = Service("moves.movable", UsersOnly, Movable)
_LOGS = Service("moves.logs", LogNames, Archived)
_LARGE_LOG = Service("moves.large_log", LogNames, Batch)
_GIVE_UP_FOLDER = Service("moves.give_up_folder", WorkFolder, GivenUp)
_GIVE_UP_LOGS = Service("moves.give_up_logs", LogNames, GivenUp)


class MoveSource:
    def __init__(self, worker: Worker) -> None:
        self._executor, self._custody = worker.executor, worker.executor.custody
        self._host = worker.name

    def serve(self, calls: Calls) -> None:
        host = self._host
        calls.serve(HELD, with_disk_faults(host, self._held))
        calls.serve(_MOVABLE, with_disk_faults(host, self._movable))
        calls.serve(_LOGS, with_disk_faults(host, self._logs))
        calls.serve(_LARGE_LOG, with_disk_faults(host, self._large_log))
        calls.serve(_GIVE_UP_FOLDER, with_disk_faults(host, self._give_up_folder))
        calls.serve(_GIVE_UP_LOGS, with_disk_faults(host, self._give_up_logs))

    async def _held(self, only: UsersOnly) -> AsyncGenerator[Held, None]:
        held = await self._custody.holdings(set(only.without))
        folders = Counter(it.owner.name for it in held.folders)
        logs = Counter(it.owner for it in held.logs)
        by_owner, by_job = Counter[str](), Counter[str]()
        sizes = [(it.owner.name, it.key.job, it.written.size) for it in held.folders if it.written]
        for owner, job, size in (*sizes, *((it.owner, it.job, it.size) for it in held.logs)):
            by_owner[owner] += size
            by_job[job] += size
        shares = (OwnersShare(it, folders[it], logs[it], n) for it, n in by_owner.most_common())
        jobs = (job for job, _ in by_job.most_common(JOBS_NAMED))
        containers = await self._executor.kept_containers()
        by_id = {it.job: Unsaved(it.job, it.owner, it.why_unsaved or "") for it in held.unsaved}
        unsaved = tuple(by_id.values())[:JOBS_NAMED]
        yield Held(tuple(shares), tuple(jobs), tuple(containers), held.unfinished, unsaved)

    async def _movable(self, only: UsersOnly) -> AsyncGenerator[Movable, None]:
        held = await self._custody.holdings(set(only.without))
        for start in range(0, len(held.logs), LOGS_AT_ONCE):
            yield Movable(logs=tuple(it.name for it in held.logs[start : start + LOGS_AT_ONCE]))
        idle = [it for it in held.folders if not self._executor.work.runs_task_of(it)]
        lookups = self._executor.lookups
        names = {uid: await lookups(user_name, uid) for uid in {it.uid for it in idle}}
        for start in range(0, len(idle), FOLDERS_AT_ONCE):
            yield Movable(tuple(idle[start : start + FOLDERS_AT_ONCE]), names)

    async def _logs(self, wanted: LogNames) -> AsyncGenerator[Archived, None]:
        for name in wanted.names:
            if archived := await self._custody.archived(name):
                yield archived

    def _large_log(self, wanted: LogNames) -> Batches:
        return self._custody.export_log(wanted.names[0])

    async def _give_up_folder(self, folder: WorkFolder) -> AsyncGenerator[GivenUp, None]:
        yield await self._custody.give_up_folder(folder)

    async def _give_up_logs(self, wanted: LogNames) -> AsyncGenerator[GivenUp, None]:
        yield await self._custody.give_up_logs(wanted.names)


class MoveCustodian:
    def __init__(self, worker: Worker, cluster: Cluster) -> None:
        self._executor, self._custody = worker.executor, worker.executor.custody
        self._host, self._cluster, self._calls = worker.name, cluster, cluster.calls
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def serve(self) -> None:
        self._calls.serve(TAKE, self._take)

    async def _take(self, question: TakeFrom) -> AsyncGenerator[Taken, None]:
        with self._custody.arriving():
            async with self._locks.setdefault(question.node, asyncio.Lock()):
                try:
                    failures = await self._take_all(question)
                except LinkError:
                    failures = [f"{self._host} lost touch with {question.host}"]
        yield Taken(failures[0] if failures else None)

    async def _take_all(self, question: TakeFrom) -> list[str]:
        node, failures = question.node, list[str]()

        async def attempt(what: str, step: Awaitable[None]) -> None:
            try:
                await step
            except LinkError:
                raise
            except Refusal as refusal:
                if refusal.code != "file_changed":
                    failures.append(f"{refusal.message.rstrip('.')} ({what})")
            except OSError as error:
                failures.append(f"{self._host} could not store {what} ({error.strerror})")

        if pages := await self._calls.gather(node, _MOVABLE, question.only):
            await self._cluster.submit(AddCustodian(question.host, self._host))
        for page in pages:
            if page.logs:
                await attempt("a log", self._take_logs(node, page.logs))
            for folder in page.folders:
                user = page.users[folder.uid]
                await attempt(
                    f"job {folder.key.job}'s folder", self._take_folder(node, folder, user)
                )
        return failures

    async def _take_folder(self, node: str, folder: WorkFolder, user: str) -> None:
        brought = None
        if not await self._custody.has_folder(folder):
            ids = await self._executor.lookups(same_user, user, folder.uid, folder.gid)
            batches = _promptly(self._calls.call(node, FETCH, Handed(folder.name, folder.key)))
            brought = await self._custody.keep_folder(folder, ids, batches)
        (given,) = await self._calls.gather(node, _GIVE_UP_FOLDER, folder)
        if brought and given.missing:
            await self._executor.work.remove(brought)

    async def _take_logs(self, node: str, names: tuple[str, ...]) -> None:
        custody = self._custody
        had = [name for name in names if await custody.archived(name)]
        lacking = LogNames(tuple(name for name in names if name not in had))
        attempts = await self._calls.gather(node, _LOGS, lacking)
        small = [it for it in attempts if it.log is not None]
        await custody.keep_small_logs(small)
        await self._release_logs(node, had, [it.name for it in small])
        for large in (it for it in attempts if it.log is None):
            batches = _promptly(self._calls.call(node, _LARGE_LOG, LogNames((large.name,))))
            await custody.keep_large_log(large, batches)
            await self._release_logs(node, [], [large.name])

    async def _release_logs(self, node: str, had: list[str], brought: list[str]) -> None:
        (given,) = await self._calls.gather(node, _GIVE_UP_LOGS, LogNames((*had, *brought)))
        if removed := [name for name in given.missing if name in brought]:
            await self._executor.archive.drop_logs(removed)


async def _promptly(batches: Batches) -> Batches:
    """An agent keeps a call alive for as long as it waits for a stalled disk."""
    async with contextlib.aclosing(batches):
        try:
            while batch := await next_within(batches, BATCH_WITHIN):
                yield batch
        except TimeoutError:
            raise LinkError("link_lost", "Its disk does not answer.") from None
