"""Which preemptible tasks must leave a host, so that another task fits there.

As few tasks as will do, of which a gang counts with all of its own. Then as few GPUs, and then
those that started last, since they have least to lose. One that is already leaving costs nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from nodeagent.schedule.timeline import Tenant
from nodeagent.state.fit import MAX_TASKS_ON_A_HOST, Need, Room, ports_of

_Amounts = tuple[float, ...]
"""GPUs, CPUs, memory, places for a task, and ports."""


class Loss(NamedTuple):
    tasks: int = 0
    gpus: int = 0
    seconds: float = 0.0
    """For how long they have run."""


class Clearance(NamedTuple):
    """What a task can have of a host once `victims` have left it."""

    room: Room
    victims: tuple[Tenant, ...] = ()
    loss: Loss = Loss()


def longest_grace(victims: Iterable[Tenant]) -> float:
    return max((victim.spec.launch.stop_grace for victim in victims), default=0.0)


class _Candidate(NamedTuple):
    loss: Loss
    tenant: Tenant
    frees: _Amounts


def clear(
    need: Need, room: Room, idle: Room, tenants: Iterable[Tenant], loss: Callable[[Tenant], Loss]
) -> Clearance:
    """`need` fits in `room`, which has what `idle` has and what those tenants hold, or less."""
    if idle is room:
        return Clearance(room)
    usable = {gpu.uuid for gpu in room.gpus_for(need)}
    free = usable.intersection(gpu.uuid for gpu in idle.gpus)
    lack = (
        need.gpus - len(free),
        need.cpus and round(need.cpus - idle.cpus, 6),
        need.memory and need.memory - idle.memory,
        idle.tasks + 1 - MAX_TASKS_ON_A_HOST,
        len(need.ports & idle.ports),
    )

    def candidate(tenant: Tenant) -> _Candidate:
        launch, gpus = tenant.spec.launch, len(usable.intersection(tenant.gpus))
        ports = need.ports and need.ports & ports_of(tenant.spec)
        frees = (gpus, launch.cpus or 0.0, launch.memory or 0, 1, len(ports))
        return _Candidate(loss(tenant), tenant, frees)

    chosen = []
    if max(lack) > 0:
        candidates = [candidate(tenant) for tenant in tenants if tenant.gives_way]
        chosen = _fewest(lack, sorted(candidates, key=lambda it: (it.loss, it.tenant.key)))
    free.update(uuid for each in chosen for uuid in each.tenant.gpus if uuid in usable)
    cleared = replace(room, gpus=tuple(gpu for gpu in room.gpus if gpu.uuid in free))
    return Clearance(cleared, tuple(each.tenant for each in chosen), _total(chosen))


def _fewest(lack: _Amounts, cheapest_first: list[_Candidate]) -> list[_Candidate]:
    """Takes whoever frees most for their loss, until one more is enough. Then spares who it can."""
    taken = [each for each in cheapest_first if not each.loss.tasks]
    others, left = cheapest_first[len(taken) :], _less(lack, taken)
    best = taken if max(left) <= 0 else None
    while others and max(left) > 0:
        last = next((each for each in others if max(_less(left, [each])) <= 0), None)
        if last and (best is None or _total([*taken, last]) < _total(best)):
            best = [*taken, last]
        most = max(others, key=lambda each: _gain(left, each))
        others.remove(most)
        taken, left = [*taken, most], _less(left, [most])
    best = best if best is not None else taken
    left = _less(lack, best)
    for each in sorted(best, key=lambda each: each.loss, reverse=True):
        without = tuple(short + freed for short, freed in zip(left, each.frees, strict=True))
        if round(max(without), 6) <= 0:
            best.remove(each)
            left = without
    return best


def _less(lack: _Amounts, leaving: Iterable[_Candidate]) -> _Amounts:
    for each in leaving:
        lack = tuple(round(a - b, 6) for a, b in zip(lack, each.frees, strict=True))
    return lack


def _gain(lack: _Amounts, candidate: _Candidate) -> float:
    pairs = zip(lack, candidate.frees, strict=True)
    return sum(min(freed / short, 1) for short, freed in pairs if short > 0) / candidate.loss.tasks


def _total(candidates: list[_Candidate]) -> Loss:
    losses = [each.loss for each in candidates]
    return Loss(*map(sum, zip(*losses, strict=True)))
