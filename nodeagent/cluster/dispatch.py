"""The leader's side of running jobs: offers out, claims in, reports into the ledger, orders out.

- A host is told to start an attempt only once its claim is committed.
- Orders rest only on what the ledger has recorded, never on what it lacks. So a deposed leader,
  whose ledger is behind, can order nothing that is wrong.
- What a silent host's tasks do is for `losses.py` to say.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

from nodeagent.cluster.assignments import assignment
from nodeagent.cluster.contacts import SILENT_AFTER, Contact
from nodeagent.cluster.messages import Claim, Offer
from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.exec.reconciler import Orders
from nodeagent.model.launch import AttemptKey, Stamp
from nodeagent.model.reports import TOO_LITTLE_DISK, AttemptReport, Ending, Phase
from nodeagent.model.task import Attempt
from nodeagent.schedule.fallback import Fallback
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state import lifecycle
from nodeagent.state.adoption import may_adopt
from nodeagent.state.failed_starts import HELD_UP, without_host
from nodeagent.state.fit import Presence
from nodeagent.state.host_commands import Accounted, SetSilent
from nodeagent.state.job_commands import Evict, GiveUp, Observe, Place
from nodeagent.state.rest_commands import SetRests

CLAIM_WITHIN = 1.0
REPEAT_ORDER_AFTER = 0.5
MAX_STARTS_IN_ORDERS = 16
# A new leader lets the first reports come in, so that it packs and does not take the quickest.
SETTLE_FOR = 0.1
MOVE_FROM_BAD_DISK_AFTER = 10.0
MOVE_WHEN_HELD_UP_FOR = 30.0


@dataclass(slots=True)
class _OpenOffer:
    place: Place
    unclaimed: set[str]
    lapses_at: float


class Dispatch:
    def __init__(self, term: Term, rng: random.Random, now: float) -> None:
        self._term, self._state = term, term.state
        self.scheduler = Scheduler(term.state, rng, now, term.wall_clock)
        self._fallback = Fallback(self.scheduler)
        self._offers: dict[int, _OpenOffer] = {}
        self._ids = itertools.count(1)
        self._begin_at = now + SETTLE_FOR
        self._disk_fault_since: dict[str, float] = {}
        self._held_up_since: dict[str, dict[AttemptKey, float]] = {}
        self.serving_head: str | None = None
        self.stale: set[str] = set()
        """Nodes whose report and ledger entries are to be compared again."""

    def next_deadline(self, now: float) -> float:
        lapse = next(iter(self._offers.values())).lapses_at if self._offers else math.inf
        return min(lapse, max(self.scheduler.next_deadline(now), self._begin_at))

    def work(self, now: float) -> None:
        state = self._state
        self.scheduler.absorb(state.changed_jobs, state.changed_hosts, state.changed_tenants, now)
        self.stale |= state.changed_hosts | state.changed_tenants
        for number, offer in list(self._offers.items()):
            if now >= offer.lapses_at:
                self._withdraw(number, offer.unclaimed, now)
        for node in sorted(self.stale):
            if node in state.hosts:
                contact = self._term.contact(node, now)
                self._reconcile(contact, now)
                self.scheduler.set_presence(node, self._presence(contact, now))
        self.stale.clear()
        self._record_rests(now)
        if now >= self._begin_at:
            for place in self.scheduler.run(now):
                self._offer(place, now)
            for order in self.scheduler.preemptions.take_orders():
                self._term.propose(("stop", order.key), order)
            for stop_first in self._fallback.due(now):
                self._term.propose(("stop first", stop_first.key), stop_first)

    def _record_rests(self, now: float) -> None:
        state, rests = self._state, self.scheduler.rests
        if state.level < SetRests.LEVEL:
            return
        for node in sorted(rests.unrecorded):
            if self._term.is_pending(("rests", node)):
                continue
            rests.unrecorded.remove(node)
            if node in state.hosts and (due := rests.for_ledger(node)) != state.hosts[node].rests:
                self._term.propose(("rests", node), SetRests(node, due))
        if readmit := self.scheduler.readmission.due(now):
            self._term.propose("readmit", readmit)

    # Offers.

    def _offer(self, place: Place, now: float) -> None:
        number = next(self._ids)
        nodes = {task.node for task in place.allocations}
        self._offers[number] = _OpenOffer(place, nodes, now + CLAIM_WITHIN)
        for task in place.allocations:
            port = place.rendezvous.port if place.rendezvous and task.key.rank == 0 else None
            self._term.send(task.node, Offer(self._term.number, number, task.gpus, port))

    def claim(self, node: str, claim: Claim, now: float) -> None:
        offer = self._offers.get(claim.id)
        if offer is None or node not in offer.unclaimed:
            return
        if not claim.accepted:
            self._withdraw(claim.id, {node}, now)
            return
        offer.unclaimed.remove(node)
        if not offer.unclaimed:
            del self._offers[claim.id]
            self._term.propose(("place", claim.id), offer.place)

    def _withdraw(self, number: int, culprits: set[str], now: float) -> None:
        for node in sorted(culprits):
            self._term.contact(node, now).declined = True
        self.stale |= culprits
        self.scheduler.close_offer(self._offers.pop(number).place, now)

    def _presence(self, contact: Contact, now: float) -> Presence:
        if contact.report is None or contact.declined or not contact.available(now):
            return Presence()
        live = self._state.live_on(contact.node)
        running = [report for report in contact.report.attempts if report.phase is not Phase.ENDED]
        ours = {gpu for report in running for gpu in report.gpus}
        ours |= {gpu for attempt in live.values() for gpu in attempt.report.gpus}
        uses = contact.report.condition.use
        foreign = {use.uuid: use.computing[0] for use in uses if use.computing}
        foreign = {gpu: what for gpu, what in foreign.items() if gpu not in ours}
        for report in running:
            if report.key not in live:
                foreign |= dict.fromkeys(report.gpus, f"attempt {report.key}")
        epoch = self._term.state.lease.epoch if self.serving_head == contact.node else None
        return Presence(True, epoch, foreign, contact.report.condition.disk_fault is not None)

    # Reports and orders.

    def _reconcile(self, contact: Contact, now: float) -> None:
        state, node = self._state, contact.node
        if contact.report is None or (state.awaits(node) and not contact.report.recalled):
            return
        live, deferred = state.live_on(node), set(contact.report.deferred)
        news: list[AttemptReport] = []
        orders: list[tuple[str, AttemptKey]] = []
        for key, attempt in sorted(live.items()):
            report = contact.attempts.get(key)
            if report is not None and lifecycle.is_news(attempt, report):
                news.append(report)
            if key in deferred or (report is not None and report.phase is Phase.ENDED):
                continue
            if attempt.stop is not None:
                orders.append(("stop", key))
            elif report is None and attempt.report.phase is Phase.STARTING:
                if not state.holds(state.jobs[key.job]):
                    orders.append(("start", key))
            elif report is None and contact.report.condition.surveyed:
                news.append(_vanished(attempt))
        for key, report in sorted(contact.attempts.items()):
            job = state.jobs.get(key.job)
            if may_adopt(state, key):
                news.append(report)
            elif job is not None and job.has_placed(key) and key not in live:
                orders.append(("settle" if report.phase is Phase.ENDED else "stop", key))
        if news:
            self._term.propose(("observe", node), Observe(node, tuple(news)))
        # An attempt that the ledger has no place for must be over before its task starts anew.
        strays = [key for kind, key in orders if kind == "stop" and key not in live]
        told_all = contact.report.condition.surveyed and not (news or deferred or strays)
        if told_all and state.awaits(node):
            self._term.propose(("accounted", node), Accounted(node))
        self._order(contact, orders, now)

    def _order(self, contact: Contact, wanted: list[tuple[str, AttemptKey]], now: float) -> None:
        told = {order: contact.told_at.get(order, -math.inf) for order in wanted}
        due: dict[str, list[AttemptKey]] = {"start": [], "stop": [], "settle": []}
        for (kind, key), told_at in told.items():
            full = kind == "start" and len(due[kind]) >= MAX_STARTS_IN_ORDERS
            if now - told_at >= REPEAT_ORDER_AFTER and not full:
                due[kind].append(key)
                told[kind, key] = now
        contact.told_at = told
        if any(due.values()):
            live = self._state.live_on(contact.node)
            stamp = Stamp(self._term.generation, self._term.number, self._term.replica.applied)
            start = tuple(assignment(self._state, live[key], stamp) for key in due["start"])
            orders = Orders(stamp, start, tuple(due["stop"]), tuple(due["settle"]))
            self._term.send(contact.node, orders)

    # Silence.

    def watch(self, now: float) -> None:
        term = self._term
        for host in self._state.members():
            contact = term.contact(host.id, now)
            silent_for = contact.silent_for(now)
            if host.silent and contact.answers(now):
                term.propose(("silent", host.id), SetSilent(host.id, None))
            elif not host.silent and silent_for >= SILENT_AFTER:
                since = term.wall_clock() - silent_for
                term.propose(("silent", host.id), SetSilent(host.id, since))
            usable = contact.available(now) and not contact.declined
            if usable != self.scheduler.rooms.presence(host.id).answers:
                self.stale.add(host.id)
            live = sorted(self._state.live_on(host.id).items())
            for _, attempt in live:
                if attempt.epoch is not None:
                    self._watch_head_job(contact, attempt)
            self._watch_starts(contact, live, now)
        for order in self.scheduler.late_backfills(now):
            self._call_off(order, now)

    def _call_off(self, order: Evict, now: float) -> None:
        """Unless its host has said that it runs, or cannot say: the ledger may be behind."""
        attempt = self._state.jobs[order.key.job].attempt(order.key)
        assert attempt is not None
        contact = self._term.contact(attempt.node, now)
        report = contact.attempts.get(order.key, attempt.report)
        if contact.answers(now) and report.phase is Phase.STARTING:
            self._term.propose(("stop", order.key), order)

    def _watch_starts(
        self, contact: Contact, live: list[tuple[AttemptKey, Attempt]], now: float
    ) -> None:
        """Tasks that a disk, a mount or Docker keeps from starting go elsewhere, using no retry."""
        state, node = self._state, contact.node
        fault = contact.report.condition.disk_fault if contact.report else None
        if fault is None:
            self._disk_fault_since.pop(node, None)
        elif now - self._disk_fault_since.setdefault(node, now) < MOVE_FROM_BAD_DISK_AFTER:
            fault = None
        before = self._held_up_since.get(node, {})
        held_up = self._held_up_since[node] = {}
        for key, attempt in live if contact.answers(now) else ():
            report = contact.attempts.get(key, attempt.report)
            if attempt.stop or {report.phase, attempt.report.phase} != {Phase.STARTING}:
                continue
            if fault is not None:
                self._term.propose(("stop", key), Evict(key, fault))
            elif (reason := report.reason) and state.level >= 2:
                if reason.code in HELD_UP:
                    held_up[key] = before.get(key, now)
                is_overdue = now - held_up.get(key, now) >= MOVE_WHEN_HELD_UP_FOR
                if (is_overdue or reason.code == TOO_LITTLE_DISK) and without_host(
                    state, state.jobs[key.job], attempt, reason
                ):
                    self._term.propose(("stop", key), Evict(key, reason))

    def _watch_head_job(self, contact: Contact, attempt: Attempt) -> None:
        """A head job follows the lease, however long its host has or has not been silent."""
        lease, key = self._term.state.lease, attempt.key
        in_force = (lease.node, lease.epoch) == (attempt.node, attempt.epoch)
        unstarted = contact.report is not None and key not in contact.attempts
        if in_force and lease.move is None:
            return
        if not in_force and lifecycle.acts_on_silence(self._state.jobs[key.job], attempt):
            reason = Reason(lifecycle.HOST_LOST, f"{attempt.host} is no longer the head")
            self._term.propose(("stop", key), GiveUp(key, reason))
        elif attempt.stop is None and (in_force or unstarted):
            reason = Reason("head_moved", f"stopped because the head left {attempt.host}")
            self._term.propose(("stop", key), Evict(key, reason))


def _vanished(attempt: Attempt) -> AttemptReport:
    reason = Reason(lifecycle.HOST_LOST, f"{attempt.host} no longer has the task")
    return replace(attempt.report, phase=Phase.ENDED, ending=Ending.LOST, reason=reason)
