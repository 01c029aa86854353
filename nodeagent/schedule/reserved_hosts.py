"""Where a reservation is kept, when it is due, and what its hosts have to spare.

- It is kept where time limits make room soonest. If that is far off, and a host is nearer to
  fitting it but for tasks that have no limit, it is kept there.
- It moves only to hosts that are better, however much backfill has gone to its own.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from nodeagent.schedule import placement
from nodeagent.schedule.lines import Line
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.timeline import AT_ONCE
from nodeagent.state.fit import Need, Room

SOON = 3600.0
"""A start that is sure within this long is better than one that may come sooner, or never."""


@dataclass(frozen=True, slots=True)
class ReservedHosts:
    nodes: frozenset[str]
    due: float = math.inf
    """When time limits will have made room on all of them, by the leader's wall clock."""
    backfill_until: float = AT_ONCE
    """`due`, if that is known. Otherwise for how long the tasks that have limits are in the way."""


def choose_hosts(
    line: Line, feasible: Iterable[str], held: Collection[str], rooms: Rooms, wall: float
) -> ReservedHosts | None:
    need = line.need
    if line.preemptible:
        idle = map(rooms.idle, feasible)
        nodes = _ids(placement.choose(need, idle, lambda room: placement.nearness(need, room)))
        return ReservedHosts(nodes) if nodes else None
    timelines = {node: rooms.timeline(node) for node in feasible}
    vacancies = {node: timeline.vacancy(need) for node, timeline in timelines.items()}

    def nearness(room: Room) -> placement.Rank:
        at, later = vacancies[node := room.host.id]
        if at == AT_ONCE:
            return (0, *placement.packing(need, room))
        lack = placement.lack(need, later if node in held else room)
        return (1, *lack, node not in held, room.host.name)

    def soonness(room: Room) -> placement.Rank:
        return (vacancies[room.host.id].at, *nearness(room))

    def due(nodes: Iterable[str]) -> float:
        return max(vacancies[node].at for node in nodes)

    nodes = _ids(placement.choose(need, (it.room for it in timelines.values()), nearness))
    if not nodes:
        return None
    sure = (timelines[node].room for node, it in vacancies.items() if it.at < math.inf)
    soonest = _ids(placement.choose(need, sure, soonness))
    if soonest and (due(nodes) < math.inf or due(soonest) <= wall + SOON):
        nodes = soonest
    until = max(timelines[node].blocked_until(need) for node in nodes)
    return ReservedHosts(nodes, due(nodes), until)


def spare(line: Line, node: str, rooms: Rooms) -> Room:
    """What a reserved host can give away for any length of time."""
    idle = rooms.idle(node)
    if line.preemptible:
        return _less(line.need, idle, idle, idle)
    timeline = rooms.timeline(node)
    at, later = timeline.vacancy(line.need)
    return _less(line.need, timeline.room, later if at < math.inf else timeline.room, idle)


def _less(need: Need, room: Room, later: Room, idle: Room) -> Room:
    """`need` is set aside from the room that there will be, and of that first from what is busy."""
    free, unused = {gpu.uuid for gpu in room.gpus}, {gpu.uuid for gpu in idle.gpus}
    left = placement.less(later, need, lambda uuid: (uuid in free, uuid in unused))
    return replace(
        room,
        gpus=tuple(gpu for gpu in left.gpus if gpu.uuid in free),
        cpus=min(room.cpus, left.cpus),
        memory=min(room.memory, left.memory),
        ports=room.ports | need.ports,
    )


def _ids(rooms: list[Room] | None) -> frozenset[str]:
    return frozenset(room.host.id for room in rooms or ())
