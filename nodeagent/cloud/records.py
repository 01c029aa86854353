"""A cluster's cloud, as its file and the ledger have it, and the instances that the cloud lists."""

import enum
import json
from dataclasses import dataclass, field, replace

from nodeagent.errors import Refusal

KINDS = ("aws", "azure")
SECRET_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


@dataclass(frozen=True, slots=True)
class CloudNodeType:
    """One of `available_node_types`, or the head's type as the standbys use it."""

    name: str
    node_config: str = field(repr=False)
    """As JSON, since only the cloud knows its form."""
    hosts: tuple[str, ...] = ()
    """A node name for each instance that it may have. The first is launched first."""
    least: int = 0
    leads: bool = False
    """Its hosts are the head and the standbys. They may launch instances, and are never spot."""


@dataclass(frozen=True, slots=True)
class CloudSpec:
    cluster: str
    """The file's `cluster_name`, with which every instance is tagged."""
    kind: str
    provider: str = field(repr=False)
    """The file's `provider`, as JSON."""
    auth: str = field(repr=False)
    """The file's `auth`, as JSON. Its paths are of the machine that runs `up`."""
    ssh_user: str
    node_types: tuple[CloudNodeType, ...]
    """The one that leads comes first."""
    max_workers: int
    """Of all the other types together."""
    owner_key: str = ""
    """The public key with which the user logs in, on every instance."""
    launch_key: str = ""
    """The public key with which the head logs in to an instance that it has launched."""
    launch_secret: str = field(default="", repr=False)
    """The private half of that. It is in the ledger, and is never given to the cloud."""

    def type_of(self, host: str) -> CloudNodeType | None:
        return next((each for each in self.node_types if host in each.hosts), None)

    def secrets(self) -> list[str]:
        """Those that the file's `provider` holds."""
        given = json.loads(self.provider).get("aws_credentials")
        names = SECRET_KEYS if isinstance(given, dict) else ()
        return [str(given[name]) for name in names if given.get(name)]

    def for_hosts(self) -> "CloudSpec":
        """Without those secrets, since a host has its instance's role."""
        if not self.secrets():
            return self
        provider = json.loads(self.provider)
        for name in SECRET_KEYS:
            provider["aws_credentials"].pop(name, None)
        return replace(self, provider=json.dumps(provider))


@dataclass(frozen=True, slots=True)
class InstanceShape:
    """What the cloud says of a node type. None is unknown."""

    instance_type: str
    spot: bool = False
    cpus: int | None = None
    memory: int | None = None
    gpus: int = 0
    gpu_model: str | None = None
    gpu_memory: int | None = None
    """In bytes, as `memory` is."""
    keeps_disk: bool = False
    """Ending such an instance stops it. Otherwise it is terminated, and its disk is deleted."""


class InstanceState(enum.StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    STOPPING = "stopping"
    """Or being terminated."""
    STOPPED = "stopped"


@dataclass(frozen=True, slots=True)
class Instance:
    """One with this cluster's tags. A terminated one is not listed."""

    id: str
    host: str
    """The node name that it was launched for."""
    node_type: str
    state: InstanceState
    launch: str = ""
    """Names the launch that made it or last started it."""
    leads: bool = False
    spot: bool = False
    private_ip: str | None = None
    address: str | None = None
    """Where `up` logs in: the public address, unless the file has `use_internal_ips`."""
    keeps_disk: bool = True
    """In a listing: ending it stops it, whatever its node type has become since its launch."""

    @property
    def is_on(self) -> bool:
        return self.state in (InstanceState.PENDING, InstanceState.RUNNING)


class CloudError(Refusal):
    """The message has the cloud's own words."""
