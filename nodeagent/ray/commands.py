"""The ledger's commands that set a Ray cluster, edit it and take it down."""

from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import ANYONE, admins
from nodeagent.pools.cloud_commands import SetCloud
from nodeagent.ray.config import Part, config_of
from nodeagent.ray.launched import LAUNCHED, LaunchedFile
from nodeagent.ray.plan import Ports
from nodeagent.ray.ports import AskedPorts, with_ports
from nodeagent.ray.reconcile import Reconciliation
from nodeagent.ray.record import (
    RECORDS,
    EditFailure,
    RayEdit,
    WantedCluster,
    put_record,
    record_of,
    services_by_cluster,
)
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.job_commands import Cancel, Submit

BY_AN_AGENT = admins("look after a Ray cluster")
"""No route leads to these."""


@dataclass(frozen=True, slots=True)
class SetRayCluster(Command, WantedCluster):
    """At once, restarting each part that changes. It replaces an edit that is being tried.

    The outcome's action has a word for each of `services`: created, updated or unchanged.
    """

    PERMISSION = ANYONE
    LEVEL = 2

    def apply(self, state: ClusterState, at: float) -> Outcome:
        reconciliation = Reconciliation(state, self, restarted=None)
        reconciliation.carry_out(at)
        return Outcome(" ".join(change.action for change in reconciliation.changes))


@dataclass(frozen=True, slots=True)
class SetRayCloud(Command):
    """It launches no worker: `min_workers` is the Ray cluster's to hold, and ends with that."""

    PERMISSION = SetCloud.PERMISSION
    LEVEL = 2
    cloud: SetCloud
    file: LaunchedFile

    def apply(self, state: ClusterState, at: float) -> Outcome:
        outcome = self.cloud.apply(state, at)
        LAUNCHED.put(state, self.file)
        return outcome


@dataclass(frozen=True, slots=True)
class BeginRayEdit(Command):
    """It replaces an edit that is being tried."""

    PERMISSION = ANYONE
    LEVEL = 2
    edit: RayEdit

    def apply(self, state: ClusterState, at: float) -> None:
        wanted = self.edit.wanted
        assert wanted is not None
        if not (running := Reconciliation(state, wanted, restarted=()).running):
            raise Refusal("no_ray_cluster", f"{wanted.cluster.name} has just been taken down.")
        put_record(state, wanted.cluster.name, replace(record_of(state, running), edit=self.edit))


@dataclass(frozen=True, slots=True)
class EndRayEdit(Command):
    PERMISSION = BY_AN_AGENT
    LEVEL = 2
    name: str
    edit: str
    failures: tuple[EditFailure, ...] = ()
    """With any, the cluster stays as it is."""
    restarted: tuple[str, ...] = ()
    """The services whose trial has shown that they need it."""

    def apply(self, state: ClusterState, at: float) -> None:
        record, failures = RECORDS.of(state).by_name.get(self.name), self.failures
        if not (record and record.edit and record.edit.id == self.edit and record.edit.wanted):
            return
        if not failures:
            try:
                reconciliation = Reconciliation(state, record.edit.wanted, self.restarted)
            except Refusal as refusal:
                failures = (EditFailure(refusal.reason),)
            else:
                return reconciliation.carry_out(at, RayEdit(self.edit))
        put_record(state, self.name, replace(record, edit=RayEdit(self.edit, failures=failures)))


@dataclass(frozen=True, slots=True)
class SetScriptPorts(Command):
    """What the head's `ray start` has asked for. The forwarders are then sent the new ports."""

    PERMISSION = BY_AN_AGENT
    LEVEL = 2
    name: str
    ports: Ports

    def apply(self, state: ClusterState, at: float) -> None:
        clusters = services_by_cluster(state)
        running = clusters.pop(self.name, [])
        if not running or any(config_of(service.job.spec.launch) for service in running):
            return
        record, others = (
            record_of(state, running),
            [it[0].config.cluster for it in clusters.values()],
        )
        asked = record.asked or AskedPorts.of(record.cluster)
        before, now = asked.with_script(record.script_ports), asked.with_script(self.ports)
        if now != before:
            cluster = with_ports(record.cluster, now, before, others)
            record = replace(record, cluster=cluster, asked=asked, edit=record.edit or RayEdit(""))
        put_record(state, self.name, replace(record, script_ports=self.ports))


@dataclass(frozen=True, slots=True)
class AddRayStandby(Command):
    """For a cluster that follows the head, when another host has become that or a copy is lost."""

    PERMISSION = BY_AN_AGENT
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
