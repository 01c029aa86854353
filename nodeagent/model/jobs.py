"""Jobs, their tasks and each task's attempts, as the ledger records them."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nodeagent import levels
from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey, Launch, Owner
from nodeagent.model.reports import AttemptReport, Phase
from nodeagent.model.spec import JobSpec
from nodeagent.model.stalls import Stall
from nodeagent.model.story import Past

NOWHERE = ""
"""The node of an attempt that a recovered ledger knows of only through the rest of its gang."""


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Where a gang's tasks find their rank 0."""

    ip: str
    port: int


@dataclass(frozen=True, slots=True)
class Attempt:
    node: str
    host: str
    """The node's name, which outlives its record."""
    report: AttemptReport
    """The host's last word. Until there is one, it has the key and the GPUs that were claimed."""
    placed_at: float
    version: int = 1
    epoch: int | None = None
    rendezvous: Rendezvous | None = None
    stop: Reason | None = None
    """The stop record. Nothing else stops an attempt, and it stays until the host confirms."""
    abandoned: bool = False
    """Its task has gone on without it. It keeps its GPUs until its host reports its end."""
    membership: int | None = field(default=None, metadata=levels.since(2))
    """Set if it pauses when it is cut off from most of the hosts of this `hosts_version`."""
    fault: Reason | None = field(default=None, metadata=levels.since(2))
    """What went wrong with the hardware under it."""
    stall: Stall | None = field(default=None, metadata=levels.since(2))
    """Set while it shows no sign of work. It stays if the attempt ends so."""
    level: int = field(default=1, metadata=levels.since(2))
    """The ledger's, when it was placed."""
    silent_since: float | None = field(default=None, metadata=levels.since(2))
    """When its host last fell silent, even if it has answered since."""
    clock_ahead: float = field(default=0.0, metadata=levels.since(2))
    """By at least how many seconds its host's clock is ahead of the leader's, or else behind."""
    stuck: str | None = field(default=None, metadata=levels.since(2))
    """The processes that its host could not kill. It is abandoned, and `report` has its result."""
    preemptible: bool = field(default=False, metadata=levels.since(2))

    @property
    def key(self) -> AttemptKey:
        return self.report.key

    @property
    def live(self) -> bool:
        return self.report.phase is not Phase.ENDED

    @property
    def given_up(self) -> bool:
        """It was abandoned with no word from its host."""
        return self.abandoned and not self.stuck

    @property
    def lost_in_silence(self) -> bool:
        codes = {reason.code for reason in (self.stop, self.report.reason) if reason}
        return self.given_up or not codes.isdisjoint(("host_lost", "host_rebooted"))


class Stage(enum.StrEnum):
    WAITING = "waiting"
    PLACED = "placed"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Task:
    rank: int
    since: float
    """When it entered its stage."""
    stage: Stage = Stage.WAITING
    attempts: tuple[Attempt, ...] = ()
    version: int = 1
    pinned: str | None = None
    """For `every-node`, the name of its host."""
    retired: bool = False
    """Its service no longer wants it."""
    shunned: tuple[str, ...] = ()
    """Hosts that could not start it for a fault of their own."""
    failures: int = 0
    losses: int = 0
    streak: int = 0
    """Short-lived attempts in a row, which set the back-off."""
    host_gpus: int = 0
    """For `all_gpus`, how many healthy GPUs its host has now."""
    passed_over: int = 0
    """The highest number of an attempt that turned up unrecorded, and was not wanted."""
    suspended: Reason | None = field(default=None, metadata=levels.since(2))
    """Why its service has no use for it now. It waits outside the queue meanwhile."""
    past: Past = field(default=Past(), metadata=levels.since(2))
    """In brief, the attempts before those of `attempts`."""

    @property
    def current(self) -> Attempt | None:
        return self.attempts[-1] if self.stage is Stage.PLACED else None

    @property
    def next_number(self) -> int:
        return max(self.attempts[-1].key.number if self.attempts else 0, self.passed_over) + 1

    @property
    def open(self) -> bool:
        return self.stage in (Stage.WAITING, Stage.PLACED)

    @property
    def ready(self) -> bool:
        attempt = self.current
        return attempt is not None and attempt.report.ready and attempt.stop is None

    def with_attempt(self, attempt: Attempt) -> "Task":
        attempts = tuple(attempt if old.key == attempt.key else old for old in self.attempts)
        return replace(self, attempts=attempts)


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
    tasks: tuple[Task, ...] = ()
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
    owners_priority: int | None = field(default=None, metadata=levels.since(2))
    """What its owner has put in place of the spec's."""
    admins_priority: int | None = field(default=None, metadata=levels.since(2))
    """What an admin has given it since it was submitted."""
    default_timeout: float | None = field(default=None, metadata=levels.since(2))
    """The cluster's when it was submitted, if it has no `timeout` of its own."""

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

    def spec_of(self, version: int) -> JobSpec:
        return self.earlier.get(version, self.spec)

    def attempt(self, key: AttemptKey) -> Attempt | None:
        attempts = self.tasks[key.rank].attempts if 0 <= key.rank < len(self.tasks) else ()
        for attempt in reversed(attempts):
            if attempt.key == key:
                return attempt
        return None

    def has_placed(self, key: AttemptKey) -> bool:
        return 0 <= key.rank < len(self.tasks) and key.number < self.tasks[key.rank].next_number

    def live_attempts(self) -> Iterator[Attempt]:
        return (attempt for task in self.tasks for attempt in task.attempts if attempt.live)

    def with_task(self, task: Task) -> "Job":
        return replace(self, tasks=(*self.tasks[: task.rank], task, *self.tasks[task.rank + 1 :]))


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
