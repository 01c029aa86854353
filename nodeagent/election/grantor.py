"""The leader's side of the lease. One grantor lives for one term.

- It assumes that the lease on record was renewed at the moment it took over.
- It answers a renewal only after a majority has confirmed that it still leads.
- It waits for a holder whose tenure is on its way into the ledger, however slow the disks.
- It grants anew only after the lease has run out on its own clock, and from that append on it
  renews nothing.
- A holder with paused work keeps its epoch until another host is named, and may renew however late.
  While its host is up, and nothing else needs a head, it gets some more time before that.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nodeagent.election.holder import FENCING_MARGIN
from nodeagent.election.lease import Grant, Lease, Renew, Renewed, Tenure

WAIT_FOR_AGENT = 10.0
"""About as long as a takeover of Ray's head would take."""


@dataclass(frozen=True, slots=True)
class PausedHead:
    """A holder that has work which the lapse of its lease has paused, and not ended."""

    is_up: bool
    """Its kernel answers."""
    has_other_jobs: bool = False
    """Head jobs that the lapse has killed, and that wait for a successor."""


@dataclass(frozen=True, slots=True, order=True)
class Candidate:
    """An eligible node that is ready and in contact. The greatest wins."""

    heir: bool
    in_service: bool
    """Not draining."""
    disk_works: bool
    rank: tuple[int, ...]
    disk_has_room: bool
    priority: int
    leads: bool
    node: str
    has_address: bool = False
    """It would take over the head address."""


class Grantor:
    def __init__(
        self,
        lease: Lease,
        propose: Callable[[Grant | Tenure], None],
        start_round: Callable[[float], int],
        now: float,
    ) -> None:
        self._propose, self._start_round = propose, start_round
        self._lease = lease
        self._expires_at = self._assumed_expiry(now)
        self._granting = False
        self._advanced_at = -math.inf
        self._proposed: Tenure | None = None
        self._unconfirmed: list[tuple[int, str, Renewed]] = []
        self.renewed_at = -math.inf

    def _assumed_expiry(self, now: float) -> float:
        return now + self._lease.duration if self._lease.node else now

    def applied(self, command: Grant | Tenure, lease: Lease, now: float) -> None:
        if isinstance(command, Grant):
            self._granting, self.renewed_at = False, -math.inf
        if lease != self._lease:
            self._lease = lease
            # This may cut an extension short. The holder cut its own deadline before it asked.
            self._expires_at = self._assumed_expiry(now)

    def renew(self, sender: str, request: Renew, now: float) -> None:
        lease, tenure = self._lease, request.tenure
        if self._granting or (sender, tenure.epoch) != (lease.node, lease.epoch):
            return
        if tenure.token == lease.token:
            self._expires_at, self.renewed_at = now + lease.duration, now
            answer = Renewed(tenure.token, request.serial, lease.duration)
            self._unconfirmed.append((self._start_round(now), sender, answer))
        elif tenure.previous == lease.token:
            self._expires_at = max(self._expires_at, now + lease.seconds)
            if tenure != self._proposed:
                self._proposed = tenure
                self._propose(tenure)

    def confirmed(self, confirmed_round: int) -> list[tuple[str, Renewed]]:
        waiting = self._unconfirmed
        self._unconfirmed = [item for item in waiting if item[0] > confirmed_round]
        return [(node, answer) for number, node, answer in waiting if number <= confirmed_round]

    def count_afresh(self, now: float) -> None:
        """For a leader that has stood still, and so could not have heard a renewal."""
        self._expires_at = max(self._expires_at, now + self._lease.seconds)

    @property
    def lapses_at(self) -> float:
        """When the holder's keepers end or pause its jobs, give or take a moment."""
        return self._expires_at - 2 * FENCING_MARGIN

    def next_deadline(self) -> float:
        """None while it waits for a paused head, which the leader's regular review covers."""
        pending = self._lease.node and not self._granting and self._advanced_at < self._expires_at
        return self._expires_at if pending else math.inf

    def advance(
        self,
        candidates: Callable[[], Iterable[Candidate]],
        now: float,
        paused_head: Callable[[], PausedHead | None] = lambda: None,
    ) -> None:
        if self._granting or now < self._expires_at:
            return
        self._advanced_at = now
        if (paused := paused_head()) is None:
            best = max(candidates(), default=None)
        else:
            best = max((it for it in candidates() if it.node != self._lease.node), default=None)
            if best is None or self._waits_for_agent(paused, best, now):
                return
        if best is not None or self._lease.node is not None:
            self._granting = True
            self._propose(Grant(self._lease.epoch + 1, best.node if best else None))

    def _waits_for_agent(self, paused: PausedHead, successor: Candidate, now: float) -> bool:
        if paused.has_other_jobs or successor.has_address or self._lease.extended:
            return False
        return paused.is_up and now < self._expires_at + WAIT_FOR_AGENT
