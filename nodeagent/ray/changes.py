"""Applying a cluster.yaml, and taking the cluster down."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nodeagent.daemon.services import Services
from nodeagent.election.lease import Move
from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.launch import Owner
from nodeagent.ray import legacy
from nodeagent.ray.choice import chosen
from nodeagent.ray.cloud import CloudLaunch
from nodeagent.ray.commands import (
    BeginRayEdit,
    DropRayCluster,
    SetRayCluster,
    require_may_take_down,
)
from nodeagent.ray.config import Part
from nodeagent.ray.edits.queries import PREVIEW, EditPreview, PreviewEdit
from nodeagent.ray.layout import RayLayout, host_meant, lay_out
from nodeagent.ray.node_types import plan_on
from nodeagent.ray.queries import RAY, RETRY, SWEEP, GetRay, Instances, Ray
from nodeagent.ray.reconcile import require_owner
from nodeagent.ray.record import Consent, RayEdit
from nodeagent.ray.services import command_for
from nodeagent.state.job_commands import Cancel

if TYPE_CHECKING:
    from nodeagent.ray.file.reader import ClusterFile

CONFIRM_WITHIN = 30.0
MOVED_WITHIN = 10.0


@dataclass(frozen=True, slots=True)
class AppliedFile:
    changes: EditPreview
    warnings: tuple[str, ...]
    edit: str | None = None
    """Set if it is being tried, and nothing has changed yet."""
    by_type: bool = False
    """It runs on the hosts that `up` launches, each set up as its node type."""


class RayChanges:
    def __init__(self, services: Services, caller: Owner) -> None:
        self._cluster, self._uploads, self._caller = services.cluster, services.uploads, caller

    async def _look(self, name: str | None) -> tuple[list[Ray], list[Host], str | None, int]:
        """The Ray clusters, the hosts, the head's name and the ledger's level."""
        rays = await self._cluster.query_leader(RAY, GetRay(with_report=True, name=name))
        overview = await self._cluster.overview(with_work=False)
        if not rays or overview is None:
            raise await self._no_quorum()
        head = overview.host(overview.lease.node)
        hosts = [view.host for view in overview.hosts if not view.host.left]
        return rays, hosts, head.name if head else None, overview.level

    async def apply(
        self,
        file: "ClusterFile",
        upload: str | None,
        names: Mapping[str, str],
        consent: Consent,
        launch: CloudLaunch | None = None,
    ) -> AppliedFile:
        """`launch` comes from `up`."""
        rays, hosts, head, level = await self._look(file.plan.name)
        launched = rays[0].launched
        if launched is not None and launched.name == file.plan.name and not self._caller.admin:
            raise Refusal(
                "forbidden",
                f"`up` launched the hosts of {launched.name}, so only an admin may change it; run "
                "`nodeagentctl up` with the file, or `sudo nodeagentctl apply` on one of them.",
            )
        plan, cloud, warnings = plan_on(file, launched, launch)
        by_type = bool(plan.worker_types)
        ray = next((each for each in rays if each.name == plan.name), Ray())
        others = [each for each in rays if each.cluster and each is not ray]
        others.sort(key=lambda each: each.follows_head)
        one_leads = any(not each.follows_head for each in others)
        follows = ray.follows_head if ray.cluster else one_leads or not self._caller.admin
        if ray.cluster:
            require_owner(ray.cluster, self._caller)
        everyone, before = ray.hosts_of(Part.FORWARDER), None
        if everyone:
            before = RayLayout(everyone[0], everyone[1:], ray.hosts_of(Part.REDIS))
        is_first = not one_leads and ray is rays[0]
        shared = others[0].hosts_of(Part.REDIS) if others and not is_first else ()
        layout = lay_out(
            plan, hosts, names, head, before, rays[0].pooled, shared if follows else None
        )
        command = command_for(plan, layout, upload, self._caller)
        warnings += layout.warnings
        if not self._caller.admin and plan.user not in (None, self._caller.name):
            warnings += (f"ssh_user is ignored: your cluster runs as you, {self._caller.name}.",)
        awaited = (h for h in hosts if not h.silent or h.id in self._cluster.peers.voters)
        upgraded = level >= command.LEVEL or all(
            host.facts.level >= command.LEVEL for host in awaited
        )
        if upload is not None:
            await self._uploads.accept(upload, self._caller, charged=not self._caller.admin)
        preview = await self._preview(command, consent) if upgraded else EditPreview({})
        # Only now, so that a refused file changes nothing. If the rest fails, `up` does both again.
        if cloud is not None:
            await self._cluster.submit(cloud)
        if preview.needs_trial:
            edit = RayEdit(secrets.token_hex(8), command, consent)
            await self._cluster.submit(BeginRayEdit(edit))
            return AppliedFile(preview, warnings + preview.warnings, edit.id, by_type)
        headless = ray.report is None or (ray.report.head is None and _has_failed(ray))
        # Other clusters' heads are moved only if this one cannot run beside them.
        if upgraded and headless and not (follows or others):
            await self._place_first_head(host_meant(layout.head, hosts), head)
        actions = await self._set(command, ray)
        failed = {each.host for each in ray.report.parts if each.failed} if ray.report else ()
        own = Instances((ray.cluster.instance,) if ray.cluster else ())
        asked = (host for host in hosts if host.name in failed and not host.silent)
        await asyncio.gather(*(self._retry(host, own) for host in asked))
        changes = replace(preview, actions=preview.actions | actions)
        return AppliedFile(changes, warnings, by_type=by_type)

    async def _preview(self, command: SetRayCluster, consent: Consent) -> EditPreview:
        previews = await self._cluster.query_leader(PREVIEW, PreviewEdit(command, consent))
        if not previews:
            raise await self._no_quorum()
        return previews[0]

    async def _set(self, command: SetRayCluster, ray: Ray) -> dict[str, str]:
        try:
            words = (await self._cluster.submit(command)).outcome.action.split()
        except Refusal as refusal:
            too_old = refusal.code == "agent_too_old"
            if not (too_old and await legacy.is_unchanged(self._cluster, command, ray)):
                raise
            words = ["unchanged"] * len(command.services)
        return {s.spec.name or "": word for s, word in zip(command.services, words, strict=True)}

    async def _no_quorum(self) -> Refusal:
        return Refusal("no_quorum", f"{await self._cluster.why_no_quorum()}; nothing was changed.")

    async def _place_first_head(self, first: Host | None, head: str | None) -> None:
        if first is None or first.name == head:
            return
        # Where it cannot be head, another standby will be.
        with contextlib.suppress(Refusal):
            await self._cluster.submit(Move(first.id))
            await self._cluster.watch(
                lambda: self._cluster.summary.lease.node == first.id, MOVED_WITHIN
            )

    async def _retry(self, host: Host, instances: Instances) -> None:
        with contextlib.suppress(Refusal):
            await self._cluster.calls.gather(host.id, RETRY, instances)

    async def take_down(self, name: str | None) -> tuple[str, dict[str, str | None]]:
        """The cluster's name, and for each host None, or why it did not confirm."""
        rays, hosts, _, _ = await self._look(name)
        ray = chosen(rays, name, self._caller, stopping_too=True)
        running = ray.name or ""
        if ray.cluster is not None:
            require_may_take_down(running, ray.services[-1].owner, self._caller)
        try:
            await self._cluster.submit(DropRayCluster(running, self._caller))
        except Refusal as refusal:
            if refusal.code != "agent_too_old":
                raise
            for service in reversed(ray.services):
                await self._cluster.submit(Cancel(service.job, self._caller))
        nodes = {node for service in ray.services for node in service.nodes}
        words = set(ray.hosts_of(Part.FORWARDER))
        asked = [host for host in hosts if host.id in nodes or {host.name, host.facts.ip} & words]
        sweep = Instances(tuple({service.instance for service in ray.services} - {""}))
        answers = await asyncio.gather(*(self._confirm(host, sweep) for host in asked))
        return running, {host.name: answer for host, answer in zip(asked, answers, strict=True)}

    async def _confirm(self, host: Host, sweep: Instances) -> str | None:
        later = "Ray stops there when it is back"
        if host.silent:
            return f"it is not answering; {later}"
        try:
            async with asyncio.timeout(CONFIRM_WITHIN):
                await self._cluster.calls.gather(host.id, SWEEP, sweep)
        except TimeoutError:
            return f"Ray has not stopped there within {CONFIRM_WITHIN:g} s, and is still stopping"
        except Refusal as refusal:
            return (
                refusal.message if refusal.code == "docker_down" else f"it did not answer; {later}"
            )
        return None


def _has_failed(ray: Ray) -> bool:
    return ray.report is not None and any(each.failed for each in ray.report.of(Part.HEAD))
