"""A Ray cluster's record in the ledger, and the commands that set it and take it down.

- Each command changes the record, its services and the pools' terms together, or nothing.
- A cluster keeps the secrets that it was created with, whatever a later command has made up.
- A service's spec only names its cluster, and its tasks get their config from the record. A change
  of that config raises a revision in the spec, which is what restarts them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nodeagent.cluster.assignments import TaskConfigSource
from nodeagent.codec import Extension
from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Launch, Owner
from nodeagent.model.permissions import admins
from nodeagent.model.spec import JobSpec
from nodeagent.pools.commands import FLEET, SetRayTerms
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
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.job_commands import Cancel, Submit, require_room
from nodeagent.state.replica import SnapshotState

NAME_VARIABLE, REVISION_VARIABLE = f"{VARIABLE}_CLUSTER", f"{VARIABLE}_REVISION"


@dataclass(frozen=True, slots=True)
class ServiceRole:
    part: Part
    node_setup: NodeSetup | None = None

    def config(self, cluster: RayCluster) -> PartConfig:
        return PartConfig(self.part, cluster, self.node_setup)


@dataclass(frozen=True, slots=True)
class RayRecord:
    cluster: RayCluster
    services: dict[str, ServiceRole]
    """By their jobs' ids."""
    users: tuple[str, ...] = ()
    """The file's `users`."""


@dataclass(frozen=True, slots=True)
class RayRecords(TaskConfigSource):
    by_name: dict[str, RayRecord] = field(default_factory=dict)

    def config_of(self, job: str, launch: Launch) -> PartConfig | None:
        if launch.command[: len(COMMAND)] != COMMAND:
            return None  # A job file of the same name has made it something else.
        for record in self.by_name.values():
            if job in record.services:
                return record.services[job].config(record.cluster)
        return None

    def variables_for(self, job: str, launch: Launch) -> dict[str, str]:
        config = self.config_of(job, launch)
        return {VARIABLE: config.packed()} if config else {}


RECORDS = Extension(SnapshotState, "ray", RayRecords, RayRecords(), level=2)


@dataclass(frozen=True, slots=True)
class PartService:
    job: Job
    config: PartConfig


def running_services(state: ClusterState) -> list[PartService]:
    """A service that the last release made has its config in its own spec, until that changes."""
    records, found = RECORDS.of(state), []
    for job in state.services.values():
        # Anyone can write a job like these, so only an admin's count.
        wanted = job.owner.admin and job.cancelled is None
        launch = job.spec.launch
        if wanted and (config := config_of(launch) or records.config_of(job.id, launch)):
            found.append(PartService(job, config))
    return found


def updated_cluster(wanted: RayCluster, running: RayCluster | None) -> RayCluster:
    if running is None:
        return wanted
    if running.name != wanted.name:
        raise Refusal(
            "ray_cluster_exists",
            f"The Ray cluster {running.name} runs here, and this file is for {wanted.name}; there "
            "can be only one, so take that down first with `nodeagentctl ray down`.",
        )
    changed = replace(running, ports=wanted.ports, own_ports_from=wanted.own_ports_from)
    # Any difference restarts every part, which a file that has not changed must not do.
    if changed == running:
        return running
    return replace(changed, private_dashboard=wanted.private_dashboard)


@dataclass(frozen=True, slots=True)
class WantedService:
    job: str
    """Its id, unless the cluster has a service of that name."""
    spec: JobSpec
    role: ServiceRole


@dataclass(frozen=True, slots=True)
class SetRayCluster(Command):
    """The outcome's action has a word for each of `services`: created, updated or unchanged."""

    PERMISSION = admins("start or change a Ray cluster")
    LEVEL = 2
    by: Owner
    cluster: RayCluster
    services: tuple[WantedService, ...]
    terms: RayTerms
    users: tuple[str, ...] = ()

    def apply(self, state: ClusterState, at: float) -> Outcome:
        running = running_services(state)
        cluster = updated_cluster(self.cluster, running[0].config.cluster if running else None)
        by_name = {service.job.spec.name: service for service in running}
        submits = [self._submit(s, cluster, by_name.get(s.spec.name)) for s in self.services]
        _require_all_accepted(state, submits, at)

        outcomes = [submit.apply(state, at) for submit in submits]
        roles = {o.job or "": s.role for o, s in zip(outcomes, self.services, strict=True)}
        dropped = [service.job.id for service in running if service.job.id not in roles]
        for job in dropped:
            Cancel(job, self.by).apply(state, at)
        RECORDS.put(state, RayRecords({cluster.name: RayRecord(cluster, roles, self.users)}))
        actions = [outcome.action for outcome in outcomes]
        terms = replace(self.terms, instance=cluster.instance)
        if dropped or set(actions) != {"unchanged"} or terms != FLEET.of(state).ray:
            SetRayTerms(terms).apply(state, at)
        return Outcome(" ".join(actions))

    def _submit(
        self, wanted: WantedService, cluster: RayCluster, old: PartService | None
    ) -> Submit:
        env = old.job.spec.launch.env if old else {}
        if old is None or old.config != wanted.role.config(cluster):
            revision = env.get(REVISION_VARIABLE, "")
            revision = str(int(revision) + 1) if revision.isdecimal() else "1"
            env = {NAME_VARIABLE: cluster.name, REVISION_VARIABLE: revision}
        spec = replace(wanted.spec, launch=replace(wanted.spec.launch, env=env))
        return Submit(wanted.job, old.job.owner if old else self.by, spec, by_name=True)


def _require_all_accepted(state: ClusterState, submits: Sequence[Submit], at: float) -> None:
    """Tries them on a copy of the hosts and the jobs that they concern."""
    names = {submit.spec.name for submit in submits}
    jobs = tuple(job for job in state.unfinished.values() if job.spec.name in names)
    trial = ClusterState(FrozenState(tuple(state.hosts.values()), jobs, level=state.level))
    actions = [submit.apply(trial, at).action for submit in submits]
    require_room(state, actions.count("created"))


@dataclass(frozen=True, slots=True)
class DropRayCluster(Command):
    PERMISSION = admins("take a Ray cluster down")
    LEVEL = 2
    name: str
    by: Owner

    def apply(self, state: ClusterState, at: float) -> None:
        for service in running_services(state):
            if service.config.cluster.name == self.name:
                Cancel(service.job.id, self.by).apply(state, at)
        records = RECORDS.of(state).by_name
        RECORDS.put(state, RayRecords({n: it for n, it in records.items() if n != self.name}))
