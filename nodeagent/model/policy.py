"""The rules that an admin has set for everyone's jobs. Each is off until it is set."""

from dataclasses import dataclass, fields

SHORTEST_IDLE_TIME = 10.0
SHORTEST_TIME_LIMIT = 1.0


@dataclass(frozen=True, slots=True)
class Policy:
    """All are seconds."""

    default_timeout: float | None = None
    """The time limit of a job that names none."""
    max_timeout: float | None = None
    """The longest that an ordinary user's job may name."""
    report_idle_after: float | None = None
    """GPUs that are held but idle for this long are reported."""
    reclaim_idle_after: float | None = None
    """GPUs that are held but idle for this long are taken back."""


POLICY_KEYS = tuple(each.name for each in fields(Policy))


def shortest(key: str) -> float:
    return SHORTEST_TIME_LIMIT if key.endswith("timeout") else SHORTEST_IDLE_TIME
