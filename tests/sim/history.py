"""The one true ledger, pieced together from what nodes commit, and Raft's invariants against it.

- A term has one leader, who holds every entry that an earlier term committed.
- A vote is on disk before it is sent, and an entry on a majority of disks before it is committed.
- Committed entries never differ, and replicas are equal at equal indexes.
"""

import zlib

from nodeagent.ledger.raft import Role
from nodeagent.ledger.records import Ballot, Stored
from nodeagent.state.replica import Replica
from tests.sim.timeline import Violation

# Comparing whole states is slow, and a difference does not go away.
COMPARE_EVERY_ENTRIES = 40


class History:
    def __init__(self, world):
        self._world = world
        self.checksum = 0
        self.begin_generation(Stored())

    def begin_generation(self, stored):
        self.generation, self._base = stored.generation, stored.snapshot.index
        self.entries = []
        self.replica = Replica(stored.snapshot)
        self.roster = stored.snapshot.roster
        self.leaders = {}
        self._committed_in = []
        self._images = [self.replica.freeze()]
        self._checked = {}
        self._compared = {}

    def stepped(self, agent):
        raft, replica = agent.node.raft, agent.node.replica
        if agent.node.generation != self.generation:
            return
        if raft.role is Role.LEADER and self.leaders.get(raft.term) is not agent:
            self._elected(agent)
        checked = self._checked.get(agent, 0)
        if raft.log.commit > checked:
            self._checked[agent] = raft.log.commit
            for entry in raft.log.between(max(checked, raft.log.base_index), raft.log.commit):
                self._committed(agent, entry)
        last, index = self._compared.get(agent, (None, 0))
        if replica is not last or replica.applied >= index + COMPARE_EVERY_ENTRIES:
            if last is not None and replica is not last:
                self._world.tally["snapshots installed"] += 1
                self._world.faults.notice("installed", agent.host)
            self.compare(agent)

    def compare(self, agent):
        replica = agent.node.replica
        self._compared[agent] = (replica, replica.applied)
        if replica.applied and replica.freeze() != self._images[replica.applied - self._base]:
            raise Violation("replicas equal", f"{agent.id} differs at index {replica.applied}")

    def vote_sent(self, agent, candidate, vote):
        ballot = agent.host.disk.ballot
        if ballot.term <= vote.term and ballot != Ballot(vote.term, candidate):
            raise Violation("vote durable", f"{agent.id} sent {vote} with {ballot} on its disk")

    def _elected(self, agent):
        raft = agent.node.raft
        rival = self.leaders.get(raft.term)
        # A sole voter that crashes before its first write has told no one of its term.
        if rival is not None and (rival.id != agent.id or len(raft.log.roster.voters) > 1):
            raise Violation("one leader", f"{rival.id} and {agent.id} both lead term {raft.term}")
        self.leaders[raft.term] = agent
        self._world.timeline.note(agent.id, "leads term", raft.term)
        self._world.tally["elections"] += 1
        for entry, term in zip(self.entries, self._committed_in, strict=True):
            due = term < raft.term and entry.index >= raft.log.base_index
            if due and raft.log.term_at(entry.index) != entry.term:
                raise Violation("leader complete", f"{agent.id} leads without entry {entry.index}")
        self._world.faults.notice("elected", agent.host)

    def _committed(self, agent, entry):
        if entry.index <= self.replica.applied:
            if entry != self.entries[entry.index - self._base - 1]:
                raise Violation("entries agree", f"{agent.id} commits another entry {entry.index}")
            return
        log = agent.node.raft.log
        rosters = (log.roster_at(index) for index in range(entry.index - 1, log.last_index + 1))
        if not any(self._on_a_majority(entry, roster) for roster in rosters):
            raise Violation("promise 2", f"entry {entry.index} is committed on too few disks")
        self.entries.append(entry)
        self._committed_in.append(agent.node.raft.term)
        self.checksum = zlib.crc32(entry.command, self.checksum)
        record = self.replica.apply(entry)
        self._images.append(self.replica.freeze())
        self._world.timeline.note(agent.id, "commits", entry.index, entry.roster or record)
        self._world.promises.ledger_changed(self.replica.state)
        if record is not None:
            self._world.sharing.committed(record)
            self._world.updates.committed(record)
        if entry.roster is not None:
            self.roster = entry.roster
            self._world.tally["roster changes"] += 1
            self._world.faults.notice("changed the roster", agent.host)

    def _on_a_majority(self, entry, roster):
        disks = (self._world.disks[voter] for voter in roster.voters)
        held = sum(disk.generation == self.generation and disk.holds(entry) for disk in disks)
        return held >= roster.majority
