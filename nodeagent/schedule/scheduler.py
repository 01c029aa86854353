"""The scheduling pass. One scheduler lives for one leader's term.

- Order: an admin's priority, then the owner's share, then their own priority, then first come.
  Preemptible tasks come after all others.
- A task that does not fit is passed over, so small ones fill gaps. A reservation keeps that from
  starving anyone.
- A line that does not fit sleeps until a host changes, and then looks only at the hosts that did.
  So a pass costs what changed, however long the queue.
- Every call does a bounded amount of work, since it shares a thread with the ledger's heartbeats.
  While more is left, the next deadline is now.
- A placement is an offer. It holds its room until it is committed or withdrawn.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

from nodeagent.schedule import backfill, victims
from nodeagent.schedule.choice import Choice
from nodeagent.schedule.chooser import Chooser
from nodeagent.schedule.fair_order import FairOrder
from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.offers import Offers
from nodeagent.schedule.positions import Positions
from nodeagent.schedule.preemption import Preemption, Preemptions
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.readmission import Readmission
from nodeagent.schedule.reservation import Reservation
from nodeagent.schedule.reserver import Reserver
from nodeagent.schedule.rests import Rests
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import Presence, Room
from nodeagent.state.job_commands import Allocation, Evict, Place

MAX_LOOKS_IN_A_PASS = 2000
LOOKS_FOR_A_MOVE = 10
MAX_TASKS_READ_AT_ONCE = 400
MAX_OFFERS_IN_A_PASS = 32
MAX_OPEN_OFFERS = 256


class Scheduler:
    def __init__(
        self, state: ClusterState, rng: random.Random, now: float, wall_clock: Callable[[], float]
    ) -> None:
        """Time limits and recent use go by `wall_clock`, as the ledger's times do."""
        self.state, self.rooms, self.queue = state, Rooms(state), Queue()
        self.wall_clock, self._budget = wall_clock, Budget()
        self._shares, self._offers = Shares(state, self.rooms), Offers(state, self.rooms, rng)
        self._reserver = Reserver(state, self.rooms, self.queue, self._shares, self._budget)
        self._fits = self._reserver.fits
        self.caps, self.preemptions = self._reserver.caps, Preemptions(state, self.rooms)
        self.positions = Positions(state, self.rooms, self.queue, wall_clock)
        self._backfills = backfill.Backfills(state, self._fits)
        self._unread = OrderedDict.fromkeys(state.unfinished)
        self._changed_nodes, self._changed_jobs = set(state.hosts), set[str]()
        # Lines that only a cap or the reservation keeps out. Those can give way with no host freed.
        self._held_back: set[Line] = set()
        self._may_move: list[Ticket] = []
        """Those that wait for victims, and have yet to look at the room that has come free."""
        self._review_at = math.inf
        self._fair_order = FairOrder(self.queue, self._shares)
        self.rests = Rests(state, self.rooms, self.queue, now)
        self.chooser = Chooser(
            state, self.rooms, self._fits, self._shares, self.rests, self.preemptions,
            self._budget, wall_clock,
        )  # fmt: skip
        self.readmission = Readmission(state, self.queue, now)
        self._read(now)

    @property
    def reservation(self) -> Reservation | None:
        """The first, which is nearly always the only one."""
        return next(iter(self._fits.reservations), None)

    @property
    def reservations(self) -> tuple[Reservation, ...]:
        return self._fits.reservations

    def blockers_of(self, line: Line) -> list[str]:
        return self._reserver.blockers_of(line)

    def absorb(self, jobs: set[str], hosts: set[str], tenants: set[str], now: float) -> None:
        """Takes note of what the ledger has changed."""
        for node in hosts | tenants:
            self.rooms.forget(node)
            self._changed_nodes.add(node)
        if jobs:
            self._unread.update(dict.fromkeys(sorted(jobs)))
            if self.preemptions.pending:
                self._changed_jobs |= jobs
            self._read(now)
        self._changed_nodes |= self.rests.review(now)

    def _read(self, now: float) -> None:
        left = MAX_TASKS_READ_AT_ONCE
        while self._unread and left > 0:
            job_id, _ = self._unread.popitem(last=False)
            left -= self.queue.track(job_id, self.state.placeable(job_id), now) or 1
            self.positions.track(job_id)

    def set_presence(self, node: str, presence: Presence) -> None:
        if presence != self.rooms.presence(node):
            self.rooms.set_presence(node, presence)
            self._changed_nodes.add(node)

    def close_offer(self, offer: Place, now: float) -> None:
        """Call it when an offer is withdrawn, and when it has been applied."""
        if offer in self._offers.open:
            self._offers.open.remove(offer)
            self._let_go(offer.allocations, now)

    def _let_go(self, allocations: tuple[Allocation, ...], now: float) -> None:
        self._offers.release(allocations)
        self._changed_nodes.update(allocation.node for allocation in allocations)
        key = allocations[0].key
        self.queue.track(key.job, self.state.placeable(key.job), now)
        self.queue.restore(key.job, key.rank, now)
        self.positions.track(key.job)

    def late_backfills(self, now: float) -> list[Evict]:
        """Call it a few times a second."""
        wall = self.wall_clock()
        for each in list(self.preemptions.pending.values()):
            if any(self._backfills.is_late(it.key, wall) for it in each.allocations):
                self.preemptions.remove(each)
                self._let_go(each.allocations, now)
        return self._backfills.too_late(wall)

    def next_deadline(self, now: float) -> float:
        if len(self._offers.open) >= MAX_OPEN_OFFERS:
            return math.inf
        if self._has_work():
            return now
        return min(self.queue.next_due(), self.rests.next_deadline(), self._review_at)

    def _has_work(self) -> bool:
        changed = self._unread or self._changed_nodes or self._changed_jobs or self._may_move
        return bool(changed or self.queue.awake or self.queue.reordered)

    def run(self, now: float) -> list[Place]:
        """Afterwards, `preemptions` may have orders to stop."""
        queue, offers = self.queue, list[Place]()
        self._read(now)
        for job in queue.admit_due(now):
            self.positions.track(job)
        queue.reordered |= self._review_at <= now
        # Nobody knows who comes first until the whole queue is in.
        if self._unread or queue.next_due() <= now or not self._has_work():
            return offers
        self._budget.left, wall = MAX_LOOKS_IN_A_PASS, self.wall_clock()
        if self._changed_nodes or self._changed_jobs:
            offers += self._take_changes(now)
        while self._may_move and self._budget.left > 0 and self._may_offer_more(len(offers)):
            if waiting := self.preemptions.pending.get(self._may_move.pop()):
                offers += self._cut_wait_short(waiting, wall)
        if queue.reordered:
            self._shares.update(wall)
            self._fair_order.clear()
            self._fair_order.add(queue.awake)
        while self._budget.left > 0 and self._may_offer_more(len(offers)):
            if queue.reordered and not self._review(now, wall):
                break
            if (line := self._fair_order.pop()) is None:
                break
            if self._set_apart(line, now):
                continue
            ticket = queue.first(line)
            assert ticket is not None
            if choice := self._choice_for(line, ticket, wall):
                self._reserver.note_offer(line, ticket, self._rooms_before(line, choice))
                queue.remove(ticket)
                self.positions.track(ticket.job)
                offers += self._promise(line, ticket, choice, wall)
                # Even with no line to add, the owner's share has changed.
                self._fair_order.add([line] if line in queue.awake else [])
            else:
                queue.awake.remove(line)
        return offers

    def _take_changes(self, now: float) -> list[Place]:
        preemptions, offers = self.preemptions, list[Place]()
        for each in preemptions.touched_by(self._changed_nodes, self._changed_jobs):
            if not preemptions.still_holds(each):
                preemptions.remove(each)
                self._let_go(each.allocations, now)
            elif preemptions.is_clear(each):
                preemptions.remove(each)
                offers.append(self._offers.make(each.line, each.version, each.allocations))
        if self._fits.refresh(self._changed_nodes):
            self.queue.wake_all()
            self._may_move = list(reversed(preemptions.pending))
        self.queue.reordered |= bool(self._changed_nodes)
        self._changed_nodes.clear()
        self._changed_jobs.clear()
        return offers

    def _cut_wait_short(self, waiting: Preemption, wall: float) -> list[Place]:
        """Victims may take minutes to leave, and other room may have come free meanwhile."""
        line, ticket = waiting.line, waiting.ticket
        if (choice := self.chooser.idle(line, ticket, wall)) is None:
            return []
        self.preemptions.remove(waiting)
        self._offers.release(waiting.allocations)
        self._fits.refresh(waiting.nodes)
        self.queue.wake_all()
        self.queue.reordered = True
        return self._promise(line, ticket, choice, wall)

    def _set_apart(self, line: Line, now: float) -> bool:
        """If a rest holds for the line's first task, it goes to a line of its kind's own.

        So a rest holds up no other kind, and the kinds that have none still share their lines.
        """
        queue, ticket = self.queue, self.queue.first(line)
        assert ticket is not None
        if line.need.kind or (kind := self.rests.binding(self.state.jobs[ticket.job])) is None:
            return False
        self._budget.left -= LOOKS_FOR_A_MOVE
        apart = replace(line, need=replace(line.need, kind=kind))
        unordered = [line] if apart in queue.awake else [line, apart]
        queue.move(ticket, apart, now)
        self._fair_order.add(each for each in unordered if each in queue.awake)
        return True

    def _may_offer_more(self, made: int) -> bool:
        return made < MAX_OFFERS_IN_A_PASS and len(self._offers.open) < MAX_OPEN_OFFERS

    def _review(self, now: float, wall: float) -> bool:
        if not self._reserver.review(wall):
            return False
        self._review_at = now + self._reserver.next_review_in(wall)
        woken = [line for line in self._held_back - self.queue.awake if self.queue.first(line)]
        self.queue.awake.update(woken)
        self._fair_order.add(woken)
        self._held_back.clear()
        self.queue.reordered = False
        return True

    def _choice_for(self, line: Line, ticket: Ticket, wall: float) -> Choice | None:
        self._budget.left -= 1
        if not self.caps.is_over(line):
            if len(self._fits.unreserved(line)) < line.need.nodes:
                return None
            if choice := self.chooser.best(line, ticket, wall):
                return choice
        self._held_back.add(line)
        return None

    def _rooms_before(self, line: Line, choice: Choice) -> list[Room]:
        room_of = self.rooms.idle if line.preemptible else self.rooms.of
        return [room_of(allocation.node) for allocation in choice.allocations]

    def _promise(self, line: Line, ticket: Ticket, choice: Choice, wall: float) -> list[Place]:
        """Holds the room. The offer is made at once, or else when its victims have left."""
        job, allocations = self.state.jobs[ticket.job], choice.allocations
        version = job.tasks[ticket.rank].version
        self._offers.hold(job, version, line, allocations, wall)
        self._fits.refresh(each.node for each in allocations)
        self._backfills.note(line, allocations, choice.backfills)
        if not choice.victims:
            return [self._offers.make(line, version, allocations)]
        until = wall + victims.longest_grace(victim for _, victim in choice.victims)
        self.preemptions.add(Preemption(line, ticket, version, allocations, choice.victims, until))
        return []
