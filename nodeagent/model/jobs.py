"""Jobs, as the ledger records them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nodeagent import levels
from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey, Launch, Owner
from nodeagent.model.spec import JobSpec
from nodeagent.model.task import Attempt, Task
from nodeagent.model.task_table import NO_TASKS, Tasks


@dataclass(frozen=True, slots=True)
class Hold:
    """Someone's word that a job is to start no task until it is released."""

    by: Owner
    since: float


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    owner: Owner
    spec: JobSpec
    order: int
    """Its place among all submissions."""
    submitted_at: float
    tasks: Tasks = NO_TASKS
    version: int = 1
    earlier: dict[int, JobSpec] = field(default_factory=dict)
    """Other versions of a service that some task still runs."""
    halted: Reason | None = None
    """Why a rolling update goes no further."""
    cancelled: Reason | None = None
    culprit: int | None = None
    """The rank whose end is bringing its gang down, or did."""
    adopted: bool = False
    """Its hosts ran it though the ledger had no record, so its spec is a blank."""
    started_at: float | None = None
    ended_at: float | None = None
    erased: bool = field(default=False, metadata=levels.since(2))
    """Its results and logs were deleted, so its attempts have no tails."""
    stall_restarts: bool = field(default=False, metadata=levels.since(2))
    """False if it was submitted when its owner could not yet set `stall_timeout`."""
    hold: Hold | None = field(default=None, metadata=levels.since(2))
    awaited: tuple[str, ...] = field(default=(), metadata=levels.since(2))
    """Those of `after` and `after_any` that have yet to end."""
    dependency_ids: dict[str, str] = field(default_factory=dict, metadata=levels.since(2))
    """The job that each name or prefix among those two stood for when it was submitted."""
    owners_priority: int | None = field(default=None, metadata=levels.since(2))
    """What its owner has put in place of the spec's."""
    admins_priority: int | None = field(default=None, metadata=levels.since(2))
    """What an admin has given it since it was submitted."""
    default_timeout: float | None = field(default=None, metadata=levels.since(2))
    """The cluster's when it was submitted, if it has no `timeout` of its own."""
    update_note: Reason | None = field(default=None, metadata=levels.since(2))
    """Whether its latest update started new copies first, if it was meant to, or why not."""

    @property
    def priority(self) -> int:
        """Its place among its owner's jobs."""
        given = (self.admins_priority, self.owners_priority)
        return next((each for each in given if each is not None), self.spec.priority)

    @property
    def cluster_priority(self) -> int:
        """Its place among everyone's jobs, for which only an admin's word counts."""
        return self.priority if self.owner.admin or self.admins_priority is not None else 0

    def timeout_of(self, version: int) -> float | None:
        return self.spec_of(version).launch.timeout or self.default_timeout

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def has_several_tasks(self) -> bool:
        """Also true of an array of one index, whose task is named by it."""
        return len(self.tasks) > 1 or self.spec.is_array

    @property
    def exposed_ports(self) -> set[int]:
        """Of every version that it still has."""
        specs = (self.spec, *self.earlier.values())
        return {exposed.port for spec in specs for exposed in spec.launch.expose}

    @property
    def first_rank(self) -> int:
        """The task that is meant when none is named. A service's ranks change as it is updated."""
        if self.spec.indexes:
            return self.tasks.ranks[0]
        copies = [it for it in self.tasks if not it.retired] if self.spec.service else []
        if self.spec.starts_first:
            copies = [it for it in copies if it.ready] or copies
        return min(copies, key=lambda it: it.replaces is not None).rank if copies else 0

    def spec_of(self, version: int) -> JobSpec:
        return self.earlier.get(version, self.spec)

    def attempt(self, key: AttemptKey) -> Attempt | None:
        task = self.tasks.get(key.rank)
        for attempt in reversed(task.attempts if task else ()):
            if attempt.key == key:
                return attempt
        return None

    def has_placed(self, key: AttemptKey) -> bool:
        return (task := self.tasks.get(key.rank)) is not None and key.number < task.next_number

    def live_attempts(self) -> Iterator[Attempt]:
        return (attempt for task in self.tasks.live() for attempt in task.attempts if attempt.live)

    def with_task(self, task: Task) -> "Job":
        return replace(self, tasks=self.tasks.with_task(task))


@dataclass(frozen=True, slots=True)
class Erasure:
    """Someone's word that a finished job's results and logs are to go."""

    job: str
    by: Owner


@dataclass(frozen=True, slots=True)
class OnDemand:
    """Of a service's tasks on `hosts`, all but `least` are suspended while they have no use."""

    hosts: tuple[str, ...]
    least: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class Holding:
    """On what terms a service holds its GPUs."""

    rule: str = ""
    """When it gives them back, for those who wait for them."""
    on_demand: OnDemand | None = None


class ServiceController(ABC):
    """A feature's record in the ledger, which holds the config of that feature's services."""

    __slots__ = ()

    @abstractmethod
    def whole_of(self, job: str) -> str | None:
        """What the job is part of, such as "the Ray cluster lab". None if it is not one of its."""

    @abstractmethod
    def variables_for(self, job: str, launch: Launch) -> dict[str, str]:
        """The job's own override them."""

    def holding_of(self, job: str) -> Holding:
        return Holding()

    def holder_of(self, port: int) -> str | None:
        """What of the feature's uses this TCP port, in the words of `whole_of`."""
        return None
