"""Who is in the cluster, and how news changes that.

- The higher incarnation wins, and within one the worse state.
- A node that hears anything wrong about itself refutes it. That is also how it finds its place
  after a restart, since incarnations are not stored.
- A live member fails only when this node's own suspicion of it runs out.
- A member known from disk or from the caller is unheard. It counts as suspect and then as failed,
  that is told to no one, and any news of it is believed.
- Newcomers who join in a burst are not gossiped, since each would cost every node a dozen
  datagrams. Lists bring them all at once.
- A forgotten member is learned again only from a record that it sent itself.
"""

import hashlib
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from nodeagent.gossip.broadcasts import Broadcasts
from nodeagent.gossip.members import MAX_ID_BYTES, MAX_INCARNATION, Member, MemberState
from nodeagent.gossip.messages import Changed, Effect, News
from nodeagent.gossip.suspicion import Suspicion

MAX_MEMBERS = 4096
MAX_FORGOTTEN = 4096
UNHEARD_SECONDS = 3.0
JOIN_BURST, JOIN_BURST_SECONDS = 8, 3.0
# Two running hosts with one id would otherwise refute each other as fast as the network allows.
REFUTE_DUPLICATE_SECONDS = 1.0


class MemberList:
    def __init__(
        self, me: Member, forgotten: Iterable[str], effects: list[Effect], now: float
    ) -> None:
        self.me = me
        self.members = {me.id: me}
        self.since = {me.id: now}
        self.live: dict[str, Member] = {}
        """The other members that are alive or suspect, without the unheard."""
        self.digest = _fingerprint(me)
        """The XOR of the fingerprints of this node and of `live`."""
        self.unheard: set[str] = set()
        self.forgotten = dict.fromkeys(forgotten)
        self.suspicions: dict[str, Suspicion] = {}
        self.broadcasts = Broadcasts()
        self._effects = effects
        self._unheard_until: dict[str, float] = {}
        self._refuted_duplicate_at = -math.inf
        self._arrivals: deque[float] = deque(maxlen=JOIN_BURST)
        self.broadcasts.add(News(me))

    @property
    def size(self) -> int:
        return len(self.live) + 1

    def in_join_burst(self, now: float) -> bool:
        return len(self._arrivals) == JOIN_BURST and now - self._arrivals[0] < JOIN_BURST_SECONDS

    def shareable(self) -> tuple[Member, ...]:
        return tuple(
            member
            for member in self.members.values()
            if member.id not in self.unheard and member is not self.me
        )

    def alive(self) -> list[Member]:
        return [member for member in self.live.values() if member.state is MemberState.ALIVE]

    def absent(self) -> list[Member]:
        return [
            member
            for member in self.members.values()
            if member.id not in self.live and member is not self.me
        ]

    def add_unheard(self, member: Member, now: float) -> bool:
        if member.id in self.members or not self._admits(member):
            return False
        self.unheard.add(member.id)
        if member.state is not MemberState.LEFT:
            member = replace(member, state=MemberState.SUSPECT)
        self._store(member, now)
        return True

    def forget(self, node_id: str) -> None:
        if node_id == self.me.id:
            return
        self._drop_traces(node_id)
        self.members.pop(node_id, None)
        self.since.pop(node_id, None)
        self.unheard.discard(node_id)
        self.forgotten[node_id] = None
        if len(self.forgotten) > MAX_FORGOTTEN:
            del self.forgotten[next(iter(self.forgotten))]

    def announce(self, me: Member, now: float, above: int = 0) -> None:
        """Replaces this node's record with one that overrules all before it."""
        me = replace(me, incarnation=min(max(me.incarnation, above) + 1, MAX_INCARNATION))
        self.digest ^= _fingerprint(self.me) ^ _fingerprint(me)
        if me.state is not self.me.state:
            self.since[me.id] = now
        self.me = self.members[me.id] = me
        self.broadcasts.add(News(me))
        self._effects.append(Changed(me))

    def meet(self, member: Member, now: float) -> None:
        """Takes a record that came from the node itself."""
        if member.id != self.me.id:
            if member.is_live:
                self.forgotten.pop(member.id, None)
            self.hear(News(member), now)

    def hear(self, news: News, now: float, spread: bool = True) -> None:
        member = news.member
        known = self.members.get(member.id)
        if member.state is MemberState.ALIVE and member == known:
            return
        if not self._admits(member) or len(news.accuser.encode()) > MAX_ID_BYTES:
            return
        if member.id == self.me.id:
            self._refute(member, now)
        elif known is None:
            self._arrivals.append(now)
            self._accept(news, now, spread and member.is_live)
        elif member.id in self.unheard:
            self.unheard.discard(member.id)
            self._accept(news, now, spread and member.is_live)
        elif member.state is MemberState.FAILED and known.is_live:
            if member.incarnation >= known.incarnation:
                self.hear(News(replace(member, state=MemberState.SUSPECT)), now, spread=False)
                self.suspicions[member.id].declared_failed = True
        elif member.state is MemberState.SUSPECT and not known.is_live:
            # Still absent: only a sign of life brings it back.
            if member.incarnation > known.incarnation:
                self._store(replace(member, state=MemberState.FAILED), now)
        elif member.supersedes(known):
            self._accept(news, now, spread)
        elif member == known and member.state is MemberState.SUSPECT:
            is_confirmation = self.suspicions[member.id].confirm(news.accuser)
            if is_confirmation and spread:
                self.broadcasts.add(news)

    def expire(self, now: float) -> list[Member]:
        """Fails those whose time is up, and returns the suspects that are due a last ping."""
        for node_id, deadline in list(self._unheard_until.items()):
            if deadline <= now:
                self._store(replace(self.members[node_id], state=MemberState.FAILED), now)
        to_ping = []
        for node_id, suspicion in list(self.suspicions.items()):
            if suspicion.deadline > now:
                continue
            if suspicion.pinged:
                failed = replace(self.members[node_id], state=MemberState.FAILED)
                self._accept(News(failed), now, spread=True)
            else:
                suspicion.pinged = True
                to_ping.append(self.members[node_id])
        return to_ping

    def restart_timers(self, now: float) -> None:
        for suspicion in self.suspicions.values():
            suspicion.restart(now)
        self._unheard_until = dict.fromkeys(self._unheard_until, now + UNHEARD_SECONDS)

    def next_deadline(self) -> float:
        deadlines = [suspicion.deadline for suspicion in self.suspicions.values()]
        return min([math.inf, *deadlines, *self._unheard_until.values()])

    def _admits(self, member: Member) -> bool:
        return (
            member.id not in self.forgotten
            and (member.id in self.members or len(self.members) < MAX_MEMBERS)
            and member.is_within_bounds
        )

    def _refute(self, claim: Member, now: float) -> None:
        if claim.incarnation < self.me.incarnation or self.me.state is MemberState.LEFT:
            return
        if claim.state is MemberState.ALIVE and claim.address != self.me.address:
            if now < self._refuted_duplicate_at + REFUTE_DUPLICATE_SECONDS:
                return
            self._refuted_duplicate_at = now
        self.announce(self.me, now, above=claim.incarnation)

    def _accept(self, news: News, now: float, spread: bool) -> None:
        member = news.member
        self._store(member, now)
        if member.state is MemberState.SUSPECT:
            self.suspicions[member.id] = suspicion = Suspicion(now, self.size)
            suspicion.confirm(news.accuser)
        if spread:
            self.broadcasts.add(news)

    def _store(self, member: Member, now: float) -> None:
        known = self.members.get(member.id)
        self._drop_traces(member.id)
        self.members[member.id] = member
        if member.id in self.unheard:
            if member.is_live:
                self._unheard_until[member.id] = now + UNHEARD_SECONDS
        elif member.is_live:
            self.live[member.id] = member
            self.digest ^= _fingerprint(member)
        if known is None or known.state is not member.state:
            self.since[member.id] = now
        if member != known:
            self._effects.append(Changed(member))

    def _drop_traces(self, node_id: str) -> None:
        if (member := self.live.pop(node_id, None)) is not None:
            self.digest ^= _fingerprint(member)
        self.suspicions.pop(node_id, None)
        self._unheard_until.pop(node_id, None)
        self.broadcasts.discard(node_id)


def _fingerprint(member: Member) -> int:
    text = f"{member.id} {member.incarnation} {member.address}"
    return int.from_bytes(hashlib.blake2s(text.encode(), digest_size=4).digest(), "big")
