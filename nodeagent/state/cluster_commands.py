"""The commands that concern the cluster as a whole."""

from dataclasses import dataclass, replace

from nodeagent.election.lease import Grant, Move, Tenure
from nodeagent.errors import Reason, Refusal
from nodeagent.model.permissions import LEADER_ONLY, admins
from nodeagent.model.policy import POLICY_KEYS
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.faults import tell_standing_faults
from nodeagent.values import format_duration
from nodeagent.wording import listed

LeaseCommand = Grant | Tenure | Move
"""`election` declares these, since the lease's rules know nothing of the rest of the state."""


@dataclass(frozen=True, slots=True)
class Found(Command):
    """The first entry of a new cluster."""

    PERMISSION = LEADER_ONLY
    name: str
    lease_seconds: float

    def apply(self, state: ClusterState, at: float) -> None:
        state.name, state.head_since = self.name, at
        state.lease = replace(state.lease, seconds=self.lease_seconds)
        state.event_log.note("founded", f"The cluster {self.name} was founded")


@dataclass(frozen=True, slots=True)
class VotersChanged(Command):
    """Goes with an entry that changes the voters, for the event log."""

    STORED_AS = "Seated"
    PERMISSION = LEADER_ONLY
    voters: tuple[str, ...]

    def apply(self, state: ClusterState, at: float) -> None:
        names = sorted(state.hosts[node].name for node in self.voters if node in state.hosts)
        names += ["a host that is gone"] * (len(self.voters) - len(names))
        state.event_log.note("voters", f"The vote is now with {listed(names, 6)}")


@dataclass(frozen=True, slots=True)
class Rotated(Command):
    """For the event log. No key is ever in the ledger."""

    PERMISSION = admins("rotate the key")
    missed: tuple[str, ...] = ()

    def apply(self, state: ClusterState, at: float) -> None:
        rest = f", which locks out {listed(self.missed)}" if self.missed else ""
        state.event_log.note("key_rotated", f"The key was rotated{rest}")


@dataclass(frozen=True, slots=True)
class SetGpuCap(Command):
    PERMISSION = admins("set a GPU cap")
    owner: str
    gpus: int | None

    def apply(self, state: ClusterState, at: float) -> None:
        state.gpu_caps.pop(self.owner, None)
        if self.gpus is not None:
            state.gpu_caps[self.owner] = self.gpus
        state.changed_hosts.update(state.hosts)


@dataclass(frozen=True, slots=True)
class SetPolicy(Command):
    """Sets the keys that it names, and leaves the others, which another admin may just have set."""

    PERMISSION = admins("set the cluster's policy")
    LEVEL = 2
    changes: dict[str, float | None]
    by: str = "root"

    def __post_init__(self) -> None:
        if not self.changes.keys() <= {*POLICY_KEYS}:
            raise ValueError("the policy has no such key")

    def apply(self, state: ClusterState, at: float) -> Outcome:
        before, after = state.policy, replace(state.policy, **self.changes)
        default, longest = after.default_timeout, after.max_timeout
        if default and longest and default > longest:
            raise Refusal(
                "bad_request",
                f"default_timeout ({format_duration(default)}) cannot be longer than max_timeout "
                f"({format_duration(longest)}); change the other one first.",
            )
        state.policy = after
        for key in POLICY_KEYS:
            if (seconds := getattr(after, key)) != getattr(before, key):
                value = "off" if seconds is None else format_duration(seconds)
                state.event_log.note("policy_changed", f"{self.by} set {key} to {value}")
        return Outcome("unchanged" if after == before else "done")


@dataclass(frozen=True, slots=True)
class RaiseLevel(Command):
    """Every agent that holds the ledger has this level, and no other gets it from now on."""

    PERMISSION = LEADER_ONLY
    LEVEL = 2
    to: int

    def apply(self, state: ClusterState, at: float) -> None:
        before, state.level = state.level, max(state.level, self.to)
        if before < 2 <= state.level:
            tell_standing_faults(state)
            state.begin_accounts(at)
        state.changed_hosts.update(state.hosts)


def change_lease(state: ClusterState, command: LeaseCommand, asked: bool, at: float) -> Outcome:
    """A move that a person `asked` for is refused if its heir cannot be head."""
    state.event_log.now = at
    if isinstance(command, Move) and asked and (refusal := _why_not_heir(state, command.heir)):
        return Outcome(refusal=refusal)
    before, state.lease = state.lease, state.lease.after(command)
    if (before.epoch, before.node) != (state.lease.epoch, state.lease.node):
        state.head_since = at
        resigned = isinstance(command, Tenure)
        state.event_log.lease_changed(before, state.lease, resigned, state.hosts)
    return Outcome("unchanged" if before == state.lease else "done")


def _why_not_heir(state: ClusterState, node: str | None) -> Reason | None:
    heir = state.hosts.get(node or "")
    if heir is None or heir.left:
        return Reason("no_such_node", "That node is no longer in the cluster.")
    if not heir.facts.head_priority:
        return Reason("not_eligible", f"{heir.name} has head_priority 0, so it is never head.")
    if not heir.in_service:
        condition = "not answering" if heir.silent else "draining"
        return Reason("not_eligible", f"{heir.name} is {condition}, so it cannot be head now.")
    return None
