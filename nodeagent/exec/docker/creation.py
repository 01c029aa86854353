"""Making an attempt's container, once its image and its volumes' sources are there."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from nodeagent.exec.accounts import Account
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.docker import adaptation, given, hostname, limits, request
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.groups import GroupCheck
from nodeagent.exec.docker.identity import group_names
from nodeagent.exec.docker.image_files import GROUP, look_into
from nodeagent.exec.docker.images import Image
from nodeagent.exec.docker.mount_table import MountTable, past_image_links
from nodeagent.exec.docker.placeholders import Placeholders
from nodeagent.exec.docker.proxies import proxy_environment
from nodeagent.exec.docker.survey import ContainerState, container_name
from nodeagent.exec.docker.volumes import Volumes
from nodeagent.exec.lookups import Hung
from nodeagent.model.launch import Launch, Mount


class Creation:
    def __init__(
        self,
        attempt: LocalAttempt,
        engine: Engine,
        account: Account,
        launch: Launch,
        image: Image,
        volumes: Volumes,
    ) -> None:
        self._attempt, self._context, self._engine = attempt, attempt.site, engine
        self._account, self._launch, self._image, self._volumes = account, launch, image, volumes
        self._admin = attempt.assignment.owner.admin
        self._groups = GroupCheck(engine, account, attempt.host)
        self._placeholders = Placeholders.of(self._context.host.state_dir, attempt.name)

    async def run(
        self,
        ulimits: limits.Ulimits,
        create: Callable[[dict[str, Any]], Awaitable[ContainerState]],
    ) -> ContainerState:
        """`create` sends the request. Raises Refusal, EngineDown or EngineError."""
        context, launch, work = self._context, self._launch, self._attempt.folder.work
        asked = request.all_mounts(launch, context.host.mounts, work)
        mounts, adapted, table = await self._adapt(asked)
        folders = [*self._image.volumes, request.working_folder(launch) or self._image.workdir]
        real = list(mounts.values())
        paths = {it: await self._volumes.is_folder(it) for it in real if it.source.startswith("/")}
        await self._volumes.make_mount_points(real, folders, self._attempt.folder)
        links = {}
        if adapted.layer and table and not table.is_plain:
            links = await context.disk.finish(self._placeholders.make, paths, table)
        mounts = {key: replace(it, source=links.get(it, it.source)) for key, it in mounts.items()}
        # What was looked into must be what runs, though its name may move meanwhile.
        launch = replace(launch, image=self._image.id) if table else launch
        assignment = replace(self._attempt.assignment, launch=launch)
        prepared = await self._prepare(adapted, mounts, ulimits)
        state = await create(request.create_request(assignment, context.host, prepared))

        if adapted.layer:
            await adapted.layer.unpack(self._engine, state.id, self._account)
        if links:
            await context.disk.finish(self._placeholders.replace, links)
        await self._volumes.hand_over(real, folders)
        if table and not self._admin and (table.may_hide(GROUP) or not table.is_plain):
            await self._groups.of_container(state.id)
        return state

    async def _adapt(
        self, asked: list[Mount]
    ) -> tuple[dict[Mount, Mount], adaptation.Adaptation, MountTable | None]:
        attempt, launch, account = self._attempt, self._launch, self._account
        name = container_name(attempt.assignment.key, self._context.host)
        needed = await adaptation.is_needed(self._engine, self._image, launch, account)
        if self._admin and not needed:
            return {mount: mount for mount in asked}, adaptation.Adaptation(), None
        names = await self._context.lookups.patiently(attempt.waiting, group_names, account)
        own_env = self._context.host.env | launch.env
        async with look_into(self._engine, self._image.id, name) as files:
            mounts = await past_image_links(files, asked)
            # A new volume that the agent cannot reach is treated like those of the image.
            new = {it for it in mounts.values() if self._admin and it.source in self._volumes.new}
            image = replace(self._image, volumes=(*self._image.volumes, *(it.target for it in new)))
            table = await MountTable.of(files, set(mounts.values()) - new, image.volumes)
            if not self._admin:
                await self._groups.of_image(files, replaced=not table.may_hide(GROUP))
            adapted = await adaptation.adapt(files, image, launch, account, table, own_env, names)
        return mounts, adapted, table

    async def _prepare(
        self, adapted: adaptation.Adaptation, mounts: dict[Mount, Mount], ulimits: limits.Ulimits
    ) -> request.HostPreparation:
        attempt, context, account = self._attempt, self._context, self._account
        defaults = request.default_environment(self._launch, account) | adapted.env
        # A home that does not answer must not hold up a container that has no other use for it.
        with contextlib.suppress(Hung):
            defaults |= await context.lookups(proxy_environment, account, self._engine.socket)
        on_hosts_network = request.network_mode(self._launch) == "host"
        return request.HostPreparation(
            account=account,
            env=attempt.task_environment(defaults, self._image.variables),
            gpu_nodes=await attempt.ask_gpus(context.gpus.device_nodes),
            shm_size=limits.shared_memory(attempt.assignment, len(context.gpus.gpus)),
            ulimits=ulimits,
            extra_hosts=await hostname.extra_hosts() if on_hosts_network else [],
            mounts=mounts,
            given=given.label_of(adapted.layer.given.values() if adapted.layer else ()),
        )
