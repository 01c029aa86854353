"""The changes that the ledger applies to hosts and jobs."""

from dataclasses import dataclass, field
from typing import ClassVar

from nodeagent.errors import Reason
from nodeagent.levels import since
from nodeagent.model.hosts import Facts
from nodeagent.model.jobs import Rendezvous
from nodeagent.model.launch import AttemptKey, Owner
from nodeagent.model.reports import AttemptReport
from nodeagent.model.spec import JobSpec

EVERY_OWNER = "*"


@dataclass(frozen=True, slots=True)
class Submit:
    job: str
    owner: Owner
    spec: JobSpec
    by_name: bool = False
    """`apply`: an unfinished job of this owner and name is kept or updated, not doubled."""


@dataclass(frozen=True, slots=True)
class Cancel:
    job: str
    by: Owner


@dataclass(frozen=True, slots=True)
class Erase:
    """Drops the ends of a finished job's logs from its record, and notes that it has no results."""

    LEVEL: ClassVar[int] = 2
    job: str
    by: Owner


@dataclass(frozen=True, slots=True)
class Drain:
    node: str
    evict: bool = False
    """Also stop and requeue the jobs that would otherwise run to their end."""


@dataclass(frozen=True, slots=True)
class Resume:
    node: str


@dataclass(frozen=True, slots=True)
class Forget:
    node: str
    force: bool = field(default=False, metadata=since(2))
    """Even if the host is up, and may still run tasks that would start again elsewhere."""


@dataclass(frozen=True, slots=True)
class Leave:
    node: str


@dataclass(frozen=True, slots=True)
class SetGpuCap:
    owner: str
    gpus: int | None


@dataclass(frozen=True, slots=True)
class Register:
    facts: Facts
    replaces: str | None = None
    """A silent node of the same name: this host, before it was wiped."""
    found: tuple[AttemptKey, ...] = ()


@dataclass(frozen=True, slots=True)
class SetSilent:
    node: str
    since: float | None


@dataclass(frozen=True, slots=True)
class Allocation:
    key: AttemptKey
    node: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Place:
    """Seats that their hosts have claimed: one, or a whole gang's. All are taken or none."""

    seats: tuple[Allocation, ...]
    version: int = 1
    epoch: int | None = None
    rendezvous: Rendezvous | None = None


@dataclass(frozen=True, slots=True)
class Observe:
    node: str
    reports: tuple[AttemptReport, ...]


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The attempt's host has been silent for `lost_after`, or has lost the lease it ran under."""

    key: AttemptKey
    reason: Reason


@dataclass(frozen=True, slots=True)
class Evict:
    """Stops an attempt through no fault of its own, so that it starts again elsewhere."""

    key: AttemptKey
    reason: Reason


@dataclass(frozen=True, slots=True)
class Accounted:
    """The recovered ledger now has all that this host runs and has run."""

    node: str


@dataclass(frozen=True, slots=True)
class RaiseLevel:
    """Every agent that holds the ledger has this level, and no other gets it from now on."""

    LEVEL: ClassVar[int] = 2
    to: int


UserCommand = Submit | Cancel | Erase | Drain | Resume | Forget | Leave | SetGpuCap
Command = (
    UserCommand | Register | SetSilent | Place | Observe | GiveUp | Evict | Accounted | RaiseLevel
)


@dataclass(frozen=True, slots=True)
class Outcome:
    action: str = "done"
    """For a submission: created, unchanged or updated."""
    job: str | None = None
    refusal: Reason | None = None
