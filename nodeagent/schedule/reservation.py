"""Keeping room for one waiting task, so that a stream of others cannot starve it.

- It goes to a task that can be starved: a wide one, or one that has been passed over.
- The highest priority has it. Within a priority owners take turns, each with their first task, and
  a task keeps it until it is placed.
- Another task may use what is reserved if its time limit ends before the room is wanted.
- It also may if it is ahead in the order, counting all that its owner has been given since the
  reservation was made. That never falls, so the overtaking ends.
- A task with fewer GPUs would undo the wait. So it must have been waiting by then, and what its
  owner held then counts too.
- An owner who overtakes their own reservation has had their turn. Otherwise they could keep its
  hosts to themselves.
- A preemptible task can have it only against its like, and only where nothing else is in the way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from nodeagent.schedule.caps import Caps
from nodeagent.schedule.fit_cache import Budget, FitCache
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.passed_over import PassedOver
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.reserved_hosts import ReservedHosts, choose_hosts, spare
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import enough
from nodeagent.state.fit import Room, obstacle

MAX_REMEMBERED_NEEDS = 256


@dataclass(frozen=True, slots=True)
class Reservation:
    line: Line
    ticket: Ticket
    hosts: ReservedHosts
    submissions: int
    """How many jobs had been submitted when it was made."""
    held: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner held then."""
    given: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner has been given since."""

    @property
    def nodes(self) -> frozenset[str]:
        return self.hosts.nodes


class Reserver:
    """Holds the reservation, and knows where a task fits with and without it."""

    def __init__(
        self, state: ClusterState, rooms: Rooms, queue: Queue, shares: Shares, budget: Budget
    ) -> None:
        self._state, self._rooms, self._queue, self._budget = state, rooms, queue, budget
        self._shares, self._passed_over = shares, PassedOver(queue, budget)
        self.caps = Caps(state, rooms, queue, budget)
        self.current: Reservation | None = None
        self.free, self.idle = FitCache(budget), FitCache(budget)
        self._spare, self._eventual = FitCache(budget), FitCache(budget)
        # Lines that no amount of waiting would help, and the version of `_eventual` last used.
        self._infeasible: set[Line] = set()
        self._infeasible_at = 0
        self._reserved_at = -1
        # A reservation that a higher priority suspends goes on afterwards where it left off.
        self._by_priority: dict[int, Reservation] = {}
        self._turns: dict[str, int] = {}
        self._turn = 0

    def refresh(self, nodes: Iterable[str]) -> bool:
        """Returns whether any of their rooms has changed."""
        rooms, changed = self._rooms, False
        caches = (self.free, self.idle, self._spare, self._eventual)
        for node in sorted(nodes):
            if node not in rooms:
                changed |= any([cache.put(node, None) for cache in caches])  # noqa: C419
                continue
            room, held = rooms.of(node), self.current
            changed |= self.free.put(node, room) | self.idle.put(node, rooms.idle(node))
            is_kept = held is not None and not held.line.preemptible
            self._spare.put(node, self._spare_of(room) if is_kept else room)
            self._eventual.put(node, rooms.eventual(node))
        for cache in caches:
            if len(cache) > 2 * len(self._queue) + MAX_REMEMBERED_NEEDS:
                cache.keep_only({line.need for line in self._queue.lines()})
        return changed

    # Who may use what.

    def lets_in(self, line: Line, ticket: Ticket) -> bool:
        """Whether the task may use what is reserved, for however long."""
        held, shares = self.current, self._shares
        if held is None or (line.preemptible and not held.line.preemptible):
            return True
        if line.priority != held.line.priority:
            return line.priority > held.line.priority
        if line.owner == held.line.owner:
            return (-line.own_priority, ticket) <= (-held.line.own_priority, held.ticket)
        owner, past = line.owner, 0.0 if line.preemptible else shares.past(line.owner)
        if line.need.total_gpus >= held.line.need.total_gpus:
            share = max(shares.of(owner, line.preemptible), past + held.given[owner])
        elif ticket.order <= held.submissions:
            share = past + held.held[owner] + held.given[owner]
        else:
            return False
        return (share, ticket) < (shares.of(held.line.owner, line.preemptible), held.ticket)

    def unreserved(self, line: Line) -> Mapping[str, Room]:
        """Where it would fit if nothing were reserved."""
        return (self.idle if line.preemptible else self.free).fitting(line.need)

    def usable(self, line: Line, ticket: Ticket, room: Room) -> Room:
        return room if self.lets_in(line, ticket) else self._spare_of(room)

    def fitting(self, line: Line, ticket: Ticket) -> Mapping[str, Room]:
        if self.lets_in(line, ticket):
            return self.unreserved(line)
        if not line.preemptible:
            return self._spare.fitting(line.need)
        rooms = [self._spare_of(room) for room in self.unreserved(line).values()]
        self._budget.left -= len(rooms)
        return {room.host.id: room for room in rooms if not obstacle(line.need, room)}

    def _spare_of(self, room: Room) -> Room:
        held, node = self.current, room.host.id
        return spare(held.line, node, self._rooms) if held and node in held.nodes else room

    def note_offer(self, line: Line, ticket: Ticket, rooms: list[Room]) -> None:
        """`rooms` are those that it takes, as they were before."""
        for held in self._by_priority.values():
            if held.line.preemptible == line.preemptible:
                # A task without GPUs counts as one, or a stream of those could overtake for ever.
                held.given[line.owner] += max(line.need.total_gpus, 1)
        own = self._by_priority.get(line.priority)
        if own and own is self.current and own.line.owner == line.owner:
            kept = (room for room in rooms if room.host.id in own.nodes)
            takes_kept = any(obstacle(line.need, self._spare_of(room)) for room in kept)
            if takes_kept and self.lets_in(line, ticket):
                del self._by_priority[line.priority]
        self._passed_over.note_offer(line, ticket, rooms[0], self._shares.cluster_gpus)

    # Who has it.

    def review(self, wall: float) -> bool:
        """Returns False if the budget ran out first. The next call then gets further."""
        holds = self._queue.holds
        kept = {p: held for p, held in self._by_priority.items() if holds(held.line, held.ticket)}
        self._by_priority = kept
        if self._infeasible_at != self._eventual.version:
            self._infeasible_at, self._infeasible = self._eventual.version, set()
        passed_over = self._passed_over.lines()
        self._infeasible &= self._queue.wide.union(passed_over)
        lines = self._queue.wide.union(passed_over) - self._infeasible
        if not self.caps.review(lines, lambda line: bool(self._feasible_rooms(line))):
            return False
        for line in self._candidates(list(lines - self._infeasible)):
            if self._budget.left <= 0:
                return False
            if not self.caps.is_over(line) and (held := self._reserve(line, wall)):
                kept[line.priority] = held
                break
        else:
            held = None
        # Charged only now, so that a review gets to its end however many lines there are.
        self._budget.left -= len(lines) // 2
        old, self.current = self.current, held
        self._reserved_at = self._rooms.version
        if _set_aside(old) != _set_aside(held):
            self.refresh({node for each in (old, held) if each for node in each.nodes})
        return True

    def _candidates(self, lines: list[Line]) -> Iterable[Line]:
        holders = {priority: held.line for priority, held in self._by_priority.items()}
        if holders:
            # Nearly always the holder keeps it, and the rest need not be put in order.
            holder = holders[top := max(holders)]
            ahead = [
                line
                for line in lines
                if line.priority > top
                or (line.own_priority > holder.own_priority and line.priority == top)
                if line.priority > top or line.owner == holder.owner
            ]
            yield from self._in_turn(ahead, holders)
            yield holder
            lines = [line for line in lines if line.priority <= top]
        yield from self._in_turn(lines, holders)

    def _in_turn(self, lines: list[Line], holders: dict[int, Line]) -> list[Line]:
        holding = set(holders.values())
        owners = {line.owner for line in lines}
        turn = {owner: (self._turns.get(owner, 0), self._shares.of(owner)) for owner in owners}
        first = self._queue.first
        # Between owners who are level, the one who has waited longest.
        oldest: dict[str, Ticket] = {}
        for line in lines:
            if (ticket := first(line)) and ticket < oldest.setdefault(line.owner, ticket):
                oldest[line.owner] = ticket

        def place(x: Line) -> tuple[object, ...]:
            owner = (turn[x.owner], oldest[x.owner])
            return (-x.priority, x not in holding, owner, -x.own_priority, first(x))

        return sorted(lines, key=place)

    def _reserve(self, line: Line, wall: float) -> Reservation | None:
        held = self._by_priority.get(line.priority)
        if held is not None and held.line == line:
            if held is self.current and self._reserved_at == self._rooms.version:
                return held
            hosts = self._hosts_for(line, held.nodes, wall)
            return replace(held, hosts=hosts) if hosts else None
        if not (hosts := self._hosts_for(line, frozenset(), wall)):
            return None
        ticket = self._queue.first(line)
        assert ticket is not None
        if line.preemptible:
            return Reservation(line, ticket, hosts, self._state.submissions)
        self._turn += 1
        self._turns[line.owner] = self._turn
        return Reservation(line, ticket, hosts, self._state.submissions, self._rooms.gpus_held())

    def _feasible_rooms(self, line: Line) -> Mapping[str, Room]:
        """Hosts are reserved only if waiting for their jobs to end is sure to be enough."""
        rooms = (self.free if line.preemptible else self._eventual).fitting(line.need)
        if enough(line.need, rooms.values()):
            return rooms
        if not line.preemptible:
            self._infeasible.add(line)
        return {}

    def _hosts_for(self, line: Line, held: frozenset[str], wall: float) -> ReservedHosts | None:
        feasible = self._feasible_rooms(line)
        self._budget.left -= 2 * len(feasible)
        return choose_hosts(line, feasible, held, self._rooms, wall) if feasible else None


def _set_aside(held: Reservation | None) -> tuple[Line, frozenset[str]] | None:
    return (held.line, held.nodes) if held else None
