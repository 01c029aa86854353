"""The scheduling pass. One scheduler lives for one leader's term.

- Order: higher priority, then the owner who holds fewest GPUs, then first come.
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
from dataclasses import replace

from nodeagent.model.jobs import Job, Rendezvous
from nodeagent.model.launch import AttemptKey
from nodeagent.schedule import placement
from nodeagent.schedule.aversion import Aversion, in_rank_order
from nodeagent.schedule.fair_order import FairOrder
from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.readmission import Readmission
from nodeagent.schedule.reservation import Reservation, Reserver
from nodeagent.schedule.rests import Rests
from nodeagent.schedule.rooms import Rooms
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import enough
from nodeagent.state.fit import Obstacle, Presence, Room, obstacle
from nodeagent.state.job_commands import Allocation, Place

MAX_LOOKS_IN_A_PASS = 2000
LOOKS_FOR_A_MOVE = 10
MAX_TASKS_READ_AT_ONCE = 500
MAX_OFFERS_IN_A_PASS = 32
MAX_OPEN_OFFERS = 256
# Below Linux's ephemeral ports, so that no outgoing connection takes one after it was checked.
RENDEZVOUS_PORTS = range(20_000, 30_000)


class Scheduler:
    def __init__(self, state: ClusterState, rng: random.Random, now: float) -> None:
        self.state, self.rooms, self.queue = state, Rooms(state), Queue()
        self._rng, self._budget = rng, Budget()
        self._reserver = Reserver(state, self.rooms, self.queue, self._budget)
        self._offers: dict[Place, str] = {}
        self._unread = OrderedDict.fromkeys(state.unfinished)
        self._changed_nodes = set(state.hosts)
        # Lines that only a cap or the reservation keeps out. Those can give way with no host freed.
        self._held_back: set[Line] = set()
        self._fair_order = FairOrder(self.queue, self.rooms)
        self.rests = Rests(state, self.rooms, self.queue, now)
        self.readmission = Readmission(state, self.queue, now)
        self._read(now)

    @property
    def reservation(self) -> Reservation | None:
        return self._reserver.current

    def absorb(self, jobs: set[str], hosts: set[str], tenants: set[str], now: float) -> None:
        """Takes note of what the ledger has changed."""
        for node in hosts | tenants:
            self.rooms.forget(node)
            self._changed_nodes.add(node)
        if jobs:
            self._unread.update(dict.fromkeys(sorted(jobs)))
            self._read(now)
        self._changed_nodes |= self.rests.review(now)

    def _read(self, now: float) -> None:
        left = MAX_TASKS_READ_AT_ONCE
        while self._unread and left > 0:
            job_id, _ = self._unread.popitem(last=False)
            left -= self.queue.track(job_id, self.state.placeable(job_id), now) or 1

    def set_presence(self, node: str, presence: Presence) -> None:
        if presence != self.rooms.presence(node):
            self.rooms.set_presence(node, presence)
            self._changed_nodes.add(node)

    def close_offer(self, offer: Place, now: float) -> None:
        """Call it when an offer is withdrawn, and when it has been applied."""
        owner = self._offers.pop(offer, None)
        if owner is not None:
            for allocation in offer.allocations:
                self.rooms.release(owner, allocation)
                self._changed_nodes.add(allocation.node)
            key = offer.allocations[0].key
            self.queue.track(key.job, self.state.placeable(key.job), now)
            self.queue.restore(key.job, key.rank, now)

    def next_deadline(self, now: float) -> float:
        if len(self._offers) >= MAX_OPEN_OFFERS:
            return math.inf
        return now if self._has_work() else min(self.queue.next_due(), self.rests.next_deadline())

    def _has_work(self) -> bool:
        return bool(self._unread or self._changed_nodes or self.queue.awake or self.queue.reordered)

    def run(self, now: float) -> list[Place]:
        queue, offers = self.queue, list[Place]()
        self._read(now)
        queue.admit_due(now)
        # Nobody knows who comes first until the whole queue is in.
        if self._unread or queue.next_due() <= now or not self._has_work():
            return offers
        self._budget.left = MAX_LOOKS_IN_A_PASS
        if self._changed_nodes:
            if self._reserver.refresh(self._changed_nodes):
                queue.wake_all()
            self._changed_nodes.clear()
            queue.reordered = True
        if queue.reordered:
            self._fair_order.clear()
            self._fair_order.add(queue.awake)
        while self._budget.left > 0 and self._may_offer_more(len(offers)):
            if queue.reordered and not self._review():
                break
            if (line := self._fair_order.pop()) is None:
                break
            if self._set_apart(line, now):
                continue
            if offer := self._offer(line):
                offers.append(offer)
                # Even with no line to add, the owner's share has changed.
                self._fair_order.add([line] if line in queue.awake else [])
            else:
                queue.awake.remove(line)
        return offers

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
        return made < MAX_OFFERS_IN_A_PASS and len(self._offers) < MAX_OPEN_OFFERS

    def _review(self) -> bool:
        if not self._reserver.review():
            return False
        woken = [line for line in self._held_back - self.queue.awake if self.queue.first(line)]
        self.queue.awake.update(woken)
        self._fair_order.add(woken)
        self._held_back.clear()
        self.queue.reordered = False
        return True

    def over_cap(self, line: Line) -> bool:
        return self._reserver.over_cap(line)

    def cap_kept_for(self, line: Line) -> Line | None:
        """The owner's earlier line, for whose first task this one must leave part of their cap."""
        return self._reserver.cap_kept_for(line)

    def may_use_reserved(self, line: Line, ticket: Ticket) -> bool:
        return self._reserver.lets_in(line, ticket)

    def obstacle(self, line: Line, ticket: Ticket, room: Room) -> Obstacle | None:
        if in_the_way := obstacle(line.need, room):
            return in_the_way
        usable = self._reserver.usable(line, ticket, room)
        return Obstacle.RESERVED if usable is not room and obstacle(line.need, usable) else None

    def _offer(self, line: Line) -> Place | None:
        ticket, need = self.queue.first(line), line.need
        assert ticket is not None
        self._budget.left -= 1
        if self.over_cap(line):
            self._held_back.add(line)
            return None
        job, fitting = self.state.jobs[ticket.job], self._reserver.fitting(line, ticket)
        if not enough(need, fitting.values()):
            if len(self._reserver.free.fitting(need)) >= need.nodes:
                self._held_back.add(line)
            return None

        aversion = Aversion(job, ticket.rank, self.rests.suspects(job))

        def rank(room: Room) -> placement.Rank:
            copies = self.rooms.tasks_of(job.id, room.host.id) if job.spec.replicas > 1 else 0
            return (*aversion.to(need, room), copies, *placement.packing(need, room))

        self._budget.left -= len(fitting)
        chosen = placement.choose(need, fitting.values(), rank)
        assert chosen is not None
        self.queue.remove(ticket)
        self._reserver.note_offer(line, ticket, self.rooms.of(chosen[0].host.id))
        chosen = in_rank_order(job, chosen) if job.spec.gang else chosen
        offer = self._allocate(job, ticket.rank, line, chosen, aversion)
        self._reserver.refresh(allocation.node for allocation in offer.allocations)
        return offer

    def _allocate(
        self, job: Job, first_rank: int, line: Line, rooms: list[Room], aversion: Aversion
    ) -> Place:
        version, need = job.tasks[first_rank].version, line.need
        allocations = []
        for rank, room in enumerate(rooms, first_rank):
            key = AttemptKey(job.id, rank, job.tasks[rank].next_number)
            allocations.append(Allocation(key, room.host.id, aversion.pick_gpus(need, room)))
            self.rooms.hold(line.owner, job.spec_of(version), allocations[-1])
        epoch = rooms[0].presence.head_epoch if need.head else None
        rendezvous = self._rendezvous(rooms[0]) if job.spec.gang else None
        offer = Place(tuple(allocations), version, epoch, rendezvous)
        self._offers[offer] = line.owner
        return offer

    def _rendezvous(self, room: Room) -> Rendezvous:
        taken = {attempt.rendezvous for attempt in self.state.live_on(room.host.id).values()}
        taken |= {offer.rendezvous for offer in self._offers}
        while True:
            rendezvous = Rendezvous(room.host.facts.ip, self._rng.choice(RENDEZVOUS_PORTS))
            if rendezvous not in taken:
                return rendezvous
