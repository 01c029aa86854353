"""When the front of the queue should start, if every task runs for all of its time limit.

The waiting tasks are booked one by one, in the order of the queue, each into the first gap that
time limits are sure to leave. A task without a limit never leaves, so whatever needs its room gets
no estimate. Only amounts are booked: which GPU and which port are left to the scheduler.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import islice

from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.schedule.timeline import Tenant, vacated
from nodeagent.state.feasibility import by_label
from nodeagent.state.fit import Need, Room, obstacle

MAX_TASKS = 1000
MAX_LOOKS = 30_000
"""At a host or a moment. Each takes a microsecond or two."""
LOOKS_AT_A_HOST = 10
LOOKS_A_SECOND = 10_000
FREE_LOOKS = 2000
"""A forecast that took no more is made afresh after every change. A longer one stands a while."""

_Amounts = tuple[float, float, float]
"""GPUs, CPUs and memory."""


class _Bookings:
    """What is free of a host, or of a cap, from each moment until the next."""

    def __init__(self, wall: float, free: _Amounts, returns: Iterable[tuple[float, _Amounts]]):
        self._times, self._free = [wall], [free]
        for at, (gpus, cpus, memory) in returns:
            free = (free[0] + gpus, free[1] + cpus, free[2] + memory)
            if at > self._times[-1]:
                self._times.append(at)
                self._free.append(free)
            else:
                self._free[-1] = free

    def __len__(self) -> int:
        return len(self._times)

    def first_gap(self, wanted: _Amounts, seconds: float, start: float) -> float:
        times, (gpus, cpus, memory) = self._times, wanted
        for index in range(bisect_right(times, start) - 1, len(times)):
            if times[index] >= start + seconds:
                break
            free = self._free[index]
            if gpus > max(free[0], 0) or cpus > max(free[1], 0) + 1e-6 or memory > max(free[2], 0):
                start = times[index + 1] if index + 1 < len(times) else math.inf
        return start

    def book(self, wanted: _Amounts, start: float, end: float) -> None:
        first = self._split(start)
        for index in range(first, self._split(end) if end < math.inf else len(self._times)):
            free = self._free[index]
            self._free[index] = (free[0] - wanted[0], free[1] - wanted[1], free[2] - wanted[2])

    def _split(self, at: float) -> int:
        index = bisect_right(self._times, at) - 1
        if self._times[index] < at:
            self._times.insert(index := index + 1, at)
            self._free.insert(index, self._free[index - 1])
        return index


def _amounts(tenant: Tenant) -> _Amounts:
    return (len(tenant.gpus), tenant.spec.launch.cpus or 0.0, tenant.spec.launch.memory or 0)


class _Projection:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._wall = scheduler, scheduler.wall_clock()
        rooms = scheduler.rooms
        self._timelines = {room.host.id: rooms.timeline(room.host.id) for room in rooms}
        self.looks = len(self._timelines)
        self._hosts: dict[str, _Bookings] = {}
        self._caps: dict[str, _Bookings] = {}
        firm = (held for held in scheduler.reservations if not held.line.preemptible)
        self._reservations = {held.ticket.job: held for held in firm}
        self._emptied: list[Room] = []
        # For each fabric of a line, a time before which it cannot start on each host.
        self._bounds: dict[tuple[Need, float], list[dict[str, float]]] = {}

    def starts(self) -> dict[str, float]:
        if not any(timeline.limited for timeline in self._timelines.values()):
            return {}
        for node, timeline in self._timelines.items():
            room = timeline.room
            returns = ((tenant.ends_at, _amounts(tenant)) for tenant in timeline.limited)
            free = (len(room.gpus), room.cpus, room.memory)
            self._hosts[node] = _Bookings(self._wall, free, returns)
            self._emptied.append(vacated(room, timeline.limited))
            self.looks += LOOKS_AT_A_HOST + len(timeline.limited)
        starts: dict[str, float] = {}
        for (*_, job), line in self._waiting():
            if self.looks > MAX_LOOKS:
                break
            starts.setdefault(job, self._book(job, line))
        return {job: at for job, at in starts.items() if at < math.inf}

    def _waiting(self) -> list[tuple[Ticket, Line]]:
        """The holder of a reservation comes before all that may not overtake it."""
        scheduler, queue, waiting = self._scheduler, self._scheduler.queue, []
        for job in islice(scheduler.positions.in_order(each_task=True), MAX_TASKS):
            ticket = queue.first_of(job)
            if ticket and (line := queue.line_of(job, ticket.rank)) and not line.preemptible:
                waiting.append((ticket, line))
        self.looks += 2 * len(waiting)
        for held in reversed(self._reservations.values()):
            ahead = 0
            for ticket, line in waiting:
                if ticket.job == held.ticket.job or not scheduler.chooser.may_overtake(
                    line, ticket, held
                ):
                    break
                ahead += 1
            if (holder := (held.ticket, held.line)) in waiting:
                waiting.remove(holder)
            waiting.insert(ahead, holder)
        return waiting

    def _book(self, job: str, line: Line) -> float:
        need, held = line.need, self._reservations.pop(job, None)
        wanted, cap = (need.gpus, need.cpus, need.memory), self._cap_of(line)
        start, nodes = self._first_gap(line, wanted, self._wall)
        while cap is not None and start < math.inf:
            self.looks += len(cap)
            allowed = cap.first_gap((need.total_gpus, 0, 0), line.longest_run, start)
            if allowed == start:
                cap.book((need.total_gpus, 0, 0), start, start + line.longest_run)
                break
            start, nodes = self._first_gap(line, wanted, allowed)
        if start < math.inf:
            for node in nodes:
                self._hosts[node].book(wanted, start, start + line.longest_run)
        if held is not None:
            # Its hosts are kept for it until it starts, even if that will be on others.
            kept_from = max(held.hosts.backfill_until, self._wall)
            for node in held.nodes & self._hosts.keys() if kept_from < start else ():
                self._hosts[node].book(wanted, kept_from, start)
        return start

    def _first_gap(self, line: Line, wanted: _Amounts, after: float) -> tuple[float, list[str]]:
        best: tuple[float, list[str]] = (math.inf, [])
        for bounds in self._fabrics(line) if after < math.inf else ():
            # What is known of the times before a cap allows it does not hold for other owners.
            bounds = dict(bounds) if after > self._wall else bounds
            start = after
            while start < math.inf:
                self.looks += 1 + len(bounds) // LOOKS_AT_A_HOST
                nodes = heapq.nsmallest(line.need.nodes, bounds, key=bounds.__getitem__)
                start = max(start, bounds[nodes[-1]])
                for node in nodes if start < math.inf else ():
                    self.looks += len(self._hosts[node])
                    bounds[node] = self._hosts[node].first_gap(wanted, line.longest_run, start)
                if all(bounds[node] <= start for node in nodes):
                    best = min(best, (start, nodes))
                    break
        return best

    def _fabrics(self, line: Line) -> list[dict[str, float]]:
        need, key = line.need, (line.need, line.longest_run)
        if key not in self._bounds:
            self.looks += 3 * len(self._emptied)
            fitting = by_label(need, (room for room in self._emptied if not obstacle(need, room)))
            fabrics = ([room.host.id for room in rooms] for rooms in fitting)
            self._bounds[key] = [
                dict.fromkeys(nodes, self._wall) for nodes in fabrics if len(nodes) >= need.nodes
            ]
        return self._bounds[key]

    def _cap_of(self, line: Line) -> _Bookings | None:
        if (cap := self._scheduler.caps.of(line)) is None:
            return None
        if line.owner not in self._caps:
            limited = (it for each in self._timelines.values() for it in each.limited)
            returns = sorted((it.ends_at, _amounts(it)) for it in limited if it.owner == line.owner)
            left = cap - self._scheduler.rooms.gpus_held_by(line.owner)
            self._caps[line.owner] = _Bookings(self._wall, (left, 0, 0), returns)
        return self._caps[line.owner]


class StartForecast:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._starts: dict[str, float] = {}
        self._made_for: object = None
        self._made_at = self._stands_until = -math.inf

    def start_of(self, job: str) -> float | None:
        scheduler, wall = self._scheduler, self._scheduler.wall_clock()
        facts = (scheduler.rooms.version, scheduler.positions.version, scheduler.reservations)
        if facts != self._made_for and not self._made_at <= wall < self._stands_until:
            projection = _Projection(scheduler)
            self._starts, self._made_for, self._made_at = projection.starts(), facts, wall
            self._stands_until = wall + max(projection.looks - FREE_LOOKS, 0) / LOOKS_A_SECOND
        start = self._starts.get(job)
        return None if start is None else math.ceil(max(start, wall))
