"""Tasks that have their room, and wait for the preemptible tasks on it to leave.

- The room is held as for an offer, so that no other task takes it as it comes free.
- It is given up if the task is no longer wanted, or could no longer start there.
- A new leader knows of none. It finds the victims already leaving, and so takes no others.
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.task import PREEMPTED, Stage
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.timeline import Tenant
from nodeagent.schedule.victims import Loss
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import obstacle
from nodeagent.state.job_commands import Allocation, Evict


@dataclass(frozen=True, slots=True)
class Preemption:
    line: Line
    ticket: Ticket
    version: int
    allocations: tuple[Allocation, ...]
    victims: tuple[tuple[str, Tenant], ...]
    """Each with its node."""
    clear_by: float
    """When the last one's grace is over."""

    @property
    def nodes(self) -> set[str]:
        return {allocation.node for allocation in self.allocations}


def _unit(tenant: Tenant) -> AttemptKey:
    """What is stopped as one."""
    return replace(tenant.key, rank=0) if tenant.spec.gang else tenant.key


class Preemptions:
    def __init__(self, state: ClusterState, rooms: Rooms) -> None:
        self._state, self._rooms = state, rooms
        self.pending: dict[Ticket, Preemption] = {}
        self._of_jobs: dict[str, set[Ticket]] = {}
        self._doomed = Counter[AttemptKey]()
        self._orders: list[Evict] = []

    def loss(self, tenant: Tenant, wall: float) -> Loss:
        job = self._state.jobs.get(tenant.key.job)
        attempt = job.attempt(tenant.key) if job else None
        if _unit(tenant) in self._doomed or (attempt and attempt.stop):
            return Loss()
        tasks, age = tenant.spec.nodes or 1, wall - attempt.placed_at if attempt else 0.0
        return Loss(tasks, tasks * len(tenant.gpus), age)

    def add(self, preemption: Preemption) -> None:
        self.pending[ticket := preemption.ticket] = preemption
        self._of_jobs.setdefault(ticket.job, set()).add(ticket)
        self._doomed.update(_unit(tenant) for _, tenant in preemption.victims)
        self._order_stops(preemption)

    def remove(self, preemption: Preemption) -> None:
        del self.pending[ticket := preemption.ticket]
        self._of_jobs[ticket.job].remove(ticket)
        if not self._of_jobs[ticket.job]:
            del self._of_jobs[ticket.job]
        self._doomed -= Counter(_unit(tenant) for _, tenant in preemption.victims)

    def of_job(self, job: str) -> Preemption | None:
        """That of its first task which has one."""
        return self.pending[min(self._of_jobs[job])] if job in self._of_jobs else None

    def take_orders(self) -> list[Evict]:
        orders, self._orders = self._orders, []
        return orders

    def touched_by(self, nodes: Set[str], jobs: Set[str]) -> list[Preemption]:
        return [
            each
            for each in self.pending.values()
            if each.ticket.job in jobs or not nodes.isdisjoint(each.nodes)
        ]

    def still_holds(self, preemption: Preemption) -> bool:
        job = self._state.placeable(preemption.ticket.job)
        if job is None:
            return False
        for allocation in preemption.allocations:
            key, node = allocation.key, allocation.node
            task = job.tasks[key.rank]
            wanted = (Stage.WAITING, key.number, preemption.version, None)
            if (task.stage, task.next_number, task.version, task.suspended) != wanted:
                return False
            if node not in self._rooms:
                return False
            room = self._rooms.without(node, key)
            own = tuple(gpu for gpu in room.gpus if gpu.uuid in allocation.gpus)
            if obstacle(preemption.line.need, replace(room, gpus=own)):
                return False
        return True

    def is_clear(self, preemption: Preemption) -> bool:
        """If not, whoever is there is told to leave, since it may have been an offer before."""
        self._order_stops(preemption)
        answer = all(self._rooms.presence(node).answers for node in preemption.nodes)
        return answer and not any(self.staying(preemption))

    def staying(self, preemption: Preemption) -> Iterator[tuple[str, Tenant]]:
        for node, victim in preemption.victims:
            here = ((tenant.key, tenant.gpus) for tenant in self._rooms.tenants(node))
            if (victim.key, victim.gpus) in here:
                yield node, victim

    def _order_stops(self, preemption: Preemption) -> None:
        why = f"preempted for job {preemption.ticket.job} of {preemption.line.owner}"
        for node, victim in self.staying(preemption):
            attempt = self._state.live_on(node).get(victim.key)
            if attempt is not None and attempt.preemptible and attempt.stop is None:
                self._orders.append(Evict(victim.key, Reason(PREEMPTED, why)))
