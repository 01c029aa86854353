"""Raft, with no clock, disk or network of its own. Sections are those of the Raft paper.

- A voter campaigns only after a pre-vote shows that it could win, and refuses both kinds of vote
  while it hears a leader (stickiness). So a node that was cut off disturbs no one on its return.
- A leader steps down when it no longer hears a majority, or when its own disk stalls and a
  majority have far quicker ones. Where all disks are slow, another leader would do no better.
- An election waits for two disks in turn. So it is given time in proportion, and a vote that comes
  late still counts.
- A closed link to the leader ends stickiness at once. Voters then campaign in turn, by rank.
- The roster changes by one voter at a time, in force from the append, and only after the leader
  has committed in its own term. A leader never removes itself; it hands over first.
"""

import enum
import math
import random

from nodeagent.ledger.log import Log
from nodeagent.ledger.messages import (
    Append,
    Appended,
    FromLeader,
    Heartbeat,
    HeartbeatReply,
    InstallSnapshot,
    Mismatch,
    PieceTaken,
    RaftMessage,
    RaftReply,
    RequestVote,
    SnapshotPiece,
    TimeoutNow,
    Vote,
)
from nodeagent.ledger.outbox import Outbox
from nodeagent.ledger.pace import SLOW_WRITE
from nodeagent.ledger.records import Ballot, Entry, Roster, Snapshot, Stored
from nodeagent.ledger.replication import Replication
from nodeagent.ledger.transfer import Receiving

HEARTBEAT_EVERY = 0.1
STICKY_FOR = 0.3
ELECTION_TIMEOUT = 0.35
RANK_STAGGER = 0.05
MAX_BACKOFF = 8
STEP_DOWN_AFTER = 1.0
DISK_STALLED_AFTER = 3.0
FAR_QUICKER = 10
ELECTION_TAKES_WRITES = 3
HAND_OVER_WITHIN = 0.5


class Role(enum.Enum):
    FOLLOWER = enum.auto()
    PRE_CANDIDATE = enum.auto()
    CANDIDATE = enum.auto()
    LEADER = enum.auto()


class Raft:
    def __init__(self, me: str, stored: Stored, rng: random.Random, now: float) -> None:
        self.me = me
        self.log = Log(stored)
        self.outbox = Outbox(self.log, stored.ballot, now)
        self.role = Role.FOLLOWER
        self.leader: str | None = None
        self.replication: Replication | None = None
        self.applying = False
        """Set while this node is far from having applied its log, and so in no state to lead."""
        self.short_of_room = False
        """Set while this node's disk has little room left for the ledger."""
        self._rng = rng
        self._pre_votes: set[str] = set()
        self._votes: set[str] | None = None
        """Those for us in this term, from when we campaign until someone leads."""
        self._ballot_cast = False
        self._receiving: Receiving | None = None
        self._lost_elections = 0
        self._sticky_until = -math.inf
        self._hand_over_until: float | None = None
        self._successor: str | None = None
        """The voter that this leader is handing over to, until it has been told to campaign."""
        # Even a sole voter listens first, since the others may have recovered without it.
        founding = self.log.roster.voters == (me,) and self.log.last_index <= 1
        self._deadline = now if founding else self._timeout(now)

    @property
    def term(self) -> int:
        return self.outbox.ballot.term

    @property
    def established(self) -> bool:
        """Leading, and with all that earlier leaders committed known to be committed."""
        return self.role is Role.LEADER and self.log.term_at(self.log.commit) == self.term

    @property
    def writable(self) -> bool:
        return self.established and self._hand_over_until is None

    def next_deadline(self) -> float:
        return self._deadline if self.me in self.log.roster.voters else math.inf

    def advance(self, now: float) -> None:
        self.outbox.note_time(now)
        self.outbox.watch_disk = self.short_of_room or self.me in self.log.roster.members
        if self._ballot_cast and self.outbox.ballot_synced:
            self._ballot_cast = False
            writes = ELECTION_TAKES_WRITES * self.outbox.pace.last_seconds
            self._deadline = max(self._deadline, now + writes * (1 + self._rng.random()))
        if now < self.next_deadline():
            return
        if self.replication is None:
            self._campaign(now, pre=True)
        elif self._should_step_down(self.replication, now):
            self._become_follower(None, now)
        else:
            if self._hand_over_until is not None and now > self._hand_over_until:
                self._successor = self._hand_over_until = None
            self.send_heartbeats(now)

    def _should_step_down(self, replication: Replication, now: float) -> bool:
        if now - replication.majority_heard_at() > STEP_DOWN_AFTER:
            return True
        waited = self.outbox.pace.waited(now)
        if waited <= DISK_STALLED_AFTER:
            return False
        return waited > FAR_QUICKER * replication.write_seconds_of_others(now)

    def receive(self, sender: str, message: RaftMessage, now: float) -> None:
        if isinstance(message, RequestVote):
            self._answer_candidate(sender, message, now)
            return
        granted_pre_vote = isinstance(message, Vote) and message.pre and message.granted
        if message.term > self.term and not granted_pre_vote:
            self._enter_term(message.term, now)
        if isinstance(message, Vote):
            self._count_vote(sender, message, now)
        elif message.term < self.term:
            if isinstance(message, FromLeader):
                self.outbox.send(sender, self._reply(0, now))
        elif isinstance(message, RaftReply):
            if self.replication is not None:
                self.replication.receive(sender, message, now)
        else:
            self._receive_from_leader(sender, message, now)

    def flush(self, now: float) -> None:
        """Commits and replicates what has become possible. Call it before reading the outbox."""
        if self.replication is None:
            return
        self.replication.advance_commit()
        for node, batch in self.replication.batches(now):
            self.outbox.send(node, batch)
        successor = self._successor
        if successor and self.replication.followers[successor].match == self.log.last_index:
            self.outbox.send(successor, TimeoutNow(self.term))
            self._successor = None

    def compact(self, snapshot: Snapshot, now: float) -> None:
        self.log.compact(snapshot, self.replication.needed_after(now) if self.replication else ())

    def link_closed(self, node: str, now: float) -> None:
        if node == self.leader and self.role is Role.FOLLOWER:
            self._deadline = now + self._stagger()
            self.leader, self._sticky_until = None, -math.inf

    def stand_aside(self, until: float) -> None:
        """For a removed voter, whose own log still calls it one, while it sees a leader at work."""
        if self.role is not Role.LEADER:
            self._deadline = max(self._deadline, until)

    # What a leader can do.

    @property
    def has_room(self) -> bool:
        """Whether the leader and a majority have disk room for more than the ending of jobs."""
        assert self.replication is not None
        followers = self.replication.followers
        short = {node for node, it in followers.items() if it.reply and it.reply.short_of_room}
        with_room = set(self.log.roster.voters) - short
        return not self.short_of_room and len(with_room) >= self.log.roster.majority

    def propose(self, command: bytes) -> int:
        assert self.writable
        return self._append(command, None)

    @property
    def may_change_roster(self) -> bool:
        return self.writable and self.log.roster_index <= self.log.commit

    def change_roster(self, roster: Roster, now: float, command: bytes = b"") -> None:
        assert self.replication is not None and self.may_change_roster
        assert self.me in roster.voters
        assert len(set(roster.voters) ^ set(self.log.roster.voters)) <= 1
        self._append(command, roster)
        self.replication.follow_roster(now)

    def hand_over(self, successor: str, now: float) -> None:
        """Takes no more proposals, and has `successor` campaign once it has all the log (§3.10)."""
        assert self.writable and successor != self.me and successor in self.log.roster.voters
        self._successor, self._hand_over_until = successor, now + HAND_OVER_WITHIN

    def send_heartbeats(self, now: float) -> int:
        """Starts a round. Once it is confirmed, no later leader was elected before this call."""
        assert self.replication is not None
        try_disk = self.outbox.pace.waited(now) > SLOW_WRITE
        for node, heartbeat in self.replication.heartbeats(try_disk):
            self.outbox.send(node, heartbeat)
        self._deadline = now + HEARTBEAT_EVERY
        return self.replication.round

    def _append(self, command: bytes, roster: Roster | None) -> int:
        self.log.append([Entry(self.log.last_index + 1, self.term, command, roster)])
        return self.log.last_index

    # Following.

    def _enter_term(self, term: int, now: float) -> None:
        self.outbox.set_ballot(Ballot(term))
        self._votes = self._receiving = None
        # Keeping the timer stops a candidate that cannot win from holding off those that can.
        was_follower, deadline = self.role is Role.FOLLOWER, self._deadline
        self._become_follower(None, now)
        if was_follower:
            self._deadline = deadline

    def _become_follower(self, leader: str | None, now: float) -> None:
        self.role, self.leader = Role.FOLLOWER, leader
        self.replication = self._successor = self._hand_over_until = None
        self._sticky_until = -math.inf
        if leader is not None:
            self._sticky_until, self._lost_elections = now + STICKY_FOR, 0
            self._votes, self._ballot_cast = None, False
        self._deadline = self._timeout(now)

    def _receive_from_leader(self, leader: str, message: FromLeader, now: float) -> None:
        assert self.role is not Role.LEADER, "two leaders in one term"
        self._become_follower(leader, now)
        match message:
            case Heartbeat():
                self.log.commit_through(message.commit)
                if message.try_disk:
                    self.outbox.try_disk()
                self.outbox.send(leader, self._reply(message.round, now))
            case Append():
                self.outbox.send(leader, self._take_entries(message))
            case InstallSnapshot():
                self.outbox.send(leader, self._install(message.snapshot))
            case SnapshotPiece():
                self._take_piece(leader, message)
            case TimeoutNow() if self.me in self.log.roster.voters:
                self._campaign(now, pre=False, invited=True)

    def _reply(self, round_: int, now: float) -> HeartbeatReply:
        self.outbox.note_time(now)
        seconds = round(self.outbox.pace.seconds(now), 2)
        return HeartbeatReply(self.term, round_, True, seconds, self.short_of_room, self.applying)

    def _install(self, snapshot: Snapshot) -> Appended:
        self.log.install(snapshot)
        if self._receiving is not None and self.log.holds(self._receiving.header):
            self._receiving = None
        return Appended(self.term, self.log.commit)

    def _take_piece(self, leader: str, piece: SnapshotPiece) -> None:
        index = piece.header.index
        whole: Snapshot | None
        if self.log.holds(piece.header):
            whole, held = piece.header, piece.size
        elif self._receiving is not None and index < self._receiving.header.index:
            return
        else:
            if self._receiving is None or index > self._receiving.header.index:
                self._receiving = Receiving(piece)
            whole, held = self._receiving.take(piece), self._receiving.held
        self.outbox.send(leader, PieceTaken(self.term, index, piece.offset, held))
        if whole is not None:
            self.outbox.send(leader, self._install(whole))

    def _take_entries(self, append: Append) -> Appended | Mismatch:
        log, previous = self.log, append.previous_index
        if previous > log.commit and log.term_at(previous) != append.previous_term:
            hint = log.last_index if previous > log.last_index else log.commit
            return Mismatch(self.term, previous, hint)
        log.merge(append.entries)
        matched = previous + len(append.entries)
        log.commit_through(min(append.commit, matched))
        return Appended(self.term, max(matched, log.commit))

    # Elections.

    def _stagger(self) -> float:
        """Voters time out in turn, so that the first usually wins before the second starts."""
        rivals = [node for node in self.log.roster.voters if node != self.leader]
        rank = rivals.index(self.me) if self.me in rivals else 0
        return (rank + self._rng.random() / 2) * RANK_STAGGER

    def _timeout(self, now: float) -> float:
        # On slow disks an election takes longer than the timeout, so each lost one lengthens it.
        backoff = min(self._lost_elections, MAX_BACKOFF) * self._rng.random() * ELECTION_TIMEOUT
        return now + ELECTION_TIMEOUT + self._stagger() + backoff

    def _campaign(self, now: float, pre: bool, invited: bool = False) -> None:
        if self.role is Role.CANDIDATE:
            self._lost_elections += 1
        self._become_follower(None, now)
        if pre and (self.applying or not self.outbox.ballot_synced):
            return
        term = self.term + 1
        if pre:
            self.role, self._pre_votes = Role.PRE_CANDIDATE, set()
        else:
            self.role, self._votes, self._receiving = Role.CANDIDATE, set(), None
            self._cast(Ballot(term, self.me))
        request = RequestVote(term, self.log.last_index, self.log.last_term, pre, invited)
        for node in self.log.roster.voters:
            if node != self.me:
                self.outbox.send(node, request)
        self._count_vote(self.me, Vote(term, True, pre), now)

    def _cast(self, ballot: Ballot) -> None:
        self.outbox.set_ballot(ballot)
        self._ballot_cast = True

    def _count_vote(self, voter: str, vote: Vote, now: float) -> None:
        if vote.pre:
            asking = self.role is Role.PRE_CANDIDATE and vote.term == self.term + 1
            votes = self._pre_votes if asking else None
        else:
            votes = self._votes if vote.term == self.term else None
        if not vote.granted or votes is None:
            return
        votes.add(voter)
        if len(votes.intersection(self.log.roster.voters)) < self.log.roster.majority:
            return
        if vote.pre:
            self._campaign(now, pre=False)
            return
        self.role, self.leader, self._lost_elections = Role.LEADER, self.me, 0
        self._votes, self._ballot_cast = None, False
        self.replication = Replication(self.me, self.term, self.log, now)
        self._append(b"", None)
        self.send_heartbeats(now)

    def _answer_candidate(self, candidate: str, request: RequestVote, now: float) -> None:
        if not request.invited and (self.role is Role.LEADER or now < self._sticky_until):
            return
        if request.term > self.term and not request.pre:
            self._enter_term(request.term, now)
        free = request.term > self.term or (
            request.term == self.term and self.outbox.ballot.voted_for in (None, candidate)
        )
        if not (free and self._is_up_to_date(request)):
            self.outbox.send(candidate, Vote(self.term, False, request.pre))
            return
        if request.pre:
            self._deadline = max(self._deadline, now + 2 * RANK_STAGGER + self._stagger())
        else:
            self._cast(Ballot(self.term, candidate))
            self._become_follower(None, now)
        self.outbox.send(candidate, Vote(request.term, True, request.pre))

    def _is_up_to_date(self, request: RequestVote) -> bool:
        """§5.4.1: only a candidate with every committed entry may win."""
        return (request.last_term, request.last_index) >= (self.log.last_term, self.log.last_index)
