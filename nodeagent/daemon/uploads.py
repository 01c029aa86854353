"""Uploaded code, and which hosts keep it.

- A job is accepted only once a majority of voters have its upload on disk.
- Each node that holds the ledger, with a vote or without, fetches the uploads of unfinished jobs.
- No node drops one of those, nor any upload while it cannot tell which they are. Any other is
  dropped an hour after its last use, but for a spare on each node that holds the ledger, which
  stays for a week if there is room.
- A user may name only an upload of their own. Another's is refused as if it were not there.
- An upload is lost only when every host of the cluster has said that it does not have it.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import structlog

from nodeagent.cluster.node import Node
from nodeagent.daemon.calls import Service, next_within
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.daemon.upload_assembly import Assembler
from nodeagent.daemon.upload_folder import Sender, UploadFolder, is_draft
from nodeagent.daemon.upload_records import UploadRecords
from nodeagent.daemon.upload_search import SimilarUpload, UploadSearch
from nodeagent.errors import Refusal
from nodeagent.jobfile.outline import ContentSummary
from nodeagent.model.launch import Owner
from nodeagent.wording import listed

KEEP_UNUSED_FOR = 3600.0
KEEP_SPARE_FOR = 7 * 86400.0
KEEP_UNUSED_IF_SHORT = 60.0
"""On a disk that is short of room, for a copy that no user sent to this host."""
REVIEW_EVERY = 10.0
REST_WITHIN = 2.0
"""How long a job waits for the other voters, once a majority have its upload."""
STALLED_AFTER = 30.0
_NOTE_USE_EVERY = 600.0
_MOST_ENTRIES_BEHIND = 100

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Wanted:
    digest: str
    source: str = ""
    """A node that has it."""
    sender: str = ""
    """Whose share it takes of."""
    owner: str = ""
    """Who goes on its record."""
    summary: ContentSummary | None = None


@dataclass(frozen=True, slots=True)
class UploadChunk:
    data: bytes


@dataclass(frozen=True, slots=True)
class WhichNeeded(LedgerQuery):
    digests: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Needed:
    digests: tuple[str, ...]


READ = Service("upload.read", Wanted, UploadChunk)
KEEP = Service("upload.keep", Wanted, UploadChunk)
NEEDED = Service("upload.needed", WhichNeeded, Needed)


class _NotFound(Refusal):
    def __init__(self, digest: str, lacking: set[str]) -> None:
        super().__init__("no_upload", f"No host that answers has the upload {digest[:12]}.")
        self.lacking = lacking
        """The nodes that have said so."""


class _NotSent(Refusal):
    """The other node's failure, as against one of this node's own disk."""


class Uploads:
    def __init__(self, folder: Path, records: Path, cluster: Cluster, driver: Driver) -> None:
        self._folder, self._cluster, self._node = UploadFolder(folder), cluster, driver.node
        self._me, self._calls, self._peers = cluster.node_id, cluster.calls, cluster.peers
        self._records, self._assembler = UploadRecords(records), Assembler(self._folder)
        self._search = UploadSearch(
            self._folder, self._records, self._assembler, cluster, driver.node
        )
        self._fetching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._charging = asyncio.Lock()
        """So that spares that are wanted at once each count against the next one's share."""
        self._senders: dict[str, str] = {}
        """Of the uploads that were sent to this host, or for a new job."""
        self._owners: dict[str, str] = {}
        """Of the uploads of unfinished jobs, if this node holds the ledger."""
        self._calls.serve(READ, self._read)
        self._calls.serve(KEEP, self._keep)
        self._calls.serve(NEEDED, self._needed)

    @property
    def steps(self) -> int:
        return self._folder.steps

    async def store(self, chunks: AsyncIterator[bytes], sender: str) -> str:
        return await self._note(await self._folder.store(chunks, self._share_of(sender)), sender)

    async def find(self, summary: ContentSummary, user: Owner) -> SimilarUpload | None:
        """Their upload that is most like this one. It is then on this host."""
        if (found := await self._search.most_similar(user, summary)) is None:
            return None
        if found.is_same:
            try:
                await self._obtain(found.digest, found.node, user.name)
            except _NotFound:
                return None
            # Else nothing would ever replace a copy that the disk has damaged.
            if not await self._folder.is_intact(found.digest):
                return None
            await self._records.note(found.digest, user.name, summary)
        elif found.digest not in await self._folder.digests():
            try:
                async with contextlib.aclosing(self._read_from(found.node, found.digest)) as chunks:
                    return found if await self._folder.store_spare(chunks, found.digest) else None
            except Refusal:
                return None
        return found

    async def offsets(self, base: str, hashes: list[bytes], user: Owner) -> list[int | None]:
        await self._require_own(base, user)
        return await self._assembler.offsets(base, hashes, user.name)

    async def store_delta(
        self, base: str, delta: AsyncIterator[bytes], content: str, user: Owner
    ) -> str:
        await self._require_own(base, user)
        digest = await self._assembler.assemble(
            base, delta, content, lambda: self._share_of(user.name)
        )
        return await self._note(digest, user.name)

    async def accept(self, digest: str, user: Owner, charged: bool = True) -> None:
        """As `spread`, for a digest that a user has named."""
        await self._require_own(digest, user)
        await self.spread(digest, user.name, charged)

    async def fetch(self, digest: str) -> Path:
        """For a task. The refusal `upload_lost` is final."""
        try:
            await self._obtain(digest)
        except _NotFound as missing:
            raise await self._why_missing(digest, missing) from None
        return self._folder.path_of(digest)

    async def spread(self, digest: str, owner: str, charged: bool = True) -> None:
        """Returns once a majority of voters have it, and also a second host if there is one."""
        sender = owner if charged else ""
        await self._obtain(digest, sender=sender)
        await self._record(digest, owner)
        wanted = Wanted(digest, self._me, sender, owner, (await self._records.of(digest)).summary)
        refusals = []

        async def keeps(node: str) -> bool:
            try:
                await self._calls.gather(node, KEEP, wanted)
            except Refusal as refusal:
                refusals.append(refusal)
                return False
            return True

        voters = list(self._peers.voters)
        targets = voters if voters != [self._me] else [self._me, *self._peers.up()[:1]]
        asked = [asyncio.ensure_future(keeps(node)) for node in targets]

        def have_majority() -> bool:
            keeping = [ask for ask in asked[: len(voters)] if ask.done() and ask.result()]
            return len(keeping) > len(voters) // 2

        try:
            pending = set(asked)
            while pending and not have_majority():
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            # A host whose disk has stalled fetches it later, and holds up no job.
            if pending:
                await asyncio.wait(pending, timeout=REST_WITHIN if voters[1:] else STALLED_AFTER)
            accepted = have_majority()
        finally:
            for ask in asked:
                ask.cancel()
        if not accepted:
            cause = refusals[0].message if refusals else "No voter is known."
            code = "queue_full" if refusals and refusals[0].code == "queue_full" else "no_quorum"
            raise Refusal(code, f"Too few voters took the upload, so no job was made. {cause}")

    async def look_after(self) -> None:
        while True:
            await asyncio.sleep(REVIEW_EVERY)
            try:
                await self._review()
            except Refusal as refusal:
                log.warning("cannot look after uploads", error=refusal.message)

    async def _review(self) -> None:
        node, copies, now = self._node, await self._folder.copies(), time.time()
        summary = node.follower.summary
        holder = node.id in node.raft.log.roster.members
        current = holder and node.replica.applied >= summary.index - _MOST_ENTRIES_BEHIND
        self._owners = _owners_of_needed(node) if current else {}
        await self._folder.trim_spares(now - KEEP_SPARE_FOR)
        recorded = set(await self._records.all())
        await self._records.forget(recorded - await self._folder.digests())
        for digest in self._owners.keys() - copies.keys():
            with contextlib.suppress(Refusal):
                await self._obtain(digest)
        for digest in self._owners.keys() & copies.keys():
            if now - copies[digest].used_at > _NOTE_USE_EVERY:
                await self._folder.use(digest)
        short, self._folder.short_of_room = self._folder.short_of_room, False

        def kept_for(name: str) -> float:
            fetched = name not in self._senders and not is_draft(name)
            return KEEP_UNUSED_IF_SHORT if short and fetched else KEEP_UNUSED_FOR

        unused = copies.keys() - self._owners.keys()
        idle = tuple(name for name in unused if now - copies[name].used_at > kept_for(name))
        if not idle or self._cluster.leader is None or summary.recovering:
            return
        # A node's own ledger may be one that it has stopped receiving, so the leader is asked.
        for answer in await self._cluster.query_leader(NEEDED, WhichNeeded(idle)) or ():
            for name in idle:
                keep_spare = holder and not is_draft(name)
                if name in answer.digests:
                    await self._folder.use(name)
                elif await self._folder.drop(name, now - kept_for(name), keep_spare):
                    self._senders.pop(name, None)

    async def _require_own(self, digest: str, user: Owner) -> None:
        self._folder.path_of(digest)
        if not user.admin and not await self._search.is_for(user.name, digest):
            message = f"No host that answers has an upload {digest[:12]} from {user.name}."
            raise Refusal("no_upload", message)

    async def _record(self, digest: str, owner: str) -> None:
        summary = (await self._records.of(digest)).summary
        if summary is None:
            summary = await self._assembler.summary(digest, owner)
        await self._records.note(digest, owner, summary)

    async def _note(self, digest: str, sender: str) -> str:
        self._senders[digest] = sender
        await self._record(digest, sender)
        return digest

    def _share_of(self, sender: str) -> Sender:
        known = (*self._senders.items(), *self._owners.items()) if sender else ()
        return Sender(sender, frozenset(digest for digest, name in known if name == sender))

    async def _use(self, digest: str, sender: str | None) -> bool:
        if sender is None:
            return await self._folder.use(digest)
        async with self._charging:
            if is_here := await self._folder.use(digest, self._share_of(sender)):
                self._senders.setdefault(digest, sender)
            return is_here

    async def _obtain(self, digest: str, hint: str = "", sender: str | None = None) -> None:
        """With a `sender` it is for a job that has yet to be admitted, and takes of their share."""
        lacking = {self._me}
        async with self._fetching.setdefault(digest, asyncio.Lock()):
            if await self._use(digest, sender):
                return
            for node in dict.fromkeys([hint, *self._peers.up()]):
                if node in ("", self._me):
                    continue
                share = None if sender is None else self._share_of(sender)
                try:
                    async with contextlib.aclosing(self._read_from(node, digest)) as chunks:
                        if await self._folder.store(chunks, share) == digest:
                            if sender is not None:
                                self._senders.setdefault(digest, sender)
                            return
                    lacking.add(node)
                except _NotSent as failure:
                    if failure.code == "no_upload":
                        lacking.add(node)
        raise _NotFound(digest, lacking)

    async def _read_from(self, node: str, digest: str) -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(self._calls.call(node, READ, Wanted(digest))) as pieces:
                while piece := await next_within(pieces, STALLED_AFTER):
                    yield piece.data
        except Refusal as refusal:
            raise _NotSent(refusal.code, refusal.message) from None
        except TimeoutError:
            raise _NotSent("disk_fault", "The host that has the upload does not read it.") from None

    async def _why_missing(self, digest: str, missing: _NotFound) -> Refusal:
        if (overview := await self._cluster.overview(with_work=False)) is None:
            return missing
        if unheard := [host.name for host in overview.members if host.id not in missing.lacking]:
            return Refusal(
                "no_upload",
                f"{missing.message} It may be on {listed(unheard)}; "
                "`nodeagentctl node forget` gives up a host that is gone.",
            )
        return Refusal(
            "upload_lost",
            f"No host of the cluster has the upload {digest[:12]} any more; submit the job again.",
        )

    async def _read(self, wanted: Wanted) -> AsyncGenerator[UploadChunk, None]:
        async with contextlib.aclosing(self._folder.read(wanted.digest)) as chunks:
            async for data in chunks:
                yield UploadChunk(data)

    async def _keep(self, wanted: Wanted) -> AsyncGenerator[UploadChunk, None]:
        await self._obtain(wanted.digest, wanted.source, wanted.sender)
        await self._records.note(wanted.digest, wanted.owner or wanted.sender, wanted.summary)
        yield UploadChunk(b"")

    async def _needed(self, query: WhichNeeded) -> AsyncGenerator[Needed, None]:
        needed = _owners_of_needed(query.answerer(self._node))
        yield Needed(tuple(needed.keys() & query.digests))


def _owners_of_needed(node: Node) -> dict[str, str]:
    return {
        spec.launch.upload: job.owner.name
        for job in node.replica.state.unfinished.values()
        for spec in (job.spec, *job.earlier.values())
        if spec.launch.upload
    }
