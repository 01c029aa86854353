"""What the leader knows of the Ray cluster, and its one decision: that the head should move."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from nodeagent import clock
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import viewer_of
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.election.lease import Move
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Attempt, Job
from nodeagent.model.reports import Progress, Resources
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import expected_hosts
from nodeagent.pools.planner import planner_of
from nodeagent.ray import legacy
from nodeagent.ray.config import COMMAND, Part, config_of
from nodeagent.ray.failover import HeadFailover
from nodeagent.ray.layout import host_meant
from nodeagent.ray.queries import RAY, GetRay, Ray, RayService
from nodeagent.ray.record import NAME_VARIABLE, RECORDS, running_services
from nodeagent.ray.report import Reporter

REVIEW_EVERY = 1.0
_PARTS: dict[tuple[str, ...], Part] = {(*COMMAND, part.value): part for part in Part}


def ray_of(node: Node, with_report: bool) -> Ray:
    state, fleet = node.replica.state, FLEET.of(node.replica.state)
    running = running_services(state)
    stopping = [job for job in state.services.values() if job.cancelled and _cluster_of(job)]
    listing = [_listed(job, _PARTS[job.spec.launch.command]) for job in stopping]
    listing += [_listed(it.job, it.config.part, it.config.cluster.instance) for it in running]
    pooled = tuple(map(_in_brief, expected_hosts(fleet, state))) if with_report else ()
    ray = Ray(services=tuple(listing), pooled=pooled)
    if not running:
        return replace(ray, leaving=_cluster_of(stopping[0]) if stopping else None)
    cluster, hosts = running[0].config.cluster, list(state.members())
    standbys = filter(None, (host_meant(word, hosts) for word in ray.hosts_of(Part.REDIS)))
    # With the token they can run anything as `ssh_user`.
    users = [each.config.node_setup.user for each in running if each.config.node_setup][:1]
    if record := RECORDS.of(state).by_name.get(cluster.name):
        users += record.users
    return replace(
        ray,
        cluster=cluster,
        standby_ips=tuple(host.facts.ip for host in standbys),
        report=_reporter(node).report(running) if with_report else None,
        terms=fleet.ray,
        users=tuple(filter(None, users)),
    )


def _cluster_of(job: Job) -> str | None:
    """The name of the one that a service is part of. The record may be gone."""
    launch = job.spec.launch
    if not job.owner.admin or launch.command not in _PARTS:
        return None
    return config.cluster.name if (config := config_of(launch)) else launch.env.get(NAME_VARIABLE)


def _listed(job: Job, part: Part, instance: str = "") -> RayService:
    spec, nodes = job.spec, tuple(attempt.node for attempt in job.live_attempts())
    name, cancelled = spec.name or job.id, job.cancelled is not None
    return RayService(job.id, name, job.owner, part, spec.hosts, cancelled, nodes, instance)


def _in_brief(host: Host) -> Host:
    resources = Resources(docker_fault=host.facts.resources.docker_fault)
    return replace(host, facts=replace(host.facts, resources=resources), silent_since=0.0)


def _reporter(node: Node) -> Reporter:
    def progress_of(attempt: Attempt) -> Progress | None:
        contact = node.leader.term.contacts.get(attempt.node) if node.leader else None
        said = contact.report.condition.progress if contact and contact.report else ()
        return next((progress for progress in said if progress.key == attempt.key), None)

    viewer, head = viewer_of(node, clock.now()), node.replica.state.lease.node
    planner = planner_of(node)
    pools = planner.forecast().views if planner else ()
    machines = [machine for pool in pools for machine in pool.machines]
    return Reporter(viewer, progress_of, head, time.time(), machines)


class RayLeader:
    def __init__(self, driver: Driver, calls: Calls) -> None:
        self._driver, self._failover = driver, HeadFailover()
        calls.serve(RAY, self._answer)

    async def _answer(self, query: GetRay) -> AsyncGenerator[Ray, None]:
        yield ray_of(query.answerer(self._driver.node), query.with_report)

    async def run(self) -> None:
        while True:
            await self._driver.pause_until_leading(REVIEW_EVERY)
            state = self._driver.node.replica.state
            if state.level >= 2 and legacy.records_from_services(state) != RECORDS.of(state):
                await self._driver.ask(legacy.CarryOverRay())
            await self._move_unfit_head()

    async def _move_unfit_head(self) -> None:
        node, state = self._driver.node, self._driver.node.replica.state
        head = state.hosts.get(state.lease.node or "")
        if node.leader is None or head is None or state.lease.move is not None:
            return
        if report := ray_of(node, with_report=True).report:
            eligible = {host.name for host in state.members() if host.facts.head_priority}
            name = self._failover.successor(report, head.name, eligible, clock.now())
            if name is not None and (successor := state.host_named(name)):
                await self._driver.ask(Move(successor.id))
