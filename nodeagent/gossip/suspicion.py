"""How long a suspect has to clear itself (Lifeguard's dynamic suspicion).

- The wait starts long, and shrinks as other nodes report that their own probes failed.
- Part of the way through, this node pings the suspect directly, in case the refutation was lost.
- Another node's verdict shortens the wait but never skips that ping. A node that was cut off
  comes back believing that all the others are dead, and must not be believed.
"""

import math
from dataclasses import dataclass, field

PROBE_SECONDS = 0.5
CONFIRMATIONS = 2
UNCONFIRMED_FACTOR = 6

_LAST_PING_SHARE = 0.4
_VERDICT_SHARE = 0.75


def shortest_wait_seconds(cluster_size: int) -> float:
    return max(1.6, 1.2 * math.log10(cluster_size))


@dataclass(slots=True)
class Suspicion:
    started_at: float
    cluster_size: int
    accusers: set[str] = field(default_factory=set)
    declared_failed: bool = False
    """Another node has declared it failed."""
    pinged: bool = False

    def confirm(self, accuser: str) -> bool:
        """Whether this accuser is new and still counts, and so is worth passing on."""
        if not accuser or accuser in self.accusers or len(self.accusers) > CONFIRMATIONS:
            return False
        self.accusers.add(accuser)
        return True

    def restart(self, now: float) -> None:
        self.started_at, self.pinged = now, False

    @property
    def deadline(self) -> float:
        """The time of the last ping, and after it the time of the verdict."""
        shortest = shortest_wait_seconds(self.cluster_size)
        if not self.pinged:
            return self.started_at + shortest * _LAST_PING_SHARE
        if self.declared_failed:
            return self.started_at + shortest * _VERDICT_SHARE
        expected = min(CONFIRMATIONS, self.cluster_size - 2)
        if expected < 1:
            return self.started_at + shortest
        progress = min(1.0, math.log(max(1, len(self.accusers))) / math.log(expected + 1))
        return self.started_at + shortest * (1 + (UNCONFIRMED_FACTOR - 1) * (1 - progress))
