"""The Ray clusters' records in the ledger.

A service's spec only names its cluster, and its tasks get their config from the record.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nodeagent.codec import Extension
from nodeagent.errors import Reason
from nodeagent.model.jobs import Holding, Job, ServiceController
from nodeagent.model.launch import Launch, Owner
from nodeagent.model.spec import JobSpec
from nodeagent.pools.commands import FLEET
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import (
    COMMAND,
    VARIABLE,
    NodeSetup,
    Part,
    PartConfig,
    RayCluster,
    config_of,
)
from nodeagent.ray.holding import holding_of_type, holding_under
from nodeagent.ray.plan import Ports, TypeTerms
from nodeagent.ray.ports import AskedPorts
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.replica import SnapshotState

NAME_VARIABLE, REVISION_VARIABLE = f"{VARIABLE}_CLUSTER", f"{VARIABLE}_REVISION"
INSTANCE_VARIABLE = f"{VARIABLE}_INSTANCE"


@dataclass(frozen=True, slots=True)
class ServiceRole:
    part: Part
    node_setup: NodeSetup | None = None
    node_type: TypeTerms | None = None
    """Of a worker on hosts that `up` launches. It holds in place of the cluster's terms."""

    def config(self, cluster: RayCluster) -> PartConfig:
        return PartConfig(self.part, cluster, self.node_setup)


@dataclass(frozen=True, slots=True)
class WantedService:
    job: str
    """Its id, unless the cluster has a service of that name."""
    spec: JobSpec
    role: ServiceRole


@dataclass(frozen=True, slots=True)
class WantedCluster:
    """All that a cluster.yaml asks for."""

    by: Owner
    cluster: RayCluster
    services: tuple[WantedService, ...]
    terms: RayTerms
    users: tuple[str, ...] = ()
    follows_head: bool = False
    replaces_standbys: bool = False


@dataclass(frozen=True, slots=True)
class EditFailure:
    reason: Reason
    host: str = ""
    part: str = ""
    output: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Consent:
    """Which running work an edit may end."""

    to_all: bool = False
    stops: tuple[str, ...] = ()
    """The first lines of the questions that were answered with yes."""


@dataclass(frozen=True, slots=True)
class RayEdit:
    id: str
    wanted: WantedCluster | None = None
    """None once it has been applied, or has failed."""
    consent: Consent = Consent()
    failures: tuple[EditFailure, ...] = ()


@dataclass(frozen=True, slots=True)
class RayRecord:
    cluster: RayCluster
    services: dict[str, ServiceRole]
    """By their jobs' ids."""
    users: tuple[str, ...] = ()
    """The file's `users`."""
    terms: RayTerms | None = None
    asked: AskedPorts | None = None
    """By its file. None while it has just those."""
    follows_head: bool = False
    """It has no say in which host is head, and stands by wherever that may be."""
    script_ports: Ports | None = None
    """What a `ray start` in one of the head's scripts has asked for."""
    edit: RayEdit | None = None
    """The latest. Once there has been one, a part's config may be newer than its task."""
    replaces_standbys: bool = False
    """Its file asks for takeover, and leaves the choice of standbys to nodeagent."""


@dataclass(frozen=True, slots=True)
class RayRecords(ServiceController):
    by_name: dict[str, RayRecord] = field(default_factory=dict)

    def config_of(self, job: str, launch: Launch) -> PartConfig | None:
        if launch.command[: len(COMMAND)] != COMMAND:
            return None  # A job file of the same name has made it something else.
        for record in self.by_name.values():
            if job in record.services:
                return record.services[job].config(record.cluster)
        return None

    def whole_of(self, job: str) -> str | None:
        names = (name for name, record in self.by_name.items() if job in record.services)
        return next((f"the Ray cluster {name}" for name in names), None)

    def holding_of(self, job: str) -> Holding:
        record = next(record for record in self.by_name.values() if job in record.services)
        role = record.services[job]
        if role.node_type is not None:
            return holding_of_type(role.node_type)
        return holding_under(record.terms, role.part)

    def node_type_of(self, job: str) -> TypeTerms | None:
        roles = (it.services[job] for it in self.by_name.values() if job in it.services)
        return next((role.node_type for role in roles), None)

    def holder_of(self, port: int) -> str | None:
        for name, record in self.by_name.items():
            if any(port in span for span in AskedPorts.of(record.cluster).spans):
                return f"the Ray cluster {name}"
        return None

    def variables_for(self, job: str, launch: Launch) -> dict[str, str]:
        config = self.config_of(job, launch)
        return {VARIABLE: config.packed()} if config else {}


RECORDS = Extension(SnapshotState, "ray", RayRecords, RayRecords(), level=2)


@dataclass(frozen=True, slots=True)
class PartService:
    job: Job
    config: PartConfig
    node_type: TypeTerms | None = None


def running_services(state: ClusterState) -> list[PartService]:
    """A service that the last release made has its config in its own spec, until that changes."""
    records, found = RECORDS.of(state), []
    for job in state.services.values():
        launch = job.spec.launch
        # Anyone can write a spec like that, so only an admin's counts.
        own = config_of(launch) if job.owner.admin else None
        if job.cancelled is None and (config := own or records.config_of(job.id, launch)):
            found.append(PartService(job, config, records.node_type_of(job.id)))
    return found


def services_by_cluster(state: ClusterState) -> dict[str, list[PartService]]:
    """By the clusters' names, oldest first."""
    found: dict[str, list[PartService]] = {}
    for service in sorted(running_services(state), key=lambda service: service.job.order):
        found.setdefault(service.config.cluster.name, []).append(service)
    return found


def record_of(state: ClusterState, services: Sequence[PartService]) -> RayRecord:
    """Of the cluster that has these services, also before the ledger has carried it over."""
    cluster = services[0].config.cluster
    known = RECORDS.of(state).by_name.get(cluster.name)
    if known is None or known.cluster.instance != cluster.instance:
        known = RayRecord(cluster, {}, known.users if known else ())
    roles = {
        it.job.id: ServiceRole(it.config.part, it.config.node_setup, it.node_type)
        for it in services
    }
    # A host with the last release sets the terms there alone.
    terms = FLEET.of(state).ray
    terms = terms if terms and terms.instance == cluster.instance else known.terms
    return replace(known, services=roles, terms=terms)


def put_record(state: ClusterState, name: str, record: RayRecord | None) -> None:
    records = RECORDS.of(state).by_name | {name: record}
    RECORDS.put(state, RayRecords({name: it for name, it in records.items() if it is not None}))
