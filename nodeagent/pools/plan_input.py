"""All that a plan is made from: the hosts, and the work that waits for one."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from nodeagent.ledger.voters import MOST_VOTERS
from nodeagent.model.hosts import Host
from nodeagent.pools.hosts import host_fault
from nodeagent.pools.records import LaunchSetback, Machine, PoolSpec, Power, RayOffer
from nodeagent.state.fit import Need, Room

ALL_WORKERS = ""
"""Stands for a cloud's worker pools together, which have a maximum of their own."""


class HostPhase(enum.StrEnum):
    READY = "ready"
    STARTING = "starting"
    STOPPING = "stopping"
    OFF = "off"
    LOST = "lost"
    FAULTY = "faulty"
    HELD = "held"
    """An operator has drained it, or it has left. The pool leaves it alone."""


def phase_of(machine: Machine | None, host: Host | None) -> HostPhase:
    power = machine.power if machine else Power.ON
    if power in (Power.DRAINING, Power.STOPPING):
        return HostPhase.STOPPING
    if host is not None and (host.left or host.draining):
        return HostPhase.HELD
    if power is Power.STARTING:
        return HostPhase.STARTING
    if host is None or host.silent:
        return HostPhase.OFF if power is Power.OFF else HostPhase.LOST
    return HostPhase.FAULTY if host_fault(host) else HostPhase.READY


@dataclass(frozen=True, slots=True)
class PlanWorker:
    """A Ray worker that runs on a host, or could."""

    free: RayOffer
    total: RayOffer
    rank: int = 0
    """Work is tried on every worker of a lower rank first."""
    need: Need | None = None
    """The room that it has yet to take."""
    owner: str = ""
    gpus: int = 0
    """Those that have yet to count against its owner's cap."""


@dataclass(frozen=True, slots=True)
class PlanHost:
    """A host, or a pool's name for one. Times are seconds as this leader has counted them."""

    name: str
    host: Host | None
    room: Room
    """What is free on it, or will be once it is up."""
    pool: PoolSpec | None = None
    machine: Machine | None = None
    age: float = 0.0
    """In this turn."""
    steady_for: float = 0.0
    """Since it came up, or fell silent."""
    idle_for: float = 0.0
    idle_timeout: float = 0.0
    tasks: int = 0
    work: str | None = None
    """What it does that a stop would harm, such as "runs 2 tasks"."""
    keep_reason: str | None = None
    """Why it stays on even with no work, such as "is the head"."""
    has_folder_of: str | None = None
    """A job whose next attempt would have to start afresh if this host were off."""
    has_results: bool = False
    """It may have some that must be moved before it is stopped."""
    voter: bool = False
    workers: dict[str, PlanWorker] = field(default_factory=dict)
    """By `RayWant.cluster`."""
    has_raylet: bool = False
    ray_seen: RayOffer | None = None
    """For its machine's record."""
    setback: LaunchSetback | None = None
    """Its pool's."""
    setback_age: float = 0.0
    phase: HostPhase = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "phase", phase_of(self.machine, self.host))

    @property
    def up(self) -> bool:
        return self.host is not None and not (self.host.silent or self.host.left)

    @property
    def in_service(self) -> bool:
        return self.phase in (HostPhase.READY, HostPhase.FAULTY)

    @property
    def retired(self) -> bool:
        """Its name is gone from the cloud's file."""
        machine, pool = self.machine, self.pool
        return bool(machine and pool and machine.outdated and self.name not in pool.hosts)

    @property
    def limits(self) -> tuple[str, ...]:
        """The keys of `PlanInput.maximums` that it counts against."""
        if (pool := self.pool) is None:
            return ()
        return (pool.name, ALL_WORKERS) if pool.in_cloud and not pool.leads else (pool.name,)

    @property
    def counted(self) -> bool:
        """Against its pool's maximum."""
        return self.in_service or self.phase is HostPhase.STARTING


@dataclass(frozen=True, slots=True)
class JobWant:
    need: Need
    count: int
    owner: str = ""
    priority: int = 0
    reserved: frozenset[str] = frozenset()
    """The hosts on which the scheduler keeps room for it."""


@dataclass(frozen=True, slots=True)
class LabelRule:
    key: str
    values: tuple[str, ...]
    wanted: bool = True

    def allows(self, labels: dict[str, str]) -> bool:
        matches = labels.get(self.key) in self.values
        return matches if self.wanted else not matches


@dataclass(frozen=True, slots=True)
class Bundle:
    resources: dict[str, float]
    rules: tuple[LabelRule, ...] = ()


@dataclass(frozen=True, slots=True)
class RayWant:
    """Actors or tasks alike, or a placement group, whose bundles get room together."""

    bundles: tuple[Bundle, ...]
    count: int = 1
    apart: bool = False
    of_total: bool = False
    """From `request_resources`: the cluster must be this large, however much of it is in use."""
    cluster: str = ""
    """Its name, where there are several."""


@dataclass(frozen=True, slots=True)
class Quota:
    """At least so many of these hosts are to be on."""

    hosts: frozenset[str]
    least: int
    cause: str
    cluster: str | None = None
    """Each must have room for this Ray cluster's worker."""


@dataclass(frozen=True, slots=True)
class PlanInput:
    nodes: tuple[PlanHost, ...]
    jobs: tuple[JobWant, ...] = ()
    ray: tuple[RayWant, ...] = ()
    quotas: tuple[Quota, ...] = ()
    """Beside each pool's own minimum."""
    gpu_allowance: dict[str, int] = field(default_factory=dict)
    """What is left of each capped owner's GPUs."""
    ray_unknown: str | None = None
    """Why Ray's load is missing."""
    max_workers: int = 0
    launching: bool = True
    """Whether the cloud's hosts may be started."""
    most_voters: int = MOST_VOTERS

    def maximums(self) -> Counter[str]:
        of_pools = {name: spec.most for name, spec in self.pools.items()}
        return Counter(of_pools | {ALL_WORKERS: self.max_workers})

    @property
    def pools(self) -> dict[str, PoolSpec]:
        return {node.pool.name: node.pool for node in self.nodes if node.pool}
