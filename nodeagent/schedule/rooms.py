"""The leader's account of free room: the ledger's attempts, plus the offers that are still open.

A host's room is what any job may count on, so it leaves preemptible tasks out of the account. Its
idle room is what can be had with nothing stopped.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nodeagent.model.launch import AttemptKey
from nodeagent.model.task import Attempt
from nodeagent.schedule.lines import Line, longest_run
from nodeagent.schedule.timeline import Tenant, Timeline
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import Presence, Room


class Rooms:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._presence: dict[str, Presence] = {}
        self._rested: dict[str, dict[str, frozenset[str | None]]] = {}
        self._tenants: dict[str, list[Tenant]] = {}
        self._cached: dict[str, Room] = {}
        self._idle: dict[str, Room] = {}
        self._timelines: dict[str, Timeline] = {}
        self._copies: dict[str, Counter[str]] = {}
        self._offered = defaultdict[str, dict[AttemptKey, Tenant]](dict)
        self._gpus_offered, self._gpus_lent = Counter[str](), Counter[str]()
        self.version = 0
        """Rises with every change to a host or its tenants."""

    def __iter__(self) -> Iterator[Room]:
        return (self.of(host.id) for host in self._state.members())

    def __contains__(self, node: str) -> bool:
        return node in self._state.hosts and not self._state.hosts[node].left

    def tenants(self, node: str) -> list[Tenant]:
        if node not in self._tenants:
            placed = map(self._tenant, self._state.live_on(node).values())
            self._tenants[node] = [*placed, *self._offered[node].values()]
        return self._tenants[node]

    def _tenant(self, attempt: Attempt) -> Tenant:
        job, report = self._state.jobs[attempt.key.job], attempt.report
        started = (report.started_at or -math.inf) - attempt.clock_ahead
        ends_at = max(attempt.placed_at, started) + longest_run(job, attempt.version)
        spec, gives_way = job.spec_of(attempt.version), attempt.preemptible
        if attempt.abandoned:
            ends_at, gives_way = math.inf, False
        return Tenant(attempt.key, job.owner.name, spec, report.gpus, ends_at, gives_way)

    def of(self, node: str) -> Room:
        if node not in self._cached:
            self._cached[node] = self._room(node, self.staying(node))
        return self._cached[node]

    def idle(self, node: str) -> Room:
        if node not in self._idle:
            room, tenants = self.of(node), self.tenants(node)
            self._idle[node] = room if room.tasks == len(tenants) else self._room(node, tenants)
        return self._idle[node]

    def without(self, node: str, key: AttemptKey) -> Room:
        return _past_a_beat(self._room(node, (it for it in self.staying(node) if it.key != key)))

    def eventual(self, node: str) -> Room:
        """The room that there will be once every task that has an end has ended."""
        return _past_a_beat(self._room(node, (it for it in self.staying(node) if it.spec.service)))

    def timeline(self, node: str) -> Timeline:
        if node not in self._timelines:
            self._timelines[node] = Timeline(self.of(node), self.staying(node))
        return self._timelines[node]

    def in_the_way(self, line: Line, node: str) -> list[Tenant]:
        """Preemptible tasks are in the way only of their like."""
        if node not in self:
            return []
        if line.preemptible:
            return Timeline(self.idle(node), self.tenants(node)).in_the_way(line.need)
        return self.timeline(node).in_the_way(line.need)

    def staying(self, node: str) -> list[Tenant]:
        return [tenant for tenant in self.tenants(node) if not tenant.gives_way]

    def _room(self, node: str, tenants: Iterable[Tenant]) -> Room:
        held = [(tenant.spec, tenant.gpus) for tenant in tenants]
        room = Room.of(self._state.hosts[node], self.presence(node), held)
        return replace(room, rested=rested) if (rested := self._rested.get(node)) else room

    def set_rested(self, node: str, kind: str, gpus: frozenset[str | None]) -> bool:
        """Returns whether that is a change."""
        old = self._rested.get(node, {})
        if gpus == old.get(kind, frozenset()):
            return False
        self._rested[node] = {name: each for name, each in (old | {kind: gpus}).items() if each}
        self.forget(node)
        return True

    def forget(self, node: str) -> None:
        self.version += 1
        for cache in (self._tenants, self._cached, self._idle, self._timelines, self._copies):
            cache.pop(node, None)

    def presence(self, node: str) -> Presence:
        return self._presence.get(node) or Presence()

    def set_presence(self, node: str, presence: Presence) -> None:
        self._presence[node] = presence
        self.forget(node)

    def hold(self, node: str, tenant: Tenant) -> None:
        self._offered[node][tenant.key] = tenant
        self._count(node, tenant, +1)

    def release(self, node: str, key: AttemptKey) -> None:
        self._count(node, self._offered[node].pop(key), -1)

    def _count(self, node: str, tenant: Tenant, sign: int) -> None:
        counts = self._gpus_lent if tenant.gives_way else self._gpus_offered
        counts[tenant.owner] += sign * len(tenant.gpus)
        self.forget(node)

    def gpus_held_by(self, owner: str) -> int:
        """Without those of preemptible tasks."""
        return self._state.gpus_held[owner] + self._gpus_offered[owner]

    def gpus_borrowed_by(self, owner: str) -> int:
        return self._state.gpus_borrowed[owner] + self._gpus_lent[owner]

    def gpus_held(self) -> Counter[str]:
        return self._state.gpus_held + self._gpus_offered

    def gpus_held_for_good(self) -> Counter[str]:
        """What each owner will hold once every task that has an end has ended."""
        held = Counter[str]()
        for job in self._state.services.values():
            attempts = (it for it in job.live_attempts() if not (it.abandoned or it.preemptible))
            held[job.owner.name] += sum(len(attempt.report.gpus) for attempt in attempts)
        return held

    def tasks_of(self, job: str, node: str) -> int:
        if node not in self._copies:
            self._copies[node] = Counter(tenant.key.job for tenant in self.tenants(node))
        return self._copies[node][job]


def _past_a_beat(room: Room) -> Room:
    """A host that has only missed a beat will be back, and must not cost a task its kept room."""
    if room.presence.answers or room.host.silent:
        return room
    return replace(room, presence=replace(room.presence, answers=True))
