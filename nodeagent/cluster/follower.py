"""Every node's side of the leader's work: it reports, claims, obeys, and may hold the lease."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from nodeagent.cluster.contacts import ANSWERS_WITHIN
from nodeagent.cluster.messages import (
    Beat,
    Claim,
    Condition,
    Message,
    Offer,
    Pulse,
    Report,
    Summary,
)
from nodeagent.cluster.reachability import Findings, HostProbes
from nodeagent.election.holder import LeaseHolder
from nodeagent.election.lease import Lease, Mode
from nodeagent.exec.reconciler import Action, Orders, Reconciler
from nodeagent.model.hosts import Facts
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Phase

MAX_ENDINGS_IN_A_REPORT = 32
# A report lists every attempt, so a busy host sends them less often.
REPORT_PAUSE_FOR_EACH_ATTEMPT = 0.0005


class Follower:
    def __init__(
        self,
        facts: Facts,
        reconciler: Reconciler,
        holder: LeaseHolder,
        send: Callable[[str, Message], None],
        port_is_free: Callable[[int], bool],
        rng: random.Random,
    ) -> None:
        self.facts, self.reconciler, self.holder = facts, reconciler, holder
        self.condition = Condition()
        self.beat: Beat | None = None
        self.heard_at = -math.inf
        self.recalled = False
        self._yet_to_recall: deque[AttemptReport] = deque()
        self.probes = HostProbes()
        self.confirmed_at = -math.inf
        """No attempt here had been replaced by then, but for the `doubtful`."""
        self.doubtful: tuple[AttemptKey, ...] = ()
        self.actions: list[Action] = []
        self._send, self._port_is_free = send, port_is_free
        self._leader: str | None = None
        self._parting: Mode | None = None
        self._session = rng.getrandbits(62)
        # Serials start at random, so that a restarted agent's never pass for the old one's.
        self._serial = rng.getrandbits(48) + 1
        self._report_wanted = False
        self._next_report_at = -math.inf

    @property
    def summary(self) -> Summary:
        return self.beat.summary if self.beat else Summary()

    def leader(self, now: float) -> str | None:
        return self._leader if now - self.heard_at < ANSWERS_WITHIN else None

    def link_closed(self, node: str) -> None:
        if node == self._leader:
            self._leader = None

    def describe(self, facts: Facts, condition: Condition) -> None:
        condition = replace(condition, stopping=self._parting is not None)
        if (facts, condition) != (self.facts, self.condition):
            self.facts, self.condition = facts, condition
            self._changed()

    def observe(self, report: AttemptReport) -> None:
        self.reconciler.observe(report)
        self._changed()

    def begin_generation(self, now: float) -> None:
        self.beat, self._leader, self.recalled = None, None, False
        self._yet_to_recall.clear()
        self.holder.observe(Lease(epoch=self.holder.epoch), now)

    def recall(self, results: Iterable[AttemptReport], later: Iterable[AttemptReport] = ()) -> None:
        """Those of `later` come a few at a time, since every report names all that it defers."""
        for result in results:
            self.reconciler.attempts.setdefault(result.key, result)
        self._yet_to_recall = deque(later)
        self.recalled = True
        self._changed()

    def part(self, mode: Mode, now: float) -> None:
        self._parting = mode
        self.holder.change_mode(mode, now)
        self.describe(self.facts, self.condition)

    @property
    def parted(self) -> bool:
        return not self.holder.named or self.holder.confirmed_mode is Mode.EXTENDED

    def _changed(self) -> None:
        self._serial += 1
        self._report_wanted = True

    def take_beat(self, sender: str, beat: Beat, now: float) -> None:
        old = self.beat
        if old is not None and _age(beat) < _age(old):
            return
        new_leader = sender != self.leader(now) or old is None or old.term != beat.term
        self.beat, self._leader, self.heard_at = beat, sender, now
        self.holder.observe(beat.summary.lease, now)
        mode = Mode.RESIGNED if beat.summary.resign else self._parting
        if mode:
            self.holder.change_mode(mode, now)
        if new_leader:
            self.holder.renew_now(now)
        if beat.seen == self._serial:
            self._send(sender, Pulse(beat.term, self._ticket(now)))
        else:
            self._report_wanted = True
        sent_at = (beat.ticket - self._session) / 1000
        if max(self.confirmed_at, 0) < sent_at <= now:
            self.confirmed_at, self.doubtful = sent_at, beat.doubtful
        self.probes.watch(beat.suspects, now)
        if unreached := self.probes.unreached(now):
            self._send(sender, Findings(beat.term, beat.sent_at, unreached))

    def _ticket(self, now: float) -> int:
        """The time, in a form that no other agent process, or boot, would take for its own."""
        return self._session + int(now * 1000)

    def take_offer(self, sender: str, offer: Offer) -> None:
        accepted = (
            self.reconciler.may_claim(offer.gpus)
            and self._parting is None
            and self.condition.disk_fault is None
            and (offer.port is None or self._port_is_free(offer.port))
        )
        self._send(sender, Claim(offer.term, offer.id, accepted))

    def take_orders(self, orders: Orders, now: float) -> None:
        if actions := self.reconciler.obey(orders, self.holder.acting(now)):
            self.actions += actions
            self._changed()

    def next_deadline(self) -> float:
        reporting = self._report_wanted and self._leader is not None
        return min(self._next_report_at if reporting else math.inf, self.holder.next_deadline())

    def work(self, now: float) -> None:
        # A head keeps asking the last leader that it knew, since a beat may merely have been lost.
        if (renew := self.holder.advance(now)) and self._leader:
            self._send(self._leader, renew)
        if self._report_wanted and now >= self._next_report_at and self._leader and self.beat:
            self._report_wanted = False
            pause = REPORT_PAUSE_FOR_EACH_ATTEMPT * len(self.reconciler.attempts)
            self._next_report_at = now + pause
            self._send(self._leader, self._report(self.beat, now))

    def _report(self, beat: Beat, now: float) -> Report:
        attempts = self.reconciler.attempts.values()
        live = [report for report in attempts if report.phase is not Phase.ENDED]
        ended = [report for report in attempts if report.phase is Phase.ENDED]
        # While any are left some are deferred, by which the leader knows that more will come.
        while self._yet_to_recall and len(ended) <= MAX_ENDINGS_IN_A_REPORT:
            if (result := self._yet_to_recall.popleft()).key not in self.reconciler.attempts:
                self.reconciler.observe(result)
                ended.append(result)
        return Report(
            term=beat.term,
            channel=beat.channel,
            session=self._session,
            serial=self._serial,
            facts=self.facts,
            condition=self.condition,
            attempts=(*live, *ended[:MAX_ENDINGS_IN_A_REPORT]),
            deferred=tuple(report.key for report in ended[MAX_ENDINGS_IN_A_REPORT:]),
            recalled=self.recalled,
            ticket=self._ticket(now),
        )


def _age(beat: Beat) -> tuple[int, int, int]:
    return (beat.term, beat.summary.index, beat.channel)
