"""The jobs that five owners submit in 15 minutes, drawn from a seed.

Single jobs, sweeps and gangs each ask for a third of the GPU time, and arrive at random.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

SEED = 1
SECONDS = 900.0
HOSTS, GPUS_OF_HOST = 4, 8
GPUS = HOSTS * GPUS_OF_HOST
OWNERS = {"alice": 5, "bob": 4, "carol": 3, "dave": 2, "erin": 1}
"""With how often each submits."""
LEAST_LOAD, MOST_LOAD = 0.9, 1.0
SHORTEST, LONGEST = 20, 180
# Of each owner. Together they alone would fill the cluster for longer than the trace lasts.
PREEMPTIBLE_TASKS = 100


@dataclass(frozen=True)
class Submission:
    name: str
    at: float
    owner: str
    hosts: int
    gpus: int
    """On each host."""
    seconds: tuple[int, ...]
    """The run time of each task. A gang counts as one task."""
    limit_minutes: int
    preemptible: bool = False

    @property
    def kind(self) -> str:
        return "gang" if self.hosts > 1 else "sweep" if len(self.seconds) > 1 else "single"

    @property
    def gpu_seconds(self) -> int:
        return self.hosts * self.gpus * sum(self.seconds)


class _Shape(NamedTuple):
    hosts: int
    gpus: int
    seconds: tuple[int, ...]


def draw(seed: int = SEED) -> list[Submission]:
    """In order of arrival."""
    chance = random.Random(seed)
    shapes = [shape for kind in (_single, _sweep, _gang) for shape in _a_third(kind, chance)]
    chance.shuffle(shapes)
    arrivals = sorted(round(chance.uniform(0, SECONDS), 1) for _ in shapes)
    owners = chance.choices(list(OWNERS), list(OWNERS.values()), k=len(shapes))
    return [
        Submission(f"job{number}", at, owner, *shape, _limit(shape.seconds, chance))
        for number, (at, owner, shape) in enumerate(zip(arrivals, owners, shapes, strict=True))
    ]


def with_preemptible(trace: list[Submission], seed: int = SEED) -> list[Submission]:
    """Each owner also has a preemptible sweep of one-GPU tasks, from the start."""
    chance = random.Random(f"preemptible {seed}")

    def sweep(owner: str) -> Submission:
        seconds = tuple(_run_time(chance) for _ in range(PREEMPTIBLE_TASKS))
        return Submission(f"spare-{owner}", 0, owner, 1, 1, seconds, _limit(seconds, chance), True)

    return [*map(sweep, OWNERS), *trace]


def load(trace: list[Submission]) -> float:
    return sum(job.gpu_seconds for job in trace) / (GPUS * SECONDS)


def _a_third(kind: Callable[[random.Random], _Shape], chance: random.Random) -> list[_Shape]:
    shapes, asked, third = [], 0, GPUS * SECONDS / 3
    while asked < LEAST_LOAD * third:
        shape = kind(chance)
        if (more := shape.hosts * shape.gpus * sum(shape.seconds)) <= MOST_LOAD * third - asked:
            shapes.append(shape)
            asked += more
    return shapes


def _single(chance: random.Random) -> _Shape:
    return _Shape(1, chance.choice((1, 1, 1, 1, 2, 2, 4, 8)), (_run_time(chance),))


def _sweep(chance: random.Random) -> _Shape:
    usual = _run_time(chance)
    seconds = (round(usual * chance.uniform(0.8, 1.2)) for _ in range(chance.randint(4, 16)))
    within = tuple(min(max(each, SHORTEST), LONGEST) for each in seconds)
    return _Shape(1, chance.choice((1, 1, 1, 2)), within)


def _gang(chance: random.Random) -> _Shape:
    hosts, gpus = chance.choice((2, 2, 2, 2, 3, 4)), chance.choice((4, 8))
    return _Shape(hosts, gpus, (_run_time(chance),))


def _run_time(chance: random.Random) -> int:
    return round(SHORTEST * math.pow(LONGEST / SHORTEST, chance.random()))


def _limit(seconds: tuple[int, ...], chance: random.Random) -> int:
    return math.ceil(max(seconds) * chance.uniform(1.2, 3) / 60)
