"""Choosing the hosts and GPUs of a task, among those that it fits on.

Its aversions and the spreading of a service come first, so that no preemptible work costs it a
retry or a spare copy. Then come what stops fewest preemptible tasks, what it need not wait for,
and what is not reserved. Then its folder, packing, and the youngest victims.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.task import PREEMPTED
from nodeagent.schedule import placement
from nodeagent.schedule.aversion import Aversion, in_rank_order
from nodeagent.schedule.rooms import Rooms
from nodeagent.schedule.timeline import Tenant
from nodeagent.schedule.victims import Clearance
from nodeagent.state.fit import Need, Room
from nodeagent.state.job_commands import Allocation


@dataclass(frozen=True, slots=True)
class Choice:
    allocations: tuple[Allocation, ...]
    victims: tuple[tuple[str, Tenant], ...]
    backfills: bool


def choose(
    job: Job,
    first_rank: int,
    need: Need,
    options: Mapping[str, Clearance],
    reserved: Collection[str],
    rooms: Rooms,
    aversion: Aversion,
) -> Choice | None:
    """`reserved` are those of `options` that it can have only as backfill."""
    homes, replaced = _preempted_on(job, first_rank), job.tasks[first_rank].replaces
    leaving = None if replaced is None else job.tasks[replaced].current

    def rank(room: Room) -> placement.Rank:
        node = room.host.id
        _, victims, loss = options[node]
        copies = rooms.tasks_of(job.id, node) if job.spec.replicas > 1 else 0
        if copies and leaving and leaving.node == node:
            copies -= 1
        # The hosts of one gang of victims are best taken together.
        gangs = [victim.key.job for victim in victims if victim.spec.gang]
        cost = (loss.tasks, loss.gpus, bool(victims), gangs, node in reserved)
        # Packing goes by what stays, which keeps whole hosts free of all that cannot be stopped.
        *packing, name = placement.packing(need, rooms.of(node) if node not in reserved else room)
        averse = aversion.to(need, room)
        return (*averse, copies, cost, node not in homes, *packing, loss.seconds, name)

    chosen = placement.choose(need, (each.room for each in options.values()), rank)
    if chosen is None:
        return None
    chosen = in_rank_order(job, chosen) if job.spec.gang else chosen
    allocations = tuple(
        Allocation(
            AttemptKey(job.id, rank, job.tasks[rank].next_number),
            room.host.id,
            aversion.pick_gpus(need, room),
        )
        for rank, room in enumerate(chosen, first_rank)
    )
    nodes = [allocation.node for allocation in allocations]
    victims = tuple((node, victim) for node in nodes for victim in options[node].victims)
    return Choice(allocations, victims, any(node in reserved for node in nodes))


def _preempted_on(job: Job, rank: int) -> set[str]:
    """Its working folder is there, and need not be copied."""
    if not job.spec.preemptible:
        return set()
    tasks = job.tasks if job.spec.gang else [job.tasks[rank]]
    last = [task.attempts[-1] for task in tasks if task.attempts]
    was_preempted = any(attempt.stop and attempt.stop.code == PREEMPTED for attempt in last)
    return {attempt.node for attempt in last} if was_preempted else set()
