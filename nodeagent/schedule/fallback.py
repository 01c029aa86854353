"""When an old copy stops first after all, because its successor has found no room.

A host that has yet to report to a new leader, or has missed a beat, may have that room. It is
waited for, for about as long as it takes to count as silent.
"""

from dataclasses import replace
from functools import partial

from nodeagent.model.launch import AttemptKey
from nodeagent.model.task import Stage
from nodeagent.schedule.lines import Line
from nodeagent.schedule.reasons import Explainer
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import obstacle
from nodeagent.state.update_commands import StopFirst

AWAIT_A_HOST_FOR = 6.0
_FOR_LACK_OF_ROOM = ("no_room", "gpu_cap", "larger_than_gpu_cap", "no_host_can_run")
_GETTING_ROOM = ("being_placed", "preempting")


class Fallback:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._awaiting_since: dict[AttemptKey, float] = {}

    def due(self, now: float) -> list[StopFirst]:
        """Call it after each pass, and a few times a second."""
        queue, state, orders = self._scheduler.queue, self._scheduler.state, list[StopFirst]()
        if self._awaiting_since:
            awaiting = self._awaiting_since.items()
            self._awaiting_since = {key: since for key, since in awaiting if self._waits(key)}
        for line in queue.successors - queue.awake:
            ticket = queue.first(line)
            job = state.placeable(ticket.job) if ticket else None
            if ticket is None or job is None or job.tasks[ticket.rank].stage is not Stage.WAITING:
                continue
            task = job.tasks[ticket.rank]
            key = AttemptKey(job.id, task.rank, task.next_number)
            is_awaited = self._fits_on_an_unheard_host(line)
            if is_awaited and now - self._awaiting_since.setdefault(key, now) < AWAIT_A_HOST_FOR:
                continue
            why = partial(Explainer(self._scheduler, now).waiting, job)
            # Another copy that is about to get its room may be ready in time to prevent a gap.
            others = (it for it in job.tasks.in_stage(Stage.WAITING) if it.replaces is None)
            if any(why(other).code in _GETTING_ROOM for other in others):
                continue
            if (reason := why(task)).code in _FOR_LACK_OF_ROOM:
                orders.append(StopFirst(key, task.version, reason))
        return sorted(orders, key=lambda order: order.key)

    def _waits(self, key: AttemptKey) -> bool:
        job = self._scheduler.state.unfinished.get(key.job)
        task = job.tasks[key.rank] if job else None
        return task is not None and (task.stage, task.next_number) == (Stage.WAITING, key.number)

    def _fits_on_an_unheard_host(self, line: Line) -> bool:
        return any(
            not obstacle(line.need, replace(room, presence=replace(room.presence, answers=True)))
            for room in self._scheduler.rooms
            if not (room.presence.answers or room.host.silent)
        )
