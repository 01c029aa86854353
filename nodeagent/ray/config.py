"""What each part of a Ray cluster is told. It travels in its task's environment."""

import base64
import enum
import functools
import hashlib
from dataclasses import dataclass, field

from nodeagent.codec import Codec, Malformed, stored_as
from nodeagent.model.launch import Launch, Owner
from nodeagent.ray.plan import FileMount, NodeRole, Ports, ShellCommand

COMMAND = ("nodeagent", "ray-part")
"""Each agent runs it with its own Python, so it need not be on any PATH."""
VARIABLE = "NODEAGENT_RAY"
FOLDER_VARIABLE = "NODEAGENT_RAY_FOLDER"
BOOT_VARIABLE = "NODEAGENT_RAY_BOOT"
DOCKER_VARIABLE = "NODEAGENT_RAY_DOCKER"
HOST_ENV_VARIABLE = "NODEAGENT_RAY_HOST_ENV"
"""The names in the agent's `env` setting."""
UPLOAD_VARIABLE = "NODEAGENT_RAY_UPLOAD"
LOOPBACK = "127.0.0.1"
FORWARDER_IP = "127.0.0.2"
"""Ray would replace 127.0.0.1 with the node's own address."""
RECONNECT_SECONDS = 7 * 24 * 3600
SLOTS, FIRST_SLOT_PORT, PORTS_IN_A_SLOT = 64, 31000, 20
"""Above the first head's worker ports, and below the kernel's passing ones."""
WAITING_FOR_HEAD = "waiting_for_head"
"""The code of a part's progress."""
DASHBOARD_MISSING, DASHBOARD_OFF = "no_dashboard", "dashboard_off"
"""The codes of a head's remark. The second is by choice, so it is no warning."""
ENDS_WORK = "ends_work"
"""The code that refuses an edit until it is agreed to."""


class Part(enum.StrEnum):
    FORWARDER = "forwarder"
    REDIS = "redis"
    STANDBY = "standby"
    HEAD = "head"
    WORKER = "worker"
    DRIVER = "driver"


@dataclass(frozen=True, slots=True)
class RayCluster:
    name: str
    instance: str
    """New at each `up` that follows a `down`, so that nothing of the old cluster is used."""
    token: str = field(repr=False)
    redis_password: str = field(repr=False)
    ports: Ports = field(default_factory=Ports)
    own_ports_from: int = 6380
    private_dashboard: bool = False
    """The head's dashboard is on its loopback, and other hosts reach it through a tunnel."""
    slot: int = 0
    """No two clusters have the same. It gives each a block of ports, and names of its own."""
    owner: Owner | None = None
    """The ordinary user whose rights it is held to. None for an admin's cluster."""

    def slot_port(self, number: int) -> int:
        """0 to 6 stand in for the file's ports where another cluster has those."""
        return FIRST_SLOT_PORT + self.slot * PORTS_IN_A_SLOT + number

    @property
    def suffix(self) -> str:
        """For containers and temp folders, which several files may give the same name."""
        return (f"-{self.slot}" if self.slot else "") + (f"-{self.owner.uid}" if self.owner else "")

    @property
    def gcs_port(self) -> int:
        return self.own_ports_from

    @property
    def redis_port(self) -> int:
        return self.own_ports_from + 1

    @property
    def dashboard_port(self) -> int:
        return self.own_ports_from + 2

    @property
    def client_port(self) -> int:
        return self.own_ports_from + 3

    @property
    def address(self) -> str:
        return f"{FORWARDER_IP}:{self.ports.gcs}"

    @property
    def dashboard(self) -> str:
        return f"http://127.0.0.1:{self.ports.dashboard}"

    def needs_tunnel(self, head_ip: str) -> bool:
        return self.private_dashboard and head_ip != LOOPBACK

    def environment(self) -> dict[str, str]:
        return environment_with(self.token)


def environment_with(token: str) -> dict[str, str]:
    """What every Ray process and client needs."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(RECONNECT_SECONDS),
    }


@dataclass(frozen=True, slots=True)
class NodeSetup:
    """All that goes into a head or a worker."""

    role: NodeRole
    user: str | None = None
    initialization: tuple[ShellCommand, ...] = ()
    mounts: tuple[FileMount, ...] = ()
    upload: str | None = None
    drain_timeout: float = 0.0


@dataclass(frozen=True, slots=True)
class PartConfig:
    part: Part
    cluster: RayCluster
    node_setup: NodeSetup | None = field(default=None, metadata=stored_as("recipe"))

    def packed(self) -> str:
        return base64.b64encode(_PART_CONFIG.encode(self)).decode()


_PART_CONFIG: Codec[PartConfig] = Codec(PartConfig)


@functools.lru_cache(16)
def unpack(text: str) -> PartConfig:
    return _PART_CONFIG.decode(base64.b64decode(text))


def config_of(launch: Launch) -> PartConfig | None:
    if launch.command[: len(COMMAND)] != COMMAND or launch.image is not None:
        return None
    try:
        config = unpack(launch.env.get(VARIABLE, ""))
    except (Malformed, ValueError):
        return None
    return config if config.cluster.instance.isalnum() else None


def digest(*things: object) -> str:
    """Give it only text and numbers, whose form no release changes."""
    return hashlib.sha256(repr(things).encode(errors="backslashreplace")).hexdigest()[:24]
