"""A leader's view of its followers: what each holds, and what to send it next.

- One batch is in flight to each follower. What arrives meanwhile forms the next batch.
- Only entries that the leader has synced are sent.
- An entry commits once a majority hold it, and only if it is of this term (§5.4.2).
- A follower that is catching up has its entries kept for it, or it would need snapshot after
  snapshot.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nodeagent.ledger.log import Log
from nodeagent.ledger.messages import (
    Append,
    Appended,
    Heartbeat,
    HeartbeatReply,
    InstallSnapshot,
    Mismatch,
    PieceTaken,
    RaftReply,
    SnapshotPiece,
)
from nodeagent.ledger.transfer import Sending

MAX_BATCH_BYTES = 128 * 1024
MAX_BATCH_ENTRIES = 512
RESEND_APPEND_AFTER = 0.2
RESEND_PIECES_AFTER = 0.5
RESEND_SNAPSHOT_AFTER = 3.0
SNAPSHOT_PIECE_BYTES = 256 * 1024
# A link carries no message over 64 MiB.
MAX_WHOLE_SNAPSHOT_BYTES = 63 * 2**20
FAR_BEHIND_ENTRIES = 4096
AWAY_AFTER = 2.0
FORGET_TRANSFER_AFTER = 20.0


@dataclass(slots=True)
class FollowerProgress:
    next: int
    heard_at: float
    advanced_at: float
    """When it last took something new, or lacked nothing."""
    match: int = 0
    round: int = 0
    resend_at: float | None = None
    """Set while a batch is in flight."""
    reply: HeartbeatReply | None = None
    """The latest."""
    sending: Sending | None = None

    def is_away(self, now: float) -> bool:
        return now - self.heard_at > AWAY_AFTER

    @property
    def write_seconds(self) -> float:
        return self.reply.write_seconds if self.reply else 0.0


class Replication:
    def __init__(self, me: str, term: int, log: Log, now: float) -> None:
        self._me, self._term, self._log = me, term, log
        self.round = 0
        self.followers: dict[str, FollowerProgress] = {}
        self.follow_roster(now)

    def follow_roster(self, now: float) -> None:
        # A removed voter never receives its own removal. With it, its log would be too good for
        # it to vote for anyone, while it could no longer campaign itself.
        self.followers = {
            node: self.followers.get(node) or FollowerProgress(self._log.last_index + 1, now, now)
            for node in self._log.roster.members
            if node != self._me
        }

    def receive(self, sender: str, message: RaftReply, now: float) -> None:
        progress = self.followers.get(sender)
        if progress is None:
            return
        if progress.is_away(now) or progress.match >= self._log.synced:
            progress.advanced_at = now
        progress.heard_at, sending = now, progress.sending
        match message:
            case Appended(index=index) if progress.match < index <= self._log.last_index:
                progress.match, progress.resend_at, progress.advanced_at = index, None, now
                progress.next = max(progress.next, index + 1)
            case Mismatch(index=index, hint=hint) if index == progress.next - 1:
                progress.next = max(progress.match, min(hint, index - 1)) + 1
                progress.resend_at = None
            case PieceTaken() if sending is not None and sending.acknowledge(message):
                progress.resend_at, progress.advanced_at = now + RESEND_PIECES_AFTER, now
            case HeartbeatReply():
                if message.round >= progress.round:
                    progress.round, progress.reply = message.round, message
                # Resending only to a follower that answers keeps snapshots off dead links.
                if progress.resend_at is not None and now >= progress.resend_at:
                    progress.resend_at = None

    def batches(self, now: float) -> Iterator[tuple[str, Append | InstallSnapshot | SnapshotPiece]]:
        log = self._log
        for node, progress in self.followers.items():
            previous = progress.next - 1
            previous_term = log.term_at(previous)
            if previous_term is None:
                yield from ((node, part) for part in self._snapshot_for(progress, now))
                continue
            progress.sending = None
            if progress.resend_at is not None or progress.match >= log.synced:
                continue
            if previous <= log.synced:
                entries = log.between(previous, min(log.synced, previous + MAX_BATCH_ENTRIES))
                size = 0
                for count, entry in enumerate(entries, 1):
                    size += len(entry.command)
                    if size >= MAX_BATCH_BYTES:
                        entries = entries[:count]
                        break
                progress.resend_at = now + RESEND_APPEND_AFTER
                yield node, Append(self._term, previous, previous_term, tuple(entries), log.commit)

    def _snapshot_for(
        self, progress: FollowerProgress, now: float
    ) -> Iterator[InstallSnapshot | SnapshotPiece]:
        snapshot, sending = self._log.snapshot, progress.sending
        if progress.reply is None or now - progress.heard_at > FORGET_TRANSFER_AFTER:
            progress.sending = None
        elif not progress.reply.takes_pieces:
            if progress.resend_at is None and len(snapshot.state) <= MAX_WHOLE_SNAPSHOT_BYTES:
                progress.resend_at = now + RESEND_SNAPSHOT_AFTER
                yield InstallSnapshot(self._term, snapshot)
        else:
            # With the entries after it gone, the snapshot in hand would only lead to another.
            if sending is None or sending.snapshot.index < self._log.base_index:
                sending = progress.sending = Sending(self._term, snapshot, SNAPSHOT_PIECE_BYTES)
            if progress.resend_at is None:
                progress.resend_at = now + RESEND_PIECES_AFTER
                yield from sending.pieces_again()
            yield from sending.pieces()

    def needed_after(self, now: float) -> Iterator[int]:
        """For each follower that answers, the index after which it still needs entries."""
        for progress in self.followers.values():
            if progress.sending is not None:
                yield progress.sending.snapshot.index
            elif progress.match and not progress.is_away(now):
                yield progress.match

    def is_far_behind(self, node: str) -> bool:
        held, log = self.followers[node].next - 1, self._log
        return held < max(log.base_index, log.commit - FAR_BEHIND_ENTRIES)

    def write_seconds_of_others(self, now: float) -> float:
        """What a write takes on the best majority that could do without the leader."""

        def seconds(node: str) -> float:
            absent = node == self._me or self.followers[node].is_away(now)
            return math.inf if absent else self.followers[node].write_seconds

        quickest_first = sorted(map(seconds, self._log.roster.voters))
        return quickest_first[self._log.roster.majority - 1]

    def heartbeats(self, try_disk: bool) -> list[tuple[str, Heartbeat]]:
        self.round += 1
        commit = self._log.commit
        return [
            (node, Heartbeat(self._term, min(progress.match, commit), self.round, try_disk))
            for node, progress in self.followers.items()
        ]

    def advance_commit(self) -> None:
        log, followers = self._log, self.followers
        if log.commit == log.last_index:
            return
        held = int(log.roster.agreed(lambda n: log.synced if n == self._me else followers[n].match))
        if held > log.commit and self._may_commit(held):
            log.commit_through(held)

    def _may_commit(self, index: int) -> bool:
        return self._log.term_at(index) == self._term

    def confirmed_round(self) -> int:
        """The latest round of heartbeats in which a majority took us for their leader."""
        roster, followers = self._log.roster, self.followers
        return int(roster.agreed(lambda n: self.round if n == self._me else followers[n].round))

    def majority_heard_at(self) -> float:
        roster = self._log.roster
        return roster.agreed(lambda n: math.inf if n == self._me else self.followers[n].heard_at)
