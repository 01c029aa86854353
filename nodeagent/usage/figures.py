"""What the accounts say of a stretch of time. It is handed the state and the time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import truediv

from nodeagent.state.accounts import Accounts, milliseconds
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.gpu_time import CELLS, SECOND, Amounts, Stretch

MOST_STEPS = 200


@dataclass(frozen=True, slots=True)
class OwnerUsage:
    """In GPU-seconds."""

    owner: str
    held: float = 0.0
    idle: float | None = None
    """None if no driver has told."""
    lost: float = 0.0

    @classmethod
    def of(cls, owner: str, amounts: Amounts) -> "OwnerUsage":
        idle = amounts.idle / SECOND if amounts.read else None
        return cls(owner, amounts.held / SECOND, idle, amounts.lost / SECOND)


@dataclass(frozen=True, slots=True)
class UsageSeries:
    start: float
    step: float
    owners: dict[str, tuple[float, ...]]
    """The mean number of GPUs held in each step. The last step ends with the present."""
    gpus: int


@dataclass(frozen=True, slots=True)
class OwnerMetrics:
    ever: OwnerUsage
    gpus: int = 0
    waiting_jobs: int = 0


def totals(
    accounts: Accounts, unrecorded: Mapping[str, Sequence[Stretch]], since: float, now: float
) -> tuple[OwnerUsage, ...]:
    """The heaviest first. `unrecorded` has the readings that the leader has yet to write down."""
    end, found = accounts.clock(now), []
    ahead = end - milliseconds(now)
    for owner, time in accounts.as_of(end):
        time.add(unrecorded.get(owner, ()))
        if (amounts := time.between(milliseconds(since) + ahead, end)).held:
            found.append(OwnerUsage.of(owner, amounts))
    return tuple(sorted(found, key=lambda each: (-each.held, each.owner)))


def series(state: ClusterState, since: float, now: float) -> UsageSeries:
    """Its steps are cells of the accounts, so that none cuts through a bucket."""
    end = state.accounts.clock(now)
    ahead = end - milliseconds(now)
    start = min(max(milliseconds(since), 0) + ahead, end - 1)
    step = next((cell for cell in CELLS if end - start <= MOST_STEPS * cell), CELLS[-1])
    start = max(start, end - MOST_STEPS * step)
    edges, owners = [*range(start - start % step, end, step), end], {}
    lengths = [after - before for before, after in pairwise(edges)]
    for owner, time in state.accounts.as_of(end):
        if any(held := time.held_in_steps(edges)):
            owners[owner] = tuple(map(truediv, held, lengths))
    gpus = sum(len(host.facts.resources.gpus) for host in state.members())
    return UsageSeries((edges[0] - ahead) / SECOND, step / SECOND, owners, gpus)


def metrics(state: ClusterState) -> tuple[OwnerMetrics, ...]:
    """They follow from the ledger alone, and so never fall from one leader to the next."""
    times, now, waiting = state.accounts.owners, state.accounts.at, state.usage.jobs_by_owner()
    live = (each for node in state.hosts for each in state.live_on(node).values())
    placed = {each.key.job for each in live if not each.abandoned}
    waiting.subtract(state.jobs[job].owner.name for job in placed if job in state.unfinished)
    return tuple(
        OwnerMetrics(
            OwnerUsage.of(owner, times[owner].ever(now) if owner in times else Amounts()),
            state.gpus_held[owner] + state.gpus_borrowed[owner],
            waiting[owner],
        )
        for owner in sorted({*times, *waiting})
    )
