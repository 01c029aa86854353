"""What Ray says it has and waits for."""

from collections import deque
from dataclasses import dataclass, field, replace

from nodeagent.codec import Codec
from nodeagent.pools.plan_input import RayWant

SAMPLES_KEPT = 5
"""One is taken each second."""


@dataclass(frozen=True, slots=True)
class Raylet:
    id: str
    ip: str
    total: dict[str, float] = field(default_factory=dict)
    free: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    idle_for: float | None = None
    """None while it has a task, an actor, a placement group or an object."""


@dataclass(frozen=True, slots=True)
class Load:
    workers: tuple[Raylet, ...] = ()
    wants: tuple[RayWant, ...] = ()
    unknown: str | None = None
    """Why it could not be read."""
    at: float = 0.0
    """On the boot clock of the head's host."""


LOAD_FILE: Codec[Load] = Codec(Load)


class LoadSmoother:
    """Ray still lists work as waiting for a moment after that has taken its resources.

    Counted twice, it would start a host too many. So what was free in the last few samples is free.
    """

    def __init__(self) -> None:
        self._samples: deque[dict[str, Raylet]] = deque(maxlen=SAMPLES_KEPT)

    def smoothed(self, load: Load) -> Load:
        def freest(now: Raylet) -> Raylet:
            new = len(self._samples) < SAMPLES_KEPT or now.id not in self._samples[0]
            earlier = [each[now.id].free for each in self._samples if now.id in each]
            frees = [now.total] if new else [now.free, *earlier]
            return replace(now, free={n: max(f.get(n, 0.0) for f in frees) for n in now.total})

        steady = replace(load, workers=tuple(map(freest, load.workers)))
        self._samples.append({raylet.id: raylet for raylet in load.workers})
        return steady
