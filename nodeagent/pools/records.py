"""Pools as the ledger records them."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nodeagent import levels
from nodeagent.cloud.records import CloudSpec, InstanceShape
from nodeagent.errors import Reason
from nodeagent.ledger.voters import MOST_VOTERS, voters_among
from nodeagent.levels import since
from nodeagent.model.hosts import Facts, GpuDrain, HostProvider

MAX_POOLS = 32
MAX_HOSTS = 1000
KEPT_LINES = 10


@dataclass(frozen=True, slots=True)
class Shape:
    """What a pool's host is taken to have, until it has been seen."""

    cpus: float | None = None
    memory: int | None = None
    gpus: int = 0
    gpu_model: str | None = None
    gpu_memory: int | None = None
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PoolSpec:
    name: str
    hosts: tuple[str, ...]
    start: tuple[str, ...] = field(repr=False)
    stop: tuple[str, ...] = field(repr=False)
    least: int
    most: int
    shape: Shape = field(default_factory=Shape)
    idle_timeout: float = 1800.0
    start_timeout: float = 900.0
    stop_timeout: float = 300.0
    lost_after: float = 30.0
    node_type: str | None = field(default=None, metadata=since(2))
    """Its hosts are the cloud's instances of this type, and it has no commands."""
    instance_shape: InstanceShape | None = field(default=None, metadata=since(2))
    """What the cloud says of that type."""
    leads: bool = field(default=False, metadata=since(2))
    """It is the type of the head and the standbys."""
    keeps_disk: bool = field(default=True, metadata=since(2))
    """Its stop command leaves a host's disk. For a cloud's pool, `instance_shape` says."""

    @property
    def in_cloud(self) -> bool:
        return self.node_type is not None


@dataclass(frozen=True, slots=True)
class RayOffer:
    """What a Ray worker has, in Ray's own names."""

    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RayTerms:
    """What a cluster.yaml says of scaling. No service has it, so a change restarts none."""

    instance: str
    workers: tuple[str, ...] = ()
    """The hosts that count towards `least`."""
    least: int = 0
    idle_timeout: float | None = None
    cpus: int | None = None
    gives_back: bool = field(default=False, metadata=since(2))
    """The file has set `min_workers`. Without that, a host that is on always runs its worker."""

    @property
    def is_elastic(self) -> bool:
        return self.gives_back and self.least < len(self.workers)


class Power(enum.StrEnum):
    OFF = "off"
    STARTING = "starting"
    ON = "on"
    DRAINING = "draining"
    STOPPING = "stopping"


RETIRING = (Power.DRAINING, Power.STOPPING)


@dataclass(frozen=True, slots=True)
class Run:
    """How a start or stop command ended."""

    failure: str | None = None
    output: tuple[str, ...] = ()
    code: str | None = field(default=None, metadata=since(2))
    """Of a failure in the cloud or on an instance, which is then a whole sentence."""


CALLED_OFF = Run("Its launch was called off.", code="called_off")
PLAIN_REFUSALS = ("cloud_denied", "cloud_quota", "cloud_no_capacity", "cloud_credentials")
NOTHING_LAUNCHED = Run(code="nothing_launched")
"""Of a stop with no instance to wait for: after one of those, or of a host that has none."""


@dataclass(frozen=True, slots=True)
class Fault:
    reason: Reason
    output: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Machine:
    """One of a pool's names. While it is off, the ledger has no host for it."""

    name: str
    power: Power
    since: float
    turn: int
    """Rises with each switch, so that a decision or a result counts only for its own turn."""
    run: Run | None = None
    """Of this turn's command, once it has ended. While it is off, of a stop that failed."""
    fault: Fault | None = None
    failures: int = 0
    ip: str = ""
    facts: Facts | None = None
    """What it had when it was last up and well."""
    ray: RayOffer | None = None
    gpu_drains: tuple[GpuDrain, ...] = field(default=(), metadata=levels.since(2))
    """Its host's, while the ledger has none."""
    instance: str = field(default="", metadata=levels.since(2))
    """The cloud's id of the one that serves this name."""
    outdated: bool = field(default=False, metadata=levels.since(2))
    """That one was launched from an earlier file, so it says nothing of its type's next."""


@dataclass(frozen=True, slots=True)
class LaunchSetback:
    """Why a node type's last launch failed. It would be the same for any other of its names."""

    fault: Fault
    since: float
    failures: int
    """In a row. Launches that were under way together count as one."""
    refused: bool
    """The cloud gave no instance, as against one that could not be made a host."""
    wasted: int = 0
    """Those of the failures for which an instance was paid. Only a sound host ends such a run."""

    def precedes(self, machine: Machine) -> bool:
        """Whether the machine is being launched, and that began after this failure."""
        return machine.power is Power.STARTING and machine.since > self.since


@dataclass(frozen=True, slots=True)
class Pool:
    spec: PoolSpec
    machines: dict[str, Machine]
    """A cloud's pool also has those that its spec no longer names, until they are off."""
    setback: LaunchSetback | None = field(default=None, metadata=since(2))


@dataclass(frozen=True, slots=True)
class Fleet(HostProvider):
    pools: dict[str, Pool] = field(default_factory=dict)
    ray: RayTerms | None = None
    cloud: CloudSpec | None = field(default=None, metadata=since(2))
    launching: bool = field(default=True, metadata=since(2))
    """False from `down` until the next `up`."""

    def machines(self) -> Iterator[tuple[Pool, Machine]]:
        return ((pool, each) for pool in self.pools.values() for each in pool.machines.values())

    def cloud_machines(self) -> Iterator[tuple[Pool, Machine]]:
        return ((pool, each) for pool, each in self.machines() if pool.spec.in_cloud)

    def pool_of(self, host: str) -> Pool | None:
        return next((pool for pool in self.pools.values() if host in pool.machines), None)

    def power_of(self, host: str) -> Power | None:
        pool = self.pool_of(host)
        return pool.machines[host].power if pool else None

    def manages(self, host: str) -> bool:
        return self.pool_of(host) is not None

    def provides(self, word: str) -> bool:
        return any(word in (machine.name, machine.ip) for _, machine in self.machines())

    def gpu_drains_of(self, host: str) -> tuple[GpuDrain, ...]:
        pool = self.pool_of(host)
        return pool.machines[host].gpu_drains if pool else ()

    def most_voters(self, hosts: Iterable[str]) -> int:
        """A cloud's workers may all be taken at once, so they add no votes."""
        if self.cloud is None:
            return MOST_VOTERS
        leading = sum(len(each.hosts) for each in self.cloud.node_types if each.leads)
        others = {*hosts} - {machine.name for _, machine in self.cloud_machines()}
        return voters_among(leading + len(others))

    def may_be_taken_back(self, host: str) -> bool:
        pool = self.pool_of(host)
        return pool is not None and pool.spec.in_cloud and not pool.spec.leads

    def gives_up_results(self, host: str) -> bool:
        pool = self.pool_of(host)
        return pool is not None and (pool.spec.in_cloud or not pool.spec.keeps_disk)

    def keeps_disk(self, host: str) -> bool:
        if (pool := self.pool_of(host)) is None:
            return True
        if shape := pool.spec.instance_shape:
            return shape.keeps_disk and not pool.machines[host].outdated
        return pool.spec.keeps_disk

    def is_retiring(self, host: str) -> bool:
        return self.power_of(host) in RETIRING
