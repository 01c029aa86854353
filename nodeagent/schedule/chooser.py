"""What one task can have now: free room, reserved room as backfill, or that of victims."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from nodeagent.schedule import backfill, victims
from nodeagent.schedule.aversion import Aversion
from nodeagent.schedule.choice import Choice, choose
from nodeagent.schedule.fit_cache import Budget
from nodeagent.schedule.fits import Fits
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.preemption import Preemptions
from nodeagent.schedule.reservation import Reservation
from nodeagent.schedule.rests import Rests
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.shares import Shares
from nodeagent.schedule.victims import Clearance
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import enough
from nodeagent.state.fit import Obstacle, Room, obstacle


@dataclass(frozen=True, slots=True)
class Chooser:
    _state: ClusterState
    _rooms: Rooms
    _fits: Fits
    _shares: Shares
    _rests: Rests
    _preemptions: Preemptions
    _budget: Budget
    _wall_clock: Callable[[], float]

    def best(self, line: Line, ticket: Ticket, wall: float) -> Choice | None:
        fitting, unreserved = self._fits.fitting(line, ticket), self._fits.unreserved(line)
        short_for = [it for it in self._fits.reservations if backfill.may_backfill(line, it, wall)]
        nodes = (node for held in short_for for node in sorted(held.nodes))
        reserved = {it: unreserved[it] for it in nodes if it in unreserved and it not in fitting}
        return self._choose(line, ticket, fitting, reserved, wall)

    def idle(self, line: Line, ticket: Ticket, wall: float) -> Choice | None:
        """The best that needs neither victims nor backfill."""
        idle = self._fits.idle.fitting(line.need)
        if len(idle) < line.need.nodes:
            return None
        usable = self._fits.fitting(line, ticket)
        rooms = {node: usable[node] for node in idle if node in usable}
        choice = self._choose(line, ticket, rooms, {}, wall)
        return None if choice is None or choice.victims else choice

    def _choose(
        self,
        line: Line,
        ticket: Ticket,
        fitting: Mapping[str, Room],
        reserved: Mapping[str, Room],
        wall: float,
    ) -> Choice | None:
        need, rooms = line.need, {**fitting, **reserved}
        if not enough(need, rooms.values()):
            return None
        self._budget.left -= len(rooms)
        job = self._state.jobs[ticket.job]
        aversion = Aversion(job, ticket.rank, self._rests.suspects(job))
        options = {node: self._clearance(line, it, wall, aversion) for node, it in rooms.items()}
        for node in reserved:
            if not self._leaves_in_time(line, options[node], wall):
                del options[node]
        return choose(job, ticket.rank, need, options, reserved, self._rooms, aversion)

    def _clearance(
        self, line: Line, room: Room, wall: float, aversion: Aversion | None = None
    ) -> Clearance:
        node = room.host.id
        if line.preemptible or (idle := self._rooms.idle(node)) is self._rooms.of(node):
            return Clearance(room)
        tenants = self._rooms.tenants(node)
        self._budget.left -= 2 * len(tenants)
        loss = partial(self._preemptions.loss, wall=wall)
        room = aversion.narrowed(line.need, room) if aversion else room
        return victims.clear(line.need, room, idle, tenants, loss)

    def _leaves_in_time(self, line: Line, clearance: Clearance, wall: float) -> bool:
        grace = victims.longest_grace(clearance.victims)
        held = self._fits.on.get(clearance.room.host.id)
        return backfill.may_backfill(line, held, wall + grace)

    def may_overtake(self, line: Line, ticket: Ticket, held: Reservation) -> bool:
        return held.lets_in(line, ticket, self._shares)

    def access(self, line: Line, ticket: Ticket) -> tuple[bool, ...]:
        """For each reservation, whether the task may use its room."""
        return tuple(
            held.lets_in(line, ticket, self._shares)
            or backfill.may_backfill(line, held, self._wall_clock())
            for held in self._fits.reservations
        )

    def obstacle(self, line: Line, ticket: Ticket, room: Room) -> Obstacle | None:
        room = self._rooms.idle(room.host.id) if line.preemptible else room
        if in_the_way := obstacle(line.need, room):
            return in_the_way
        usable = self._fits.usable(line, ticket, room)
        if usable is room or not obstacle(line.need, usable):
            return None
        wall = self._wall_clock()
        is_short = backfill.may_backfill(line, self._fits.on.get(room.host.id), wall)
        if is_short and self._leaves_in_time(line, self._clearance(line, room, wall), wall):
            return None
        return Obstacle.RESERVED
