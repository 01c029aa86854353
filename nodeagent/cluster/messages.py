"""What nodes say to each other on their links. Any message may be lost, late or doubled."""

from dataclasses import dataclass, field

from nodeagent.cluster.reachability import Findings, Suspect
from nodeagent.codec import Codec, stored_as
from nodeagent.election.lease import Lease, Move, Renew, Renewed
from nodeagent.errors import Reason
from nodeagent.exec.reconciler import Orders
from nodeagent.ledger.messages import RaftMessage
from nodeagent.ledger.records import FIRST_GENERATION
from nodeagent.model.hosts import Facts
from nodeagent.model.idle_gpus import GpuReading
from nodeagent.model.launch import AttemptKey
from nodeagent.model.quiet import Quiet
from nodeagent.model.reports import AttemptReport, GpuUse, PortFault, Progress
from nodeagent.model.stuck import StuckAttempt
from nodeagent.state.command import Command, Outcome
from nodeagent.state.views import JobView


@dataclass(frozen=True, slots=True)
class Summary:
    """What every node needs to know of the ledger, whatever the cluster's size."""

    index: int = 0
    voters: tuple[str, ...] = ()
    lease: Lease = field(default_factory=Lease)
    resign: bool = False
    """The head is moving, and its head jobs have stopped."""
    hosts_version: int = 0
    recovering: bool = False
    """Hosts are to report again the results that the ledger has lost."""
    name: str = ""
    """The cluster's."""
    hosts: int = 0
    whole_history: bool = False
    """A finished job that the leader does not know is known to no one."""
    reclaims_idle: bool = False
    """Idle GPUs are taken back, so hosts are to probe them closely."""
    exposing_changes: int = 0
    """0 if no port is exposed. Otherwise it changes when the routes of those ports may have."""


@dataclass(frozen=True, slots=True)
class Beat:
    """From the leader to every node, each second and on each change of the summary."""

    term: int
    summary: Summary = field(metadata=stored_as("bulletin"))
    channel: int
    """Reports must quote it. It changes when the agent restarts, which voids the old one's."""
    seen: int = 0
    """The serial of the last report that the leader has."""
    admitted: bool = True
    refusal: Reason | None = None
    draining: bool = False
    ticket: int = 0
    """One of the node's own. When the node sent it, none of its attempts had been replaced."""
    doubtful: tuple[AttemptKey, ...] = ()
    """The exceptions to that."""
    suspects: tuple[Suspect, ...] = ()
    sent_at: float = 0.0
    """On the leader's clock, for `Findings` to quote."""


@dataclass(frozen=True, slots=True)
class Condition:
    """What a host says of itself that is too fleeting for the ledger."""

    surveyed: bool = True
    """It has looked everywhere, so an attempt that it does not list is not there."""
    stopping: bool = False
    head_rank: tuple[int, ...] = ()
    """Among hosts in service, the greatest is preferred as head."""
    use: tuple[GpuUse, ...] = ()
    notices: tuple[Reason, ...] = ()
    progress: tuple[Progress, ...] = ()
    disk_fault: Reason | None = None
    """Why its disk can take no more work."""
    ledger_fault: Reason | None = None
    """Why it cannot write a ledger."""
    lacks_history: bool = False
    """It has yet to copy the finished jobs from the voters."""
    has_head_address: bool = False
    """It would add one as head."""
    stuck: tuple[StuckAttempt, ...] = ()
    quiet: tuple[Quiet, ...] | None = None
    """Its other tasks are at work. None if it cannot tell."""
    gpu_readings: tuple[GpuReading, ...] = ()
    port_faults: tuple[PortFault, ...] = ()


@dataclass(frozen=True, slots=True)
class Report:
    term: int
    channel: int
    session: int
    serial: int
    facts: Facts
    condition: Condition
    attempts: tuple[AttemptReport, ...] = ()
    deferred: tuple[AttemptKey, ...] = ()
    """Ended attempts that did not fit in this report."""
    recalled: bool = False
    """The host has looked up the results that the recovered ledger lacks."""
    ticket: int = 0


@dataclass(frozen=True, slots=True)
class Pulse:
    """Answers a beat when the leader already has the latest report."""

    term: int
    ticket: int = 0


@dataclass(frozen=True, slots=True)
class Offer:
    term: int
    id: int
    gpus: tuple[str, ...] = ()
    port: int | None = None


@dataclass(frozen=True, slots=True)
class Claim:
    term: int
    id: int
    accepted: bool = True


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    level: int
    command: bytes
    """Left encoded, so that a leader that is too old can refuse it by its level."""


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    outcome: Outcome
    job: JobView | None = None


@dataclass(frozen=True, slots=True)
class Greeting:
    """Says nothing but its envelope's generation. It also answers any message of an earlier one."""


Requestable = Command | Move
ToLeader = Report | Pulse | Claim | Findings | Request | Renew
Message = RaftMessage | ToLeader | Beat | Offer | Orders | Answer | Renewed | Greeting


@dataclass(frozen=True, slots=True)
class Envelope:
    message: Message
    generation: int = FIRST_GENERATION


COMMAND: Codec[Requestable] = Codec(Requestable)
ENVELOPE: Codec[Envelope] = Codec(Envelope)
