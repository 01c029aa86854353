"""What comes before a sandbox, in Ray's order: files, the host's commands, and the image."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from nodeagent.exec.keeper import processes
from nodeagent.ray.config import Part, digest
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.completed_steps import CompletedSteps, Validity
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import Login, shell
from nodeagent.ray.parts.mounts import place_mounts
from nodeagent.ray.parts.sandbox import HOST, HostSandbox, Sandbox
from nodeagent.ray.parts.shared_folder import SharedFolder
from nodeagent.ray.plan import ShellCommand

# Installers leave these behind, and whoever needs one starts it again.
_NO_DAEMONS = (b"gpg-agent\n", b"dirmngr\n", b"keyboxd\n")
_STRAGGLERS_END_WITHIN = 0.5
_HEAD_SANDBOX = ("standby",)


def command_failure(command: ShellCommand, code: int, output: programs.OutputPipe) -> PartFailure:
    """Everyone can read the message, and a command may hold a login. Only admins get the output."""
    text = " ".join(command.text.split())
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    lines = (*output.tail(), f"The command was: {shown}")
    return PartFailure("command_failed", f"{command.key} exited with {code}", lines)


async def left_a_daemon(pids: Callable[[], set[int]], before: set[int]) -> bool:
    def any_left() -> bool:
        return any(processes.read_proc(pid, "comm") not in _NO_DAEMONS for pid in pids() - before)

    if any_left():
        await asyncio.sleep(_STRAGGLERS_END_WITHIN)
    return any_left()


class Preparation:
    def __init__(self, context: PartContext, scratch: PartContext | None = None) -> None:
        """`scratch` has the folders for a trial's container, which must not touch the real one."""
        assert context.config.node_setup is not None
        self.context, self.node_setup = context, context.config.node_setup
        self._inner, self._host_steps = scratch or context, CompletedSteps(context)
        self.steps = CompletedSteps(scratch) if scratch else self._host_steps
        self._side = Part.WORKER if context.config.part is Part.WORKER else Part.HEAD

    def head_sandbox(self) -> str:
        """The identity of the one that the standby has set up for this file and boot, if any."""
        content, _, identity = self.steps.read(_HEAD_SANDBOX).partition(" ")
        return identity if content == self._digest() else ""

    def set_head_sandbox(self, identity: str) -> None:
        if identity:
            self.steps.write(_HEAD_SANDBOX, f"{self._digest()} {identity}")
        else:
            self.steps.clear(_HEAD_SANDBOX)

    def _digest(self) -> str:
        wanted, role = self.node_setup, self.node_setup.role
        texts = [[each.text for each in some] for some in (wanted.initialization, role.setup)]
        box = role.container and (role.container.image, role.container.name, role.container.options)
        targets = [mount.target for mount in wanted.mounts]
        return digest(digest(wanted.user, wanted.upload, targets, texts, box), self.context.boot_id)

    def _login(self) -> Login:
        return Login.of(self.node_setup.user, self.context.cluster.owner)

    def sandbox(self, for_trial: bool = False) -> Sandbox:
        login, container = self._login(), self.node_setup.role.container
        side = f"{self.context.config.part}-trial" if for_trial else self._side
        folder = SharedFolder(self.context.folder.path / side, None if container else login.account)
        if container is None:
            return HostSandbox(folder, login)
        name = container.name + self.context.cluster.suffix
        name += "" if side is Part.WORKER else f"-{side}"
        return ContainerSandbox(self.context, folder, login, container, name)

    async def prepare_host(self, kept: Collection[str] = ()) -> dict[str, Path]:
        """Gives the mounts' places. `kept` are commands whose daemon is not to be started twice."""
        wanted, login, steps = self.node_setup, self._login(), self._host_steps
        with contextlib.chdir(self.context.files_of(wanted)):
            mounts = await place_mounts(self._inner, wanted, self.steps, login)
        for command, content in self._initialization():
            if not (command.text in kept and steps.renew((command.key,), content)):
                await steps.once((command.key,), content, partial(self._initialize, command, login))
        return mounts

    def _initialization(self) -> Iterator[tuple[ShellCommand, str]]:
        """Each with what it is marked as done with."""
        wanted = self.node_setup
        for number, command in enumerate(wanted.initialization, start=1):
            texts = [each.text for each in wanted.initialization[:number]]
            yield command, digest(self.context.boot_id, wanted.user, wanted.upload, texts)

    def setup_content(self, command: ShellCommand) -> str:
        setup = self.node_setup.role.setup
        texts = [each.text for each in setup[: setup.index(command) + 1]]
        return digest(self.node_setup.user, self.node_setup.upload, texts)

    def restore_marks(self) -> None:
        """After a trial. What is not undone must not be due at the next start, and fail there."""
        for command, content in self._initialization():
            self._host_steps.restore((command.key,), content)
        for command in self.node_setup.role.setup:
            self._host_steps.restore((HOST, command.key), self.setup_content(command))

    async def prepared_sandbox(
        self, for_trial: bool = False, kept: Collection[str] = ()
    ) -> Sandbox:
        mounts, sandbox = await self.prepare_host(kept), self.sandbox(for_trial)
        if isinstance(sandbox, ContainerSandbox):
            # By its id from then on: a tag may move, and the cluster must keep its one Ray.
            image = self._host_steps.read(key := ("image", sandbox.image))
            if not (image and await sandbox.image_id(image)):
                self._host_steps.write(key, image := await sandbox.pull())
            await sandbox.make(image, mounts)
        return sandbox

    async def _initialize(self, command: ShellCommand, login: Login) -> Validity:
        self.context.step("initializing", f"running {command.key}")
        output, before = programs.OutputPipe(), _pids_of_this_part()
        words = login.command(shell(command.text))
        if code := await programs.run(words, login.environment(), output):
            raise command_failure(command, code, output)
        if not await left_a_daemon(_pids_of_this_part, before):
            return Validity.FOR_GOOD
        output.outlive_this_process()
        return Validity.THIS_ATTEMPT


def _pids_of_this_part() -> set[int]:
    """Its keeper adopts whatever a command leaves running, and ends that along with the attempt."""
    return {each.pid for each in processes.descendants({os.getppid()}, processes.living())}
