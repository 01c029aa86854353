"""What the ledger's entries build up: the cluster's name, lease, hosts, jobs and pools."""

from dataclasses import dataclass, field, replace

from nodeagent.codec import Codec
from nodeagent.election.lease import Grant, Lease, Move, Tenure
from nodeagent.errors import Reason
from nodeagent.ledger.records import Entry, Snapshot
from nodeagent.pools.apply import PoolState
from nodeagent.pools.commands import PoolCommand
from nodeagent.pools.records import Fleet
from nodeagent.state.apply import apply
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.commands import (
    Command,
    Drain,
    Forget,
    Leave,
    Outcome,
    Register,
    Resume,
    SetSilent,
)
from nodeagent.state.events import EventLog, FrozenEventLog
from nodeagent.wording import listed

# A request is retried for ten seconds after its leader is lost, so this covers 2,000 a second.
REMEMBERED_REQUESTS = 20_000


@dataclass(frozen=True, slots=True)
class Found:
    name: str
    lease_seconds: float


@dataclass(frozen=True, slots=True)
class Seated:
    """Goes with an entry that changes the voters, for the event log."""

    voters: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Rotated:
    """For the event log. No key is ever in the ledger."""

    missed: tuple[str, ...] = ()


AnyCommand = Command | Found | Seated | Rotated | Grant | Tenure | Move | PoolCommand


@dataclass(frozen=True, slots=True)
class Record:
    """The content of an entry."""

    command: AnyCommand
    at: float
    """The leader's wall clock. People read it; no timeout or promise rests on it."""
    request: str | None = None


@dataclass(frozen=True, slots=True)
class SnapshotState:
    """The content of a snapshot."""

    name: str = ""
    lease: Lease = field(default_factory=Lease)
    head_since: float = 0.0
    state: FrozenState = field(default_factory=FrozenState)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    annals: FrozenEventLog = field(default_factory=FrozenEventLog)
    changed_at: float = 0.0
    fleet: Fleet = field(default_factory=Fleet)


RECORD: Codec[Record] = Codec(Record)
IMAGE: Codec[SnapshotState] = Codec(SnapshotState, large=True)


class Replica:
    def __init__(self, snapshot: Snapshot) -> None:
        image = IMAGE.decode(snapshot.state) if snapshot.state else SnapshotState()
        self.applied = snapshot.index
        self.name, self.lease, self.head_since = image.name, image.lease, image.head_since
        self.state = ClusterState(image.state)
        self.outcomes = dict(image.outcomes)
        self.event_log = EventLog(image.annals, image.changed_at)
        self.state.on_task_change = self.event_log.task_changed
        self._books = PoolState(image.fleet, self.state, self.event_log.note)

    @property
    def fleet(self) -> Fleet:
        return self._books.fleet

    def image(self) -> SnapshotState:
        return SnapshotState(
            self.name, self.lease, self.head_since, self.state.freeze(), dict(self.outcomes),
            self.event_log.freeze(), self.event_log.now, self.fleet,
        )  # fmt: skip

    def apply(self, entry: Entry) -> Record | None:
        assert entry.index == self.applied + 1
        self.applied = entry.index
        if not entry.command:
            return None
        record = RECORD.decode(entry.command)
        if record.request is None:
            self._execute(record)
        elif not self._is_duplicate(record.request):
            self.outcomes[record.request] = self._execute(record)
            if len(self.outcomes) > REMEMBERED_REQUESTS:
                del self.outcomes[next(iter(self.outcomes))]
        return record

    def _is_duplicate(self, request: str) -> bool:
        return request in self.outcomes

    def _execute(self, record: Record) -> Outcome:
        command, self.event_log.now = record.command, record.at
        if isinstance(command, Found):
            self.name, self.head_since = command.name, record.at
            self.lease = replace(self.lease, seconds=command.lease_seconds)
            self.event_log.note("founded", f"The cluster {command.name} was founded")
            return Outcome()
        if isinstance(command, Seated):
            hosts = self.state.hosts
            names = sorted(hosts[node].name for node in command.voters if node in hosts)
            names += ["a host that is gone"] * (len(command.voters) - len(names))
            self.event_log.note("voters", f"The vote is now with {listed(names, 6)}")
            return Outcome()
        if isinstance(command, Rotated):
            rest = f", which locks out {listed(command.missed)}" if command.missed else ""
            self.event_log.note("key_rotated", f"The key was rotated{rest}")
            return Outcome()
        if isinstance(command, PoolCommand):
            return self._books.apply(command, self.lease.node, record.at)
        if isinstance(command, Register):
            outcome = self._change_host(command.facts.id, command, record.at)
            if host := self.state.hosts.get(command.facts.id):
                self._books.registered(host, record.at)
            return outcome
        if isinstance(command, SetSilent | Drain | Resume | Forget | Leave):
            return self._change_host(command.node, command, record.at)
        if not isinstance(command, Grant | Tenure | Move):
            return apply(self.state, command, record.at)
        if isinstance(command, Move) and record.request and (refusal := self._no_heir(command)):
            return Outcome(refusal=refusal)
        before, self.lease = self.lease, self.lease.after(command)
        if (before.epoch, before.node) != (self.lease.epoch, self.lease.node):
            self.head_since = record.at
            resigned = isinstance(command, Tenure)
            self.event_log.lease_changed(before, self.lease, resigned, self.state.hosts)
        return Outcome("unchanged" if before == self.lease else "done")

    def _change_host(self, node: str, command: Command, at: float) -> Outcome:
        before, outcome = self.state.hosts.get(node), apply(self.state, command, at)
        replaces = isinstance(command, Register) and command.replaces is not None
        if not (isinstance(command, SetSilent) and before and self.fleet.is_retiring(before.name)):
            self.event_log.host_changed(before, self.state.hosts.get(node), replaces)
        return outcome

    def _no_heir(self, move: Move) -> Reason | None:
        heir = self.state.hosts.get(move.heir or "")
        if heir is None or heir.left:
            return Reason("no_such_node", "That node is no longer in the cluster.")
        if not heir.facts.head_priority:
            return Reason("not_eligible", f"{heir.name} has head_priority 0, so it is never head.")
        if heir.silent or heir.draining:
            condition = "not answering" if heir.silent else "draining"
            return Reason("not_eligible", f"{heir.name} is {condition}, so it cannot be head now.")
        return None
