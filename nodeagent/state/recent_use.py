"""What an owner has used of late, for fair share. Only the order of the queue rests on it."""

import math
from dataclasses import dataclass

HALF_LIFE = 2 * 24 * 3600.0
"""So that less than a tenth is left after a week."""
_MEAN_LIFE = HALF_LIFE / math.log(2)


@dataclass(frozen=True, slots=True)
class RecentUse:
    gpu_seconds: float
    at: float
    gpus: int = 0
    """What the owner has been charged for since `at`."""

    def as_of(self, now: float) -> "RecentUse":
        """A clock that is set back adds nothing."""
        faded = -math.expm1(-max(now - self.at, 0.0) / _MEAN_LIFE)
        level = self.gpu_seconds + (self.gpus * _MEAN_LIFE - self.gpu_seconds) * faded
        # The last digits of `expm1` may differ between hosts.
        return RecentUse(round(level, 3), now, self.gpus)
