"""A waiting task's ticket, and the line that it shares with the tasks that are like it."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nodeagent.model.jobs import Job
from nodeagent.model.task import Task
from nodeagent.state.fit import Need
from nodeagent.state.services import is_being_updated
from nodeagent.state.successors import hosts_to_avoid

UPDATE_PRIORITY = 2**31
"""The priority of a copy that an update has stopped, so that no waiting job takes its room."""
PREEMPTIBLE_PRIORITY = -(2**31)
"""It is added to a preemptible job's, which so comes after all other work."""


class Ticket(NamedTuple):
    """A waiting task, or a whole waiting gang as its rank 0. Tickets sort oldest first."""

    order: int
    rank: int
    job: str


def longest_run(job: Job, version: int) -> float:
    """Seconds from an attempt's start until it has certainly left. A service comes back."""
    timeout, spec = job.timeout_of(version), job.spec_of(version)
    return math.inf if timeout is None or spec.service else timeout + spec.launch.stop_grace


def keeps_its_room(job: Job, task: Task) -> bool:
    """Whether an update has stopped it. No user gets more GPUs ahead of the queue in that way."""
    if not is_being_updated(task):
        return False
    old = task.attempts[-1]
    wanted = Need.of(job.spec_of(task.version), task).gpus
    return job.owner.admin or (wanted <= len(old.report.gpus) and not old.preemptible)


def priority_of(job: Job) -> int:
    return job.cluster_priority + (PREEMPTIBLE_PRIORITY if job.spec.preemptible else 0)


@dataclass(frozen=True, slots=True)
class Line:
    priority: int
    """Among all owners' lines."""
    owner: str
    need: Need
    own_priority: int = 0
    """Among the owner's lines of that `priority`."""
    longest_run: float = math.inf
    preemptible: bool = False
    is_successor: bool = False
    """It is one copy more than its service needs, and has only the room that is not reserved."""
    # A pass is mostly look-ups by line, and hashing a need takes ten times as long as the rest.
    _hash: int = field(init=False, repr=False, compare=False)

    @classmethod
    def of(cls, job: Job, task: Task) -> "Line":
        spec = job.spec_of(task.version)
        priority = job.cluster_priority
        if spec.preemptible:
            priority += PREEMPTIBLE_PRIORITY
        elif keeps_its_room(job, task):
            priority = UPDATE_PRIORITY
        need, longest = Need.of(spec, task), longest_run(job, task.version)
        if is_successor := task.replaces is not None:
            need = replace(need, avoided=hosts_to_avoid(job, task))
        owner = job.owner.name
        return cls(priority, owner, need, job.priority, longest, spec.preemptible, is_successor)

    def __post_init__(self) -> None:
        key = (self.priority, self.owner, self.need, self.own_priority, self.longest_run)
        object.__setattr__(self, "_hash", hash(key))

    def __hash__(self) -> int:
        return self._hash
