"""Where waiting jobs stand: their place in the queue, what is ahead, and when they should start."""

import functools
import math
from collections.abc import Iterable

from nodeagent.model.jobs import Job
from nodeagent.schedule import placement
from nodeagent.schedule.forecast import StartForecast
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.places import Places
from nodeagent.schedule.preemption import Preemption
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Obstacle, Room, could_ever_run
from nodeagent.state.views import Prospect

MAX_NAMED = 3


class Prospects:
    """For many jobs at one moment, working through the hosts once for each line."""

    def __init__(self, scheduler: Scheduler, forecast: StartForecast) -> None:
        self._scheduler, self._forecast = scheduler, forecast
        self._places = functools.cache(lambda: Places(scheduler))
        self._known: dict[tuple[Line, tuple[bool, ...]], list[str]] = {}

    def of(self, job: Job) -> Prospect:
        scheduler, queue = self._scheduler, self._scheduler.queue
        if job.id not in scheduler.positions or scheduler.state.placeable(job.id) is None:
            return Prospect()
        position = self._places().of(job.id)
        if preemption := scheduler.preemptions.of_job(job.id):
            return self._preempting(preemption, position)
        ticket = queue.first_of(job.id)
        if ticket is None or (line := queue.line_of(job.id, ticket.rank)) is None:
            return Prospect(position)
        behind = _few(each for each in self._ahead(line, ticket) if each != job.id)
        return Prospect(position, self._forecast.start_of(job.id), behind)

    def _preempting(self, preemption: Preemption, position: int) -> Prospect:
        victims = (victim.key.job for _, victim in self._scheduler.preemptions.staying(preemption))
        start = max(preemption.clear_by, self._scheduler.wall_clock())
        return Prospect(position, math.ceil(start), _few(victims))

    def _ahead(self, line: Line, ticket: Ticket) -> list[str]:
        scheduler = self._scheduler
        if own := next((it for it in scheduler.reservations if it.ticket == ticket), None):
            return self._tenants(line, sorted(own.nodes))
        key = (line, scheduler.chooser.access(line, ticket))
        if key not in self._known:
            self._known[key] = self._blocking(line, ticket)
        first = scheduler.queue.first(line)
        return [first.job, *self._known[key]] if first else self._known[key]

    def _blocking(self, line: Line, ticket: Ticket) -> list[str]:
        scheduler, need, rooms = self._scheduler, line.need, self._scheduler.rooms
        if scheduler.caps.is_over(line):
            kept_for = scheduler.caps.kept_for(line)
            first = scheduler.queue.first(kept_for) if kept_for else None
            tenants = (it for room in rooms for it in rooms.staying(room.host.id) if it.gpus)
            own = sorted((it.ends_at, it.key.job) for it in tenants if it.owner == line.owner)
            return [*([first.job] if first else []), *_few(job for _, job in own)]
        holders = []
        for held, is_open in zip(
            scheduler.reservations, scheduler.chooser.access(line, ticket), strict=True
        ):
            kept = [rooms.of(node) for node in held.nodes if node in rooms and not is_open]
            if any(
                scheduler.chooser.obstacle(line, ticket, room) is Obstacle.RESERVED for room in kept
            ):
                return [held.ticket.job]
            if (
                need.gpus
                and held.line.need.gpus
                and any(could_ever_run(need, it.host) for it in kept)
            ):
                holders.append(held.ticket.job)

        def soonness(room: Room) -> placement.Rank:
            return (rooms.timeline(room.host.id).vacancy(need).at, *placement.nearness(need, room))

        able = (room for room in rooms if could_ever_run(need, room.host))
        nearest = placement.choose(need, able, soonness) or []
        return [*holders, *self._tenants(line, [room.host.id for room in nearest])]

    def _tenants(self, line: Line, nodes: list[str]) -> list[str]:
        rooms = self._scheduler.rooms
        return list(_few(it.key.job for node in nodes for it in rooms.in_the_way(line, node)))


def _few(jobs: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(jobs))[:MAX_NAMED]
