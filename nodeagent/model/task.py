"""A task and its attempts, as the ledger records them."""

import enum
from dataclasses import dataclass, field, replace

from nodeagent import levels
from nodeagent.errors import Reason
from nodeagent.model.idle_gpus import IdleNotice
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Phase
from nodeagent.model.stalls import Stall
from nodeagent.model.story import Past

NOWHERE = ""
"""The node of an attempt that a recovered ledger knows of only through the rest of its gang."""
PREEMPTED, BACKFILL_MISSED = "preempted", "backfill_missed"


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
    idle: IdleNotice | None = field(default=None, metadata=levels.since(2))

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
    """In an array, its index."""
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
    cancelled: Reason | None = field(default=None, metadata=levels.since(2))
    """Set if it was cancelled apart from the rest of its array."""
    replaces: int | None = field(default=None, metadata=levels.since(2))
    """Set for a copy beyond `replicas`: the rank that is retired once this one is ready."""
    first_number: int = field(default=1, metadata=levels.since(2))
    """Attempts below it were another copy's, which had this rank before."""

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

    @property
    def own_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.key.number >= self.first_number]

    @property
    def vacant(self) -> bool:
        return self.retired and not self.open

    def reused(self, version: int, at: float) -> "Task":
        """A new copy under this rank. It keeps the attempts, so that their numbers go on rising."""
        new = Task(self.rank, at, attempts=self.attempts, version=version)
        return replace(new, past=self.past, passed_over=self.passed_over)

    def with_attempt(self, attempt: Attempt) -> "Task":
        attempts = tuple(attempt if old.key == attempt.key else old for old in self.attempts)
        return replace(self, attempts=attempts)
