"""A sandbox that is a Docker container, made as Ray's launcher would make it.

It goes through Docker's own command, because `run_options` are that command's flags. An ordinary
user's is pulled and made by `JobContainer` instead, and only entered from here.
"""

import asyncio
import contextlib
import csv
import io
import json
import os
import shlex
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeagent import clock
from nodeagent.exec.docker.activation import STOPPED, Activation
from nodeagent.exec.keeper import processes
from nodeagent.exec.racing import first_of
from nodeagent.model.launch import Mount
from nodeagent.ray.config import DOCKER_VARIABLE, FOLDER_VARIABLE, HOST_ENV_VARIABLE, digest
from nodeagent.ray.file.options import kept
from nodeagent.ray.folder import LABEL, RayFolder
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import Login, shell
from nodeagent.ray.parts.mounts import path_of
from nodeagent.ray.parts.sandbox import SHARED, Invocation, Sandbox
from nodeagent.ray.parts.shared_folder import SharedFolder
from nodeagent.ray.plan import ContainerPlan

if TYPE_CHECKING:
    from nodeagent.ray.parts.job_container import JobContainer

MOST_SHARED_MEMORY = 200 * 10**9
_ENTRYPOINT_RUNS_US_WITHIN = 2.0
_LIFELINE_WITHIN = 30.0
_MADE_FROM = f"{LABEL}.made-from"
_SWEPT_WITHIN = 30.0
_OPTIONS_BEGIN, _OPTIONS_END = "nodeagent-options", "nodeagent-variables"


class ContainerSandbox(Sandbox):
    shared = SHARED

    def __init__(
        self,
        context: PartContext,
        folder: SharedFolder,
        login: Login,
        wanted: ContainerPlan,
        name: str,
    ) -> None:
        self.folder, self.identity, self.image = folder, "", wanted.image
        self._context, self._wanted, self._name = context, wanted, name
        socket, program = os.environ.get(DOCKER_VARIABLE), shutil.which("docker")
        if not socket:
            raise PartFailure(
                "no_docker", "Docker is turned off there, by the docker_socket setting"
            )
        if program is None or not os.path.exists(socket):
            missing = "there is no `docker` command" if program is None else f"{socket} is missing"
            raise PartFailure("no_docker", f"Docker is not installed or not running: {missing}")
        self._docker = [program, f"--host=unix://{socket}"]
        self._activation = Activation(socket)
        self._as_job: JobContainer | None = None
        if login.owner:
            # It brings aiohttp, which no other cluster's parts need.
            from nodeagent.ray.parts import job_container

            self._as_job = job_container.JobContainer(context, login.account, socket, name)
        # An admin's `ssh_user` has their registry login, files and variables in any group.
        self._login = login if login.owner else login.with_group(os.stat(socket).st_gid)

    async def pull(self) -> str:
        """Gives the image's id."""
        if self._as_job:
            return await self._as_job.pull(self.image, self._wanted.pull)
        if not self._wanted.pull and (found := await self.image_id(self.image)):
            return found
        self._context.step("pulling", f"pulling {self.image}")
        call, output = self._as_user("pull", "--", self.image), programs.OutputPipe()
        failed = await programs.run(call.words, call.env, output)
        if not (found := await self.image_id(self.image)):
            tail = output.tail()
            raise PartFailure(
                "pull_failed", f"cannot pull {self.image}: {''.join(tail[-1:])}", tail
            )
        if failed:
            print(f"nodeagent: going on with the {self.image} that this host has", flush=True)
        return found

    async def exists(self) -> bool:
        return bool(await self._inspect("container", self.identity))

    async def engine_is_stopped(self) -> bool:
        return await asyncio.to_thread(self._activation.is_stopped)

    async def image_id(self, name: str) -> str:
        return str((await self._inspect("image", name)).get("Id", ""))

    async def make(self, image: str, mounts: Mapping[str, Path]) -> None:
        """Keeps the container that is there, and so its setup, if it would be made the same."""
        ours, variables = [*self._gpu_options()], self._variables()
        paths = [(target, str(source)) for target, source in mounts.items()]
        made_from = digest(image, self._wanted.options, ours, sorted(variables.items()), paths)
        if self._as_job:
            account = self._login.account
            made_from = digest(made_from, account.uid, account.gid, sorted(account.groups))
        marks = {LABEL: self._context.cluster.instance, _MADE_FROM: made_from}
        if old := await self._namesake():
            if marks.items() <= old["Config"]["Labels"].items():
                self.identity = old["Id"]
                return
            await self._ask("cannot remove the old container", "rm", "--force", "-v", old["Id"])
        self._context.step("creating", f"making the container {self._name}")
        self._context.folder.uses_docker.touch()
        self.folder.prepare()
        self.folder.close()
        theirs, at_login = await self._expanded_options()
        command = ("bash", "-c", f"trap exit TERM; {self._end_with_lifeline}")
        if self._as_job:
            launch = await self._as_job.launch_for(self._wanted.options, theirs, at_login)
            launch = replace(launch, image=image, command=command, env=launch.env | variables)
            launch = replace(launch, shm_size=launch.shm_size or _shared_memory())
            shared = Mount(str(self.folder.path), self.shared, read_only=True)
            self.identity = await self._as_job.create(launch, mounts, shared, marks)
            return
        # The name reads better in `docker ps`.
        image = self.image if await self.image_id(self.image) == image else image
        home = (
            await self._home(image, theirs) if any(not t.startswith("/") for t in mounts) else "/"
        )
        for target, source in mounts.items():
            ours.append(_bind(source, path_of(target, home)))
        call = self._as_user(
            *("create", f"--name={self._name}", "--network=host", "--interactive", "--tty"),
            *("--env=LC_ALL=C.UTF-8", "--env=LANG=C.UTF-8", f"--shm-size={_shared_memory()}"),
            *theirs,
            *ours,
            *(f"--env={name}" for name in variables),
            _bind(self.folder.path, self.shared, "readonly"),
            *(f"--label={name}={value}" for name, value in marks.items()),
            *("--", image, *command),
        )
        what = "Docker cannot make the container"
        await programs.ask(call.words, call.env | variables, "container_failed", what)
        self.identity = (await self._inspect("container", self._name)).get("Id", self._name)

    async def remove(self) -> None:
        """Also one that an earlier run of this part left, but never another cluster's."""
        found = await self._inspect("container", self._name)
        if found and (found["Config"]["Labels"] or {}).get(LABEL) == self._context.cluster.instance:
            await self._ask("cannot remove the container", "rm", "--force", "-v", found["Id"])
        self.identity = ""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.folder.prepare()
        try:
            await self._start()
            yield
        finally:
            self.folder.close()
            if self._first:
                processes.signal_each([self._first], processes.signal.SIGKILL)
            elif self._as_job:
                # Its start was cut short, and a user's entrypoint need not heed the lifeline.
                with contextlib.suppress(PartFailure):
                    await self._ask("cannot stop the container", "stop", "-t0", self.identity)
            self._first = None

    def call(self, words: Sequence[str], variables: Mapping[str, str]) -> Invocation:
        # By name only, since anyone can read a command line.
        passed = [f"--env={name}" for name in variables]
        enter = [*self._docker, "exec", "--interactive", *passed, self.identity]
        return Invocation([*enter, *words], {**os.environ, **variables})

    async def _namesake(self) -> dict[str, Any]:
        """The container that has this one's name, if it is this cluster's or no cluster's now."""
        give_up_at, name = clock.now() + _SWEPT_WITHIN, self._name
        clusters = RayFolder(Path(os.environ[FOLDER_VARIABLE]))
        while old := await self._inspect("container", name):
            instance = (old["Config"]["Labels"] or {}).get(LABEL)
            others = set(clusters.instances()) - {self._context.cluster.instance}
            if instance is None:
                remedy = f"remove it with `docker rm -f {name}`, or change container_name"
                message = f"a container named {name} is there, and is not ours; {remedy}"
                raise PartFailure("container_in_the_way", message)
            if instance not in others:
                break
            if clock.now() > give_up_at:
                message = f"another Ray cluster has a container named {name}; change container_name"
                raise PartFailure("container_in_the_way", message)
            # That cluster may just have been taken down.
            self._context.step("waiting", f"waiting for another cluster's container {name} to go")
            await asyncio.sleep(1.0)
        return old

    async def _start(self) -> None:
        if self._as_job:
            await self._as_job.check_for_start(self.identity)
        try:
            await self._ask("Docker cannot start the container", "restart", "-t0", self.identity)
        except PartFailure as failure:
            if "could not select device driver" in "".join((failure.message, *failure.output)):
                remedy = "install nvidia-container-toolkit there and restart Docker"
                message = f"Docker cannot give a container GPUs; {remedy}"
                raise PartFailure("no_nvidia_runtime", message) from None
            raise
        held = not await first_of(
            self.folder.hold_lifeline(), asyncio.sleep(_ENTRYPOINT_RUNS_US_WITHIN)
        )
        pid = (await self._inspect("container", self.identity))["State"]["Pid"]
        self._first = processes.find(pid)
        if pid and not held:
            # The image's entrypoint ignores its arguments, or is slow to come to them.
            watch = ("bash", "-c", self._end_with_lifeline)
            # A user's image chooses that bash, and uid 0 owns much of what a volume may hold.
            how = "-d" if self._as_job else "-du0"
            await self._ask("cannot run bash in the container", "exec", how, self.identity, *watch)
            held = not await first_of(self.folder.hold_lifeline(), asyncio.sleep(_LIFELINE_WITHIN))
        if not (pid and held):
            output = programs.OutputPipe()
            await programs.run([*self._docker, "logs", "--tail=20", self.identity], None, output)
            message = "the container ended at once; its entrypoint must go on to run bash"
            raise PartFailure("container_failed", message, output.tail())

    @property
    def _end_with_lifeline(self) -> str:
        """Our bash need not be the first process, since an entrypoint may go on after it."""
        return f"{self._wait_for_lifeline}; kill -KILL -1"

    def _space_of(self, pid: int) -> str:
        # An agent that is not root may not see the namespaces of a container's processes.
        return super()._space_of(pid) or processes.read_proc(pid, "cgroup").decode()

    def _gpu_options(self) -> list[str]:
        if not (gpus := os.environ["NODEAGENT_GPUS"]):
            return []
        nodes = filter(None, os.environ.get("NODEAGENT_GPU_DEVICES", "").split(","))
        return [f'--gpus="device={gpus}"', *(f"--device={node}" for node in nodes)]

    def _variables(self) -> dict[str, str]:
        names = filter(None, os.environ.get(HOST_ENV_VARIABLE, "").split(","))
        variables = {name: os.environ[name] for name in names if name != "PYTHONPATH"}
        # CUDA images say `all`, which an engine whose default runtime is NVIDIA's obeys.
        variables["NVIDIA_VISIBLE_DEVICES"] = os.environ["NODEAGENT_GPUS"] or "void"
        if "--privileged" in self._wanted.options:
            # It has every device node, whatever it was given.
            for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
                variables[name] = os.environ[name]
        return variables | self._context.cluster.environment()

    async def _expanded_options(self) -> tuple[list[str], dict[str, str]]:
        """Also the variables of the shell that has expanded them."""
        if not self._wanted.options:
            return [], {}
        script = f"printf '%s\\0' {_OPTIONS_BEGIN} {self._wanted.options} {_OPTIONS_END}"
        words = self._login.command(shell(f"{script} && /usr/bin/env -0"))
        what = "the host's shell cannot expand run_options"
        printed = await programs.ask(words, self._login.environment(), "bad_run_options", what)
        options, _, rest = printed.partition(f"{_OPTIONS_BEGIN}\0")[2].partition(
            f"{_OPTIONS_END}\0"
        )
        variables = (entry.partition("=") for entry in rest.split("\0")[:-1])
        return kept(options.split("\0")[:-1]), {name: value for name, _, value in variables}

    async def _home(self, image: str, options: list[str]) -> str:
        words = ("--rm", "--network=none", "--entrypoint=printenv", "--", image, "HOME")
        call = self._as_user("run", *options, "--env=NVIDIA_VISIBLE_DEVICES=void", *words)
        what = "cannot find the image's home folder, which file_mounts needs"
        printed = await programs.ask(call.words, call.env, "container_failed", what)
        return printed.strip().rpartition("\n")[2] or "/"

    async def _inspect(self, kind: str, name: str) -> dict[str, Any]:
        try:
            printed = await self._ask("Docker does not answer", kind, "inspect", "--", name)
        except PartFailure as failure:
            if "no such" in failure.message.lower() and "dial unix" not in failure.message:
                return {}
            raise PartFailure("docker_down", failure.message) from None
        return dict(json.loads(printed)[0])

    async def _ask(self, what: str, *words: str) -> str:
        if await self.engine_is_stopped():
            raise PartFailure("docker_down", f"Docker is down: {STOPPED}")
        return await programs.ask([*self._docker, *words], None, "container_failed", what)

    def _as_user(self, *words: str) -> Invocation:
        assert self._as_job is None
        command = self._login.command(shell(shlex.join([*self._docker, *words])))
        return Invocation(command, self._login.environment())


def _bind(source: Path, target: str, *more: str) -> str:
    """Docker reads this flag as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={source}", f"target={target}", *more])
    return f"--mount={line.getvalue().strip()}"


def _shared_memory() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    free_kib = next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable:"))
    return min(free_kib * 1024 // 3, MOST_SHARED_MEMORY)
