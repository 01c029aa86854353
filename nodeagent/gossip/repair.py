"""Mending what rumours miss: full exchanges, and calls to the absent.

- Every answer to a ping carries a digest of the live members. When digests have differed for a
  second, the whole list is exchanged. It is also exchanged now and then regardless.
- Absent members are called for ever, by UDP and TCP, so that a partition of any length heals.
- All of it happens at the start of a probe period, so it costs no wake-up of its own.
"""

import random

from nodeagent.gossip.member_list import MemberList
from nodeagent.gossip.members import Member
from nodeagent.gossip.outbox import GossipOutbox

DISAGREEMENT_SECONDS = 1.0
FIRST_EXCHANGES = 2
RECENT_ABSENCE_SECONDS = 300.0
RECENT_REDIAL_SECONDS = 1.0
REDIAL_SECONDS = 4.0

_LATEST_ABSENT = 3


def exchange_seconds(cluster_size: int) -> float:
    """Grows with the list, so that the bytes each second do not."""
    return max(60.0, 4.0 * cluster_size)


class Repair:
    def __init__(
        self, member_list: MemberList, outbox: GossipOutbox, rng: random.Random, now: float
    ) -> None:
        self._member_list = member_list
        self._outbox = outbox
        self._rng = rng
        self._exchanged_at = now - rng.uniform(0, exchange_seconds(1) / 2)
        self._redialled_at = now
        self._redials = 0
        self._redial_round: list[str] = []
        self._disagreeing_since: float | None = None
        self._disagreements = 0

    def greet(self, members: list[Member]) -> None:
        """Makes this node known at once, after a start or a move."""
        for member in members:
            self._outbox.ping(member)
        for member in self._rng.sample(members, min(FIRST_EXCHANGES, len(members))):
            self._exchange_with(member)

    def compare(self, digest: int, now: float) -> None:
        if digest == self._member_list.digest:
            self._disagreeing_since, self._disagreements = None, 0
            return
        self._disagreements += 1
        if self._disagreeing_since is None:
            self._disagreeing_since = now

    def advance(self, now: float) -> None:
        self._exchange_if_due(now)
        if len(self._member_list.members) > self._member_list.size:
            self._redial_if_due(now)

    def _exchange_if_due(self, now: float) -> None:
        since = self._disagreeing_since
        disagrees = (
            since is not None and self._disagreements > 1 and now - since >= DISAGREEMENT_SECONDS
        )
        if disagrees or now - self._exchanged_at >= exchange_seconds(self._member_list.size):
            self._exchanged_at, self._disagreeing_since, self._disagreements = now, None, 0
            if alive := self._member_list.alive():
                self._exchange_with(self._rng.choice(alive))

    def _exchange_with(self, member: Member) -> None:
        self._outbox.send(member.address, self._outbox.exchange(), reliable=True)

    def _redial_if_due(self, now: float) -> None:
        member_list = self._member_list
        if now - self._redialled_at < RECENT_REDIAL_SECONDS:
            return
        absent = sorted(member_list.absent(), key=lambda member: -member_list.since[member.id])
        is_recent = now - member_list.since[absent[0].id] < RECENT_ABSENCE_SECONDS
        if member_list.live and not is_recent and now - self._redialled_at < REDIAL_SECONDS:
            return
        self._redialled_at = now
        self._redials += 1
        # Every other call is to one of the latest to go, which hosts long retired would crowd out.
        if self._redials % 2:
            target = self._rng.choice(absent[:_LATEST_ABSENT])
        else:
            target = self._next_in_round({member.id: member for member in absent})
        self._outbox.ping(target)
        self._outbox.ping(target, reliable=True)

    def _next_in_round(self, absent: dict[str, Member]) -> Member:
        while self._redial_round:
            if (member := absent.get(self._redial_round.pop())) is not None:
                return member
        self._redial_round = self._rng.sample(list(absent), len(absent))
        return absent[self._redial_round.pop()]
