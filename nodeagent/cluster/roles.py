"""The leader's care for the cluster's roles: who is head, who votes, and who leads next."""

import math
from collections.abc import Iterator

from nodeagent.cluster import voter_health
from nodeagent.cluster.contacts import BEAT_EVERY
from nodeagent.cluster.reachability import STALLED_AFTER, Evidence, Suspect
from nodeagent.cluster.term import Term
from nodeagent.election.grantor import Candidate, Grantor, PausedHead
from nodeagent.election.lease import RENEW_EVERY, Move
from nodeagent.ledger.voters import VoterStatus, choose_voters, next_roster
from nodeagent.model.hosts import Host
from nodeagent.model.task import Attempt
from nodeagent.state.cluster_state import ClusterState

REPLACE_VOTER_AFTER = 20.0
CAUGHT_UP_WITHIN_ENTRIES = 64
FOLLOWS_WITHIN = 0.5
HAND_OVER_AGAIN_AFTER = 2.0
# A hand-over takes four writes in turn, and the head's lease is not renewed meanwhile.
HAND_OVER_WRITES = 4
# Candidates that answer a new leader's first beat are all heard before one is chosen.
HEAR_CANDIDATES_FOR = 0.2
# Findings take two beats, and are needed when the lease runs out.
PROBE_HEAD_AFTER = 2.5 * RENEW_EVERY


def head_attempts(state: ClusterState) -> list[Attempt]:
    """Those that are wanted under the lease on record."""
    live = state.live_on(state.lease.node or "").values()
    return [each for each in live if each.epoch == state.lease.epoch and each.stop is None]


def pausing_attempts(state: ClusterState) -> list[Attempt]:
    """Those of them that stand still while the lease is not renewed."""
    return [each for each in head_attempts(state) if each.report.outlasts_lease]


class Roles:
    def __init__(self, term: Term, now: float) -> None:
        self._term, self._raft, self._state = term, term.raft, term.state
        self.grantor = Grantor(
            term.state.lease,
            lambda command: term.propose(command, command),
            term.raft.send_heartbeats,
            now,
        )
        self._choose_from = now + HEAR_CANDIDATES_FOR
        self._hand_over_at = -math.inf

    def candidates(self, now: float) -> Iterator[Candidate]:
        if now < self._choose_from and len(self._state.hosts) > 1:
            return
        move = self._state.lease.move
        for host in self._state.members():
            contact, priority = self._term.contact(host.id, now), host.facts.head_priority
            fresh = contact.silent_for(now) < 1.5 * BEAT_EVERY and contact.available(now)
            going = self._state.is_retiring(host.name)
            if priority and fresh and not going and contact.report is not None:
                condition = voter_health.condition_of(self._term, host.id)
                yield Candidate(
                    heir=move is not None and move.heir == host.id,
                    in_service=not host.draining,
                    disk_works=voter_health.disk_works(condition),
                    rank=condition.head_rank,
                    disk_has_room=condition.disk_fault is None,
                    priority=priority,
                    leads=host.id == self._raft.me,
                    node=host.id,
                    has_address=condition.has_head_address,
                )

    def paused_attempts(self, now: float) -> list[Attempt]:
        return pausing_attempts(self._state) if now >= self.grantor.lapses_at else []

    def head_to_probe(self, now: float) -> Suspect | None:
        head = self._state.hosts.get(self._state.lease.node or "")
        if head is None or now - self.grantor.renewed_at < PROBE_HEAD_AFTER:
            return None
        pauses = bool(pausing_attempts(self._state))
        return Suspect(head.id, head.facts.ip, head.facts.port) if pauses else None

    def paused_head(self, evidence: Evidence, now: float) -> PausedHead | None:
        state, pausing = self._state, pausing_attempts(self._state)
        if not pausing or state.lease.move is not None:
            return None
        is_up = evidence.is_up(pausing[0].node, STALLED_AFTER, now)
        # A pool cannot replace a lost host for as long as that holds the lease.
        if not is_up and state.may_be_switched_off(pausing[0].host):
            return None
        return PausedHead(is_up, has_other_jobs=len(head_attempts(state)) > len(pausing))

    def serving_head(self, now: float) -> str | None:
        """The head, while it is renewing and means to stay."""
        lease = self._state.lease
        renewing = now - self.grantor.renewed_at < lease.seconds / 2
        return lease.node if renewing and not lease.extended and lease.move is None else None

    def head_may_resign(self) -> bool:
        lease = self._state.lease
        if lease.move is None or lease.node is None:
            return False
        return all(attempt.epoch is None for attempt in self._state.live_on(lease.node).values())

    def review(self, stopping: bool, now: float) -> None:
        self._review_head(now)
        raft, nodes = self._raft, self._voter_statuses(now)
        if not raft.may_change_roster or not nodes:
            return
        if successor := self._successor(nodes, stopping, now):
            self._hand_over_at = now + HAND_OVER_AGAIN_AFTER
            raft.hand_over(successor, now)
        elif now >= self._choose_from and (
            roster := next_roster(
                raft.log.roster,
                nodes,
                raft.me,
                self._leaving(nodes, now),
                self._state.most_voters(),
            )
        ):
            self._term.change_roster(roster, now)

    def _review_head(self, now: float) -> None:
        lease = self._state.lease
        head = self._state.hosts.get(lease.node or "")
        if head is None or lease.move is not None:
            return
        barred = head.left or not head.facts.head_priority
        if barred or (head.draining and any(other.in_service for other in self.candidates(now))):
            self._term.propose("move", Move())

    def _leaving(self, nodes: dict[str, VoterStatus], now: float) -> set[str]:
        """Never one that was forgotten or replaced: what arrives from it may be from long ago."""
        assert self._raft.replication is not None
        left = self._state.hosts.keys() - nodes.keys()
        # A new leader counts everyone as just heard, so only a round that was answered is proof.
        return {
            node
            for node, progress in self._raft.replication.followers.items()
            if node in left and progress.round and now - progress.heard_at < FOLLOWS_WITHIN
        }

    def _voter_statuses(self, now: float) -> dict[str, VoterStatus]:
        raft, head = self._raft, self._state.lease.node
        assert raft.replication is not None
        nodes = {}
        for host in self._state.members():
            contact = self._term.contact(host.id, now)
            progress = raft.replication.followers.get(host.id)
            lag = raft.log.commit - progress.match if progress and progress.match else math.inf
            # A host that is about to be switched off gives up its vote, and is given none.
            going, voter = self._state.is_retiring(host.name), host.id in raft.log.roster.voters
            lasting = not self._state.may_be_switched_off(host.name)
            too_old = host.facts.level < self._term.level
            # Finished jobs must outlive the voter that it replaces.
            copying = not voter and bool(contact.report and contact.report.condition.lacks_history)
            condition = voter_health.condition_of(self._term, host.id)
            able = (
                not self._has_lost_vote(host, now) if voter else voter_health.disk_works(condition)
            )
            # A full disk can still vote for a while, so it is better than none, and than a disk
            # that the cloud may delete.
            stays = not self._state.may_be_taken_back(host.name)
            soundness = (able, stays, condition.disk_fault is None)
            merits = (host.id == head, not host.draining, host.facts.head_priority, lasting)
            nodes[host.id] = VoterStatus(
                present=contact.available(now)
                and able
                and not too_old
                and (voter or not going)
                and (not progress or now - progress.heard_at < FOLLOWS_WITHIN),
                dead=going
                or contact.silent_for(now) > REPLACE_VOTER_AFTER
                or (host.silent and not contact.answers(now) and not voter),
                caught_up=lag <= CAUGHT_UP_WITHIN_ENTRIES and not copying,
                too_old=too_old,
                preference=(*soundness, *merits),
            )
        return nodes

    def _has_lost_vote(self, voter: Host, now: float) -> bool:
        """Not one that is catching up, or has been away for no longer than a restart takes."""
        reason = voter_health.why_no_vote(self._term, voter, now)
        if reason is not None and reason.code == voter_health.SILENT:
            assert self._raft.replication is not None
            heard_at = self._raft.replication.followers[voter.id].heard_at
            return now - heard_at > REPLACE_VOTER_AFTER
        return reason is not None and reason.code != voter_health.BEHIND

    def _successor(self, nodes: dict[str, VoterStatus], stopping: bool, now: float) -> str | None:
        raft = self._raft
        able = [
            node
            for node in raft.log.roster.voters
            if node in nodes and nodes[node].present and nodes[node].caught_up
        ]
        if not able or now < self._hand_over_at:
            return None
        wanted = choose_voters(raft.log.roster, nodes, raft.me, self._state.most_voters())
        ready = [node for node in able if self._could_lead_at_once(node, now)]
        if (head := self.serving_head(now)) in ready and head in wanted:
            return head
        if stopping:
            return max(ready or able, key=lambda node: (node in wanted, nodes[node].preference))
        return None if raft.me in wanted else next((n for n in wanted if n in ready), None)

    def _could_lead_at_once(self, node: str, now: float) -> bool:
        """Soon enough for the head to keep its lease."""
        term, roster = self._term, self._raft.log.roster
        assert self._raft.replication is not None
        reply = self._raft.replication.followers[node].reply
        if reply is None or reply.applying:
            return False
        # `agreed` gives the most that a majority reaches. Negated, it is the least time they need.
        majority = -roster.agreed(lambda voter: -voter_health.write_seconds(term, voter, now))
        return HAND_OVER_WRITES * max(reply.write_seconds, majority) < term.state.lease.seconds / 2
