"""Hosts as the ledger records them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from nodeagent.errors import Reason
from nodeagent.levels import since
from nodeagent.model.reports import Gpu, Resources
from nodeagent.wording import listed

RESTING = "resting"
GPU_DRAINED = "gpu_drained"


@dataclass(frozen=True, slots=True)
class Facts:
    """What a host says of itself."""

    id: str
    name: str
    ip: str
    port: int
    fingerprint: str = ""
    head_priority: int = 1
    labels: dict[str, str] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)
    version: str = ""
    level: int = 1
    """The highest feature level that its agent understands."""
    notify: str | None = field(default=None, metadata=since(2))
    """The fingerprint of its setting of that name."""

    @property
    def proxy_port(self) -> int:
        """Where other hosts' proxies reach the copies here of services with exposed ports.

        The ports just above are the metrics', the dashboard's, or those of other agents here.
        """
        return self.port - 10 if self.port > 10 else self.port + 10


@dataclass(frozen=True, slots=True)
class GpuDrain:
    """A person's word that one GPU is to take no work."""

    uuid: str
    """Or any other name that it has. A card's stands for all its MIG instances."""
    reason: Reason
    since: float


@dataclass(frozen=True, slots=True)
class Rest:
    """Tasks of one kind keep off a GPU or a host, since they fail there and run elsewhere."""

    kind: str
    gpu: str | None
    """None for the whole host."""
    of_starts: bool
    """They could not start there, as against failing once they ran."""
    reason: Reason
    failures: int
    seconds: float
    """Its length, which the next one doubles."""
    closed: bool = True
    """False once they may be tried there again, until one has worked."""
    since: float = field(default=0.0, compare=False)

    @property
    def subject(self) -> tuple[str, str | None, bool]:
        return (self.kind, self.gpu, self.of_starts)


@dataclass(frozen=True, slots=True)
class Host:
    facts: Facts
    changed_at: float
    """When `facts` last changed. This and the other times are on a leader's wall clock."""
    silent_since: float | None = None
    draining_since: float | None = None
    left: bool = False
    joined: int = field(default=0, metadata=since(2))
    """The ledger's `hosts_version` when it came."""
    gpu_drains: tuple[GpuDrain, ...] = field(default=(), metadata=since(2))
    rests: tuple[Rest, ...] = field(default=(), metadata=since(2))
    noted_faults: dict[str, str] = field(default_factory=dict, metadata=since(2))
    """The codes of the `gpu_fault` events that stand, by UUID, or under "" for all its GPUs."""

    @property
    def id(self) -> str:
        return self.facts.id

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def resources(self) -> Resources:
        """As in `facts`, but that a drained GPU has a fault too."""
        resources = self.facts.resources
        if not self.gpu_drains:
            return resources
        gpus = (
            replace(gpu, fault=drain.reason)
            if gpu.healthy and (drain := self.drain_of(gpu))
            else gpu
            for gpu in resources.gpus
        )
        return replace(resources, gpus=tuple(gpus))

    def drain_of(self, gpu: Gpu) -> GpuDrain | None:
        return next((drain for drain in self.gpu_drains if gpu.is_named(drain.uuid)), None)

    def index_of(self, gpu: Gpu) -> str | None:
        """An agent of level 1 gives none, but lists its GPUs in nvidia-smi's order."""
        uuids = [each.uuid for each in self.facts.resources.gpus]
        if gpu.aliases or any(uuid.startswith("MIG-") for uuid in uuids):
            return gpu.index
        return str(uuids.index(gpu.uuid))

    @property
    def silent(self) -> bool:
        return self.silent_since is not None

    @property
    def draining(self) -> bool:
        return self.draining_since is not None

    @property
    def in_service(self) -> bool:
        return not (self.silent or self.draining)

    def allowed_by(self, hosts: Collection[str], exclude: Collection[str] = ()) -> bool:
        """`hosts` is a job's list of names and addresses. An empty one allows every host."""
        return (not hosts or self.is_among(hosts)) and not self.is_among(exclude)

    def part(self, gpus: Collection[str | None]) -> str:
        """Those of its GPUs in words. None stands for the host itself."""
        numbers = [self.index_of(it) or it.uuid for it in self.resources.gpus if it.uuid in gpus]
        if None in gpus or not numbers:
            return self.name
        return f"GPU{'s' if len(numbers) > 1 else ''} {listed(numbers, 8)} of {self.name}"

    def is_among(self, hosts: Collection[str]) -> bool:
        return self.facts.name in hosts or self.facts.ip in hosts


class HostProvider(ABC):
    """A feature's record of the hosts that it switches on and off. They go by name."""

    __slots__ = ()

    @abstractmethod
    def manages(self, host: str) -> bool: ...

    @abstractmethod
    def is_retiring(self, host: str) -> bool:
        """It is about to be switched off."""

    @abstractmethod
    def most_voters(self, hosts: Iterable[str]) -> int:
        """How many of the cluster's hosts should vote, however many there are."""

    @abstractmethod
    def provides(self, word: str) -> bool:
        """Whether that is the name, or the last address, of one of its hosts."""

    @abstractmethod
    def gpu_drains_of(self, host: str) -> tuple[GpuDrain, ...]:
        """Those that it had when it was switched off."""

    def may_be_taken_back(self, host: str) -> bool:
        """At any moment, as a cloud's worker may."""
        return False

    def gives_up_results(self, host: str) -> bool:
        """They are moved to another host before it is switched off."""
        return False

    def keeps_disk(self, host: str) -> bool:
        """When it is switched off."""
        return True
