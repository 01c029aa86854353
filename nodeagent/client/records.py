"""The API's answers as frozen records.

An agent may be older or newer than this client. So a field that it leaves out takes its default,
one that is not known here is only in `raw`, and states and codes are plain strings.
"""

import functools
import types
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self, get_args, get_origin, get_type_hints

NO_EXIT_CODE = 125
"""Stands for the code of a job that did not succeed, and has no code that says so."""
FINAL_STATES = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True, kw_only=True)
class _Record:
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The JSON that the agent sent."""

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        record: type = cls
        readers = _field_readers(record)
        known = (name for name in readers if raw.get(name) is not None)
        return cls(**{name: readers[name](raw[name]) for name in known}, raw=raw)


@dataclass(frozen=True, kw_only=True)
class ReasonInfo(_Record):
    """Why something is not as it should be. The code is stable, and the message is for people."""

    code: str = ""
    message: str = ""
    since: datetime | None = None
    node: str | None = None


@dataclass(frozen=True, kw_only=True)
class ResultsInfo(_Record):
    """What a task has left on its node. `container` holds whatever could not be copied out."""

    files: int = 0
    size: int = 0
    container: str | None = None
    unsaved: str | None = None
    """Why some of what it wrote in the node's own folders is only there."""


@dataclass(frozen=True, kw_only=True)
class TaskInfo(_Record):
    rank: int = 0
    state: str = "unknown"
    node: str | None = None
    attempt: int = 0
    """From 1, and 0 until the task is first placed."""
    first_attempt: int = 1
    """Earlier attempts were those of another copy of its service, which had this rank before."""
    exit_code: int | None = None
    gpus: tuple[str, ...] = ()
    ready: bool = False
    replaces: int | None = None
    """The rank of the copy that it takes over from, once it is ready."""
    reason: ReasonInfo | None = None
    restarted: ReasonInfo | None = None
    """How the attempt before this one ended."""
    results: ResultsInfo | None = None
    results_move: bool = False
    """They are moved from `node` to a host that stays on, if they have not been yet."""
    disk_lost: bool = False
    """That machine has gone, with whatever had yet to be moved."""
    stacks: str = ""
    """Where its Python processes stood when it last stalled. Only for its owner and admins."""

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True, kw_only=True)
class AttemptInfo(_Record):
    """One attempt of a task, or of a whole gang."""

    number: int = 0
    nodes: tuple[str, ...] = ()
    """A few of them, if `node_count` is large."""
    node_count: int = 0
    started_at: datetime | None = None
    ran_seconds: float = 0
    over: bool = False
    end: ReasonInfo | None = None
    """None until it is over, and after success."""
    task: int | None = None
    """The task of a gang that `end` is about."""
    used_retry: bool = False
    lost_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskStoryInfo(_Record):
    """The totals also cover the attempts that are not listed."""

    rank: int | None = None
    """None for a gang."""
    attempt_count: int = 0
    ran_seconds: float = 0
    lost_seconds: float = 0
    retries_used: int = 0
    retries_left: int | None = None
    attempts: tuple[AttemptInfo, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LastLinesInfo(_Record):
    task: int = 0
    attempt: int = 0
    node: str = ""
    rank: int | None = None
    """PyTorch's global rank."""
    lines: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoryInfo(_Record):
    gang: bool = False
    tasks: tuple[TaskStoryInfo, ...] = ()
    last_lines: LastLinesInfo | None = None
    """Of the last failure. Only for the job's owner and admins."""


@dataclass(frozen=True, kw_only=True)
class ExposedInfo(_Record):
    """A service's port on every host."""

    port: int = 0
    task_port: int = 0
    addresses: tuple[str, ...] = ()
    """Each is `IP:PORT`."""
    faults: tuple[ReasonInfo, ...] = ()


@dataclass(frozen=True, kw_only=True)
class JobInfo(_Record):
    """A job as it stood at one moment."""

    id: str = ""
    name: str | None = None
    owner: str = ""
    state: str = "unknown"
    exit_code: int | None = None
    reason: ReasonInfo | None = None
    submitted_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    command: tuple[str, ...] = ()
    image: str | None = None
    service: bool = False
    updating: bool = False
    update_note: str | None = None
    """Whether its latest update started new copies first, if it was meant to, or why not."""
    priority: int = 0
    erased: bool = False
    preemptible: bool = False
    held: bool = False
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    timeout: float | None = None
    queue_position: int | None = None
    expected_start: datetime | None = None
    behind: tuple[str, ...] = ()
    array: str | None = None
    task_count: int = 0
    counts: Mapping[str, int] = field(default_factory=dict, hash=False)
    """How many tasks are in each state."""
    gpus: int | None = None
    """How many it holds. If it holds none, how many one start takes."""
    as_of: datetime | None = None
    """Without quorum, up to when this is known to be true."""
    nodes: tuple[str, ...] = ()
    node_count: int = 0
    expose: tuple[ExposedInfo, ...] = ()
    tasks: tuple[TaskInfo, ...] = ()
    """Of an array of more than 1,000, only some. `JobHandle.tasks` has all."""
    story: StoryInfo | None = None
    """Only from `JobHandle.explain`."""

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        job = super().from_json(raw)
        if "counts" in raw:
            return job
        return replace(job, task_count=len(job.tasks), counts=Counter(it.state for it in job.tasks))

    @property
    def has_every_task(self) -> bool:
        return len(self.tasks) >= self.task_count

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES or self.ended_at is not None

    @property
    def outcome(self) -> int | None:
        """What `nodeagentctl wait` exits with: 0 only after success. None until the job ends."""
        if not self.ended:
            return None
        return 0 if self.state == "succeeded" else self.exit_code or NO_EXIT_CODE


@dataclass(frozen=True, kw_only=True)
class CancelledInfo(_Record):
    """What became of cancelling all one's jobs."""

    jobs: int = 0
    services: tuple[str, ...] = ()
    """Those that go on, by name or id."""
    wholes: tuple[str, ...] = ()
    """What else of the caller's goes on, such as "the Ray cluster lab"."""


@dataclass(frozen=True, kw_only=True)
class GpuInfo(_Record):
    uuid: str = ""
    model: str = ""
    memory_mib: int | None = None
    healthy: bool = False
    fault: ReasonInfo | None = None
    job: str | None = None
    foreign: str | None = None
    """A process outside nodeagent that uses it."""
    use_known: bool = True
    use_percent: int | None = None
    memory_used_mib: int | None = None


@dataclass(frozen=True, kw_only=True)
class NodeInfo(_Record):
    name: str = ""
    address: str = ""
    state: str = "unknown"
    voter: bool = False
    head_priority: int = 0
    draining: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    version: str = ""
    cpus: float = 0
    memory_mib: int = 0
    docker: bool = False
    tasks: int = 0
    gpus: tuple[GpuInfo, ...] = ()


@dataclass(frozen=True, kw_only=True)
class HeadInfo(_Record):
    name: str = ""
    epoch: int = 0
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class ClusterStatus(_Record):
    """The cluster as `node` sees it."""

    cluster: str | None = None
    node: str = ""
    quorum: bool = False
    leader: str | None = None
    head: HeadInfo | None = None
    standbys: tuple[str, ...] = ()
    bearable_failures: int = 0
    nodes: tuple[NodeInfo, ...] = ()
    jobs: Mapping[str, int] = field(default_factory=dict)
    """How many are in each state."""
    work_known: bool = True
    as_of: datetime | None = None
    gpu_caps: Mapping[str, int] = field(default_factory=dict)
    problems: tuple[ReasonInfo, ...] = ()
    warnings: tuple[ReasonInfo, ...] = ()


@dataclass(frozen=True, kw_only=True)
class UsageInfo(_Record):
    owner: str = ""
    gpu_hours: float = 0.0
    idle_gpu_hours: float | None = None
    lost_gpu_hours: float = 0.0


@functools.cache
def _field_readers(record: type) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in get_type_hints(record).items() if name != "raw"}


def _reader(hint: Any) -> Callable[[Any], Any]:
    if get_origin(hint) is types.UnionType:
        return _reader(get_args(hint)[0])
    if get_origin(hint) is tuple:
        read_item = _reader(get_args(hint)[0])
        return lambda items: tuple(map(read_item, items))
    if hint is datetime:
        return datetime.fromisoformat
    return getattr(hint, "from_json", lambda value: value)
