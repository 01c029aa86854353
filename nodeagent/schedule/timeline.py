"""How a host's room grows as its tasks reach their time limits. Times are by the leader's clock."""

import math
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from nodeagent.model.launch import AttemptKey
from nodeagent.model.spec import JobSpec
from nodeagent.state.fit import Need, Room, obstacle, ports_of

AT_ONCE = -math.inf


class Tenant(NamedTuple):
    """An attempt that holds room on a host, or an offer that does."""

    key: AttemptKey
    owner: str
    spec: JobSpec
    gpus: tuple[str, ...]
    ends_at: float
    """When it is killed at the latest. Infinite if it has no time limit."""
    gives_way: bool


def vacated(room: Room, tenants: Iterable[Tenant]) -> Room:
    free, ports = {gpu.uuid for gpu in room.gpus}, room.ports
    cpus, memory, tasks = room.cpus, room.memory, room.tasks
    for tenant in tenants:
        free.update(uuid for uuid in tenant.gpus if uuid not in room.presence.foreign)
        ports -= ports_of(tenant.spec)
        cpus += tenant.spec.launch.cpus or 0.0
        memory += tenant.spec.launch.memory or 0
        tasks -= 1
    gpus = tuple(gpu for gpu in room.host.resources.gpus if gpu.uuid in free and gpu.healthy)
    return replace(room, gpus=gpus, cpus=round(cpus, 6), memory=memory, ports=ports, tasks=tasks)


class Vacancy(NamedTuple):
    at: float
    """Infinite if time limits alone will not make room."""
    room: Room
    """As it is then, or else once every time limit is over."""


class Timeline:
    def __init__(self, room: Room, tenants: Iterable[Tenant]) -> None:
        self.room, self.tenants = room, sorted(tenants, key=attrgetter("ends_at"))
        self.limited = [tenant for tenant in self.tenants if tenant.ends_at < math.inf]
        self._known: tuple[Need, Vacancy] | None = None

    def vacancy(self, need: Need) -> Vacancy:
        if self._known is None or self._known[0] is not need:
            self._known = (need, self._vacancy(need, self.room))
        return self._known[1]

    def blocked_until(self, need: Need) -> float:
        """Until then a task with a time limit is in the way, if each runs for all that it may."""
        if (vacancy := self.vacancy(need)).at < math.inf:
            return vacancy.at
        unlimited = (it for it in self.tenants[len(self.limited) :] if not it.spec.service)
        at = self._vacancy(need, vacated(self.room, unlimited)).at
        return at if at < math.inf else AT_ONCE

    def in_the_way(self, need: Need) -> list[Tenant]:
        """Those that have some of what it lacks, the first to end first."""
        room, until = self.room, self.vacancy(need).at

        def hinders(tenant: Tenant) -> bool:
            launch = tenant.spec.launch
            return bool(
                (tenant.gpus and len(room.gpus_for(need)) < need.gpus)
                or (launch.cpus and room.cpus < need.cpus)
                or (launch.memory and room.memory < need.memory)
                or need.ports & ports_of(tenant.spec)
            )

        return [tenant for tenant in self.tenants if tenant.ends_at <= until and hinders(tenant)]

    def _vacancy(self, need: Need, room: Room) -> Vacancy:
        if not obstacle(need, room):
            return Vacancy(AT_ONCE, room)
        if not self.limited:
            return Vacancy(math.inf, room)
        # The fewest of the first to end that leave enough, by bisection.
        too_few, enough = 0, len(self.limited)
        if obstacle(need, later := vacated(room, self.limited)):
            return Vacancy(math.inf, later)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if obstacle(need, then := vacated(room, self.limited[:middle])):
                too_few = middle
            else:
                enough, later = middle, then
        return Vacancy(self.limited[enough - 1].ends_at, later)
