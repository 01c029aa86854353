"""Bringing a Ray cluster's services in line with a file, and taking them down."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from nodeagent.daemon.services import Services
from nodeagent.election.lease import Move
from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.launch import Owner
from nodeagent.pools.commands import SetRayTerms
from nodeagent.pools.records import RayTerms
from nodeagent.ray.host import NUDGE, SWEEP, Nothing
from nodeagent.ray.layout import RayLayout, host_meant, lay_out
from nodeagent.ray.leading import RAY, GetRay, Ray
from nodeagent.ray.orders import Part
from nodeagent.ray.plan import RayPlan
from nodeagent.ray.services import cluster_for, specs_for
from nodeagent.state.commands import Cancel, Submit

CONFIRM_WITHIN = 30.0
MOVED_WITHIN = 10.0


@dataclass(frozen=True, slots=True)
class Applied:
    actions: dict[str, str]
    """What became of each service."""
    warnings: tuple[str, ...]


def no_ray_cluster() -> Refusal:
    remedy = "start one with `nodeagentctl up` or `nodeagentctl apply`"
    return Refusal("no_ray_cluster", f"There is no Ray cluster here; {remedy}.")


class Changes:
    def __init__(self, services: Services, caller: Owner) -> None:
        self._cluster, self._uploads, self._caller = services.cluster, services.uploads, caller

    async def _look(self) -> tuple[Ray, list[Host], str | None]:
        """The Ray cluster, the hosts and the head's name."""
        rays = await self._cluster.query_leader(RAY, GetRay(with_report=True))
        overview = await self._cluster.overview(with_work=False)
        if not rays or overview is None:
            raise Refusal(
                "no_quorum", f"{await self._cluster.why_no_quorum()}; nothing was changed."
            )
        head = overview.host(overview.lease.node)
        hosts = [view.host for view in overview.hosts if not view.host.left]
        return rays[0], hosts, head.name if head else None

    async def apply(self, plan: RayPlan, upload: str | None, names: Mapping[str, str]) -> Applied:
        ray, hosts, head = await self._look()
        everyone = ray.hosts_of(Part.FORWARDER)
        before = (
            RayLayout(everyone[0], everyone[1:], ray.hosts_of(Part.REDIS)) if everyone else None
        )
        layout = lay_out(plan, hosts, names, head, before, ray.pooled)
        cluster = cluster_for(plan, ray.cluster)
        specs = specs_for(plan, cluster, layout, upload)
        if upload is not None:
            await self._uploads.spread(upload)
        if ray.report is None or (ray.report.head is None and _has_failed(ray)):
            await self._place_first_head(host_meant(layout.head, hosts), head)
        running = {service.name: service for service in ray.services if not service.cancelled}
        actions = {}
        for spec in specs:
            assert spec.name is not None
            old = running.pop(spec.name, None)
            submit = Submit(secrets.token_hex(6), old.owner if old else self._caller, spec, True)
            actions[spec.name] = (await self._cluster.submit(submit)).outcome.action
        for name, service in running.items():
            await self._cluster.submit(Cancel(service.job, self._caller))
            actions[name] = "cancelled"
        least, idle = plan.min_workers, plan.idle_timeout
        terms = RayTerms(cluster.instance, layout.workers, least, idle, plan.worker_cpus)
        if terms != ray.terms or set(actions.values()) != {"unchanged"}:
            await self._cluster.submit(SetRayTerms(terms))
        if ray.cluster is None:
            await self._refuse_if_mixed()
        failed = {each.host for each in ray.report.standings if each.failed} if ray.report else ()
        await asyncio.gather(*(self._nudge(h) for h in hosts if h.name in failed and not h.silent))
        return Applied(actions, layout.warnings)

    async def _refuse_if_mixed(self) -> None:
        """Two agents that each start the cluster make up different secrets."""
        ray, _, _ = await self._look()
        if len({each.instance for each in ray.services if not each.cancelled}) > 1:
            message = "A cluster.yaml was applied elsewhere at the same time; apply yours again."
            raise Refusal("applied_twice", message)

    async def _place_first_head(self, first: Host | None, head: str | None) -> None:
        if first is None or first.name == head:
            return
        # Where it cannot be head, another standby will be.
        with contextlib.suppress(Refusal):
            await self._cluster.submit(Move(first.id))
            await self._cluster.watch(
                lambda: self._cluster.summary.lease.node == first.id, MOVED_WITHIN
            )

    async def _nudge(self, host: Host) -> None:
        with contextlib.suppress(Refusal):
            await self._cluster.calls.gather(host.id, NUDGE, Nothing())

    async def take_down(self, name: str | None) -> tuple[str, dict[str, str | None]]:
        """The cluster's name, and for each host None, or why it did not confirm."""
        ray, hosts, _ = await self._look()
        running = ray.cluster.name if ray.cluster else ray.leaving
        if running is None:
            raise no_ray_cluster()
        if name not in (None, running):
            message = f"The Ray cluster here is {running}, not {name}, so it was left running."
            raise Refusal("ray_cluster_exists", message)
        for service in reversed(ray.services):
            await self._cluster.submit(Cancel(service.job, self._caller))
        nodes = {node for service in ray.services for node in service.nodes}
        words = set(ray.hosts_of(Part.FORWARDER))
        asked = [host for host in hosts if host.id in nodes or {host.name, host.facts.ip} & words]
        answers = await asyncio.gather(*map(self._confirm, asked))
        return running, {host.name: answer for host, answer in zip(asked, answers, strict=True)}

    async def _confirm(self, host: Host) -> str | None:
        later = "Ray stops there when it is back"
        if host.silent:
            return f"it is not answering; {later}"
        try:
            async with asyncio.timeout(CONFIRM_WITHIN):
                await self._cluster.calls.gather(host.id, SWEEP, Nothing())
        except TimeoutError:
            return f"Ray has not stopped there within {CONFIRM_WITHIN:g} s, and is still stopping"
        except Refusal as refusal:
            return (
                refusal.message if refusal.code == "docker_down" else f"it did not answer; {later}"
            )
        return None


def _has_failed(ray: Ray) -> bool:
    return ray.report is not None and any(each.failed for each in ray.report.of(Part.HEAD))
