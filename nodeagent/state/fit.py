"""Whether a task fits on a host, and if not, what is in the way."""

import enum
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodeagent.model.hosts import Host
from nodeagent.model.reports import Gpu
from nodeagent.model.spec import JobSpec, Placement, level_of
from nodeagent.model.task import Task

MAX_TASKS_ON_A_HOST = 256
# A card sold as 80 GB shows 81,559 MiB, and one sold as 48 GB shows 46,068.
_GPU_MEMORY_SLACK = 0.93


@dataclass(frozen=True, slots=True)
class Need:
    """What placement looks at. Tasks with equal needs wait in one line."""

    gpus: int = 0
    gpu_model: str | None = None
    gpu_memory: int | None = None
    cpus: float = 0.0
    memory: int = 0
    container: bool = False
    ports: frozenset[tuple[int, str]] = frozenset()
    node: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    nodes: int = 1
    same: str | None = None
    head: bool = False
    level: int = 1
    shunned: tuple[str, ...] = ()
    hosts: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    all_gpus: bool = False
    """`gpus` is its host's count, which means nothing while that host's driver is at fault."""
    kind: str | None = None
    """Set by the scheduler for a task that a rest may keep from some place."""
    avoided: frozenset[str] = frozenset()
    """For a successor, the hosts where it could be mistaken for another copy of its service."""

    @classmethod
    def of(cls, spec: JobSpec, task: Task | None = None) -> "Need":
        launch = spec.launch
        return cls(
            gpus=task.host_gpus if task and spec.all_gpus else spec.gpus,
            gpu_model=spec.gpu_model,
            gpu_memory=spec.gpu_memory,
            cpus=launch.cpus or 0.0,
            memory=launch.memory or 0,
            container=launch.image is not None,
            ports=ports_of(spec),
            node=task.pinned if task and task.pinned else spec.node,
            labels=tuple(sorted(spec.labels.items())),
            nodes=spec.nodes or 1,
            same=spec.same,
            head=spec.placement is Placement.HEAD,
            # An older host is given what it can do of the inheritance.
            level=level_of(spec, inheriting=False),
            shunned=task.shunned if task else (),
            hosts=frozenset(spec.hosts),
            excluded=frozenset(spec.exclude),
            all_gpus=spec.all_gpus,
        )

    @property
    def total_gpus(self) -> int:
        return self.gpus * self.nodes

    @property
    def size(self) -> tuple[float, ...]:
        return (self.total_gpus, self.cpus * self.nodes, self.memory * self.nodes)

    @property
    def wide(self) -> bool:
        """It can be starved: room may come free in pieces that are too small for it."""
        gpus, cpus, memory = self.size
        if gpus > 0 and (cpus > 0 or self.all_gpus):
            return True
        return gpus > 1 or cpus > 1 or memory > 0 or self.nodes > 1

    @property
    def takes_several_mig(self) -> bool:
        return self.all_gpus or "mig" in _words(self.gpu_model or "")

    def accepted(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if self.gpus * self.nodes > 1 and not self.takes_several_mig:
            # CUDA shows a process one MIG instance, and NCCL cannot join several.
            gpus = [gpu for gpu in gpus if gpu.uuid[:4] != "MIG-"]
        if self.gpu_model is None and self.gpu_memory is None:
            return gpus
        return [gpu for gpu in gpus if self.accepts(gpu)]

    def accepts(self, gpu: Gpu) -> bool:
        if self.gpu_model and not _words(self.gpu_model) <= _words(gpu.model):
            return False
        if self.gpu_memory is None or gpu.memory_mib is None:
            # Memory that the driver does not tell is not known to be enough.
            return self.gpu_memory is None
        return gpu.memory_mib * 2**20 >= self.gpu_memory * _GPU_MEMORY_SLACK


def ports_of(spec: JobSpec) -> frozenset[tuple[int, str]]:
    ports = {(port.host_port, port.protocol) for port in spec.launch.ports if port.host_port}
    health = spec.launch.health
    if health is not None and health.port is not None:
        ports.add((health.port, "tcp"))
    if spec.launch.expose and spec.launch.network_mode == "host":
        ports.update((each.task_port, "tcp") for each in spec.launch.expose)
    return frozenset(ports)


@functools.lru_cache(maxsize=1024)
def _words(model: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", model.lower()))


@dataclass(frozen=True, slots=True)
class Presence:
    """What only the leader knows of a host."""

    answers: bool = False
    head_epoch: int | None = None
    """Set while the host holds the lease."""
    foreign: dict[str, str] = field(default_factory=dict)
    """GPUs that something outside the ledger is using, each with what."""
    disk_fault: bool = False


@dataclass(frozen=True, slots=True)
class Room:
    """What is left of a host."""

    host: Host
    presence: Presence
    gpus: tuple[Gpu, ...]
    cpus: float
    memory: int
    ports: frozenset[tuple[int, str]]
    tasks: int
    rested: Mapping[str, frozenset[str | None]] = field(default_factory=dict)
    """For each kind of task, the GPUs that it keeps off. None is the whole host."""

    @classmethod
    def of(
        cls, host: Host, presence: Presence, tenants: Iterable[tuple[JobSpec, tuple[str, ...]]]
    ) -> "Room":
        resources = host.resources
        taken, ports = set(presence.foreign), set[tuple[int, str]]()
        cpus, memory, tasks = resources.cpus, resources.memory, 0
        for spec, gpus in tenants:
            taken.update(gpus)
            ports.update(ports_of(spec))
            cpus -= spec.launch.cpus or 0.0
            memory -= spec.launch.memory or 0
            tasks += 1
        free = tuple(gpu for gpu in resources.gpus if gpu.healthy and gpu.uuid not in taken)
        return cls(host, presence, free, round(cpus, 6), memory, frozenset(ports), tasks)

    def gpus_for(self, need: Need) -> list[Gpu]:
        rested = self.rested_for(need)
        return [gpu for gpu in need.accepted(self.gpus) if gpu.uuid not in rested]

    def rested_for(self, need: Need) -> Collection[str | None]:
        return self.rested.get(need.kind, ()) if need.kind else ()


class Obstacle(enum.Enum):
    """Each is phrased for one host, and for several."""

    OTHER_NODE = ("is not the host asked for", "are not the host asked for")
    UNLISTED = ("is not among its hosts", "are not among its hosts")
    EXCLUDED = ("is excluded", "are excluded")
    LABELS = ("lacks the labels", "lack the labels")
    OLD_AGENT = ("runs too old an agent", "run too old an agent")
    SHUNNED = ("could not start it", "could not start it")
    NEVER_HEAD = ("is never head", "are never head")
    NO_DOCKER = ("has no Docker", "have no Docker")
    LACKS_GPUS = ("has too few GPUs", "have too few GPUs")
    LACKS_GPU_KIND = ("has too few GPUs of that kind", "have too few GPUs of that kind")
    GPU_MEMORY_UNKNOWN = ("does not report its GPU memory", "do not report their GPU memory")
    LACKS_CPUS = ("has too few CPUs", "have too few CPUs")
    LACKS_MEMORY = ("has too little memory", "have too little memory")
    NOT_HEAD = ("is not the head", "are not the head")
    SILENT = ("is not answering", "are not answering")
    DRAINING = ("is draining", "are draining")
    DISK_FAULT = ("has a full or stalled disk", "have full or stalled disks")
    DOCKER_DOWN = ("has its Docker engine down", "have their Docker engine down")
    NETWORK_FAULT = ("has a network fault", "have a network fault")
    DRIVER_MISMATCH = ("has a driver mismatch", "have a driver mismatch")
    GPUS_UNPROBED = ("has yet to find its GPUs", "have yet to find their GPUs")
    GPU_FAULT = ("has a GPU fault", "have a GPU fault")
    GPUS_DRAINED = ("has GPUs drained", "have GPUs drained")
    RESTING = ("is resting", "are resting")
    GPUS_RESTING = ("has GPUs resting", "have GPUs resting")
    GPUS_FOREIGN = ("has GPUs busy outside nodeagent", "have GPUs busy outside nodeagent")
    GPUS_TAKEN = ("has too few free", "have too few free")
    CPUS_TAKEN = ("has too few free CPUs", "have too few free CPUs")
    MEMORY_TAKEN = ("has too little free memory", "have too little free memory")
    PORT_TAKEN = ("has that port taken", "have that port taken")
    HAS_A_COPY = (
        "runs a copy that could answer its health check",
        "run copies that could answer its health check",
    )
    CROWDED = (f"runs {MAX_TASKS_ON_A_HOST} tasks", f"run {MAX_TASKS_ON_A_HOST} tasks each")
    RESERVED = ("is reserved", "are reserved")


_HOST_FAULTS = {
    "driver_mismatch": Obstacle.DRIVER_MISMATCH,
    "gpu_probe_pending": Obstacle.GPUS_UNPROBED,
}


def lasting_obstacle(need: Need, host: Host) -> Obstacle | None:
    """What would be in the way even if the host were idle and well."""
    facts, resources = host.facts, host.resources
    if need.node not in (None, facts.name):
        return Obstacle.OTHER_NODE
    if not host.allowed_by(need.hosts):
        return Obstacle.UNLISTED
    if need.excluded and host.is_among(need.excluded):
        return Obstacle.EXCLUDED
    if not _has_labels(facts.labels, need):
        return Obstacle.LABELS
    if facts.name in need.shunned:
        return Obstacle.SHUNNED
    if facts.level < need.level:
        return Obstacle.OLD_AGENT
    if need.head and not facts.head_priority:
        return Obstacle.NEVER_HEAD
    if need.container and resources.docker_fault and resources.docker_fault.code == "no_docker":
        return Obstacle.NO_DOCKER
    # A host whose driver does not answer may well have the GPUs.
    if need.gpus and (resources.gpus or resources.gpu_fault is None):
        if len(resources.gpus) < need.gpus:
            return Obstacle.LACKS_GPUS
        if (short := need.gpus - len(need.accepted(resources.gpus))) > 0:
            unknown = [gpu for gpu in resources.gpus if gpu.memory_mib is None]
            if need.gpu_memory and unknown:
                unknown = list(replace(need, gpu_memory=None).accepted(unknown))
                if len(unknown) >= short:
                    return Obstacle.GPU_MEMORY_UNKNOWN
            return Obstacle.LACKS_GPU_KIND
    if need.cpus > resources.cpus:
        return Obstacle.LACKS_CPUS
    return Obstacle.LACKS_MEMORY if need.memory > resources.memory else None


def _has_labels(labels: Mapping[str, str], need: Need) -> bool:
    if need.same is not None and need.same not in labels:
        return False
    return not need.labels or all(labels.get(key) == value for key, value in need.labels)


def could_ever_run(need: Need, host: Host) -> bool:
    return lasting_obstacle(need, host) is None


def obstacle(need: Need, room: Room) -> Obstacle | None:
    host = room.host
    if lasting := lasting_obstacle(need, host):
        return lasting
    if need.head and room.presence.head_epoch is None:
        return Obstacle.NOT_HEAD
    # Draining the head brings a new leader, which for a moment has heard from no host.
    if host.draining:
        return Obstacle.DRAINING
    if not room.presence.answers:
        return Obstacle.SILENT
    if room.presence.disk_fault:
        return Obstacle.DISK_FAULT
    if need.container and host.facts.resources.docker_fault:
        return Obstacle.DOCKER_DOWN
    if need.kind and None in room.rested_for(need):
        return Obstacle.RESTING
    if need.nodes > 1 and need.gpus and host.facts.resources.network_fault:
        return Obstacle.NETWORK_FAULT
    if (need.gpus or need.all_gpus) and (in_the_way := _gpu_obstacle(need, room)):
        return in_the_way
    if need.cpus > max(room.cpus, 0):
        return Obstacle.CPUS_TAKEN
    if need.memory > max(room.memory, 0):
        return Obstacle.MEMORY_TAKEN
    if need.ports & room.ports:
        return Obstacle.PORT_TAKEN
    if need.avoided and host.name in need.avoided:
        return Obstacle.HAS_A_COPY
    return Obstacle.CROWDED if room.tasks >= MAX_TASKS_ON_A_HOST else None


def _gpu_obstacle(need: Need, room: Room) -> Obstacle | None:
    resources = room.host.resources
    if fault := resources.gpu_fault:
        return _HOST_FAULTS.get(fault.code, Obstacle.GPU_FAULT)
    short = need.gpus - len(need.accepted(room.gpus))
    if short <= 0:
        is_resting = need.kind and len(room.gpus_for(need)) < need.gpus
        return Obstacle.GPUS_RESTING if is_resting else None
    if len([gpu for gpu in need.accepted(resources.gpus) if gpu.fault is None]) < need.gpus:
        sound = [gpu for gpu in need.accepted(room.host.facts.resources.gpus) if gpu.healthy]
        return Obstacle.GPU_FAULT if len(sound) < need.gpus else Obstacle.GPUS_DRAINED
    return Obstacle.GPUS_FOREIGN if len(room.presence.foreign) >= short else Obstacle.GPUS_TAKEN
