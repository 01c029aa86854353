"""Choosing among the hosts that a task fits on."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nodeagent.state.feasibility import by_label
from nodeagent.state.fit import Need, Room, obstacle

Rank = tuple[object, ...]
"""It ends with the host's name, so that no choice depends on the order in which hosts come."""


def packing(need: Need, room: Room) -> Rank:
    """Lower is better. GPU work is packed, so that whole hosts stay free; the rest is spread."""
    free = len(room.gpus)
    if need.gpus:
        return (free == len(room.host.facts.resources.gpus), free, room.tasks, room.host.name)
    # CPUs and memory are taken where they strand the fewest GPUs.
    return (free if need.cpus or need.memory else 0, room.tasks, free, room.host.name)


def choose(need: Need, rooms: Iterable[Room], rank: Callable[[Room], Rank]) -> list[Room] | None:
    """The best `need.nodes` of `rooms`, all with one value of the label `need.same`."""
    groups = by_label(need, rooms)
    options = [sorted(group, key=rank) for group in groups if len(group) >= need.nodes]

    def merit(group: list[Room]) -> Rank:
        worst_first = [rank(room)[:-1] for room in reversed(group[: need.nodes])]
        # Between equal fabrics the smaller is taken, which keeps the larger for a larger gang.
        return (worst_first, len(group), group[0].host.name)

    return min(options, key=merit)[: need.nodes] if options else None


def pick_gpus(
    need: Need, room: Room, aversion: Callable[[str], Rank] = lambda uuid: ()
) -> tuple[str, ...]:
    """The smallest that will do, and otherwise in bus order, where neighbours share a switch."""
    gpus = sorted(room.gpus_for(need), key=lambda gpu: (aversion(gpu.uuid), gpu.memory_mib or 0))
    return tuple(gpu.uuid for gpu in gpus[: need.gpus])


def nearness(need: Need, room: Room) -> Rank:
    """Lower is closer to fitting."""
    if not obstacle(need, room):
        return (0, *packing(need, room))
    return (1, *lack(need, room), room.host.name)


def lack(need: Need, room: Room) -> tuple[int, float, int]:
    short = max(need.gpus - len(room.gpus_for(need)), 0)
    return (short, max(need.cpus - room.cpus, 0), max(need.memory - room.memory, 0))


def less(room: Room, need: Need, aversion: Callable[[str], Rank] = lambda uuid: ()) -> Room:
    """What `room` has to spare once `need` is set aside."""
    kept = pick_gpus(need, room, aversion)
    spare = tuple(gpu for gpu in room.gpus if gpu.uuid not in kept)
    cpus, memory = round(room.cpus - need.cpus, 6), room.memory - need.memory
    return replace(room, gpus=spare, cpus=cpus, memory=memory, ports=room.ports | need.ports)
