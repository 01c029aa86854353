"""Where a task fits, with the reservations and without them."""

from collections.abc import Iterable, Mapping

from nodeagent.schedule.fit_cache import Budget, FitCache
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.queue import Queue
from nodeagent.schedule.reservation import Reservation
from nodeagent.schedule.reserved_hosts import spare
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.state.fit import Room, obstacle

MAX_REMEMBERED_NEEDS = 256


class Fits:
    def __init__(self, rooms: Rooms, queue: Queue, shares: Shares, budget: Budget) -> None:
        self._rooms, self._queue, self._shares, self._budget = rooms, queue, shares, budget
        self.free, self.idle, self.eventual = FitCache(budget), FitCache(budget), FitCache(budget)
        self._spare = FitCache(budget)
        self.reservations: tuple[Reservation, ...] = ()
        """No two share a host."""
        self.on: dict[str, Reservation] = {}

    def reserve(self, reservations: tuple[Reservation, ...]) -> None:
        before = {node: held.line for node, held in self.on.items()}
        self.reservations = reservations
        self.on = {node: held for held in reservations for node in held.nodes}
        after = {node: held.line for node, held in self.on.items()}
        if before != after:
            self.refresh({node for node, _ in before.items() ^ after.items()})

    def refresh(self, nodes: Iterable[str]) -> bool:
        """Returns whether any of their rooms has changed."""
        rooms, changed = self._rooms, False
        caches = (self.free, self.idle, self._spare, self.eventual)
        for node in sorted(nodes):
            if node not in rooms:
                for cache in caches:
                    changed |= cache.put(node, None)
                continue
            room, held = rooms.of(node), self.on.get(node)
            changed |= self.free.put(node, room) | self.idle.put(node, rooms.idle(node))
            is_kept = held is not None and not held.line.preemptible
            self._spare.put(node, self.spare_of(room) if is_kept else room)
            self.eventual.put(node, rooms.eventual(node))
        for cache in caches:
            if len(cache) > 2 * len(self._queue) + MAX_REMEMBERED_NEEDS:
                cache.keep_only({line.need for line in self._queue.lines()})
        return changed

    def unreserved(self, line: Line) -> Mapping[str, Room]:
        """Where it would fit if nothing were reserved."""
        return (self.idle if line.preemptible else self.free).fitting(line.need)

    def fitting(self, line: Line, ticket: Ticket) -> Mapping[str, Room]:
        """Where it fits for any length of time."""
        open_to_it = [it for it in self.reservations if it.lets_in(line, ticket, self._shares)]
        if len(open_to_it) == len(self.reservations):
            return self.unreserved(line)
        if not (open_to_it or line.preemptible):
            return self._spare.fitting(line.need)
        rooms = [self.usable(line, ticket, room) for room in self.unreserved(line).values()]
        self._budget.left -= len(rooms)
        return {room.host.id: room for room in rooms if not obstacle(line.need, room)}

    def usable(self, line: Line, ticket: Ticket, room: Room) -> Room:
        held = self.on.get(room.host.id)
        is_open = held is None or held.lets_in(line, ticket, self._shares)
        return room if is_open else self.spare_of(room)

    def spare_of(self, room: Room) -> Room:
        held = self.on.get(node := room.host.id)
        return spare(held.line, node, self._rooms) if held else room
