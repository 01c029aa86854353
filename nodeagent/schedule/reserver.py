"""Who has a reservation, so that a stream of other tasks cannot starve theirs.

- It goes to a task that can be starved: a wide one, or one that has been passed over.
- The highest priority has it. Within a priority owners take turns, each with their first task, and
  a task keeps it until it is placed.
- There is one, since each keeps GPUs idle. While that is stuck, the next owner has one on other
  hosts, and so on.
- One that is stuck on its owner's own task leaves that host until the task has ended. So does a
  preemptible task's, whoever is in its way.
- An owner who overtakes their own reservation has had their turn. Otherwise they could keep its
  hosts to themselves.
- A preemptible task can have it only against its like, and only where nothing else is in the way.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from nodeagent.model.launch import AttemptKey
from nodeagent.schedule.caps import Caps
from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.fits import Fits
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.passed_over import PassedOver
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.reservation import Reservation
from nodeagent.schedule.reserved_hosts import ReservedHosts, choose_hosts
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.schedule.timeline import Tenant
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import enough
from nodeagent.state.fit import Room, obstacle


class Reserver:
    def __init__(
        self, state: ClusterState, rooms: Rooms, queue: Queue, shares: Shares, budget: Budget
    ) -> None:
        self._state, self._rooms, self._queue, self._budget = state, rooms, queue, budget
        self._shares, self._passed_over = shares, PassedOver(queue, budget)
        self.fits, self.caps = Fits(rooms, queue, shares, budget), Caps(state, rooms, queue, budget)
        # Lines that no amount of waiting would help, and the version of `eventual` last used.
        self._infeasible: set[Line] = set()
        self._infeasible_at = 0
        self._reserved_at = -1
        # One that is out of force, as for a higher priority, goes on later where it left off.
        self._made: dict[Line, Reservation] = {}
        self._turns: dict[str, int] = {}
        self._turn = 0

    def next_review_in(self, wall: float) -> float:
        """Seconds until the passing of time alone calls for one."""
        times = (at for held in self.fits.reservations for at in (held.stuck_at, held.retreat_at))
        return min((at - wall for at in times if at > wall), default=math.inf)

    def blockers_of(self, line: Line) -> list[str]:
        """The jobs because of which nothing is kept for it."""
        held = self._made.get(line)
        if held is None or any(it.line == line for it in self.fits.reservations):
            return []
        return sorted({key.job for key in self._live_blockers(held)})

    def note_offer(self, line: Line, ticket: Ticket, rooms: list[Room]) -> None:
        """`rooms` are those that it takes, as they were before."""
        for held in self._made.values():
            if held.line.preemptible == line.preemptible:
                # A task without GPUs counts as one, or a stream of those could overtake for ever.
                held.given[line.owner] += max(line.need.total_gpus, 1)
        for room in rooms:
            own = self.fits.on.get(room.host.id)
            if own is None or (own.line.owner, own.line.priority) != (line.owner, line.priority):
                continue
            takes_kept = obstacle(line.need, self.fits.spare_of(room))
            if takes_kept and own.lets_in(line, ticket, self._shares):
                self._made.pop(own.line, None)
        self._passed_over.note_offer(line, ticket, rooms[0], self._shares.cluster_gpus)

    def review(self, wall: float) -> bool:
        """Returns False if the budget ran out first. The next call then gets further."""
        self._made = {held.line: held for held in self._still_wanted()}
        if self._infeasible_at != self.fits.eventual.version:
            self._infeasible_at, self._infeasible = self.fits.eventual.version, set()
        lines = self._queue.wide.union(self._passed_over.lines())
        self._infeasible &= lines
        lines -= self._infeasible
        if not self.caps.review(lines, lambda line: bool(self._feasible_rooms(line))):
            return False
        chosen: list[Reservation] = []
        taken: set[str] = set()
        for line in self._candidates(list(lines - self._infeasible)):
            if chosen and (line.preemptible or any(line.owner == it.line.owner for it in chosen)):
                continue
            # What is out of force is looked at afresh each time, and must not use up every call.
            if self._budget.left <= 0 and not (chosen or line in self._made):
                return False
            if not self.caps.is_over(line) and (held := self._reserve(line, taken, wall)):
                self._made[line] = held
                chosen.append(held)
                taken |= held.nodes
                if not held.is_stuck(wall):
                    break
        # Charged only now, so that a review gets to its end however many lines there are.
        self._budget.left -= len(lines) // 2
        self._reserved_at = self._rooms.version
        self.fits.reserve(tuple(chosen))
        return True

    def _still_wanted(self) -> Iterator[Reservation]:
        """Each follows its task to another line, as when that gets a new priority."""
        for held in self._made.values():
            line = self._queue.line_of(held.ticket.job, held.ticket.rank)
            if line is None or not self._queue.holds(line, held.ticket):
                continue
            if line == held.line:
                yield held
            elif line not in self._made:
                yield replace(held, line=line)

    def _candidates(self, lines: list[Line]) -> Iterator[Line]:
        """Nearly always the first holder keeps it, and the rest need not be put in order."""
        for held in sorted(self._made.values(), key=lambda it: (-it.line.priority, it.turn)):
            holder, top = held.line, held.line.priority
            ahead = [
                line
                for line in lines
                if line.priority > top
                or (line.own_priority > holder.own_priority and line.priority == top)
                if line.priority > top or line.owner == holder.owner
            ]
            yield from self._in_turn([line for line in ahead if line not in self._made])
            if holder in self._made:
                yield holder
            passed = set(ahead)
            lines = [line for line in lines if line not in passed]
        yield from self._in_turn([line for line in lines if line not in self._made])

    def _in_turn(self, lines: list[Line]) -> list[Line]:
        first, oldest = self._queue.first, dict[str, Ticket]()
        for line in lines:
            if (ticket := first(line)) and ticket < oldest.setdefault(line.owner, ticket):
                oldest[line.owner] = ticket
        turn = {it: (self._turns.get(it, 0), self._shares.of(it), oldest[it]) for it in oldest}
        return sorted(lines, key=lambda x: (-x.priority, turn[x.owner], -x.own_priority, first(x)))

    def _reserve(self, line: Line, taken: Set[str], wall: float) -> Reservation | None:
        if (held := self._made.get(line)) is not None:
            return self._renew(held, taken, wall)
        if not (hosts := self._hosts_for(line, frozenset(), taken, wall)):
            return None
        ticket = self._queue.first(line)
        assert ticket is not None
        for other in list(self._made):
            is_own = (other.owner, other.priority) == (line.owner, line.priority)
            if is_own and other.own_priority < line.own_priority:
                del self._made[other]
        self._turn += 1
        if not line.preemptible:
            self._turns[line.owner] = self._turn
        gpus = Counter[str]() if line.preemptible else self._rooms.gpus_held()
        return Reservation(line, ticket, hosts, self._turn, wall, self._state.submissions, gpus)

    def _renew(self, held: Reservation, taken: Set[str], wall: float) -> Reservation | None:
        is_in_force = any(held is each for each in self.fits.reservations)
        if is_in_force and wall >= held.retreat_at and (found := self._blockers(held)):
            blockers = self._live_blockers(held) | found
            held = replace(held, blockers=blockers, retreats=held.retreats + 1)
            self._made[held.line], is_in_force = held, False
        if is_in_force and not taken and self._reserved_at == self._rooms.version:
            return held
        barred = {*self._live_blockers(held).values(), *taken}
        hosts = self._hosts_for(held.line, held.nodes, barred, wall)
        if hosts is None:
            return None
        # After a retreat, the wait begins anew.
        since = wall if held.retreats and not is_in_force else held.since
        return replace(held, hosts=hosts, since=since)

    def _blockers(self, held: Reservation) -> dict[AttemptKey, str]:
        """The tasks in its way that are not worth idle GPUs."""
        line = held.line

        def counts(tenant: Tenant) -> bool:
            if line.preemptible:
                return tenant.gives_way
            is_open_ended = tenant.ends_at == math.inf and not tenant.spec.service
            return is_open_ended and tenant.owner == line.owner

        return {
            tenant.key: node
            for node in held.nodes
            for tenant in self._rooms.in_the_way(line, node)
            if counts(tenant) and tenant.key in self._state.live_on(node)
        }

    def _live_blockers(self, held: Reservation) -> dict[AttemptKey, str]:
        live_on = self._state.live_on
        return {key: node for key, node in held.blockers.items() if key in live_on(node)}

    def _feasible_rooms(self, line: Line) -> Mapping[str, Room]:
        """Hosts are reserved only if waiting for their jobs to end is sure to be enough."""
        rooms = (self.fits.free if line.preemptible else self.fits.eventual).fitting(line.need)
        if enough(line.need, rooms.values()):
            return rooms
        if not line.preemptible:
            self._infeasible.add(line)
        return {}

    def _hosts_for(
        self, line: Line, held: frozenset[str], barred: Set[str], wall: float
    ) -> ReservedHosts | None:
        feasible = [node for node in self._feasible_rooms(line) if node not in barred]
        if len(feasible) < line.need.nodes:
            return None
        self._budget.left -= 2 * len(feasible)
        return choose_hosts(line, feasible, held, self._rooms, wall)
