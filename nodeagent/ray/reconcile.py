"""Making a Ray cluster's record and services what its file asks for.

- The record, the services and the pools' terms change together, or not at all.
- A cluster keeps the secrets that it was created with, whatever a later command has made up.
- A revision in a service's spec is what restarts its tasks. Any other change leaves them running.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.pools.commands import FLEET, SetRayTerms
from nodeagent.ray.config import Part, PartConfig, RayCluster
from nodeagent.ray.mount_clash import require_own_mounts
from nodeagent.ray.ports import AskedPorts, free_slot, with_ports
from nodeagent.ray.record import (
    INSTANCE_VARIABLE,
    NAME_VARIABLE,
    REVISION_VARIABLE,
    PartService,
    RayEdit,
    RayRecord,
    WantedCluster,
    WantedService,
    put_record,
    record_of,
    services_by_cluster,
)
from nodeagent.ray.restarts import needs_restart
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.job_commands import Cancel, Submit, require_room

MOST_CLUSTERS_OF_A_USER = 8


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
        owners = [each.owner.name for each in others if each.owner]
        if wanted.owner and owners.count(wanted.owner.name) >= MOST_CLUSTERS_OF_A_USER:
            message = f"You already have {MOST_CLUSTERS_OF_A_USER} Ray clusters; take one down."
            raise Refusal("too_many_ray_clusters", message)
        return with_ports(replace(wanted, slot=free_slot(wanted, others)), asked, None, others)
    before, script = running.asked or AskedPorts.of(running.cluster), running.script_ports
    if asked == before:
        return running.cluster
    changed = with_ports(
        running.cluster, asked.with_script(script), before.with_script(script), others
    )
    return replace(changed, private_dashboard=wanted.private_dashboard)


@dataclass(frozen=True, slots=True)
class ServiceChange:
    old: PartService | None
    submit: Submit
    config: PartConfig
    restarts: bool

    @property
    def name(self) -> str:
        return self.submit.spec.name or ""

    @property
    def action(self) -> str:
        if self.old is None:
            return "created"
        same = (self.old.job.spec, self.old.config) == (self.submit.spec, self.config)
        return "unchanged" if same else "updated"

    @property
    def is_for_tasks(self) -> bool:
        """As against a change of only the hosts that run it."""
        return self.old is not None and (self.restarts or self.old.config != self.config)


class Reconciliation:
    """Making one raises what would refuse it, and changes nothing."""

    def __init__(
        self, state: ClusterState, wanted: WantedCluster, restarted: Collection[str] | None
    ) -> None:
        """`restarted` names services to restart beside those that must. None is all that change."""
        self._state, self._wanted, clusters = state, wanted, services_by_cluster(state)
        self.running = clusters.pop(wanted.cluster.name, [])
        self._old = record_of(state, self.running) if self.running else None
        for each in (wanted.cluster, *([self._old.cluster] if self._old else ())):
            require_owner(each, wanted.by)
        self._others = [services[0].config.cluster for services in clusters.values()]
        require_own_mounts(wanted, self.running, clusters)
        self._one_leads = not all(record_of(state, it).follows_head for it in clusters.values())
        self.cluster = updated_cluster(wanted.cluster, self._old, self._others)
        by_name = {service.job.spec.name: service for service in self.running}
        self.changes = [
            self._change(each, by_name.pop(each.spec.name, None), restarted)
            for each in wanted.services
        ]
        self.dropped = list(by_name.values())
        self._require_all_accepted()

    def _change(
        self, wanted: WantedService, old: PartService | None, restarted: Collection[str] | None
    ) -> ServiceChange:
        spec, config = wanted.spec, wanted.role.config(self.cluster)
        restarts = old is not None and (
            needs_restart(old, spec, config)
            or (old.config != config if restarted is None else spec.name in restarted)
        )
        env = old.job.spec.launch.env if old else {}
        if old is None or restarts:
            revision = env.get(REVISION_VARIABLE, "")
            env = {
                NAME_VARIABLE: self.cluster.name,
                INSTANCE_VARIABLE: self.cluster.instance,
                REVISION_VARIABLE: str(int(revision) + 1) if revision.isdecimal() else "1",
            }
        spec = replace(spec, launch=replace(spec.launch, env=env))
        head = self._state.hosts.get(self._state.lease.node or "")
        # The head may have moved since the file was read.
        follows = self._old and self._old.follows_head and config.part is not Part.WORKER
        if follows and head and not head.allowed_by(spec.hosts):
            spec = replace(spec, hosts=(*spec.hosts, head.name))
        owner = old.job.owner if old else self._wanted.by
        return ServiceChange(old, Submit(wanted.job, owner, spec, by_name=True), config, restarts)

    def _require_all_accepted(self) -> None:
        """Tries them on a copy of the hosts and the jobs that they concern."""
        state, submits = self._state, [change.submit for change in self.changes]
        names = {(submit.spec.name, submit.owner.name) for submit in submits}
        own = {service.job.id for service in self.running}
        jobs = [it for it in state.unfinished.values() if (it.spec.name, it.owner.name) in names]
        for job in jobs:
            # Taking it over would give the record's trust to tasks that its owner has written.
            if job.id not in own and job.cancelled is None:
                remedy = "cancel it, or choose another cluster_name"
                message = f"Job {job.id} is already named {job.spec.name}; {remedy}."
                raise Refusal("name_in_use", message)
        hosts = tuple(state.hosts.values())
        copy = ClusterState(FrozenState(hosts, tuple(jobs), level=state.level))
        actions = [submit.apply(copy, 0.0).action for submit in submits]
        require_room(state, actions.count("created"))

    @property
    def replaces_an_edit(self) -> bool:
        return bool(self._old and self._old.edit and self._old.edit.wanted)

    def stopped_workers(self) -> set[str]:
        """The ids of the nodes on which a worker that runs now would stop."""
        # With every copy of Ray's state gone, the workers start afresh.
        copies = self._running_on(Part.REDIS)
        if copies and not any(self._is_listed(*copy) for copy in copies):
            return {node for _, node in self._running_on(Part.WORKER)}
        return self._stopped(Part.WORKER)

    def stops_head(self) -> bool:
        return bool(self._stopped(Part.HEAD))

    def _stopped(self, part: Part) -> set[str]:
        restarted = {change.name for change in self.changes if change.restarts}
        running = self._running_on(part)
        return {it for name, it in running if name in restarted or not self._is_listed(name, it)}

    def _running_on(self, part: Part) -> list[tuple[str, str]]:
        """Each service's name, with the id of a node."""
        jobs = (service.job for service in self.running if service.config.part is part)
        return [(job.spec.name or "", it.node) for job in jobs for it in job.live_attempts()]

    def _is_listed(self, service: str, node: str) -> bool:
        specs = (change.submit.spec for change in self.changes if change.name == service)
        return any(self._state.hosts[node].allowed_by(spec.hosts) for spec in specs)

    def carry_out(self, at: float, edit: RayEdit | None = None) -> None:
        state, wanted, old, name = self._state, self._wanted, self._old, self.cluster.name
        # While the record has them, they refuse a change.
        put_record(state, name, old and replace(old, services={}))
        roles = {}
        for change, each in zip(self.changes, wanted.services, strict=True):
            if change.old is not None and not change.restarts:
                job = change.old.job
                spec = replace(job.spec, launch=change.submit.spec.launch)
                state.put_job(job if spec == job.spec else replace(job, spec=spec))
            job_id = change.submit.apply(state, at).job or ""
            roles[job_id] = each.role
        for service in self.dropped:
            Cancel(service.job.id, wanted.by).apply(state, at)
        asked = AskedPorts.of(wanted.cluster)
        terms = replace(wanted.terms, instance=self.cluster.instance)
        record = RayRecord(
            self.cluster,
            roles,
            wanted.users,
            terms,
            None if asked == AskedPorts.of(self.cluster) else asked,
            old.follows_head if old else wanted.follows_head or self._one_leads,
            old.script_ports if old else None,
            edit or (RayEdit("") if old and old.edit else None),
            wanted.replaces_standbys,
        )
        put_record(state, name, record)
        changed = self.dropped or any(change.action != "unchanged" for change in self.changes)
        if not record.follows_head and (changed or terms != FLEET.of(state).ray):
            SetRayTerms(terms).apply(state, at)
