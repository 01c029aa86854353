"""Raft's messages. Heartbeats are apart from appends, so that they never wait for a disk."""

from dataclasses import dataclass

from nodeagent.ledger.records import Entry, Snapshot


@dataclass(frozen=True, slots=True)
class RequestVote:
    term: int
    last_index: int
    last_term: int
    pre: bool = False
    """A pre-vote: would you vote for me in `term`? It changes nothing at either end."""
    invited: bool = False
    """The leader asked for this election, so leader stickiness is no ground to refuse."""


@dataclass(frozen=True, slots=True)
class Vote:
    term: int
    granted: bool
    pre: bool = False


@dataclass(frozen=True, slots=True)
class Append:
    term: int
    previous_index: int
    previous_term: int
    entries: tuple[Entry, ...]
    commit: int


@dataclass(frozen=True, slots=True)
class InstallSnapshot:
    """The whole snapshot at once, to or from an agent that knows no pieces."""

    term: int
    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class SnapshotPiece:
    term: int
    header: Snapshot
    """The snapshot without its state, which has `size` bytes."""
    size: int
    offset: int
    data: bytes


@dataclass(frozen=True, slots=True)
class PieceTaken:
    """The sender has this piece of the snapshot at `index`, and its first `held` bytes."""

    term: int
    index: int
    offset: int
    held: int


@dataclass(frozen=True, slots=True)
class Appended:
    """The sender's disk matches the leader's log up to `index`."""

    term: int
    index: int


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The sender's log has no match at `index`. The leader should try after `hint`."""

    term: int
    index: int
    hint: int


@dataclass(frozen=True, slots=True)
class Heartbeat:
    term: int
    commit: int
    round: int
    try_disk: bool = False
    """The leader's disk is slow, and it wants to know whether yours is any quicker."""


@dataclass(frozen=True, slots=True)
class HeartbeatReply:
    term: int
    round: int
    takes_pieces: bool = False
    write_seconds: float = 0.0
    short_of_room: bool = False
    applying: bool = False


@dataclass(frozen=True, slots=True)
class TimeoutNow:
    term: int


FromLeader = Append | InstallSnapshot | SnapshotPiece | Heartbeat | TimeoutNow
RaftReply = Appended | Mismatch | PieceTaken | HeartbeatReply
RaftMessage = RequestVote | Vote | FromLeader | RaftReply
