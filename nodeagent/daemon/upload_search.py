"""Finding a user's earlier uploads, on any host.

- An upload is a user's if they have sent it, or if an unfinished job of theirs has it. No answer to
  them depends on any other. An admin may have any.
- The last release recorded no senders. So an upload that it may have taken, and that is known as
  no one's, is for the first who names it.
- A majority of voters have each unfinished job's upload, and a search hears a majority. So content
  that a service runs always gets that service's digest again, whoever compressed it.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Collection
from dataclasses import dataclass, replace

from nodeagent.cluster.node import Node
from nodeagent.daemon.calls import Question, Reply, Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.upload_assembly import Assembler
from nodeagent.daemon.upload_folder import UploadFolder
from nodeagent.daemon.upload_records import UploadRecords
from nodeagent.errors import Refusal
from nodeagent.jobfile.outline import ContentSummary
from nodeagent.model.launch import Owner

ANSWER_WITHIN = 30.0
OWNERSHIP_WITHIN = 10.0


@dataclass(frozen=True, slots=True)
class FindSimilar:
    user: Owner
    summary: ContentSummary


@dataclass(frozen=True, slots=True, order=True)
class SimilarUpload:
    """Of two, the greater is the better."""

    is_same: bool
    is_applied: bool
    """It is the same, and a job that `apply` would find has it."""
    likeness: int
    sent_at: float
    digest: str
    node: str


@dataclass(frozen=True, slots=True)
class IsUploadOf:
    user: str
    digest: str


@dataclass(frozen=True, slots=True)
class UploadClaim:
    """With neither, the upload is another user's."""

    is_theirs: bool = False
    is_unrecorded: bool = False


SIMILAR = Service("upload.similar", FindSimilar, SimilarUpload)
OWNED = Service("upload.owned", IsUploadOf, UploadClaim)
"""Each has one reply, or none."""


class UploadSearch:
    def __init__(
        self,
        folder: UploadFolder,
        records: UploadRecords,
        assembler: Assembler,
        cluster: Cluster,
        node: Node,
    ) -> None:
        self._folder, self._records, self._assembler = folder, records, assembler
        self._calls, self._peers, self._node = cluster.calls, cluster.peers, node
        self._started_at = time.time()
        self._calls.serve(SIMILAR, self._similar)
        self._calls.serve(OWNED, self._owned)

    async def is_for(self, user: str, digest: str) -> bool:
        def is_theirs(answers: dict[str, list[UploadClaim]]) -> bool:
            return any(claim.is_theirs for claims in answers.values() for claim in claims)

        me, question, too_old = self._node.id, IsUploadOf(user, digest), self._too_old()
        answers = {me: await self._calls.gather(me, OWNED, question)}
        if not is_theirs(answers):
            others = {*self._peers.up(), *self._peers.voters} - {me, *too_old}
            answers |= await self._ask(others, OWNED, question, is_theirs, OWNERSHIP_WITHIN)
        if is_theirs(answers):
            return True
        claims = [claim for claims in answers.values() for claim in claims]
        is_no_ones = all(claim.is_unrecorded for claim in claims)
        return bool(claims or too_old) and is_no_ones and self._are_majority({*answers, *too_old})

    async def most_similar(self, user: Owner, summary: ContentSummary) -> SimilarUpload | None:
        me, voters, too_old = self._node.id, set(self._peers.voters), self._too_old()

        def are_enough(nodes: Collection[str]) -> bool:
            return me in nodes and self._are_majority(nodes)

        asked, question = {me} | (voters - too_old), FindSimilar(user, summary)
        answers = await self._ask(asked, SIMILAR, question, are_enough, ANSWER_WITHIN)
        best = max((each for found in answers.values() for each in found), default=None)
        if not (best and best.is_applied) and not are_enough({me, *answers, *too_old}):
            raise Refusal("no_quorum", "Too few voters answer to take the upload; no job was made.")
        return best

    def _are_majority(self, nodes: Collection[str]) -> bool:
        voters = set(self._peers.voters)
        return len(voters.intersection(nodes)) > len(voters) // 2

    def _too_old(self) -> set[str]:
        """Those of the last release, which keep no records."""
        return set(self._peers.up()) - set(self._peers.with_history())

    async def _ask(
        self,
        nodes: Collection[str],
        service: Service[Question, Reply],
        question: Question,
        suffice: Callable[[dict[str, list[Reply]]], bool],
        within: float,
    ) -> dict[str, list[Reply]]:
        """The replies of those that have answered, as soon as they suffice."""
        answers: dict[str, list[Reply]] = {}

        async def ask(node: str) -> None:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(within):
                    answers[node] = await self._calls.gather(node, service, question)

        pending = {asyncio.ensure_future(ask(node)) for node in nodes}
        try:
            while pending and not suffice(answers):
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)
        finally:
            for each in pending:
                each.cancel()
        return dict(answers)

    async def _owned(self, question: IsUploadOf) -> AsyncGenerator[UploadClaim, None]:
        users = set((await self._records.of(question.digest)).senders) | {
            job.owner.name
            for job in self._node.replica.state.unfinished.values()
            if job.spec.launch.upload == question.digest
        }
        if users:
            yield UploadClaim(is_theirs=question.user in users)
        elif await self._folder.is_unused_since(question.digest, self._started_at):
            yield UploadClaim(is_unrecorded=True)

    async def _similar(self, question: FindSimilar) -> AsyncGenerator[SimilarUpload, None]:
        user, wanted, here = question.user, question.summary, await self._folder.digests()
        applied = here & self._applied_by(user)
        # An earlier release recorded nothing, and nor does a host that only fetched the upload.
        for digest in applied:
            if (await self._records.of(digest)).summary is None:
                with contextlib.suppress(Refusal):
                    summary = await self._assembler.summary(digest, user.name)
                    await self._records.note(digest, "", summary)
        sample, found = set(wanted.sample), []
        for digest, record in (await self._records.all()).items():
            if record.summary and digest in here:
                sent_at = record.senders.get(user.name)
                is_same = record.summary.content == wanted.content
                likeness = len(sample.intersection(record.summary.sample))
                if (is_same or likeness) and (sent_at is not None or digest in applied):
                    each = SimilarUpload(is_same, False, likeness, sent_at or 0.0, digest, "")
                    found.append(replace(each, is_applied=is_same and digest in applied))
        if found:
            yield replace(max(found), node=self._node.id)

    def _applied_by(self, user: Owner) -> set[str]:
        """An admin may apply another's Ray cluster."""
        return {
            job.spec.launch.upload
            for job in self._node.replica.state.unfinished.values()
            if job.spec.launch.upload and job.spec.name
            if user.admin or job.owner.name == user.name
        }
