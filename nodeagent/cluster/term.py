"""What a leader's duties share: the ledger, the contacts, and the means to speak and propose."""

from collections.abc import Callable, Hashable

from nodeagent.cluster.contacts import Contact
from nodeagent.cluster.messages import Message
from nodeagent.ledger.raft import Raft
from nodeagent.ledger.records import Roster
from nodeagent.levels import at_level, level_needed
from nodeagent.state.cluster_commands import VotersChanged
from nodeagent.state.replica import RECORD, AnyCommand, Record, Replica


class Term:
    def __init__(
        self,
        generation: int,
        raft: Raft,
        replica: Replica,
        send: Callable[[str, Message], None],
        wall_clock: Callable[[], float],
    ) -> None:
        self.raft, self.replica, self.state = raft, replica, replica.state
        self.generation, self.number = generation, raft.term
        self.send, self.wall_clock = send, wall_clock
        self.level = replica.state.level
        """The ledger's feature level, as of the last proposal."""
        self.contacts: dict[str, Contact] = {}
        self._queued: list[tuple[Hashable, Record]] = []
        self._pending: set[Hashable] = set()
        self._topics: dict[int, Hashable] = {}

    def contact(self, node: str, now: float) -> Contact:
        if node not in self.contacts:
            self.contacts[node] = Contact(node, now)
        return self.contacts[node]

    def void_contact(self, node: str, now: float) -> None:
        """Drops what is known of its reports, and makes those still on their way count for none."""
        self.contacts[node] = Contact(node, now, channel=self.contacts[node].channel + 1)

    def propose(self, topic: Hashable, command: AnyCommand, request: str | None = None) -> None:
        """Does nothing while an earlier proposal on this topic has yet to be applied."""
        assert level_needed(command) <= self.level, f"a voter could not apply {type(command)}"
        if topic not in self._pending:
            self._pending.add(topic)
            record = Record(at_level(command, self.level), self.wall_clock(), request)
            self._queued.append((topic, record))

    def is_pending(self, topic: Hashable) -> bool:
        return topic in self._pending

    def change_roster(self, roster: Roster, now: float) -> None:
        same_voters = roster.voters == self.raft.log.roster.voters
        record = Record(VotersChanged(roster.voters), self.wall_clock())
        self.raft.change_roster(roster, now, b"" if same_voters else RECORD.encode(record))

    def append_proposals(self) -> None:
        """Proposals wait out a hand-over, and are dropped with the term if it succeeds."""
        if self.raft.writable:
            for topic, record in self._queued:
                self._topics[self.raft.propose(RECORD.encode(record))] = topic
            self._queued.clear()

    def applied(self, index: int) -> None:
        self._pending.discard(self._topics.pop(index, None))
