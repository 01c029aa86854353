"""Places that a task takes only if no other is free, and hosts that it would rather keep."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from nodeagent.model.jobs import Job
from nodeagent.schedule import placement
from nodeagent.schedule.blame import Spot
from nodeagent.state import failed_starts, lifecycle
from nodeagent.state.fit import Need, Room

CRASH_LOOP = 2
"""A service stays where its clients know it, until it has failed this often in a row."""


class Aversion:
    """Worst is where the task itself has failed, then where its like have, then anyone's."""

    def __init__(self, job: Job, rank: int, suspects: Collection[Spot]) -> None:
        self._suspects, self._failures = suspects, Counter[Spot]()
        if job.spec.service and job.tasks[rank].streak < CRASH_LOOP:
            return
        for task in job.tasks if job.spec.gang else [job.tasks[rank]]:
            for attempt in task.attempts:
                if lifecycle.has_failed(attempt) or failed_starts.hosts_fault(attempt):
                    self._failures[Spot(attempt.node, None)] += 1
                    self._failures.update(Spot(attempt.node, gpu) for gpu in attempt.report.gpus)

    def _of(self, room: Room, gpu: str | None) -> tuple[int, bool, bool]:
        spot = Spot(room.host.id, gpu)
        is_rested = any(rest.gpu == gpu and not rest.of_starts for rest in room.host.rests)
        return (self._failures[spot], spot in self._suspects, is_rested)

    def pick_gpus(self, need: Need, room: Room) -> tuple[str, ...]:
        return placement.pick_gpus(need, room, lambda gpu: self._of(room, gpu))

    def narrowed(self, need: Need, room: Room) -> Room:
        """Without the GPUs that are worse than it must take."""
        if not (need.gpus and self._minds(room)):
            return room
        worst = max(self._of(room, gpu) for gpu in self.pick_gpus(need, room))
        return replace(room, gpus=tuple(it for it in room.gpus if self._of(room, it.uuid) <= worst))

    def _minds(self, room: Room) -> bool:
        return bool(self._failures or self._suspects or room.host.rests)

    def to(self, need: Need, room: Room) -> tuple[object, ...]:
        """Lower is better."""
        none = (0, False, False)
        if not self._minds(room):
            return (none, none)
        gpus = max((self._of(room, gpu) for gpu in self.pick_gpus(need, room)), default=none)
        return (gpus, self._of(room, None))


def in_rank_order(job: Job, rooms: list[Room]) -> list[Room]:
    """A gang's ranks keep the hosts that they had, since their checkpoints may be there."""
    left = {room.host.id: room for room in rooms}
    kept = [left.pop(task.attempts[-1].node, None) if task.attempts else None for task in job.tasks]
    others = iter(left.values())
    return [room or next(others) for room in kept]
