"""Giving an attempt the folder that its task last wrote in, from whichever host has it.

- The latest folder on a host that answers is continued. Older ones stay where they are.
- A folder is never taken or copied while an attempt still runs in it.
- The old host removes its folder only once the new one has all of it on disk.
- A folder that cannot be had is left alone, and the attempt says so.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.index import WorkFolder
from nodeagent.exec.transfer import Batch
from nodeagent.exec.work import WorkFolders
from nodeagent.model.launch import Assignment, AttemptKey, EarlierAttempt
from nodeagent.model.moves import lost_with
from nodeagent.sizes import rounded

JOB_PATIENCE_SECONDS = 15.0
"""How long an earlier host gets to answer. It covers a restart of its agent."""
SERVICE_PATIENCE_SECONDS = 2.0
"""The same where being up matters more, and for a host that is known to be silent."""
_RETRY_SECONDS = 0.25
_MOVES_TRIED = 3
_PASSING_FAULTS = ("link_lost", "unreachable", "file_changed")


@dataclass(frozen=True, slots=True)
class HandoverPeer:
    node: str
    host: str
    silent: bool = False


@dataclass(frozen=True, slots=True)
class FoundFolder:
    folder: WorkFolder | None = None
    in_use: bool = False

    @property
    def idle(self) -> WorkFolder | None:
        """A folder whose attempt has ended is whole, even while a later attempt runs."""
        ended = self.folder is not None and self.folder.ended_at is not None
        return self.folder if ended or not self.in_use else None


@dataclass(frozen=True, slots=True)
class Source:
    """A folder that was copied, and its node unless that is this one."""

    folder: WorkFolder
    node: str | None = None


class HandoverPeers(Protocol):
    """The other hosts. Each call may raise Refusal."""

    def peers(self) -> list[HandoverPeer]: ...

    async def custodians(self, hosts: Collection[str]) -> list[HandoverPeer]:
        """Those to which results of these hosts may have been moved."""

    async def find(self, node: str, key: AttemptKey) -> FoundFolder: ...

    def fetch(self, node: str, folder: WorkFolder) -> AsyncGenerator[Batch, None]: ...

    async def release(self, node: str, folder: WorkFolder) -> None: ...


async def find_here(folders: WorkFolders, key: AttemptKey) -> FoundFolder:
    folder = await folders.latest(key)
    in_use = folder is not None and folders.in_use(folder, besides=key)
    # A container with no upload has no folder until it has ended.
    return FoundFolder(folder, in_use or folders.runs_attempt_before(key))


class Handover:
    def __init__(
        self,
        assignment: Assignment,
        user: tuple[int, int],
        host: str,
        folders: WorkFolders,
        peers: Callable[[], HandoverPeers | None],
        waiting: Callable[[Reason], None],
    ) -> None:
        self._assignment, self._key, self._user, self._host = assignment, assignment.key, user, host
        self._folders, self._peers, self._waiting = folders, peers, waiting
        urgent = assignment.service or assignment.epoch is not None
        self._patience = SERVICE_PATIENCE_SECONDS if urgent else JOB_PATIENCE_SECONDS
        self.note = ""
        """Why the folder lacks what an earlier attempt wrote."""
        self._left = 0
        """The latest attempt whose folder could not be had."""

    async def folder(self) -> WorkFolder | None:
        """The folder to continue, which is now on this host."""
        if self._key.number == self._assignment.first_number:
            return self._own(await self._folders.latest(self._key))
        for _ in range(_MOVES_TRIED):
            self.note = ""
            here, elsewhere = await self._search()
            if elsewhere is None:
                break
            peer, folder = elsewhere
            try:
                return await self._move(peer, folder)
            except Refusal as refusal:
                if refusal.code == "no_room":
                    raise
                self._leave(folder.key.number, peer.host, f"the copy failed: {refusal.message}")
                await asyncio.sleep(_RETRY_SECONDS)
        if here and here.uid != self._user[0]:
            self._leave(here.key.number, self._host, "that attempt ran as another user")
            return None
        return here

    async def copy_with(
        self, copy: Callable[[AsyncGenerator[Batch, None]], Awaitable[None]]
    ) -> Source | None:
        """For an attempt whose folder is inside a container. `copy` may raise Refusal.

        The earlier folder stays until `release`, in case this attempt is lost.
        """
        copied = None
        for _ in range(_MOVES_TRIED):
            self.note = ""
            here, elsewhere = await self._search()
            if elsewhere and (peers := self._peers()):
                peer, folder = elsewhere
                source, host = Source(folder, peer.node), peer.host
                batches = peers.fetch(peer.node, folder)
            elif here:
                source, host, batches = Source(here), self._host, self._folders.export(here, b"")
            else:
                break
            try:
                await copy(batches)
            except Refusal as refusal:
                self._leave(source.folder.key.number, host, refusal.message)
                if refusal.code not in _PASSING_FAULTS:
                    break
            else:
                copied = source
                break
        self._note_kept_containers(copied.folder.key.number if copied else 0)
        return copied

    async def release(self, source: Source) -> None:
        if source.node is None:
            await self._folders.remove(source.folder)
        elif peers := self._peers():
            await peers.release(source.node, source.folder)

    def _note_kept_containers(self, since: int) -> None:
        for earlier in self._assignment.earlier:
            if earlier.container and earlier.number >= since:
                self.note = self.note or (
                    f"Attempt {self._key.number} started without any files that are only in "
                    f"attempt {earlier.number}'s container, {earlier.container} on {earlier.host}."
                )

    async def _search(self) -> tuple[WorkFolder | None, tuple[HandoverPeer, WorkFolder] | None]:
        """The latest folder here, and a later one elsewhere."""
        here = await self._ask(None, self._key.number - 1)
        latest, elsewhere, asked = here.key.number if here else 0, None, {self._host}
        for earlier in self._assignment.earlier:
            has_none = earlier.disk_lost or earlier.emptied
            if earlier.number > latest and earlier.host not in asked and not has_none:
                asked.add(earlier.host)
                peer = self._peer(earlier)
                if (folder := await self._ask(peer, earlier.number)) and folder.key.number > latest:
                    latest, elsewhere = folder.key.number, (peer, folder)
        # After their own hosts, since a folder arrives at its custodian before it leaves those.
        if moved := [it for it in self._assignment.earlier if it.moves and it.number > latest]:
            here = await self._ask_once(None) or here
            latest = max(latest, here.key.number if here else 0)
            for peer in await self._custodians_of(moved):
                if latest >= moved[0].number:
                    break
                folder = await self._ask(peer, moved[0].number)
                if folder and folder.key.number > latest:
                    latest, elsewhere = folder.key.number, (peer, folder)
            if here and here.key.number == latest:
                elsewhere = None
            self._note_moved(moved, latest)
        # The ledger lists only the last few attempts, and any host may have had one before them.
        unlisted = min((it.number for it in self._assignment.earlier), default=1) - 1
        if max(latest, self._assignment.first_number - 1) < unlisted and (peers := self._peers()):
            others = [it for it in peers.peers() if it.host not in asked and not it.silent]
            answers = await asyncio.gather(*(self._ask_once(peer) for peer in others))
            for peer, folder in zip(others, answers, strict=True):
                if folder and folder.key.number > latest:
                    latest, elsewhere = folder.key.number, (peer, folder)
        return here, elsewhere

    async def _custodians_of(self, attempts: list[EarlierAttempt]) -> list[HandoverPeer]:
        peers, hosts = self._peers(), {it.host for it in attempts}
        return (
            [it for it in await peers.custodians(hosts) if it.host != self._host] if peers else []
        )

    def _note_moved(self, moved: list[EarlierAttempt], found: int) -> None:
        if found >= self._left:
            self.note = ""
        if lost := next((it for it in moved if it.disk_lost and it.number > found), None):
            self.note = self.note or (
                f"Attempt {self._key.number} started without any files of attempt {lost.number}: "
                f"they were {lost_with(lost.host)}."
            )

    def _peer(self, earlier: EarlierAttempt) -> HandoverPeer:
        """A host that was wiped has a new node id, and may still have its folders."""
        known = peers.peers() if (peers := self._peers()) else []
        same = (it for it in known if it.node == earlier.node or it.host == earlier.host)
        return next(same, HandoverPeer(earlier.node, earlier.host, silent=bool(known)))

    async def _ask(self, peer: HandoverPeer | None, number: int) -> WorkFolder | None:
        """Waits for a host to answer, and for an attempt that it is stopping to end."""
        host, began = peer.host if peer else self._host, clock.now()
        patience = SERVICE_PATIENCE_SECONDS if peer and peer.silent else self._patience
        while True:
            found = await self._find(peer, patience)
            if found and not found.in_use:
                return found.folder
            why, limit = f"{host} is not answering", patience
            if found:
                number = max(number, found.folder.key.number) if found.folder else number
                why = "that attempt is still running"
                limit += self._assignment.launch.stop_grace
            if clock.now() - began >= limit:
                self._leave(number, host, why)
                return found.idle if found else None
            message = f"{self._host} is waiting for attempt {number}'s folder on {host}: {why}."
            self._waiting(Reason("awaiting_results", message))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _find(self, peer: HandoverPeer | None, patience: float) -> FoundFolder | None:
        found = await self._find_any(peer, patience)
        if found and found.folder and not self._own(found.folder):
            return FoundFolder()
        return found

    def _own(self, folder: WorkFolder | None) -> WorkFolder | None:
        """A service's copy may have the rank of one that was replaced some updates ago."""
        return folder if folder and folder.key.number >= self._assignment.first_number else None

    async def _find_any(self, peer: HandoverPeer | None, patience: float) -> FoundFolder | None:
        if peer is None:
            return await find_here(self._folders, self._key)
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(patience):
                if peers := self._peers():
                    return await peers.find(peer.node, self._key)
        return None

    async def _ask_once(self, peer: HandoverPeer | None) -> WorkFolder | None:
        found = await self._find(peer, SERVICE_PATIENCE_SECONDS)
        return found.idle if found else None

    async def _move(self, peer: HandoverPeer, folder: WorkFolder) -> WorkFolder:
        if (peers := self._peers()) is None:
            raise Refusal("unreachable", f"{self._host} is in no cluster")
        files, what = folder.written.files if folder.written else 0, "The task's folder"
        uid, gid = self._user
        own = replace(folder, key=self._key, owner=self._assignment.owner, uid=uid, gid=gid)
        async with self._folders.space.room(folder.on_disk, files, what, self._waiting):
            size = rounded(folder.on_disk)
            message = f"{self._host} is fetching the task's folder ({size}) from {peer.host}."
            self._waiting(Reason("fetching_results", message))
            own = replace(own, written=None, on_disk=0, ended_at=None)
            own, whole = await self._folders.receive(own, peers.fetch(peer.node, folder))
        if whole:
            # If this fails the old copy stays, as an earlier attempt's results.
            with contextlib.suppress(Refusal):
                await peers.release(peer.node, folder)
        else:
            self._leave(folder.key.number, peer.host, "some of it is not its owner's to read")
        return own

    def _leave(self, number: int, host: str, why: str) -> None:
        key, self._left = self._key, max(self._left, number)
        self.note = self.note or (
            f"Attempt {key.number} started without any files that attempt {number} left on {host}: "
            f"{why.rstrip('.')}. They stay there, for `nodeagentctl cp --task {key.rank} "
            f"--attempt {number} {key.job}: DEST`."
        )
