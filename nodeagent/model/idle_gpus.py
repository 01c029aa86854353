"""What is known of GPUs that a task holds and does not use."""

from dataclasses import dataclass, field

from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.stalls import Stall

GPUS_IDLE = "gpus_idle"
"""The reason of a task whose GPUs stand idle, and of a stop for that, which ends it for good."""


@dataclass(frozen=True, slots=True)
class GpuReading:
    """What a host's latest probe says of one running attempt's GPUs."""

    key: AttemptKey
    since: float
    """From when `read` and `idle` have been so, on the host's wall clock."""
    read: int = 0
    """How many the driver has told the use of."""
    idle: int = 0
    unused_for: dict[str, int] = field(default_factory=dict)
    """For each GPU that has any: seconds of readings in a row with no trace of use."""
    idle_for: dict[str, int] = field(default_factory=dict)
    """The same for readings that were idle, whatever its memory and processes did."""


@dataclass(frozen=True, slots=True)
class IdleNotice:
    """An owner's warning."""

    reason: Reason
    since: float
    """The last trace of use, by the wall clock, and for display only."""
    rule: float | None = None
    """The policy's `reclaim_idle_after`, if it warns of that."""
    due: float | None = None
    """Then at which `unused_for` the GPUs are taken back."""

    def beside(self, stall: Stall | None) -> Reason:
        also = f"; it has also stalled: {stall.reason.message}" if stall else ""
        return Reason(self.reason.code, self.reason.message + also)
