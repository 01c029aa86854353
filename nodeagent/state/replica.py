"""One node's copy of the state: built from a snapshot and entries, and frozen into a snapshot."""

from dataclasses import dataclass, field

from nodeagent.codec import Codec, Extensions, stored_as
from nodeagent.election.lease import Lease
from nodeagent.ledger.records import Entry, Snapshot
from nodeagent.state import (  # noqa: F401 - the codec must know them
    batch,
    cancellations,
    gpu_commands,
    host_commands,
    idle_commands,
    job_commands,
    queue_commands,
    rest_commands,
    stall_commands,
    stuck,
)
from nodeagent.state.cluster_commands import LeaseCommand, change_lease
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.command import Command, Outcome, apply
from nodeagent.state.events import EventLog, FrozenEventLog

# A request is retried for ten seconds after its leader is lost, so this covers 2,000 a second.
REMEMBERED_REQUESTS = 20_000

AnyCommand = Command | LeaseCommand


@dataclass(frozen=True, slots=True)
class Record:
    """The content of an entry."""

    command: AnyCommand
    at: float
    """The leader's wall clock."""
    request: str | None = None


@dataclass(frozen=True, slots=True)
class SnapshotState:
    """The content of a snapshot."""

    name: str = ""
    lease: Lease = field(default_factory=Lease)
    head_since: float = 0.0
    state: FrozenState = field(default_factory=FrozenState)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    event_log: FrozenEventLog = field(default_factory=FrozenEventLog, metadata=stored_as("annals"))
    changed_at: float = 0.0
    extensions: Extensions = field(default_factory=dict)


RECORD: Codec[Record] = Codec(Record)
SNAPSHOT: Codec[SnapshotState] = Codec(SnapshotState, large=True)


class Replica:
    def __init__(self, snapshot: Snapshot) -> None:
        frozen = SNAPSHOT.decode(snapshot.state) if snapshot.state else SnapshotState()
        self.applied, self.outcomes = snapshot.index, dict(frozen.outcomes)
        self.state = state = ClusterState(frozen.state)
        state.name, state.lease, state.head_since = frozen.name, frozen.lease, frozen.head_since
        state.event_log = EventLog(frozen.event_log, frozen.changed_at)
        state.extensions = dict(frozen.extensions)

    def freeze(self) -> SnapshotState:
        state = self.state
        return SnapshotState(
            state.name, state.lease, state.head_since, state.freeze(), dict(self.outcomes),
            state.event_log.freeze(), state.event_log.now, dict(state.extensions),
        )  # fmt: skip

    def apply(self, entry: Entry) -> Record | None:
        assert entry.index == self.applied + 1
        self.applied = entry.index
        if not entry.command:
            if entry.roster is None:
                self.state.accounts.note_election()
            return None
        record = RECORD.decode(entry.command)
        if record.request is None:
            self._execute(record)
        elif record.request not in self.outcomes:
            self.outcomes[record.request] = self._execute(record)
            if len(self.outcomes) > REMEMBERED_REQUESTS:
                del self.outcomes[next(iter(self.outcomes))]
        return record

    def _execute(self, record: Record) -> Outcome:
        if isinstance(record.command, Command):
            return apply(self.state, record.command, record.at)
        return change_lease(self.state, record.command, record.request is not None, record.at)
