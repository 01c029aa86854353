"""The ledger's commands that set a Ray cluster and take it down.

- Each command changes the record, its services and the pools' terms together, or nothing.
- A cluster keeps the secrets that it was created with, whatever a later command has made up.
- A change of a service's config raises a revision in its spec, which is what restarts its tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import ANYONE, LEADER_ONLY
from nodeagent.model.spec import JobSpec
from nodeagent.pools.commands import FLEET, SetRayTerms
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import Part, RayCluster
from nodeagent.ray.ports import AskedPorts, free_slot, with_ports
from nodeagent.ray.record import (
    INSTANCE_VARIABLE,
    NAME_VARIABLE,
    REVISION_VARIABLE,
    PartService,
    RayRecord,
    ServiceRole,
    put_record,
    record_of,
    services_by_cluster,
)
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.job_commands import Cancel, Submit, require_room

MOST_CLUSTERS_OF_A_USER = 8


@dataclass(frozen=True, slots=True)
class WantedService:
    job: str
    """Its id, unless the cluster has a service of that name."""
    spec: JobSpec
    role: ServiceRole


def require_owner(cluster: RayCluster, by: Owner) -> None:
    """Admins share their clusters. A user's runs as that user, so an admin's file is not for it."""
    if (cluster.owner and cluster.owner.name) != (None if by.admin else by.name):
        whose = cluster.owner.name if cluster.owner else "the admins"
        message = f"The Ray cluster {cluster.name} belongs to {whose}; choose another cluster_name."
        raise Refusal("ray_cluster_exists", message)


def updated_cluster(
    wanted: RayCluster, running: RayRecord | None, others: Sequence[RayCluster] = ()
) -> RayCluster:
    asked = AskedPorts.of(wanted)
    if running is None:
        own = [
            it for it in others if it.owner and wanted.owner and it.owner.name == wanted.owner.name
        ]
        if len(own) >= MOST_CLUSTERS_OF_A_USER:
            message = f"You already have {len(own)} Ray clusters; take one down first."
            raise Refusal("too_many_ray_clusters", message)
        return with_ports(replace(wanted, slot=free_slot(wanted, others)), asked, None, others)
    before = running.asked or AskedPorts.of(running.cluster)
    changed = with_ports(running.cluster, asked, before, others)
    # Any difference restarts every part, which a file that has not changed must not do.
    if changed == running.cluster:
        return changed
    return replace(changed, private_dashboard=wanted.private_dashboard)


@dataclass(frozen=True, slots=True)
class SetRayCluster(Command):
    """The outcome's action has a word for each of `services`: created, updated or unchanged."""

    PERMISSION = ANYONE
    LEVEL = 2
    by: Owner
    cluster: RayCluster
    services: tuple[WantedService, ...]
    terms: RayTerms
    users: tuple[str, ...] = ()
    follows_head: bool = False

    def apply(self, state: ClusterState, at: float) -> Outcome:
        name, clusters = self.cluster.name, services_by_cluster(state)
        running = clusters.pop(name, [])
        old = record_of(state, running) if running else None
        for each in (self.cluster, *([old.cluster] if old else ())):
            require_owner(each, self.by)
        others = [services[0].config.cluster for services in clusters.values()]
        cluster = updated_cluster(self.cluster, old, others)
        by_name = {service.job.spec.name: service for service in running}
        submits = [self._submit(s, cluster, by_name.get(s.spec.name)) for s in self.services]
        _require_all_accepted(state, submits, running, at)

        # While the record has them, they refuse a change.
        put_record(state, name, old and replace(old, services={}))
        outcomes = [submit.apply(state, at) for submit in submits]
        roles = {o.job or "": s.role for o, s in zip(outcomes, self.services, strict=True)}
        dropped = [service.job.id for service in running if service.job.id not in roles]
        for job in dropped:
            Cancel(job, self.by).apply(state, at)
        terms, asked = replace(self.terms, instance=cluster.instance), AskedPorts.of(self.cluster)
        follows = old.follows_head if old else self.follows_head or bool(others)
        record = RayRecord(cluster, roles, self.users, terms, follows_head=follows)
        put_record(
            state, name, replace(record, asked=None if asked == AskedPorts.of(cluster) else asked)
        )
        actions = [outcome.action for outcome in outcomes]
        changed = dropped or set(actions) != {"unchanged"} or terms != FLEET.of(state).ray
        if changed and not follows:
            SetRayTerms(terms).apply(state, at)
        return Outcome(" ".join(actions))

    def _submit(
        self, wanted: WantedService, cluster: RayCluster, old: PartService | None
    ) -> Submit:
        env = old.job.spec.launch.env if old else {}
        if old is None or old.config != wanted.role.config(cluster):
            revision = env.get(REVISION_VARIABLE, "")
            env = {
                NAME_VARIABLE: cluster.name,
                INSTANCE_VARIABLE: cluster.instance,
                REVISION_VARIABLE: str(int(revision) + 1) if revision.isdecimal() else "1",
            }
        spec = replace(wanted.spec, launch=replace(wanted.spec.launch, env=env))
        return Submit(wanted.job, old.job.owner if old else self.by, spec, by_name=True)


def _require_all_accepted(
    state: ClusterState, submits: Sequence[Submit], running: Sequence[PartService], at: float
) -> None:
    """Tries them on a copy of the hosts and the jobs that they concern."""
    names = {(submit.spec.name, submit.owner.name) for submit in submits}
    own = {service.job.id for service in running}
    jobs = tuple(it for it in state.unfinished.values() if (it.spec.name, it.owner.name) in names)
    for job in jobs:
        # An update would leave its tasks running with their owner's spec, and the record's trust.
        if job.id not in own and job.cancelled is None:
            remedy = "cancel it, or choose another cluster_name"
            raise Refusal(
                "name_in_use", f"Job {job.id} is already named {job.spec.name}; {remedy}."
            )
    trial = ClusterState(FrozenState(tuple(state.hosts.values()), jobs, level=state.level))
    actions = [submit.apply(trial, at).action for submit in submits]
    require_room(state, actions.count("created"))


@dataclass(frozen=True, slots=True)
class AddRayStandby(Command):
    """For a cluster that follows the head, when a host that is none of its own has become that."""

    PERMISSION = LEADER_ONLY
    LEVEL = 2
    name: str
    host: str

    def apply(self, state: ClusterState, at: float) -> None:
        if not (services := services_by_cluster(state).get(self.name)):
            return
        record = record_of(state, services)
        put_record(state, self.name, replace(record, services={}))
        try:
            for job in (it.job for it in services if it.config.part is not Part.WORKER):
                spec = replace(job.spec, hosts=tuple(dict.fromkeys((*job.spec.hosts, self.host))))
                Submit(f"{job.id}+", job.owner, spec, by_name=True).apply(state, at)
        finally:
            put_record(state, self.name, record)


@dataclass(frozen=True, slots=True)
class DropRayCluster(Command):
    PERMISSION = ANYONE
    """`require_may_take_down` decides, once the cluster is found."""
    LEVEL = 2
    name: str
    by: Owner

    def apply(self, state: ClusterState, at: float) -> None:
        services = services_by_cluster(state).get(self.name, [])
        for service in services[:1]:
            require_may_take_down(self.name, service.job.owner, self.by)
        for service in services:
            Cancel(service.job.id, self.by).apply(state, at)
        put_record(state, self.name, None)


def require_may_take_down(name: str, owner: Owner, by: Owner) -> None:
    if not (by.admin or (by.name == owner.name and not owner.admin)):
        who = "an admin" if owner.admin else f"{owner.name} or an admin"
        raise Refusal("forbidden", f"Only {who} may take the Ray cluster {name} down.")
