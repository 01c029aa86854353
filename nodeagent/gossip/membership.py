"""Who is alive: SWIM with Lifeguard, as rules with no I/O and no clock.

The caller hands in messages and the time, calls `advance` at `next_deadline`, and carries out the
effects that any method returns. An `advance` that comes far too late means that this node was
paused. It heard nothing in that time, so its probe is dropped and its suspicions start again.
"""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nodeagent.gossip.member_list import MemberList
from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.messages import (
    Ack,
    Changed,
    Effect,
    Exchange,
    GossipMessage,
    Nack,
    News,
    Ping,
    PingRequest,
    Rumours,
    Send,
    tag,
)
from nodeagent.gossip.outbox import GossipOutbox
from nodeagent.gossip.probes import Probes
from nodeagent.gossip.repair import Repair
from nodeagent.gossip.suspicion import CONFIRMATIONS
from nodeagent.net.address import Address

__all__ = ["Changed", "Effect", "Membership", "Send"]

GOSSIP_SECONDS = 0.1
GOSSIP_FANOUT = 3
PAUSE_SECONDS = 0.3


class Membership:
    def __init__(
        self,
        me: Member,
        remembered: Iterable[Member],
        rng: random.Random,
        now: float,
        forgotten: Iterable[str] = (),
    ) -> None:
        self._rng = rng
        self._effects: list[Effect] = []
        self._member_list = MemberList(me, forgotten, self._effects, now)
        self._outbox = GossipOutbox(self._member_list, self._effects, rng)
        self._probes = Probes(self._member_list, self._outbox, rng, now)
        self._repair = Repair(self._member_list, self._outbox, rng, now)
        self._next_gossip_at = self._awake_at = now
        self._greeted = False
        self.leader: str | None = None
        """It admits newcomers, so it is told of each that joins here, in a burst too."""
        for member in remembered:
            self._member_list.add_unheard(member, now)

    @property
    def me(self) -> Member:
        return self._member_list.me

    @property
    def members(self) -> Mapping[str, Member]:
        """Every member, this node included."""
        return self._member_list.members

    @property
    def forgotten(self) -> tuple[str, ...]:
        return tuple(self._member_list.forgotten)

    def since(self, node_id: str) -> float:
        """When that member's state last changed. Raises KeyError if it is not a member."""
        return self._member_list.since[node_id]

    def udp_blocked(self) -> set[str]:
        """The peers that answer this node over TCP only."""
        return self._probes.udp_blocked()

    def exchange(self) -> Exchange:
        """The message with which to join. Its answer goes to `receive`."""
        return self._outbox.exchange()

    def next_deadline(self) -> float:
        """Infinite once this node has left."""
        if self._has_left:
            return math.inf
        gossip_at = self._next_gossip_at if self._has_gossip else math.inf
        deadline = min(gossip_at, self._probes.next_deadline(), self._member_list.next_deadline())
        return max(deadline, self._awake_at)

    def advance(self, now: float) -> list[Effect]:
        if self._has_left:
            return []
        self._wake(now)
        if not self._greeted:
            self._greeted = True
            self._repair.greet(self._member_list.absent())
        for suspect in self._member_list.expire(now):
            self._outbox.ping(suspect)
            self._outbox.ping(suspect, reliable=True)
        if self._probes.advance(now):
            self._repair.advance(now)
        if self._has_gossip and now >= self._next_gossip_at:
            self._next_gossip_at = now + GOSSIP_SECONDS
            for target in self._sample(GOSSIP_FANOUT):
                self._outbox.spread(target)
        return self._drain()

    def receive(self, message: GossipMessage, now: float) -> list[Effect]:
        if self._has_left:
            return []
        self._wake(now)
        match message:
            case Ping() if message.target == tag(self.me.id):
                self._learn(message.introduction, message.news, now)
                self._outbox.acknowledge(message)
            case Ack():
                self._learn(message.introduction, message.news, now)
                self._probes.receive_ack(message.sequence)
                if message.digest is not None:
                    self._repair.compare(message.digest, now)
            case PingRequest():
                self._probes.relay(message, now)
            case Nack():
                self._probes.receive_nack(message.sequence)
            case Rumours():
                self._learn(None, message.news, now)
            case Exchange():
                if not message.is_answer and message.introduction.id not in self.members:
                    self._tell_leader(message.introduction)
                # A list is old news to nearly everyone, and digests find those who lack it.
                self._learn(message.introduction, map(News, message.members), now, spread=False)
                if not message.is_answer:
                    answer = self._outbox.exchange(is_answer=True)
                    self._outbox.send(message.introduction.address, answer, reliable=True)
        return self._drain()

    def leave(self, now: float) -> list[Effect]:
        """Tells every live peer, and takes no further part."""
        if not self._has_left:
            self._member_list.announce(replace(self.me, state=MemberState.LEFT), now)
            farewell = Rumours((News(self.me),))
            for member in self._member_list.live.values():
                self._outbox.send(member.address, farewell)
            over_tcp = self.udp_blocked() | {member.id for member in self._sample(GOSSIP_FANOUT)}
            for node_id in sorted(over_tcp):
                self._outbox.send(self.members[node_id].address, farewell, reliable=True)
        return self._drain()

    def move(self, address: Address, now: float) -> list[Effect]:
        if address != self.me.address and not self._has_left:
            self._wake(now)
            self._member_list.announce(replace(self.me, address=address), now)
            self._probes.abandon(now)  # Its answer went to the old address.
            self._repair.greet([*self._member_list.live.values(), *self._member_list.absent()])
        return self._drain()

    def introduce(self, member: Member, now: float) -> list[Effect]:
        """Learns of a node from elsewhere and calls it, unless it is known or was forgotten."""
        if not self._has_left and self._member_list.add_unheard(member, now):
            self._outbox.ping(self.members[member.id])
        return self._drain()

    def vouch(self, members: Iterable[Member], now: float) -> list[Effect]:
        """Takes another's word that these are alive. It overrules nothing that is known."""
        if not self._has_left:
            unknown = [News(member) for member in members if member.id not in self.members]
            self._learn(None, unknown, now, spread=False)
        return self._drain()

    def forget(self, node_id: str) -> None:
        """Stops calling it, and ignores what others say of it until it speaks for itself."""
        self._member_list.forget(node_id)
        self._probes.forget(node_id)

    @property
    def _has_left(self) -> bool:
        return self.me.state is MemberState.LEFT

    @property
    def _has_gossip(self) -> bool:
        return bool(self._member_list.broadcasts and self._member_list.live)

    def _wake(self, now: float) -> None:
        if now - self.next_deadline() > PAUSE_SECONDS:
            self._probes.abandon(now)
            self._member_list.restart_timers(now)
            if self._greeted:
                self._probes.add_to_health_score(1)
        self._awake_at = now

    def _learn(
        self, introduction: Member | None, news: Iterable[News], now: float, spread: bool = True
    ) -> None:
        member_list, known = self._member_list, len(self._member_list.members)
        if introduction is not None:
            member_list.meet(introduction, now)
        for item in news:
            node_id, me = item.member.id, member_list.me
            was_suspect = node_id in member_list.suspicions
            member_list.hear(item, now, spread)
            if member_list.me is not me and item.member.state is MemberState.SUSPECT:
                self._probes.add_to_health_score(1)
            if not was_suspect and node_id in member_list.suspicions:
                self._check_suspect(member_list.members[node_id])
        if len(member_list.members) > known and member_list.in_join_burst(now):
            member_list.broadcasts.discard_arrivals()
            self._probes.slow_down_for_joins(now)

    def _tell_leader(self, newcomer: Member) -> None:
        leader = self._member_list.live.get(self.leader or "")
        if leader is not None and newcomer.is_within_bounds:
            over_tcp = leader.id in self.udp_blocked()
            self._outbox.send(leader.address, Rumours((News(newcomer),)), over_tcp)

    def _check_suspect(self, suspect: Member) -> None:
        if self._member_list.suspicions[suspect.id].declared_failed:
            self._outbox.ping(suspect)
        # A few nodes probe it out of turn, so that confirmations do not wait for the round.
        elif self._rng.random() * len(self._member_list.live) < 2 * CONFIRMATIONS:
            self._probes.probe_next(suspect.id)

    def _sample(self, count: int) -> list[Member]:
        live = list(self._member_list.live.values())
        return self._rng.sample(live, min(count, len(live)))

    def _drain(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects
