"""What a host says about its attempts and its resources."""

import enum
from dataclasses import dataclass, field, replace

from nodeagent.errors import Reason
from nodeagent.levels import since
from nodeagent.model.launch import AttemptKey

TAIL_BYTES = 4096
TAIL_SPANS = 128
SHOWN_LINES = 25
"""Of a failed attempt's last lines."""
TOO_LITTLE_DISK = "too_little_disk"
"""The reason of an attempt that is still starting, and had better go to another host."""
PROXY_UNREACHABLE = "proxy_unreachable"
"""A host's agent answers, and its proxy for exposed ports does not."""
SAVING_RESULTS = "saving_results"
"""The reason of an attempt whose command is gone, and whose end waits for its files."""
FILES_NOT_SAVED = "files_not_saved"
"""What a task wrote in its host's folders would go with that host's disk."""
GPU_ERROR = "gpu_error"
"""The reason of an attempt whose own program has caused an error on its GPU."""
AWAITING_CLIENT = "awaiting_client"
"""The reason of a task that starts as soon as its session has a client."""
JOBS_OWN_REFUSALS = (
    "stopped", "bad_image", "bad_env", "bad_ulimit", "no_command", "upload_lost", "not_attached",
    "port_not_allowed",
)  # fmt: skip
"""Reasons of a failed start that no other host would mend."""
FATAL_GPU_FAULTS = frozenset({"gpu_lost", "gpu_reset_required", "gpu_memory_failed"})
"""Work that is on such a GPU cannot be trusted to go on. Other faults only keep new work off."""


class Phase(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"


class Ending(enum.StrEnum):
    EXITED = "exited"
    """The command ran and has an exit code, also when it was stopped or killed."""
    NOT_STARTED = "not_started"
    """The command never ran: no such image or program, or it was stopped first."""
    KILLED = "killed"
    """Stopped for breaking its own rule (timeout, health check). A failure, whatever its code."""
    LOST = "lost"
    """Certainly gone, with no result: the host rebooted, or a head job's lease ended."""


@dataclass(frozen=True, slots=True)
class Written:
    """How much a task has left in its working folder."""

    files: int = 0
    size: int = 0
    container: str | None = None
    """The stopped container on its host that holds whatever could not be copied out."""
    unsaved: Reason | None = None
    """Why some of what it wrote in its host's folders is only there."""


def with_unsaved(written: Written | None, why: Reason | None) -> Written | None:
    return replace(written or Written(), unsaved=why) if why else written


class ErrorOrigin(enum.StrEnum):
    OWN = "own"
    """One of the task's ranks has died, and not for want of another."""
    LOGGED = "logged"
    """A traceback, which the program may have caught."""
    PEER_GONE = "peer_gone"
    """Another rank has closed its connections."""
    PEER_UNREACHED = "peer_unreached"
    """It gave up on a peer, which may be dead, hung or out of reach."""
    CONNECTION = "connection"
    """A plain socket's error. Its other end may have been a peer, or anything else."""

    @property
    def is_peer(self) -> bool:
        return self in (ErrorOrigin.PEER_GONE, ErrorOrigin.PEER_UNREACHED)


@dataclass(frozen=True, slots=True)
class LastError:
    """What the end of an attempt's log says of its failure."""

    origin: ErrorOrigin
    at: float
    """On the host's wall clock. After a lost peer or connection, when its first process ended."""
    rank: int | None = None
    """PyTorch's global rank."""
    exit_code: int | None = None
    """That rank's, and -N after signal N."""
    lines: bytes = b""
    """Those that tell of it, unless they are the last of `tail`. As private as the log."""


@dataclass(frozen=True, slots=True)
class AttemptReport:
    key: AttemptKey
    phase: Phase
    gpus: tuple[str, ...] = ()
    reason: Reason | None = None
    """Why it is still starting (a pull's progress), or why it ended other than by itself."""
    ready: bool = False
    """A service has passed its health check or, having none, has stayed up for a while."""
    started_at: float | None = None
    ended_at: float | None = None
    """Both on the host's wall clock, so no promise rests on them. A command that ends by itself
    is dated then, however long the rest of its task takes to go."""
    ending: Ending | None = None
    exit_code: int | None = None
    """128 + N after signal N. 127 for a missing command and 126 for one that cannot run."""
    tail: bytes = b""
    """The last TAIL_BYTES of an ended attempt's log."""
    log_size: int = 0
    """All that an ended attempt wrote, which is the log offset at which `tail` ends."""
    results: Written | None = field(default=None, metadata=since(2))
    """Set if an ended attempt has left any."""
    times: bytes = field(default=b"", metadata=since(2))
    """When `tail` was written: its last TAIL_SPANS, as `log_times` packs them."""
    outlasts_lease: bool = field(default=False, metadata=since(2))
    """It is a head job that its keeper pauses when the lease lapses."""
    error: LastError | None = field(default=None, metadata=since(2))

    @property
    def kept_container(self) -> str | None:
        return self.results.container if self.results else None


@dataclass(frozen=True, slots=True)
class PortFault:
    """Why a host's proxy does not listen on a port, or cannot use it on other hosts."""

    port: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class Progress:
    """What a running task says of itself."""

    key: AttemptKey
    reason: Reason
    since: float
    ready: bool = False
    failed: bool = False
    output: tuple[str, ...] = ()
    """The last lines of the step that failed."""
    remark: Reason | None = None
    """Something that people should know, even though it is ready."""
    freshness: tuple[int, ...] = ()
    """From a task that keeps a copy of the head's state: greater for a later copy."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """A whole GPU, or a MIG instance."""

    uuid: str
    model: str
    memory_mib: int | None = None
    fault: Reason | None = None
    index: str | None = field(default=None, metadata=since(2))
    """nvidia-smi's: `3`, or for a MIG instance `3:1`. None once it has left the bus."""
    aliases: tuple[str, ...] = field(default=(), metadata=since(2))
    """A MIG instance's card, by UUID. Then the name that it would have if it gave no UUID."""

    @property
    def healthy(self) -> bool:
        return self.fault is None

    def is_named(self, name: str) -> bool:
        return name == self.uuid or name in self.aliases


@dataclass(frozen=True, slots=True)
class GpuUse:
    uuid: str
    percent: int | None = None
    memory_mib: int | None = None
    computing: tuple[str, ...] = ()
    """Compute processes on it, each as `name (pid N)`."""
    watts: int | None = None
    limit_watts: int | None = None


@dataclass(frozen=True, slots=True)
class Resources:
    """What a host has. It changes seldom, and is kept in the ledger."""

    cpus: float = 0.0
    memory: int = 0
    gpus: tuple[Gpu, ...] = ()
    gpu_fault: Reason | None = None
    """Why no new GPU work can start here, such as `driver_mismatch`."""
    docker_fault: Reason | None = None
    """Why no container can start here: `no_docker` if there is no engine, else `docker_down`."""
    network_fault: Reason | None = field(default=None, metadata=since(2))
    """Why no new gang can start here, such as an InfiniBand port that has gone down."""
