"""What a cluster.yaml asks for, with Ray's defaults filled in."""

from dataclasses import dataclass, field

from nodeagent.cloud.records import CloudNodeType, CloudSpec

DEFAULT_START = {
    "head": ("ray stop", "ulimit -c unlimited; ray start --head --port=6379"),
    "worker": ("ray stop", "ray start --address=$RAY_HEAD_IP:6379"),
}


@dataclass(frozen=True, slots=True)
class ShellCommand:
    key: str
    """Where the file has it, such as `setup_commands[2]`, counting from 1."""
    text: str


@dataclass(frozen=True, slots=True)
class ContainerPlan:
    image: str
    name: str
    pull: bool = True
    options: str = ""
    """`run_options` and the role's own, joined with spaces, for the host's shell to expand."""


@dataclass(frozen=True, slots=True)
class NodeRole:
    """How a head or a worker is set up and started."""

    start: tuple[ShellCommand, ...]
    setup: tuple[ShellCommand, ...] = ()
    """`setup_commands`, and then the role's own."""
    container: ContainerPlan | None = None
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    """These two come from the role's node type, and beat the flags of `ray start`."""


@dataclass(frozen=True, slots=True)
class FileMount:
    """The upload holds the Nth mount's file or folder under the name `N`, counting from 0."""

    target: str
    """As the file has it, so it may begin with `~` or be relative to the home folder."""
    source: str


@dataclass(frozen=True, slots=True)
class Ports:
    """Where the file's users expect the head."""

    gcs: int = 6379
    dashboard: int = 8265
    dashboard_host: str = "127.0.0.1"
    client: int = 10001


@dataclass(frozen=True, slots=True)
class WorkerType:
    """The worker on each host of one of a cloud's node types."""

    node_type: CloudNodeType
    role: NodeRole
    initialization: tuple[ShellCommand, ...]
    cpus: int | None
    gpus: int | None
    idle_timeout: float
    spot: bool = False
    accelerator: str | None = None
    """These two are as the cloud says."""


@dataclass(frozen=True, slots=True)
class TypeTerms:
    """What the file says of one node type's scaling. No task has it, so a change restarts none."""

    name: str
    leads: bool
    least: int
    most: int
    idle_timeout: float
    cpus: int | None = None
    spot: bool = False
    accelerator: str | None = None
    """What Ray is expected to call its GPUs. Each worker finds its own."""


@dataclass(frozen=True, slots=True)
class RayPlan:
    name: str
    head: NodeRole
    worker: NodeRole
    head_host: str | None = None
    """None for a cloud file, which runs on whichever hosts have joined."""
    worker_hosts: tuple[str, ...] = ()
    """Those that get a worker: without the head's host, and at most `max_workers`."""
    min_workers: int = 0
    max_workers: int = 0
    gives_back: bool = False
    """The file has set `min_workers`, so idle workers above that give their GPUs back."""
    idle_timeout: float | None = None
    """None leaves it to the pools, and for a worker to Ray's default."""
    user: str | None = None
    """`ssh_user`. With none, commands run as the agent's user."""
    users: tuple[str, ...] = ()
    """Who else may have the token."""
    private_key: str | None = None
    proxy_command: str | None = None
    initialization: tuple[ShellCommand, ...] = ()
    mounts: tuple[FileMount, ...] = ()
    excludes: tuple[str, ...] = ()
    """`rsync_exclude`."""
    ignore_files: tuple[str, ...] = ()
    """`rsync_filter`."""
    ports: Ports = field(default_factory=Ports)
    head_cpus: int | None = None
    head_gpus: int | None = None
    """What the file gave the head, where it says. The worker on `head_host` takes these."""
    worker_cpus: int | None = None
    worker_gpus: int | None = None
    """How many GPUs a worker holds. None is all of its host's."""
    takeover: bool = True
    standbys: tuple[str, ...] | None = None
    """The hosts named under `nodeagent:`, without `head_host`. None leaves the choice to us."""
    drain_timeout: float = 600.0
    own_ports_from: int = 6380
    """The first of four ports in a row: the real GCS, Redis, dashboard and client server."""
    cloud: CloudSpec | None = None
    """What `up` launches, where the provider is one that it knows. It has no keys yet.

    None also where the file's name or provider is such that `up` could have launched nothing.
    """
    worker_types: tuple[WorkerType, ...] = ()
    """One for each of the cloud's node types, in a plan for the hosts that `up` launches."""
