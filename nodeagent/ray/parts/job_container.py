"""The container of an ordinary user's cluster, made as that user's job's would be.

- This process alone talks to Docker. The user's shell only expands `run_options`, with no more
  rights than it has at a login.
- A container gets its name last, so one that has it is whole and has been checked.
- Unlike a job's, it is started many times, so what the user may have changed is checked each time.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nodeagent.errors import Reason, Refusal
from nodeagent.exec.accounts import Account, read_file
from nodeagent.exec.docker import labels, limits, request, rights
from nodeagent.exec.docker.adaptation import home_in
from nodeagent.exec.docker.as_user import FOLDER
from nodeagent.exec.docker.creation import Creation
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError, NoSuchObject
from nodeagent.exec.docker.groups import GroupCheck
from nodeagent.exec.docker.image_files import File, look_into
from nodeagent.exec.docker.images import Image, Images
from nodeagent.exec.docker.labels import BY_FORCE, ContainerState
from nodeagent.exec.docker.placeholders import Placeholders
from nodeagent.exec.docker.volumes import Volumes
from nodeagent.exec.host import HostSettings
from nodeagent.exec.lookups import Lookups
from nodeagent.exec.racing import first_of
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import Assignment, AttemptKey, Launch, Mount, Pull
from nodeagent.ray.config import FOLDER_VARIABLE, digest
from nodeagent.ray.file.job_options import checked_launch, env_files
from nodeagent.ray.folder import LABEL
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import OWN_PROGRAMS_VARIABLE
from nodeagent.ray.parts.mounts import path_of

_CHECKED = f"{LABEL}.checked"
"""The sources of its volumes, which the owner was seen to reach."""


class _Access:
    def __init__(self, host: HostSettings) -> None:
        self.host, self.lookups = host, Lookups(host.name)
        self.disk = self.slow = Threads("ray-disk", 1)


class _Task:
    """The part, as the code that makes jobs' containers sees it."""

    def __init__(self, part: PartContext, access: _Access, launch: Launch) -> None:
        assert part.cluster.owner is not None
        self._part, self.context, self.launch, self.host = part, access, launch, access.host.name
        gpus = tuple(filter(None, os.environ["NODEAGENT_GPUS"].split(",")))
        key = AttemptKey(part.cluster.instance, 0, 0)
        self.assignment = Assignment(key, part.cluster.owner, launch, gpus)
        self.pull_stalled = asyncio.Event()

    def waiting(self, reason: Reason | None) -> None:
        if reason is not None and reason.code == "pull_retrying":
            self.pull_stalled.set()
        # A pull's progress is a new sentence each time, and a part remembers its steps.
        if reason is not None and reason.code != "pulling":
            self._part.step(reason.code, reason.message.rstrip("."))


class _Creation(Creation):
    _labels: dict[str, str]

    async def run(
        self, image: Image, copies: Mapping[str, Path], ours: Mount, marks: Mapping[str, str]
    ) -> str:
        launch = await self.volumes.prepare(self._task.launch)
        async with look_into(self._engine, image.id, self._name) as files:
            home = launch.env.get("HOME") or await home_in(files, image, self._account)
        # Their sources are in folders of root's, where the user can put no link.
        mounts = [Mount(str(path), path_of(target, home)) for target, path in copies.items()]
        env = launch.env | {OWN_PROGRAMS_VARIABLE: f"{home}/.local/bin"}
        launch = replace(launch, mounts=(*launch.mounts, *mounts, ours), env=env)
        self._labels = {**marks, _CHECKED: json.dumps(self.volumes.checked)}
        return (await self._make(launch, image, None)).id

    async def _create(
        self,
        launch: Launch,
        image: Image,
        defaults: dict[str, str],
        mounts: dict[Mount, Mount],
        given: Iterable[File],
    ) -> ContainerState:
        engine, task, known = self._engine, self._task, limits.limits_of(self._engine)
        env = {"LC_ALL": "C.UTF-8", "LANG": "C.UTF-8"} | defaults | launch.env
        ulimits = known.choices[0] if known.certain else ()
        nodes = list(filter(None, os.environ.get("NODEAGENT_GPU_DEVICES", "").split(",")))
        body = await request.create_request(
            task, launch, self._account, env, mounts, ulimits, given, nodes, launch.shm_size or 0
        )
        # With an attempt's labels it would pass for one of the executor's.
        body |= {"Labels": self._labels, "Tty": True, "OpenStdin": True}
        await engine.call("POST", "/containers/create", {"name": self._name}, body, seconds=None)
        if (state := await labels.inspect(engine, self._name, task.context.host)) is None:
            raise EngineError(404, "it was removed as soon as it was made")
        return state


class JobContainer:
    """Its methods raise PartFailure."""

    def __init__(self, context: PartContext, account: Account, socket: str, name: str) -> None:
        self._context, self._account, self._name = context, account, name
        # It has the executor's list of private images.
        state_dir, node = Path(os.environ[FOLDER_VARIABLE]).parent, os.environ["NODEAGENT_NODE"]
        self._host = HostSettings(node, state_dir, context.boot_id, Path(socket))

    async def pull(self, name: str, always: bool) -> str:
        """The image's id. As for any cluster, one that the host has will do if the pull fails."""
        async with self._docker() as (engine, access):
            images = Images(engine, self._host, lambda: (), lambda _: 0)

            def task(policy: Pull) -> _Task:
                return _Task(self._context, access, Launch(image=name, pull=policy))

            with contextlib.closing(images):
                try:
                    known = await rights.ensure_image(task(Pull.NEVER), images, self._account)
                except Refusal:
                    self._context.step("pulling", f"pulling {name}")
                    return (await rights.ensure_image(task(Pull.MISSING), images, self._account)).id
                if not always:
                    return known.id
                self._context.step("pulling", f"pulling {name}")
                pulling = task(Pull.ALWAYS)
                pulled = asyncio.ensure_future(rights.ensure_image(pulling, images, self._account))
                with contextlib.suppress(Refusal):
                    if not await first_of(pulled, pulling.pull_stalled.wait()):
                        return pulled.result().id
                print(f"nodeagent: going on with the {name} that this host has", flush=True)
                return known.id

    async def launch_for(
        self, typed: str, words: Sequence[str], login: Mapping[str, str]
    ) -> Launch:
        """Of `run_options`, as `checked_launch` takes them."""
        texts = []
        for path in env_files(words, login.get("HOME", "/")):
            if (data := await asyncio.to_thread(read_file, path, self._account)) is None:
                message = f"run_options: {self._account.name} cannot read the --env-file {path}"
                raise PartFailure("bad_run_options", message)
            texts.append(data.decode("utf-8-sig", errors="replace"))
        try:
            return checked_launch(typed, words, texts, login, self._host.name)
        except Refusal as refusal:
            raise PartFailure(refusal.code, refusal.message.rstrip(".")) from None

    async def create(
        self, launch: Launch, copies: Mapping[str, Path], ours: Mount, marks: Mapping[str, str]
    ) -> str:
        """Gives its id. `launch.image` is what `pull` gave, and `copies` are of file_mounts."""
        draft = f"nodeagent-ray-{self._context.cluster.instance}-{digest(self._name)}"
        placeholders = Placeholders(self._context.folder.path / "mounts" / draft)
        async with self._docker() as (engine, access):
            task = _Task(self._context, access, replace(launch, pull=Pull.NEVER))
            with contextlib.closing(Images(engine, self._host, lambda: (), lambda _: 0)) as images:
                image = await rights.ensure_image(task, images, self._account)
            with contextlib.suppress(NoSuchObject):
                await engine.call("DELETE", f"/containers/{draft}", BY_FORCE)
            creation = _Creation(task, engine, self._account, draft, placeholders)
            try:
                made = await creation.run(image, copies, ours, marks)
                await engine.call("POST", f"/containers/{made}/rename", {"name": self._name})
            except (Refusal, EngineError):
                await labels.remove_container(engine, draft)
                raise
            return made

    async def check_for_start(self, container: str) -> None:
        """It is stopped first, so that nothing in it can undo the check."""
        async with self._docker() as (engine, access):
            await engine.act(container, "stop", {"t": "0"})
            volumes = Volumes(_Task(self._context, access, Launch()), engine, self._account)
            entry = await engine.container(container)
            volumes.checked = json.loads(entry["Config"]["Labels"][_CHECKED])
            # A reboot may have emptied /tmp.
            await volumes.check_unmoved(make=FOLDER)
            await GroupCheck(engine, self._account, self._host.name).as_mounted(container)

    @contextlib.asynccontextmanager
    async def _docker(self) -> AsyncIterator[tuple[Engine, _Access]]:
        engine = Engine(self._host, on_reached=lambda: asyncio.sleep(0), on_change=lambda: None)
        access = _Access(self._host)
        try:
            await engine.connect()
            yield engine, access
        except EngineDown as error:
            raise PartFailure("docker_down", f"Docker is down: {error}") from None
        except EngineError as error:
            message = f"Docker cannot make the container ready: {error.message}"
            raise PartFailure("container_failed", message) from None
        except Refusal as refusal:
            raise PartFailure(refusal.code, refusal.message.rstrip(".")) from None
        finally:
            access.lookups.close()
            access.disk.close()
            await engine.close()
