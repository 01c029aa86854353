"""What a seed decides before the run begins.

Each seed takes only some kinds of fault, since a run that has them all gets little else done.
"""

from dataclasses import dataclass, field, replace

from tests.sim.crowd import STREAMS
from tests.sim.faults import KINDS, LONG_KINDS, MOMENTS
from tests.sim.network import Weather

LONG_SHARE = 0.2
SHARING_SHARE = 0.5
CROWDED_SHARE = 0.4
"""Of the brief seeds with sharing, on at most four hosts."""
# Bounds that a short run would never reach at their real values.
_SMALL_BOUNDS = {
    "nodeagent.cluster.node.SNAPSHOT_AFTER_ENTRIES": (8, 30),
    "nodeagent.cluster.node.MAX_APPLIED_IN_A_STEP": (2,),
    "nodeagent.cluster.follower.MAX_ENDINGS_IN_A_REPORT": (1,),
    "nodeagent.cluster.dispatch.MAX_STARTS_IN_ORDERS": (1,),
    "nodeagent.cluster.roles.REPLACE_VOTER_AFTER": (3.0, 6.0),
    "nodeagent.ledger.log.TRAILING_ENTRIES": (0, 4),
    "nodeagent.ledger.replication.MAX_BATCH_ENTRIES": (1, 3),
    "nodeagent.cluster.node.MAX_BYTES_DECODED_IN_A_STEP": (2000,),
}
SMALL_LINKS = {
    "tests.sim.network.MAX_MESSAGE_BYTES": 8192,
    "nodeagent.ledger.replication.SNAPSHOT_PIECE_BYTES": 700,
    "nodeagent.ledger.replication.MAX_BATCH_BYTES": 2000,
}


@dataclass(frozen=True)
class Scenario:
    gpus: tuple[int, ...]
    head_priorities: tuple[int, ...]
    joins_at: tuple[float, ...]
    lease_seconds: float = 3.0
    seconds: float = 0.0
    """How long the faults go on."""
    faults: tuple[str, ...] = ()
    moments: tuple[str, ...] = ()
    faults_per_second: float = 0.0
    long_faults: bool = False
    """Few faults, which last for long enough that a job with retries is paused and replaced."""
    longest_fault: float = 0.0
    weather: Weather = field(default_factory=Weather)
    requests_per_second: float = 0.0
    operator: bool = False
    """Whether anyone drains hosts and moves the head."""
    sharing: bool = False
    """Whether jobs have time limits and conditions, may be preemptible, and are held."""
    streams: tuple[str, ...] = ()
    """The kinds of job with which a crowd keeps the cluster full."""
    slow_starts: float = 0.0
    """The share of attempts that take longer to start than backfill allows for."""
    encoded: bool = False
    """Whether messages and writes pass through the real codecs."""
    batching: float = 0.0
    """The share of events after which the agent waits for more before it steps."""
    bounds: dict[str, float] = field(default_factory=dict)

    @property
    def size(self):
        return len(self.gpus)

    @classmethod
    def quiet(cls, *head_priorities):
        size = len(head_priorities)
        return cls((2,) * size, head_priorities, (0.0,) * size)

    @classmethod
    def draw(cls, rng, size=None):
        scenario = cls._draw_brief(rng, size)
        if scenario.size >= 3 and rng.random() < LONG_SHARE:
            scenario = scenario._with_long_faults(rng)
        return scenario._with_sharing(rng) if rng.random() < SHARING_SHARE else scenario

    def _with_sharing(self, rng):
        scenario = replace(self, sharing=True, slow_starts=rng.choice((0, 0.05, 0.3)))
        if self.long_faults or self.size > 4 or rng.random() >= CROWDED_SHARE:
            return scenario
        return replace(
            scenario,
            gpus=tuple(rng.choice((2, 4) if self.size > 1 else (4,)) for _ in self.gpus),
            joins_at=tuple(min(at, 1.0) for at in self.joins_at),
            seconds=10.0,
            faults_per_second=min(self.faults_per_second, 0.7),
            requests_per_second=0.7,
            streams=("small", *rng.sample(STREAMS, 3)),
        )

    def _with_long_faults(self, rng):
        return replace(
            self,
            long_faults=True,
            longest_fault=rng.choice((12.0, 25.0, 40.0, 40.0)),
            seconds=45.0,
            faults=tuple(rng.sample(LONG_KINDS, rng.randint(2, 5))),
            moments=(),
            faults_per_second=rng.choice((0.06, 0.12)),
            requests_per_second=0.6,
            joins_at=tuple(min(at, 1.0) for at in self.joins_at),
        )

    @classmethod
    def _draw_brief(cls, rng, size):
        size = size or rng.choice((1, 2, 3, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 8))
        seconds = rng.choice((12.0, 18.0, 26.0))
        priorities = [rng.choice((0, 1, 1, 2)) for _ in range(size)]
        priorities[rng.randrange(size)] = 1
        late = rng.choice((0.0, 0.0, 0.4))
        joins = [rng.uniform(0, seconds if rng.random() < late else 0.3) for _ in range(size - 1)]
        return cls(
            gpus=tuple(rng.choice((0, 1, 2, 2, 4)) for _ in range(size)),
            head_priorities=tuple(priorities),
            joins_at=(0.0, *joins),
            lease_seconds=rng.choice((1.5, 3.0)),
            seconds=seconds,
            faults=(*rng.sample(KINDS, rng.randint(2, 9)), *["depose"] * rng.choice((0, 0, 4))),
            moments=tuple(rng.sample(list(MOMENTS), rng.randint(0, 6))),
            faults_per_second=rng.choice((0.3, 0.7, 1.5, 2.5)),
            weather=Weather(
                loss=rng.choice((0, 0, 0.01, 0.05)),
                doubling=rng.choice((0, 0.03, 0.25)),
                latency=rng.choice((0.001, 0.005, 0.02)),
                straggling=rng.choice((0, 0.01, 0.1)),
            ),
            requests_per_second=rng.choice((0.7, 1.5, 2.5)),
            operator=rng.random() < 0.4,
            encoded=rng.random() < 0.15,
            batching=rng.choice((0.1, 0.9)),
            bounds={
                name: rng.choice(values)
                for name, values in _SMALL_BOUNDS.items()
                if rng.random() < 0.55
            }
            | (SMALL_LINKS if rng.random() < 0.5 else {}),
        )
