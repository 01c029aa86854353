"""What a host is told to run."""

import enum
from dataclasses import dataclass, field

from nodeagent.levels import since
from nodeagent.model.stalls import STALL_TIMEOUT

MAX_UPLOAD_BYTES = 100 << 20
DIGESTED_BYTES = 1 << 20
ATTACH_WITHIN_SECONDS = 60.0
"""How long a task that has a session holds its place for a client."""


@dataclass(frozen=True, slots=True, order=True)
class AttemptKey:
    """One start of one task of a job."""

    job: str
    rank: int
    number: int

    def __str__(self) -> str:
        return f"{self.job}-{self.rank}-{self.number}"


@dataclass(frozen=True, slots=True, order=True)
class Stamp:
    """How far the ledger had come when an order was given. Older orders are ignored."""

    generation: int = 0
    term: int = 0
    index: int = 0


@dataclass(frozen=True, slots=True)
class Owner:
    """The user who submitted a job, as the submitting host knows them."""

    name: str
    uid: int
    gid: int
    admin: bool = False

    def may_touch(self, owner: str) -> bool:
        """Whether this user may act on a job of that owner."""
        return self.admin or self.name == owner


@dataclass(frozen=True, slots=True)
class Mount:
    source: str
    """An absolute path on the host, or the name of a Docker volume."""
    target: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.read_only else ''}"


@dataclass(frozen=True, slots=True)
class Device:
    source: str
    target: str
    permissions: str = "rwm"

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{self.permissions}"


@dataclass(frozen=True, slots=True)
class PublishedPort:
    host_port: int
    container_port: int
    protocol: str = "tcp"
    host_address: str = ""

    def __str__(self) -> str:
        address = f"[{self.host_address}]" if ":" in self.host_address else self.host_address
        prefix = f"{address}:" if address else ""
        suffix = "" if self.protocol == "tcp" else f"/{self.protocol}"
        return f"{prefix}{self.host_port}:{self.container_port}{suffix}"


@dataclass(frozen=True, slots=True)
class ExposedPort:
    """`port` on every host leads to `task_port` of a ready copy of a service."""

    port: int
    task_port: int

    def __str__(self) -> str:
        return f"{self.port}:{self.task_port}"


@dataclass(frozen=True, slots=True)
class Ulimit:
    """A resource limit by Docker's name for it, such as `memlock`. -1 is unlimited."""

    name: str
    soft: int
    hard: int

    def __str__(self) -> str:
        return f"{self.name}={self.soft}:{self.hard}"


@dataclass(frozen=True, slots=True)
class HealthCheck:
    """Exactly one of `command` (run beside the task) and `port` (on the task's own host).

    With `path`, the port must answer an HTTP GET with a status below 400. Without, it must accept
    a connection. Failures count once the check has passed, or once `start_period` is over.
    """

    command: tuple[str, ...] = ()
    port: int | None = None
    path: str | None = None
    interval: float = 5.0
    timeout: float = 5.0
    failures: int = 3
    start_period: float = 600.0
    script: bool = field(default=False, compare=False, metadata=since(2))
    """As in `Launch`."""


@dataclass(frozen=True, slots=True)
class NamedPath:
    """A path in a command, as it was at the submitter's."""

    path: str
    digest: str = ""
    """For a file, the SHA-256 of its first DIGESTED_BYTES."""
    folder_inode: int = 0
    changed_at: int = 0
    """Its ctime in nanoseconds."""


@dataclass(frozen=True, slots=True)
class Inherited:
    """What a process takes from the shell that submitted it."""

    env: dict[str, str] = field(default_factory=dict, repr=False)
    umask: int = 0o022
    limits: dict[str, int] = field(default_factory=dict)
    """Soft limits, by the names of `Ulimit`."""
    programs: tuple[str, ...] = ()
    """Paths that the task's host must have, such as the Python of a venv."""
    folder: str | None = None
    """Empty for the owner's home, wherever the task's host has that."""
    named: tuple[NamedPath, ...] = ()
    """A relative one is in `folder`."""


@dataclass(frozen=True, slots=True)
class TaskSession:
    """The command's input and output are a client's, as with `run -it`, and not a log."""

    stdin: bool = False
    rows: int = 0
    """With `columns`, asks for a terminal of that size."""
    columns: int = 0
    term: str = ""


class Pull(enum.StrEnum):
    MISSING = "missing"
    ALWAYS = "always"
    NEVER = "never"


@dataclass(frozen=True, slots=True)
class Launch:
    """How to run a task, wherever it lands. Sizes are bytes and times are seconds."""

    command: tuple[str, ...] = ()
    """Empty only with an image, whose own command then runs."""
    script: bool = field(default=False, compare=False, metadata=since(2))
    """The command was a string for a shell, which is its last word. It is not compared, so that a
    service that was applied at level 1 is unchanged by its own file."""
    inherited: Inherited | None = field(default=None, metadata=since(2))
    image: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    workdir: str | None = None
    upload: str | None = None
    """The SHA-256, in hex, of a .tar.gz that is unpacked as the working folder."""
    cpus: float | None = None
    memory: int | None = None
    timeout: float | None = None
    stop_grace: float = 10.0
    """Between the stop signal and SIGKILL."""
    stop_signal: str | None = field(default=None, metadata=since(2))
    """Such as SIGUSR1. By default an image's own, or else SIGTERM."""
    stop_gently: bool = False
    """A process's command gets the signal, whatever runs below it, and stops that itself."""
    ulimits: tuple[Ulimit, ...] = ()
    user: str | None = None
    """`USER[:GROUP]` to run as, in place of the owner."""
    health: HealthCheck | None = None
    expose: tuple[ExposedPort, ...] = field(default=(), metadata=since(2))
    session: TaskSession | None = field(default=None, metadata=since(2))
    # The rest apply to containers only.
    entrypoint: str | None = None
    mounts: tuple[Mount, ...] = ()
    devices: tuple[Device, ...] = ()
    ports: tuple[PublishedPort, ...] = ()
    network: str | None = None
    """By default the host's network, or Docker's bridge when ports are published."""
    ipc: str | None = None
    shm_size: int | None = None
    privileged: bool = False
    pull: Pull = Pull.MISSING

    @property
    def network_mode(self) -> str:
        """As Docker names it. A process is on `host`."""
        return self.network or ("bridge" if self.ports else "host")


@dataclass(frozen=True, slots=True)
class EarlierAttempt:
    number: int
    node: str
    host: str
    """The node's name, which outlives a wipe."""
    container: str | None = None
    """It holds whatever of the attempt's files could not be copied out."""
    moves: bool = False
    """Its host's results are moved to another, so its folder may be there."""
    disk_lost: bool = False
    emptied: bool = False
    """Its host has given up all that it had."""


@dataclass(frozen=True, slots=True)
class Peer:
    ip: str
    port: int


@dataclass(frozen=True, slots=True)
class PauseRule:
    """For an attempt that is replaced if its host is cut off, and must be paused before that."""

    after: float
    membership: int
    """Hosts whose `joined` is higher came later, and do not count."""
    own_ip: str
    peers: tuple[Peer, ...]
    as_of: Stamp


@dataclass(frozen=True, slots=True)
class Assignment:
    """Everything that a host needs to run one attempt."""

    key: AttemptKey
    owner: Owner
    launch: Launch
    gpus: tuple[str, ...] = ()
    """UUIDs."""
    env: dict[str, str] = field(default_factory=dict)
    """Set by the scheduler: a gang's rendezvous, or an array's index."""
    epoch: int | None = None
    """Set for a head job, which may live only while this host holds the lease of this epoch."""
    gang: bool = False
    service: bool = False
    earlier: tuple[EarlierAttempt, ...] = ()
    """The task's earlier attempts, latest first, whose working folder this one continues."""
    pause: PauseRule | None = None
    defaults: dict[str, str] = field(default_factory=dict)
    """Set by the task's host: variables that any other source overrides."""
    serves_host: bool = False
    """Set by the host for Ray's services, whose set-up commands may use any of its GPUs."""
    controlled: bool = False
    """A `ServiceController` in the ledger has made its job, so its owner has not written it."""
    stall_timeout: float = STALL_TIMEOUT
    first_number: int = 1
    """Attempts below it were another copy's of its service, whose folder is not this one's."""
    preemptible: bool = False
    disk_goes: bool = False
    """Its host's disk will be deleted, so what it writes in the host's folders is saved too."""

    @property
    def outlasts_lease(self) -> bool:
        """Whether it is a head job that a lapse of the lease pauses, and does not end."""
        return self.serves_host and self.epoch is not None

    @property
    def outranks_owner(self) -> bool:
        """It runs as the agent's user, for an owner who is no admin."""
        return self.serves_host and not self.owner.admin
