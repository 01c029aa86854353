"""What every ledger command has: its fields, permission, feature level and effect, in one class.

- Every replica applies each command, so `apply` reads no clock and draws no number.
- A command was made from a state that may have moved on since, so `apply` checks its facts again.
  It never chooses a host, so releases whose placement differs still agree.
- A class's name and fields are stored. Defining it is all that it takes to be known to the codec.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from nodeagent.codec import OpenUnion
from nodeagent.errors import Reason, Refusal
from nodeagent.model.permissions import Permission
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.dependencies import follow_entry


@dataclass(frozen=True, slots=True)
class Outcome:
    action: str = "done"
    """For a submission: created, unchanged or updated."""
    job: str | None = None
    refusal: Reason | None = None


class Command(OpenUnion):
    """The type checker refuses a subclass that lacks `PERMISSION` or `apply`."""

    __slots__ = ()
    LEVEL: ClassVar[int] = 1
    """The feature level that added it."""

    @property
    @abstractmethod
    def PERMISSION(self) -> Permission:
        """A subclass sets it as a class variable."""

    @abstractmethod
    def apply(self, state: ClusterState, at: float) -> Outcome | None:
        """None is plain success. It may raise Refusal, as long as it has changed nothing."""

    def level(self) -> int:
        """The feature level that the ledger needs in order to honour all of it."""
        return self.LEVEL


def apply(state: ClusterState, command: Command, at: float) -> Outcome:
    """`at` is the leader's wall clock. People read it; no timeout or promise rests on it."""
    state.event_log.now = at
    try:
        outcome = command.apply(state, at) or Outcome()
    except Refusal as refusal:
        outcome = Outcome(refusal=refusal.reason)
    follow_entry(state, at)
    return outcome
