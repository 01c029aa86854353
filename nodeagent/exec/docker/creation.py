"""Making a container: its volumes' sources, its image, the request, and its layer."""

import abc
import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nodeagent.exec.accounts import Account, numeric_user
from nodeagent.exec.attempt import CalledOff, LocalAttempt
from nodeagent.exec.docker import adaptation, labels, limits, request, rights
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.groups import GroupCheck
from nodeagent.exec.docker.image_files import GROUP, File, look_into
from nodeagent.exec.docker.images import Image, Images
from nodeagent.exec.docker.labels import ContainerState
from nodeagent.exec.docker.layer import Layer
from nodeagent.exec.docker.mount_table import MountTable, past_image_links
from nodeagent.exec.docker.placeholders import Placeholders
from nodeagent.exec.docker.proxies import proxy_environment
from nodeagent.exec.docker.task import ContainerTask
from nodeagent.exec.docker.upload_links import past_upload_links
from nodeagent.exec.docker.volumes import Volumes
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.lookups import Hung
from nodeagent.model.launch import Launch, Mount


class Creation(abc.ABC):
    def __init__(
        self,
        task: ContainerTask,
        engine: Engine,
        account: Account,
        name: str,
        placeholders: Placeholders,
    ) -> None:
        self._task, self._engine, self._account = task, engine, account
        self._name, self._placeholders = name, placeholders
        self._admin = task.assignment.owner.admin
        self._groups = GroupCheck(engine, account, task.host)
        self.volumes = Volumes(task, engine, account)

    @abc.abstractmethod
    async def _create(
        self,
        launch: Launch,
        image: Image,
        defaults: dict[str, str],
        mounts: dict[Mount, Mount],
        given: Iterable[File],
    ) -> ContainerState:
        """Sends the request. `defaults` are for its variables."""

    async def _make(
        self, launch: Launch, image: Image, folder: AttemptFolder | None
    ) -> ContainerState:
        """`launch` has been through `volumes.prepare`, and `folder` has its upload."""
        context, volumes = self._task.context, self.volumes
        asked = request.all_mounts(launch, context.host.mounts, folder.work if folder else None)
        if self._admin and not adaptation.is_needed(image, launch, self._account):
            mounts, env, layer = {mount: mount for mount in asked}, dict[str, str](), None
        else:
            mounts, env, layer = await self._adapt(launch, image, asked)
            # What was looked into must be what runs, though its name may move meanwhile.
            launch = replace(launch, image=image.id)
        folders = [*image.volumes, request.working_folder(launch) or image.workdir]
        real = list(mounts.values())
        paths = {it: await volumes.is_folder(it) for it in real if it.source.startswith("/")}
        await volumes.make_mount_points(real, folders, folder)
        links = {}
        if layer and layer.has_changes and not layer.mounts.is_plain:
            links = await context.disk.finish(self._placeholders.make, paths, layer.mounts)
        mounts = {key: replace(it, source=links.get(it, it.source)) for key, it in mounts.items()}
        given = layer.given.values() if layer else ()
        state = await self._create(launch, image, await self._defaults(env), mounts, given)

        if layer and layer.has_changes:
            await layer.unpack(self._engine, state.id, self._account)
        if links:
            await context.disk.finish(self._placeholders.replace, links)
        await volumes.hand_over(real, folders)
        if layer and not self._admin:
            await self._groups.of_container(state.id, layer.mounts)
        return state

    async def _adapt(
        self, launch: Launch, image: Image, asked: list[Mount]
    ) -> tuple[dict[Mount, Mount], dict[str, str], Layer]:
        """Where each mount really lies, defaults for variables, and what is to be unpacked."""
        context, account, waiting = self._task.context, self._account, self._task.waiting
        groups = await context.lookups.patiently(waiting, adaptation.group_names, account)
        own_env = context.host.env | launch.env
        async with look_into(self._engine, image.id, self._name) as files:
            mounts = await past_image_links(files, asked)
            # A new volume that the agent cannot reach is treated like those of the image.
            new = {it for it in mounts.values() if self._admin and it.source in self.volumes.new}
            image = replace(image, volumes=(*image.volumes, *(it.target for it in new)))
            table = await MountTable.of(files, set(mounts.values()) - new, image.volumes)
            if not self._admin:
                await self._groups.of_image(files, replaced=not table.may_hide(GROUP))
            layer = Layer(files, table)
            env = await adaptation.adapt(layer, image, launch, account, own_env, groups)
        return mounts, env, layer

    async def _defaults(self, for_image: dict[str, str]) -> dict[str, str]:
        defaults = request.default_environment(self._task.launch, self._account) | for_image
        # A home that does not answer must not hold up a container that has no other use for it.
        with contextlib.suppress(Hung):
            lookups, socket = self._task.context.lookups, self._engine.socket
            defaults |= await lookups(proxy_environment, self._account, socket)
        return defaults


class AttemptCreation(Creation):
    def __init__(
        self, attempt: LocalAttempt, engine: Engine, account: Account, ulimits: limits.Ulimits
    ) -> None:
        host = attempt.context.host
        name = labels.container_name(attempt.assignment.key, host)
        placeholders = Placeholders.of_attempt(host.state_dir, attempt.name)
        super().__init__(attempt, engine, account, name, placeholders)
        self._attempt, self._context, self._ulimits = attempt, attempt.context, ulimits

    async def run(self, images: Images) -> ContainerState:
        """Raises CalledOff or Refusal, or EngineDown or EngineError where another try may help."""
        attempt, account = self._attempt, self._account
        if not self._admin:
            rights.check_options(attempt.launch, attempt.host)
        # A mistyped path should not have to wait for a long pull.
        launch = await self.volumes.prepare(attempt.launch)
        image = await rights.ensure_image(attempt, images, account)
        if launch.upload:
            ids = numeric_user(launch.user or "") or (account.uid, account.gid)
            await attempt.make_work_folder(ids)
            launch = await self._context.disk(past_upload_links, launch, attempt.folder.work)
        try:
            return await self._make(launch, image, attempt.folder)
        except EngineError as error:
            raise CalledOff(request.refused(error.message, attempt.launch, attempt.host)) from error

    async def _create(
        self,
        launch: Launch,
        image: Image,
        defaults: dict[str, str],
        mounts: dict[Mount, Mount],
        given: Iterable[File],
    ) -> ContainerState:
        attempt, gpus = self._attempt, self._context.gpus
        env = attempt.task_environment(defaults, image.env)
        nodes = await attempt.ask_gpus(gpus.device_nodes)
        shm_size = limits.shared_memory(attempt.assignment, len(gpus.gpus))
        body = await request.create_request(
            attempt, launch, self._account, env, mounts, self._ulimits, given, nodes, shm_size
        )
        return await self._send(body)

    async def _send(self, body: dict[str, Any]) -> ContainerState:
        engine, name, host = self._engine, self._name, self._context.host
        self._attempt.waiting(None)
        try:
            async with self._context.container_starts:
                await engine.call("POST", "/containers/create", {"name": name}, body, seconds=None)
        except EngineError as error:
            # A conflict is our earlier request, still under way, unless the container is not ours.
            holder = await labels.inspect(engine, name, host)
            if error.status != 409 or (holder and not holder.ours):
                raise
        else:
            if (state := await labels.inspect(engine, name, host)) and state.ours:
                return state
        raise EngineDown("it is still creating the container")
