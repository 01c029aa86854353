"""What tasks have written, from any node.

Every host is asked, since each keeps the owner with its results and so needs no ledger. A host
checks the caller's rights itself. Where the ledger still has the job, its word on the owner counts.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from nodeagent.cluster.overview import Overview
from nodeagent.daemon.calls import Calls, Question, Service, next_within
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.daemon.worker import Worker
from nodeagent.errors import Refusal
from nodeagent.exec.handover import FoundFolder, HandoverPeer, find_here
from nodeagent.exec.index import WorkFolder
from nodeagent.exec.transfer import Batch
from nodeagent.model.hosts import Host
from nodeagent.model.launch import AttemptKey, Owner
from nodeagent.model.permissions import COPY_RESULTS, Permission
from nodeagent.model.reports import Written
from nodeagent.net.streams import LinkError
from nodeagent.state.job_commands import Erase
from nodeagent.state.views import JobView

T = TypeVar("T")

PAGE = 500
LIST_WITHIN = 20.0
"""For each page. An agent answers for as long as it waits for a stalled disk."""


@dataclass(frozen=True, slots=True)
class Access:
    job: str
    caller: Owner
    owner: str = ""
    """As the ledger has it. Empty once the job's record has gone."""


@dataclass(frozen=True, slots=True)
class ListFolders:
    caller: Owner
    access: Access | None = None
    """One job's, in place of all that are the caller's to see."""
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class FolderView:
    name: str
    key: AttemptKey
    owner: str
    in_use: bool = False
    written: Written | None = None
    ended_at: float | None = None


@dataclass(frozen=True, slots=True)
class FolderPage:
    folders: tuple[FolderView, ...]


@dataclass(frozen=True, slots=True)
class ReadFolder:
    access: Access
    name: str
    path: bytes | None = None
    """None for all that the task wrote."""
    with_total: bool = False


@dataclass(frozen=True, slots=True)
class Removed:
    folders: int = 0
    size: int = 0
    logs: int = 0


@dataclass(frozen=True, slots=True)
class Handed:
    """A folder on its way to another host, as it was when that host found it."""

    name: str
    key: AttemptKey


LIST = Service("results.list", ListFolders, FolderPage)
READ = Service("results.read", ReadFolder, Batch)
REMOVE = Service("results.remove", Access, Removed)
FIND = Service("results.find", AttemptKey, FoundFolder)
FETCH = Service("results.fetch", Handed, Batch)
RELEASE = Service("results.release", Handed, Removed)


@dataclass(frozen=True, slots=True)
class Located:
    peer: HandoverPeer
    folder: FolderView


@dataclass(slots=True)
class Misses:
    """The hosts that did not do as they were asked, by name."""

    silent: list[str] = field(default_factory=list)
    refused: dict[str, Refusal] = field(default_factory=dict)
    custodians: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """To which each host's results may have been moved."""

    def may_hide(self, host: str | None) -> bool:
        """Whether one of them may have what was written on that host."""
        holders = (host, *self.custodians.get(host or "", ()))
        return any(name in self.silent or name in self.refused for name in holders)


class Results:
    """This node's side, as the one that asks."""

    def __init__(self, worker: Worker, cluster: Cluster) -> None:
        self._cluster, self._calls = cluster, cluster.calls
        _OwnResults(worker).serve(cluster.calls)
        worker.executor.peers = self

    async def find_job(
        self, text: str, caller: Owner, permission: Permission
    ) -> tuple[Access, JobView | None]:
        """A job whose record has gone, or is out of reach on a full disk, is known by its id."""
        try:
            (view,) = await self._cluster.query(JOB, GetJob(text, caller))
        except Refusal as refusal:
            if refusal.code not in ("no_such_job", "disk_fault"):
                raise
            return Access(text, caller), None
        permission.require_on(view.id, view.owner, caller)
        return Access(view.id, caller, view.owner), view

    async def locate(
        self, question: ListFolders, job: JobView | None = None
    ) -> tuple[list[Located], Misses]:
        pages, misses = await self._ask_all(LIST, question, job, LIST_WITHIN)
        found = (Located(peer, folder) for peer, page in pages for folder in page.folders)
        return await asyncio.to_thread(_in_order, found), misses

    def read(
        self, access: Access, at: Located, path: bytes | None, with_total: bool
    ) -> AsyncGenerator[Batch, None]:
        question = ReadFolder(access, at.folder.name, path, with_total)
        return self._calls.call(at.peer.node, READ, question)

    async def remove(
        self, access: Access, job: JobView | None
    ) -> tuple[list[tuple[HandoverPeer, Removed]], Misses]:
        return await self._ask_all(REMOVE, access, job, None)

    # For a retry on this host

    def peers(self) -> list[HandoverPeer]:
        return [_as_peer(host) for host in self._cluster.peers.hosts()]

    async def custodians(self, hosts: Collection[str]) -> list[HandoverPeer]:
        return [_as_peer(host) for host in _custodians_of(hosts, await self._overview())]

    async def find(self, node: str, key: AttemptKey) -> FoundFolder:
        (found,) = await self._calls.gather(node, FIND, key)
        return found

    def fetch(self, node: str, folder: WorkFolder) -> AsyncGenerator[Batch, None]:
        return self._calls.call(node, FETCH, Handed(folder.name, folder.key))

    async def release(self, node: str, folder: WorkFolder) -> None:
        await self._calls.gather(node, RELEASE, Handed(folder.name, folder.key))

    async def _ask_all(
        self,
        service: Service[Question, T],
        question: Question,
        job: JobView | None,
        within: float | None,
    ) -> tuple[list[tuple[HandoverPeer, T]], Misses]:
        replies: list[tuple[HandoverPeer, T]] = []
        misses = Misses()

        def is_empty(node: str) -> bool:
            """What a service leaves on every host is not moved."""
            return node in overview.emptied and not (job and job.service)

        async def ask(peer: HandoverPeer) -> None:
            if peer.silent and is_empty(peer.node):
                return
            try:
                call = self._calls.call(peer.node, service, question)
                async with contextlib.aclosing(call):
                    while reply := await next_within(call, within):
                        replies.append((peer, reply))
            except (LinkError, TimeoutError):
                if not is_empty(peer.node):
                    misses.silent.append(peer.host)
            except Refusal as refusal:
                misses.refused[peer.host] = refusal

        overview = await self._overview()
        if not overview.members:
            raise Refusal("no_quorum", "This node has yet to hear which hosts the cluster has.")
        hosts, names = _possible_hosts(overview, job)
        # Custodians are asked last, since what is moved arrives there before it leaves its host.
        later = {host.id for host in _custodians_of(names, overview)}
        await asyncio.gather(*(ask(_as_peer(host)) for host in hosts if host.id not in later))
        if not overview.custodians.keys().isdisjoint(names):
            overview = await self._overview()
            later |= {host.id for host in _custodians_of(names, overview)}
            await asyncio.gather(*(ask(_as_peer(it)) for it in overview.members if it.id in later))
        misses.silent, misses.custodians = sorted(set(misses.silent)), overview.custodians
        return replies, misses

    async def _overview(self) -> Overview:
        """From the leader if there is one, since this node's list may lack a host that is new."""
        return await self._cluster.overview(with_work=False) or self._cluster.peers.last_overview


def _in_order(places: Iterable[Located]) -> list[Located]:
    """A folder that is being moved is on two hosts, and counts on the one that answered last."""
    once = {(it.folder.key, it.folder.ended_at or it.peer.node): it for it in places}

    def order(place: Located) -> tuple[str, int, int]:
        key = place.folder.key
        return key.job, key.rank, key.number

    return sorted(once.values(), key=order)


def _as_peer(host: Host) -> HandoverPeer:
    return HandoverPeer(host.id, host.name, host.silent)


def _possible_hosts(overview: Overview, job: JobView | None) -> tuple[list[Host], set[str]]:
    """The hosts that may have run it, and the names of those whose custodians may have its results.

    They are all of them, unless the record names the host of every attempt.
    """
    hosts, every_name = overview.members, set(overview.custodians)
    if job is None or job.service or not job.has_every_task:
        return hosts, every_name
    if any(task.attempt > (1 if task.node else 0) for task in job.tasks):
        return hosts, every_name
    names = {task.node for task in job.tasks if task.node and not task.disk_lost}
    named = [host for host in hosts if host.name in names]
    # A host may have been renamed since.
    if names - every_name - {host.name for host in named}:
        return hosts, every_name
    return named, {task.node for task in job.tasks if task.node}


def _custodians_of(names: Collection[str], overview: Overview) -> list[Host]:
    custodians = {custodian for name in names for custodian in overview.custodians.get(name, ())}
    return [host for host in overview.members if host.name in custodians]


def with_disk_faults(
    host: str, handler: Callable[[Question], AsyncGenerator[T, None]]
) -> Callable[[Question], AsyncGenerator[T, None]]:
    """A handler that refuses where that one raises OSError."""

    async def answer(question: Question) -> AsyncGenerator[T, None]:
        try:
            async with contextlib.aclosing(handler(question)) as replies:
                async for reply in replies:
                    yield reply
        except OSError as error:
            message = f"{host} has trouble with its disk ({error.strerror})."
            raise Refusal("disk_fault", message) from None

    return answer


class _OwnResults:
    """This node's side, as the one that is asked."""

    def __init__(self, worker: Worker) -> None:
        self._executor, self._host = worker.executor, worker.name
        self._work, self._archive = worker.executor.work, worker.executor.archive

    def serve(self, calls: Calls) -> None:
        calls.serve(LIST, with_disk_faults(self._host, self._list))
        calls.serve(READ, with_disk_faults(self._host, self._read))
        calls.serve(REMOVE, with_disk_faults(self._host, self._remove))
        calls.serve(FIND, with_disk_faults(self._host, self._find))
        calls.serve(FETCH, with_disk_faults(self._host, self._fetch))
        calls.serve(RELEASE, with_disk_faults(self._host, self._release))

    async def _list(self, question: ListFolders) -> AsyncGenerator[FolderPage, None]:
        if access := question.access:
            folders = await self._work.of_job(access.job, question.rank)
            _require_rights(access, {folder.owner.name for folder in folders}, COPY_RESULTS)
            for start in range(0, len(folders) or 1, PAGE):
                yield self._page(folders[start : start + PAGE])
            return
        caller = question.caller
        async for folders in self._work.pages(None if caller.admin else caller.name, PAGE):
            yield self._page(folders)

    async def _read(self, question: ReadFolder) -> AsyncGenerator[Batch, None]:
        folder = await self._work.named(question.name)
        if folder is None or folder.key.job != question.access.job:
            raise self._gone()
        _require_rights(question.access, {folder.owner.name}, COPY_RESULTS)
        batches = self._work.export(folder, question.path, question.with_total)
        async with contextlib.aclosing(batches):
            async for batch in batches:
                yield batch

    async def _remove(self, access: Access) -> AsyncGenerator[Removed, None]:
        job, work = access.job, self._work
        folders = await work.of_job(job)
        owners = {it.owner.name for it in folders} | await work.reads(self._archive.owners_of, job)
        _require_rights(access, owners, Erase.PERMISSION)
        if self._executor.is_running(job):
            raise Refusal("not_ended", f"A task of job {job} is still running on {self._host}.")
        if not (owners or access.owner or access.caller.admin):
            return  # Any logs here are from before their owner was kept with them.
        causes = [cause for folder in folders if (cause := await work.remove(folder))]
        logs = await self._archive.remove_logs(job)
        if causes:
            message = f"{self._host} could not remove all of job {job}'s results ({causes[0]})."
            raise Refusal("not_removed", message)
        if folders or logs:
            yield Removed(len(folders), sum((it.written or Written()).size for it in folders), logs)

    async def _find(self, key: AttemptKey) -> AsyncGenerator[FoundFolder, None]:
        yield await find_here(self._work, key)

    async def _fetch(self, handed: Handed) -> AsyncGenerator[Batch, None]:
        folder = await self._idle(handed)
        async with contextlib.aclosing(self._work.export(folder, b"")) as batches:
            async for batch in batches:
                yield batch
        await self._idle(handed)  # An attempt here may have taken it meanwhile.

    async def _release(self, handed: Handed) -> AsyncGenerator[Removed, None]:
        await self._work.remove(await self._idle(handed))
        yield Removed(1)

    async def _idle(self, handed: Handed) -> WorkFolder:
        folder = await self._work.named(handed.name)
        if folder is None or folder.key != handed.key or self._work.in_use(folder):
            raise self._gone()
        return folder

    def _gone(self) -> Refusal:
        message = f"The folder has been moved or removed from {self._host}; try again."
        return Refusal("file_changed", message)

    def _page(self, folders: list[WorkFolder]) -> FolderPage:
        def view(it: WorkFolder) -> FolderView:
            in_use = self._work.in_use(it)
            return FolderView(it.name, it.key, it.owner.name, in_use, it.written, it.ended_at)

        return FolderPage(tuple(map(view, folders)))


def _require_rights(access: Access, owners: set[str], permission: Permission) -> None:
    for owner in [access.owner] if access.owner else sorted(owners):
        permission.require_on(access.job, owner, access.caller)
