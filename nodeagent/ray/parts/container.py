"""A sandbox that is a Docker container, made as Ray's launcher would make it.

It goes through Docker's own command, because `run_options` are that command's flags.
"""

import asyncio
import contextlib
import csv
import io
import json
import os
import posixpath
import shlex
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodeagent.exec.docker.activation import STOPPED, Activation
from nodeagent.exec.keeper import processes
from nodeagent.exec.racing import first_of
from nodeagent.ray.config import DOCKER_VARIABLE, HOST_ENV_VARIABLE, digest
from nodeagent.ray.file.options import kept
from nodeagent.ray.folder import LABEL
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import Login, shell
from nodeagent.ray.parts.sandbox import Invocation, Sandbox
from nodeagent.ray.parts.shared_folder import SharedFolder
from nodeagent.ray.plan import ContainerPlan

MOST_SHARED_MEMORY = 200 * 10**9
_ENTRYPOINT_RUNS_US_WITHIN = 2.0
_LIFELINE_WITHIN = 30.0
_MADE_FROM = f"{LABEL}.made-from"
_OPTIONS_BEGIN = "nodeagent-options"


class ContainerSandbox(Sandbox):
    shared = "/run/nodeagent-ray"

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
        # The user's registry login, files and variables count, in or out of Docker's group.
        self._login = login.with_group(os.stat(socket).st_gid)

    async def pull(self) -> str:
        """Gives the image's id."""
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
        if old := await self._inspect("container", self._name):
            labels = old["Config"]["Labels"] or {}
            if LABEL not in labels:
                remedy = f"remove it with `docker rm -f {self._name}`, or change container_name"
                message = f"a container named {self._name} is there, and is not ours; {remedy}"
                raise PartFailure("container_in_the_way", message)
            if labels.get(_MADE_FROM) == made_from:
                self.identity = old["Id"]
                return
            await self._ask("cannot remove the old container", "rm", "--force", "-v", old["Id"])
        self._context.step("creating", f"making the container {self._name}")
        self._context.folder.uses_docker.touch()
        self.folder.prepare()
        self.folder.close()
        # The name reads better in `docker ps`.
        image = self.image if await self.image_id(self.image) == image else image
        theirs = await self._expanded_options()
        home = (
            await self._home(image, theirs) if any(not t.startswith("/") for t in mounts) else "/"
        )
        for target, source in mounts.items():
            inside = posixpath.join(home, "." if target == "~" else target.removeprefix("~/"))
            ours.append(_bind(source, posixpath.normpath(inside)))
        call = self._as_user(
            *("create", f"--name={self._name}", "--network=host", "--interactive", "--tty"),
            *("--env=LC_ALL=C.UTF-8", "--env=LANG=C.UTF-8", f"--shm-size={_shared_memory()}"),
            *theirs,
            *ours,
            *(f"--env={name}" for name in variables),
            _bind(self.folder.path, self.shared, "readonly"),
            *(
                f"--label={LABEL}={self._context.cluster.instance}",
                f"--label={_MADE_FROM}={made_from}",
            ),
            *("--", image, "bash", "-c", f"trap exit TERM; {self._end_with_lifeline}"),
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
            if (first := processes.find(self.first_pid)) and self.first_pid:
                processes.signal_each([first], processes.signal.SIGKILL)
            self.first_pid = 0

    def call(self, words: Sequence[str], variables: Mapping[str, str]) -> Invocation:
        # By name only, since anyone can read a command line.
        passed = [f"--env={name}" for name in variables]
        enter = [*self._docker, "exec", "--interactive", *passed, self.identity]
        return Invocation([*enter, *words], {**os.environ, **variables})

    async def _start(self) -> None:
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
        self.first_pid = (await self._inspect("container", self.identity))["State"]["Pid"]
        if self.first_pid and not held:
            # The image's entrypoint ignores its arguments, or is slow to come to them.
            watch = ("bash", "-c", self._end_with_lifeline)
            await self._ask(
                "cannot run bash in the container", "exec", "-du0", self.identity, *watch
            )
            held = not await first_of(self.folder.hold_lifeline(), asyncio.sleep(_LIFELINE_WITHIN))
        if not (self.first_pid and held):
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

    async def _expanded_options(self) -> list[str]:
        if not self._wanted.options:
            return []
        words = self._login.command(
            shell(f"printf '%s\\0' {_OPTIONS_BEGIN} {self._wanted.options}")
        )
        what = "the host's shell cannot expand run_options"
        printed = await programs.ask(words, self._login.environment(), "bad_run_options", what)
        return kept(printed.partition(f"{_OPTIONS_BEGIN}\0")[2].split("\0")[:-1])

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
