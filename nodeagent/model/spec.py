"""A job as its owner asked for it."""

import enum
import os
from dataclasses import dataclass, field, fields, replace

from nodeagent.levels import since
from nodeagent.model.launch import HealthCheck, Inherited, Launch
from nodeagent.model.stalls import STALL_TIMEOUT

MAX_TASKS = 1000
"""Of a gang or a service, and at level 1 of an array."""
MAX_ARRAY_TASKS = 100_000
MAX_ARRAY_INDEX = 9_999_999
MAX_PLACED_OF_AN_ARRAY = 5000
"""One command may have to stop them all, and must not keep the leader from its heartbeats."""
MAX_JOBS_IN_A_BATCH = 500
SERVICE_LOST_AFTER = 10.0
JOB_LOST_AFTER = 120.0
GANG_LOST_AFTER = 25.0
"""For a gang that starts again by itself, all of whose other hosts stand idle meanwhile."""
SHORTEST_LOST_AFTER_WITH_A_PAUSE = 15.0


class Placement(enum.StrEnum):
    ANY = "any"
    EVERY_NODE = "every-node"
    HEAD = "head"


class OnLost(enum.StrEnum):
    WAIT = "wait"
    REPLACE = "replace"


@dataclass(frozen=True, slots=True)
class IndexRange:
    first: int
    last: int
    step: int = 1

    @property
    def indexes(self) -> range:
        return range(self.first, self.last + 1, self.step)


@dataclass(frozen=True, slots=True)
class JobSpec:
    """Resources are for each task. At most one of `nodes`, `array` and `replicas` is above 1."""

    launch: Launch
    name: str | None = None
    gpus: int = 0
    gpu_model: str | None = None
    """Matches any model whose name has these words, whatever their case."""
    gpu_memory: int | None = None
    """The least memory of each GPU, in bytes."""
    node: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """Labels that the host must have."""
    nodes: int | None = None
    """A gang: one task on each of this many hosts, which start together and fail together."""
    same: str | None = None
    """A label whose value all of a gang's hosts share."""
    array: int = 1
    """How many independent tasks, told apart by NODEAGENT_TASK."""
    replicas: int = 1
    """Copies of a service."""
    service: bool = False
    placement: Placement = Placement.ANY
    priority: int = 0
    retries: int = 0
    on_lost: OnLost | None = None
    lost_after: float | None = None
    hosts: tuple[str, ...] = ()
    """If there are any, the only hosts that may run it, each by its name or its IP address."""
    all_gpus: bool = False
    """For an `every-node` service: each task holds every healthy GPU of its host, if it has any."""
    update_at_once: bool = False
    """An update replaces all tasks together, and no failure halts it."""
    exclude: tuple[str, ...] = field(default=(), metadata=since(2))
    """Hosts that must not run it, named as in `hosts`."""
    stall_timeout: float = field(default=STALL_TIMEOUT, metadata=since(2))
    """With retries left, it starts again after this long with no sign of work. 0 is never."""
    preemptible: bool = field(default=False, metadata=since(2))
    """It runs on what would stand idle, and is stopped and queued again for any other job."""
    after: tuple[str, ...] = field(default=(), metadata=since(2))
    """The jobs that must have succeeded before it starts."""
    after_any: tuple[str, ...] = field(default=(), metadata=since(2))
    """The jobs that must have ended before it starts."""
    indexes: str = field(default="", metadata=since(2))
    """An array's, `array` in all and rising, as in "3,20-29:3". None is from 0 on.

    It is text since a record for each of 30,000 ranges takes the leader too long to decode.
    """
    array_limit: int | None = field(default=None, metadata=since(2))
    """The most tasks of an array that are placed at once."""
    array_total: int | None = field(default=None, metadata=since(2))
    """For a rerun of some tasks, how many the first array had. It is their NODEAGENT_TASKS."""
    start_first: bool | None = field(default=None, metadata=since(2))
    """The order of a rolling update, if its owner has chosen one."""

    @property
    def is_array(self) -> bool:
        return self.array > 1 or bool(self.indexes)

    @property
    def most_at_once(self) -> int | None:
        """None if all of its tasks may be placed together."""
        most = min(self.array_limit or self.array, MAX_PLACED_OF_AN_ARRAY)
        return most if most < self.array else None

    @property
    def gang(self) -> bool:
        return self.nodes is not None

    @property
    def task_count(self) -> int:
        return max(self.nodes or 1, self.array, self.replicas)

    @property
    def starts_first(self) -> bool:
        """A copy's successor may run beside it. Only a service with `expose` is taken to agree."""
        if self.gang or self.update_at_once or self.placement is not Placement.ANY:
            return False
        if self.start_first is not None:
            return self.start_first
        return self.service and bool(self.launch.expose) and self.on_lost is not OnLost.WAIT

    @property
    def replaces_lost(self) -> bool:
        if self.on_lost is None:
            return self.service or self.retries > 0
        return self.on_lost is OnLost.REPLACE

    @property
    def may_overlap(self) -> bool:
        """A task may start elsewhere while it still runs on a host that is out of touch."""
        return self.replaces_lost and (self.service or self.on_lost is OnLost.REPLACE)

    @property
    def pauses(self) -> bool:
        """A task is paused on a host that is cut off, and may then start elsewhere."""
        movable = self.placement is Placement.ANY and self.node is None
        return self.replaces_lost and movable and not self.may_overlap

    @property
    def pause_after(self) -> float:
        """Early enough for the other hosts to be sure of it when `patience` is over."""
        return 0.9 * max(self.patience, SHORTEST_LOST_AFTER_WITH_A_PAUSE) - 7

    @property
    def patience(self) -> float:
        """How long a task's host may be silent before the task counts as lost."""
        if self.lost_after is not None:
            return self.lost_after
        if self.service:
            return SERVICE_LOST_AFTER
        return GANG_LOST_AFTER if self.gang and self.pauses else JOB_LOST_AFTER


# A job is the same job without a field that is not compared, so such a field needs no level.
_LATER_FIELDS: dict[type, list[tuple[str, object, int]]] = {
    type(blank): [
        (each.name, getattr(blank, each.name), each.metadata["level"])
        for each in fields(blank)
        if each.compare and "level" in each.metadata
    ]
    for blank in (JobSpec(Launch()), Launch(), HealthCheck())
}


def level_of(spec: JobSpec, inheriting: bool = True) -> int:
    """The feature level that an agent needs in order to honour all of `spec`.

    An older agent would drop a later field unseen, so each one that is set counts.
    """
    level = 1 if spec.array <= MAX_TASKS else 2
    for record in (spec, spec.launch, spec.launch.health):
        for name, default, needed in _LATER_FIELDS.get(type(record), ()):
            if getattr(record, name) != default and (inheriting or name != "inherited"):
                level = max(level, needed)
    return level


def at_level_1(launch: Launch) -> Launch:
    """For a ledger or a host that knows no inheritance: the same program and folder, or none."""
    inherited, command, env = launch.inherited or Inherited(), launch.command, launch.env
    if inherited.programs:
        kept = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
        env = {name: inherited.env[name] for name in kept if name in inherited.env} | env
        paths = {os.path.basename(path): path for path in inherited.programs}
        command = (paths.get(command[0], command[0]), *command[1:])
    needs_folder = any(not os.path.isabs(each.path) for each in inherited.named)
    workdir = inherited.folder if needs_folder and inherited.folder else launch.workdir
    return replace(launch, command=command, env=env, workdir=workdir, inherited=None)
