"""Keeping room for one waiting task, so that a stream of others cannot starve it.

- It goes to a task that can be starved: a wide one, or one that a later wide one has passed over.
- The highest priority has it. Within a priority owners take turns, each with their oldest task, and
  a task keeps it until it is placed.
- Another task may use what is reserved only if it is ahead in the order, counting all that its
  owner has been given since the reservation was made. That never falls, so the overtaking ends.
- A task with fewer GPUs would undo the wait. So it must have been waiting by then, and what its
  owner held then counts too.
- Under a GPU cap, an owner's later tasks leave enough of it for their first that needs several.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from nodeagent.schedule import placement
from nodeagent.schedule.fit_cache import Budget, FitCache
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.rooms import Rooms
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import enough
from nodeagent.state.fit import Need, Room, obstacle

MAX_REMEMBERED_NEEDS = 256


@dataclass(frozen=True, slots=True)
class Reservation:
    line: Line
    ticket: Ticket
    nodes: frozenset[str]
    submissions: int
    """How many jobs had been submitted when it was made."""
    shares: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner held then."""
    given: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner has been given since."""


class Reserver:
    """Holds the reservation, and knows where a task fits with and without it."""

    def __init__(self, state: ClusterState, rooms: Rooms, queue: Queue, budget: Budget) -> None:
        self._state, self._rooms, self._queue, self._budget = state, rooms, queue, budget
        self.current: Reservation | None = None
        self.free = FitCache(budget)
        self._spare, self._eventual = FitCache(budget), FitCache(budget)
        # Lines that no amount of waiting would help, and the versions of `_eventual` last used.
        self._infeasible: set[Line] = set()
        self._infeasible_at = self._reserved_at = 0
        self._first_under_cap: dict[str, Line] = {}
        # A reservation that a higher priority suspends goes on afterwards where it left off.
        self._by_priority: dict[int, Reservation] = {}
        self._turns: dict[str, int] = {}
        self._turn = 0
        self._passed_over: dict[Line, Ticket] = {}

    def refresh(self, nodes: Iterable[str]) -> bool:
        """Returns whether any of their rooms has changed."""
        changed = False
        for node in sorted(nodes):
            room = self._rooms.of(node) if node in self._rooms else None
            changed |= self.free.put(node, room)
            self._spare.put(node, self._spare_of(room) if room else None)
            self._eventual.put(node, self._rooms.eventual(node) if room else None)
        for cache in (self.free, self._spare, self._eventual):
            if len(cache) > 2 * len(self._queue) + MAX_REMEMBERED_NEEDS:
                cache.keep_only({line.need for line in self._queue.lines()})
        return changed

    # Who may use what.

    def over_cap(self, line: Line) -> bool:
        cap = self._state.gpu_cap(line.owner) if line.need.gpus else None
        if cap is None:
            return False
        first = self.cap_kept_for(line)
        wanted = line.need.total_gpus + (first.need.total_gpus if first else 0)
        return self._rooms.gpus_held_by(line.owner) + wanted > cap

    def cap_kept_for(self, line: Line) -> Line | None:
        first = self._first_under_cap.get(line.owner)
        if first is None or self._queue.first(first) is None:
            return None
        behind = self._queue.first(line) is None or self._sort_key(first) < self._sort_key(line)
        return first if behind else None

    def lets_in(self, line: Line, ticket: Ticket) -> bool:
        held = self.current
        if held is None:
            return True
        if line.priority != held.line.priority:
            return line.priority > held.line.priority
        if line.owner == held.line.owner:
            return ticket <= held.ticket
        if line.need.total_gpus >= held.line.need.total_gpus:
            share = max(self._rooms.gpus_held_by(line.owner), held.given[line.owner])
        elif ticket.order <= held.submissions:
            share = held.shares[line.owner] + held.given[line.owner]
        else:
            return False
        return (share, ticket) < (self._rooms.gpus_held_by(held.line.owner), held.ticket)

    def usable(self, line: Line, ticket: Ticket, room: Room) -> Room:
        return room if self.lets_in(line, ticket) else self._spare_of(room)

    def fitting(self, line: Line, ticket: Ticket) -> Mapping[str, Room]:
        cache = self.free if self.lets_in(line, ticket) else self._spare
        return cache.fitting(line.need)

    def _spare_of(self, room: Room) -> Room:
        held = self.current
        return placement.less(room, held.line.need) if held and room.host.id in held.nodes else room

    def note_offer(self, line: Line, ticket: Ticket, room: Room) -> None:
        """`room` is one that it takes, as it was before."""
        for held in self._by_priority.values():
            # A task without GPUs counts as one, or a stream of those could overtake for ever.
            held.given[line.owner] += max(line.need.total_gpus, 1)
        if not line.need.wide:
            return
        self._budget.left -= len(self._queue.narrow)
        for other in self._queue.narrow:
            first = self._queue.first(other)
            if first is None or first >= ticket or other.priority != line.priority:
                continue
            if not obstacle(other.need, room):
                self._passed_over[other] = first

    # Who has it, and where.

    def review(self) -> bool:
        """Returns False if the budget ran out first. The next call then gets further."""
        holds = self._queue.holds
        kept = {p: held for p, held in self._by_priority.items() if holds(held.line, held.ticket)}
        self._by_priority = kept
        self._passed_over = {line: t for line, t in self._passed_over.items() if holds(line, t)}
        if self._infeasible_at != self._eventual.version:
            self._infeasible_at, self._infeasible = self._eventual.version, set()
        self._infeasible &= self._queue.wide
        lines = self._queue.wide - self._infeasible
        if not self._review_caps(lines):
            return False
        for line in self._candidates([*lines, *self._passed_over]):
            if self._budget.left <= 0:
                return False
            if not self.over_cap(line) and (held := self._reserve(line)):
                kept[line.priority] = held
                break
        else:
            held = None
        # Charged only now, so that a review gets to its end however many lines there are.
        self._budget.left -= len(lines) // 2
        old, self.current = self.current, held
        self._reserved_at = self._eventual.version
        if _set_aside(old) != _set_aside(held):
            self.refresh({node for each in (old, held) if each for node in each.nodes})
        return True

    def _review_caps(self, lines: set[Line]) -> bool:
        self._first_under_cap.clear()
        if not self._state.gpu_caps:
            return True
        lasting, cap_of = self._rooms.eventual_shares(), self._state.gpu_cap
        capped = [x for x in lines if x.need.total_gpus > 1 and cap_of(x.owner) is not None]
        for line in sorted(capped, key=self._sort_key):
            spare = (cap_of(line.owner) or 0) - lasting[line.owner]
            if line.owner not in self._first_under_cap and line.need.total_gpus <= spare:
                if self._budget.left <= 0:
                    return False
                if self._feasible_rooms(line):
                    self._first_under_cap[line.owner] = line
        return True

    def _sort_key(self, line: Line) -> tuple[int, Ticket | None]:
        return (-line.priority, self._queue.first(line))

    def _candidates(self, lines: list[Line]) -> Iterable[Line]:
        holders = {priority: held.line for priority, held in self._by_priority.items()}
        if holders:
            # Nearly always the holder keeps it, and the rest need not be put in order.
            top = max(holders)
            yield from self._in_turn([line for line in lines if line.priority > top], holders)
            yield holders[top]
            lines = [line for line in lines if line.priority <= top]
        yield from self._in_turn(lines, holders)

    def _in_turn(self, lines: list[Line], holders: dict[int, Line]) -> list[Line]:
        holding = set(holders.values())
        owners = {line.owner for line in lines}
        turn = {
            owner: (self._turns.get(owner, 0), self._rooms.gpus_held_by(owner)) for owner in owners
        }
        first = self._queue.first
        return sorted(lines, key=lambda x: (-x.priority, x not in holding, turn[x.owner], first(x)))

    def _reserve(self, line: Line) -> Reservation | None:
        held = self._by_priority.get(line.priority)
        if held is not None and held.line == line:
            unchanged = held is self.current and self._reserved_at == self._eventual.version
            if unchanged and self.free.fitting(line.need).keys() <= held.nodes:
                return held
            nodes = self._nearest(line)
            return replace(held, nodes=nodes) if nodes else None
        if not (nodes := self._nearest(line)):
            return None
        ticket = self._queue.first(line)
        assert ticket is not None
        self._turn += 1
        self._turns[line.owner] = self._turn
        return Reservation(line, ticket, nodes, self._state.submissions, self._rooms.shares())

    def _feasible_rooms(self, line: Line) -> Mapping[str, Room]:
        """Hosts are reserved only if waiting for their jobs to end is sure to be enough."""
        rooms = self._eventual.fitting(line.need)
        if enough(line.need, rooms.values()):
            return rooms
        self._infeasible.add(line)
        return {}

    def _nearest(self, line: Line) -> frozenset[str]:
        need, feasible = line.need, self._feasible_rooms(line)
        self._budget.left -= 2 * len(feasible)
        rooms = map(self._rooms.of, feasible)
        chosen = placement.choose(need, rooms, lambda room: placement.nearness(need, room))
        return frozenset(room.host.id for room in chosen or ())


def _set_aside(held: Reservation | None) -> tuple[Need, frozenset[str]] | None:
    return (held.line.need, held.nodes) if held else None
