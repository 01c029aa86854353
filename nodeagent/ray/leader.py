"""What the leader knows of the Ray clusters, and how it gives each one's head a host."""

import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import viewer_of
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.election.lease import Move
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import Progress, Resources
from nodeagent.model.task import Attempt
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import expected_hosts
from nodeagent.pools.planner import planner_of
from nodeagent.ray import legacy
from nodeagent.ray.commands import AddRayStandby
from nodeagent.ray.config import COMMAND, Part, config_of
from nodeagent.ray.edits.leader import RayEditor
from nodeagent.ray.failover import HeadFailover
from nodeagent.ray.following import replacement
from nodeagent.ray.launched import LAUNCHED
from nodeagent.ray.layout import host_meant
from nodeagent.ray.queries import RAY, GetRay, Ray, RayService
from nodeagent.ray.record import (
    INSTANCE_VARIABLE,
    NAME_VARIABLE,
    RECORDS,
    PartService,
    record_of,
    services_by_cluster,
)
from nodeagent.ray.report import Reporter
from nodeagent.state.cluster_state import ClusterState

REVIEW_EVERY = 1.0
_PARTS: dict[tuple[str, ...], Part] = {(*COMMAND, part.value): part for part in Part}


def rays_of(node: Node, with_report: bool, only: str | None = None) -> list[Ray]:
    """Those that run, oldest first, and then those that are being taken down."""
    state, clusters = node.replica.state, services_by_cluster(node.replica.state)
    stopping: dict[str, list[RayService]] = {}
    for job in state.services.values():
        if job.cancelled and (found := _stopping(job)):
            stopping.setdefault(found[0], []).append(found[1])
    reporter, rays = _reporter(node) if with_report and clusters else None, []
    for name, running in clusters.items():
        # Anyone can write a job that looks like one of them.
        owner = running[0].job.owner
        own = [it for it in stopping.pop(name, []) if it.owner.admin or it.owner.name == owner.name]
        ray = _ray(state, running, own)
        wanted = reporter and only in (None, name)
        rays.append(replace(ray, report=reporter.report(running)) if reporter and wanted else ray)
    return rays + [Ray(services=tuple(some), leaving=name) for name, some in stopping.items()]


def _ray(state: ClusterState, running: list[PartService], stopping: list[RayService]) -> Ray:
    record, hosts = record_of(state, running), list(state.members())
    listing = [_listed(it.job, it.config.part, it.config.cluster.instance) for it in running]
    ray = Ray(record.cluster, (*stopping, *listing), terms=record.terms)
    standbys = list(filter(None, (host_meant(word, hosts) for word in ray.hosts_of(Part.REDIS))))
    setups = [each.config.node_setup for each in running if each.config.node_setup][:1]
    # With the token they can run anything as `ssh_user`.
    users = [setup.user for setup in setups]
    return replace(
        ray,
        standby_ips=tuple(host.facts.ip for host in standbys),
        users=tuple(filter(None, (*users, *record.users))),
        follows_head=record.follows_head,
        script_ports=record.script_ports,
        absent_ips=tuple(host.facts.ip for host in standbys if not host.in_service),
        mounts=setups[0].mounts if setups else (),
    )


def _stopping(job: Job) -> tuple[str, RayService] | None:
    """With the name of the cluster that the service was part of. The record may be gone."""
    launch = job.spec.launch
    if (part := _PARTS.get(launch.command)) is None:
        return None
    if job.owner.admin and (config := config_of(launch)):
        return config.cluster.name, _listed(job, part, config.cluster.instance)
    name, instance = launch.env.get(NAME_VARIABLE), launch.env.get(INSTANCE_VARIABLE, "")
    return (name, _listed(job, part, instance)) if name and instance else None


def _listed(job: Job, part: Part, instance: str) -> RayService:
    spec, live = job.spec, list(job.live_attempts())
    nodes, keys = tuple(each.node for each in live), tuple(each.key for each in live)
    name, cancelled = spec.name or job.id, job.cancelled is not None
    return RayService(job.id, name, job.owner, part, spec.hosts, cancelled, nodes, instance, keys)


def _in_brief(host: Host) -> Host:
    resources = Resources(docker_fault=host.facts.resources.docker_fault)
    return replace(host, facts=replace(host.facts, resources=resources), silent_since=0.0)


def _reporter(node: Node) -> Reporter:
    paused = list(node.leader.roles.paused_attempts(clock.now())) if node.leader else []

    def progress_of(attempt: Attempt) -> Progress | None:
        if node.leader and attempt in paused:
            reason = Reason("paused", "paused until its host renews the head's lease")
            lapsed_for = clock.now() - node.leader.roles.grantor.lapses_at
            return Progress(attempt.key, reason, time.time() - lapsed_for)
        contact = node.leader.term.contacts.get(attempt.node) if node.leader else None
        said = contact.report.condition.progress if contact and contact.report else ()
        return next((progress for progress in said if progress.key == attempt.key), None)

    viewer, head = viewer_of(node, clock.now()), node.replica.state.lease.node
    planner = planner_of(node)
    pools = planner.forecast().views if planner else ()
    machines = [machine for pool in pools for machine in pool.machines]
    return Reporter(viewer, progress_of, head, time.time(), machines)


class RayLeader:
    def __init__(self, driver: Driver, calls: Calls, background: Background) -> None:
        self._driver, self._failover = driver, HeadFailover()
        self.editor = RayEditor(
            driver, calls, background, lambda services: _reporter(driver.node).report(services)
        )
        calls.serve(RAY, self._answer)

    async def _answer(self, query: GetRay) -> AsyncGenerator[Ray, None]:
        node = query.answerer(self._driver.node)
        first, *others = rays_of(node, query.with_report, query.name) or [Ray()]
        state = node.replica.state
        pooled = expected_hosts(FLEET.of(state), state) if query.with_report else ()
        launched = LAUNCHED.of(state) if query.with_report else None
        first = replace(first, pooled=tuple(map(_in_brief, pooled)), launched=launched)
        for ray in (first, *others):
            edit = self.editor.report(ray.report.name) if ray.report and node.leader else None
            yield replace(ray, report=ray.report and replace(ray.report, edit=edit))

    async def run(self) -> None:
        while True:
            await self._driver.pause_until_leading(REVIEW_EVERY)
            state = self._driver.node.replica.state
            if state.level >= 2 and legacy.records_from_services(state) != RECORDS.of(state):
                await self._driver.ask(legacy.CarryOverRay())
            rays = [ray for ray in rays_of(self._driver.node, with_report=False) if ray.cluster]
            likely = [it for ray in rays if not ray.follows_head for it in ray.hosts_of(Part.HEAD)]
            for ray in rays:
                await self._give_head_a_host(ray.name or "", ray, likely)

    async def _give_head_a_host(self, name: str, ray: Ray, likely: Sequence[str]) -> None:
        """`likely` are the standbys of the cluster that chooses the head."""
        node, state = self._driver.node, self._driver.node.replica.state
        head = state.hosts.get(state.lease.node or "")
        if node.leader is None or head is None or state.lease.move is not None:
            return
        if ray.follows_head:
            for host in (head, *(host_meant(word, list(state.members())) for word in likely)):
                if host is not None and not host.allowed_by(ray.hosts_of(Part.HEAD)):
                    await self._driver.ask(AddRayStandby(name, host.name))
                    return
            if (record := RECORDS.of(state).by_name.get(name)) and record.replaces_standbys:
                standbys, own = ray.hosts_of(Part.REDIS), ray.hosts_of(Part.FORWARDER)
                pooled = {it for pool in FLEET.of(state).pools.values() for it in pool.machines}
                if host := replacement(standbys, own, list(state.members()), pooled):
                    await self._driver.ask(AddRayStandby(name, host.name))
        elif services := services_by_cluster(state).get(name):
            eligible = {host.name for host in state.members() if host.facts.head_priority}
            report = _reporter(node).report(services)
            heir = self._failover.successor(report, head.name, eligible, clock.now())
            if heir is not None and (successor := state.host_named(heir)):
                await self._driver.ask(Move(successor.id))
