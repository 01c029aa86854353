"""SWIM's failure detector, with Lifeguard's local health.

- Each period one member is pinged, in a shuffled round.
- Without a prompt answer, three others are asked to ping it, and it is pinged over TCP.
- With no answer by any path at the end of the period, it is suspected.
- A node that hears from none of those it asked, or that finds itself suspected, is likely to be
  the one in trouble. Its health score rises, which stretches its periods until probes succeed.
- An answer that comes late raises the score, since TCP probes would make a busy host later still.
- So does a burst of joins. The hosts that let the newcomers in are slow to answer, and probing
  those over TCP would add to the handshakes that keep them busy.
"""

import math
import random
from dataclasses import dataclass, replace

from nodeagent.gossip.member_list import MemberList
from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.messages import Ack, Nack, News, PingRequest
from nodeagent.gossip.outbox import GossipOutbox
from nodeagent.gossip.suspicion import PROBE_SECONDS
from nodeagent.net.address import Address

ANSWER_SECONDS = 0.15
RELAYS = 3
MAX_HEALTH_SCORE = 7
JOIN_BURST_HEALTH_SCORE = 4
MAX_RELAYED = 256
TCP_ONLY_PROBES = 3


@dataclass(slots=True)
class _Probe:
    target: Member
    me: Member
    direct: int
    indirect_at: float
    relayed: int | None = None
    reliable: int | None = None
    asked_others: bool = False
    heard_others: bool = False
    answered: bool = False
    answered_over_tcp: bool = False


@dataclass(frozen=True, slots=True)
class _Relayed:
    reply_to: Address
    sequence: int
    deadline: float


class Probes:
    def __init__(
        self, member_list: MemberList, outbox: GossipOutbox, rng: random.Random, now: float
    ) -> None:
        self.health_score = 0
        """0 when well, and higher the more this node doubts itself."""
        self.period_ends_at = now
        self._member_list = member_list
        self._outbox = outbox
        self._rng = rng
        self._round: list[str] = []
        self._enrolled: set[str] = set()
        self._enrolled_at: int | None = None
        """The list's digest when `_enrolled` was last brought up to date."""
        self._probe: _Probe | None = None
        self._overdue: int | None = None
        self._relayed: dict[int, _Relayed] = {}
        self._tcp_only: dict[str, int] = {}
        # For each peer, its incarnation and ours when it last answered directly.
        self._acquainted: dict[str, tuple[int, int]] = {}

    def udp_blocked(self) -> set[str]:
        return {
            node_id
            for node_id, count in self._tcp_only.items()
            if count >= TCP_ONLY_PROBES and node_id in self._member_list.live
        }

    def add_to_health_score(self, change: int) -> None:
        self.health_score = max(0, min(MAX_HEALTH_SCORE, self.health_score + change))

    def slow_down_for_joins(self, now: float) -> None:
        if self.health_score < JOIN_BURST_HEALTH_SCORE:
            self.health_score, self._probe = JOIN_BURST_HEALTH_SCORE, None
            self.period_ends_at = now + self._rng.uniform(0, PROBE_SECONDS * self.health_score)

    def probe_next(self, node_id: str) -> None:
        if node_id in self._round:
            self._round.remove(node_id)
        self._round.append(node_id)
        self._enrolled.add(node_id)

    def forget(self, node_id: str) -> None:
        self._tcp_only.pop(node_id, None)
        self._acquainted.pop(node_id, None)

    def abandon(self, now: float) -> None:
        """Drops what is in flight with no verdict, after a time in which nothing could be heard."""
        self._probe, self.period_ends_at = None, now
        self._relayed.clear()

    def next_deadline(self) -> float:
        indirect_at = self._probe.indirect_at if self._probe else math.inf
        oldest = next(iter(self._relayed.values()), None)
        return min(self.period_ends_at, indirect_at, oldest.deadline if oldest else math.inf)

    def advance(self, now: float) -> bool:
        """Returns whether a new period began."""
        for sequence, relayed in list(self._relayed.items()):
            if relayed.deadline <= now:
                del self._relayed[sequence]
                self._outbox.send(relayed.reply_to, Nack(relayed.sequence))
        if self._probe is not None and self._probe.indirect_at <= now:
            self._probe_indirectly(self._probe)
            # A late timer must not eat the time that the other paths have to answer.
            self.period_ends_at = max(self.period_ends_at, now + PROBE_SECONDS - ANSWER_SECONDS)
        if now < self.period_ends_at:
            return False
        if self._probe is not None:
            self._conclude(self._probe, now)
        self._begin(now)
        return True

    def relay(self, request: PingRequest, now: float) -> None:
        if len(self._relayed) < MAX_RELAYED:
            sequence = self._outbox.ping(Member(request.target, "", request.address))
            deadline = now + ANSWER_SECONDS
            self._relayed[sequence] = _Relayed(request.reply_to, request.sequence, deadline)

    def receive_ack(self, sequence: int) -> None:
        if (relayed := self._relayed.pop(sequence, None)) is not None:
            self._outbox.send(relayed.reply_to, Ack(relayed.sequence))
        if sequence == self._overdue:
            self._overdue = None
            self.add_to_health_score(1)
        if (probe := self._probe) is None:
            return
        if sequence == probe.direct:
            self._probe = None
            if probe.indirect_at < math.inf:
                self.add_to_health_score(-1)
            self._tcp_only.pop(probe.target.id, None)
            self._acquainted[probe.target.id] = (probe.target.incarnation, probe.me.incarnation)
        elif sequence in (probe.relayed, probe.reliable):
            probe.answered = True
            probe.answered_over_tcp |= sequence == probe.reliable

    def receive_nack(self, sequence: int) -> None:
        if self._probe is not None and sequence == self._probe.relayed:
            self._probe.heard_others = True

    def _begin(self, now: float) -> None:
        stretch, me = 1 + self.health_score, self._member_list.me
        self._probe, self.period_ends_at = None, now + PROBE_SECONDS * stretch
        if (target := self._next_target()) is None:
            self.health_score = 0
            return
        acquainted = self._acquainted.get(target.id) == (target.incarnation, me.incarnation)
        sequence = self._outbox.ping(target, introduce=not acquainted)
        self._probe = probe = _Probe(target, me, sequence, now + ANSWER_SECONDS * stretch)
        if self._tcp_only.get(target.id, 0) >= TCP_ONLY_PROBES:
            probe.reliable = self._outbox.ping(target, reliable=True)

    def _next_target(self) -> Member | None:
        live = self._member_list.live
        # A round of 100 takes 50 s, too long for a newcomer to go unwatched.
        if self._enrolled_at != self._member_list.digest:
            for node_id in sorted(live.keys() - self._enrolled):
                self._round.insert(self._rng.randint(0, len(self._round)), node_id)
            self._enrolled, self._enrolled_at = set(live), self._member_list.digest
        while self._round:
            if (member := live.get(self._round.pop())) is not None:
                return member
        self._round = self._rng.sample(list(live), len(live))
        return live[self._round.pop()] if live else None

    def _probe_indirectly(self, probe: _Probe) -> None:
        target = probe.target
        probe.indirect_at, self._overdue = math.inf, probe.direct
        self._acquainted.pop(target.id, None)
        if probe.answered or target.id not in self._member_list.live:
            return
        others = [member for member in self._member_list.alive() if member.id != target.id]
        probe.relayed, probe.asked_others = self._outbox.next_sequence(), bool(others)
        reply_to = self._member_list.me.address
        request = PingRequest(probe.relayed, reply_to, target.id, target.address)
        for other in self._rng.sample(others, min(RELAYS, len(others))):
            self._outbox.send(other.address, request)
        if probe.reliable is None:
            probe.reliable = self._outbox.ping(target, reliable=True)

    def _conclude(self, probe: _Probe, now: float) -> None:
        target = probe.target
        if target.id not in self._member_list.live:
            return
        if probe.answered:
            self.add_to_health_score(-1)
            if probe.answered_over_tcp:
                count = self._tcp_only[target.id] = self._tcp_only.get(target.id, 0) + 1
                if count < TCP_ONLY_PROBES:
                    self.probe_next(target.id)
            return
        # Where UDP is blocked the others' silence is expected, and says nothing about this node.
        if probe.asked_others and not probe.heard_others and not self.udp_blocked():
            self.add_to_health_score(1)
        # The accusation is of the incarnation that was probed, which may be overruled by now.
        suspect = replace(target, state=MemberState.SUSPECT)
        self._member_list.hear(News(suspect, self._member_list.me.id), now)
        if target.state is MemberState.ALIVE and target.id in self._member_list.suspicions:
            self._outbox.ping(self._member_list.members[target.id])
