"""What comes before a sandbox, in Ray's order: files, the host's commands, and the image."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from nodeagent.exec.keeper import processes
from nodeagent.ray.orders import Part, digest
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.exchange import Exchange
from nodeagent.ray.parts.login import Login, shell
from nodeagent.ray.parts.marks import Done, Marks
from nodeagent.ray.parts.mounts import place_mounts
from nodeagent.ray.parts.post import Failure, Post
from nodeagent.ray.parts.sandbox import HostSandbox, Sandbox
from nodeagent.ray.plan import ShellCommand

# Installers leave these behind, and whoever needs one starts it again.
_NO_DAEMONS = (b"gpg-agent\n", b"dirmngr\n", b"keyboxd\n")
_STRAGGLERS_END_WITHIN = 0.5


def command_failure(command: ShellCommand, code: int, output: programs.Output) -> Failure:
    """Everyone can read the message, and a command may hold a login. Only admins get the output."""
    text = " ".join(command.text.split())
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    lines = (*output.tail(), f"The command was: {shown}")
    return Failure("command_failed", f"{command.key} exited with {code}", lines)


async def left_a_daemon(pids: Callable[[], set[int]], before: set[int]) -> bool:
    def any_left() -> bool:
        return any(processes.read_proc(pid, "comm") not in _NO_DAEMONS for pid in pids() - before)

    if any_left():
        await asyncio.sleep(_STRAGGLERS_END_WITHIN)
    return any_left()


class Preparation:
    def __init__(self, post: Post) -> None:
        assert post.orders.recipe is not None
        self.post, self.recipe, self.marks = post, post.orders.recipe, Marks(post)
        self._side = Part.WORKER if post.orders.part is Part.WORKER else Part.HEAD

    @property
    def digest(self) -> str:
        recipe, role = self.recipe, self.recipe.role
        texts = [[each.text for each in some] for some in (recipe.initialization, role.setup)]
        box = role.container and (role.container.image, role.container.name, role.container.options)
        return digest(recipe.user, recipe.upload, [m.target for m in recipe.mounts], texts, box)

    def sandbox(self) -> Sandbox:
        login, container = Login.of(self.recipe.user), self.recipe.role.container
        exchange = Exchange(self.post.home / self._side, None if container else login.account)
        if container is None:
            return HostSandbox(exchange, login)
        name = container.name + ("-head" if self._side is Part.HEAD else "")
        return ContainerSandbox(self.post, exchange, login, container, name)

    async def prepared_sandbox(self) -> Sandbox:
        recipe, login = self.recipe, Login.of(self.recipe.user)
        boot = (await self.post.outlook()).boot_id
        mounts = await place_mounts(self.post, recipe, self.marks, login)
        for number, command in enumerate(recipe.initialization, start=1):
            texts = [each.text for each in recipe.initialization[:number]]
            content = digest(boot, recipe.user, recipe.upload, texts)
            await self.marks.once(
                (command.key,), content, partial(self._initialize, command, login)
            )
        sandbox = self.sandbox()
        if isinstance(sandbox, ContainerSandbox):
            # By its id from then on: a tag may move, and the cluster must keep its one Ray.
            image = self.marks.read(slot := ("image", sandbox.image))
            if not (image and await sandbox.image_id(image)):
                self.marks.write(slot, image := await sandbox.pull())
            await sandbox.make(image, mounts)
        return sandbox

    async def _initialize(self, command: ShellCommand, login: Login) -> Done:
        self.post.step("initializing", f"running {command.key}")
        output, before = programs.Output(), _pids_of_this_part()
        words = login.command(shell(command.text))
        if code := await programs.run(words, login.environment(), output):
            raise command_failure(command, code, output)
        lives_on = await left_a_daemon(_pids_of_this_part, before)
        return Done.WHILE_THIS_PART_RUNS if lives_on else Done.FOR_GOOD


def _pids_of_this_part() -> set[int]:
    """Its keeper adopts whatever a command leaves running, and ends that along with the part."""
    return {each.pid for each in processes.descendants({os.getppid()}, processes.living())}
