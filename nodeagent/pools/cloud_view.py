"""The cloud as people see it. It has neither the private key nor the file's provider section."""

from dataclasses import dataclass, field

from nodeagent.errors import Reason
from nodeagent.pools.records import Fleet, Power


@dataclass(slots=True)
class CloudReport:
    """What a head has lately heard from the cloud, beyond the ledger. Times are wall-clock."""

    listed_at: float | None = None
    error: Reason | None = None
    """Of the last listing."""
    failing_since: float | None = None
    spared: dict[str, str] = field(default_factory=dict)
    """Instances that serve no name and are left running, each with why."""
    unended: dict[str, str] = field(default_factory=dict)
    """Those that the cloud refuses to end, each with its words."""
    steps: dict[str, str] = field(default_factory=dict)
    """Of the hosts that are being installed."""


@dataclass(frozen=True, slots=True)
class NodeTypeView:
    name: str
    pool: str
    least: int
    most: int
    instance_type: str
    spot: bool


@dataclass(frozen=True, slots=True)
class CloudView:
    cluster: str
    kind: str
    launch_key: str
    launching: bool
    max_workers: int
    node_types: tuple[NodeTypeView, ...]
    unanswered: tuple[str, ...]
    """The names whose launch has yet to give an instance."""
    listed_at: float | None = None
    error: Reason | None = None
    failing_since: float | None = None
    spared: dict[str, str] = field(default_factory=dict)
    unended: dict[str, str] = field(default_factory=dict)


def cloud_view(fleet: Fleet, report: CloudReport) -> CloudView | None:
    if (spec := fleet.cloud) is None:
        return None
    node_types = tuple(
        NodeTypeView(it.name, pool.spec.name, it.least, len(it.hosts), has.instance_type, has.spot)
        for it in spec.node_types
        if it.hosts and (pool := fleet.pool_of(it.hosts[0])) and (has := pool.spec.instance_shape)
    )
    unanswered = tuple(
        machine.name
        for _, machine in fleet.cloud_machines()
        if machine.power is Power.STARTING and not machine.instance and machine.run is None
    )
    return CloudView(
        spec.cluster, spec.kind, spec.launch_key, fleet.launching, spec.max_workers, node_types,
        unanswered, report.listed_at, report.error, report.failing_since, dict(report.spared),
        dict(report.unended),
    )  # fmt: skip
