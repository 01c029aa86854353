"""The room that is promised to tasks which the ledger has yet to place."""

import random
from collections.abc import Iterable

from nodeagent.model.jobs import Job
from nodeagent.model.task import Rendezvous
from nodeagent.schedule.lines import Line
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.timeline import Tenant
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.job_commands import Allocation, Place

# Below Linux's ephemeral ports, so that no outgoing connection takes one after it was checked.
RENDEZVOUS_PORTS = range(20_000, 30_000)


class Offers:
    def __init__(self, state: ClusterState, rooms: Rooms, rng: random.Random) -> None:
        self._state, self._rooms, self._rng = state, rooms, rng
        self.open: set[Place] = set()

    def hold(
        self, job: Job, version: int, line: Line, allocations: Iterable[Allocation], wall: float
    ) -> None:
        spec = job.spec_of(version)
        ends_at = wall + line.longest_run
        for each in allocations:
            tenant = Tenant(each.key, line.owner, spec, each.gpus, ends_at, line.preemptible)
            self._rooms.hold(each.node, tenant)

    def release(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            self._rooms.release(allocation.node, allocation.key)

    def make(self, line: Line, version: int, allocations: tuple[Allocation, ...]) -> Place:
        """Of room that is held."""
        node, job = allocations[0].node, self._state.jobs[allocations[0].key.job]
        epoch = self._rooms.presence(node).head_epoch if line.need.head else None
        rendezvous = self._rendezvous(node) if job.spec.gang else None
        self.open.add(offer := Place(allocations, version, epoch, rendezvous))
        return offer

    def _rendezvous(self, node: str) -> Rendezvous:
        taken = {attempt.rendezvous for attempt in self._state.live_on(node).values()}
        taken |= {offer.rendezvous for offer in self.open}
        while True:
            port = self._rng.choice(RENDEZVOUS_PORTS)
            if (rendezvous := Rendezvous(self._state.hosts[node].facts.ip, port)) not in taken:
                return rendezvous
