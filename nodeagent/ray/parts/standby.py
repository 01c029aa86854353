"""Does all that the head needs on this host, short of starting Ray, and records that it has."""

import asyncio
import contextlib

from nodeagent.exec.racing import first_of
from nodeagent.ray.config import Part
from nodeagent.ray.parts.command_runner import CommandRunner
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.locks import FileLock
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.updater import PartUpdater

CHECK_CONTAINER_EVERY = 30


async def serve(context: PartContext) -> None:
    await first_of(_stand_by(context), context.stop.wait())


async def _stand_by(context: PartContext) -> None:
    """Returns when the head's setup has to be done again."""
    preparation = Preparation(context)
    lock = FileLock(context.folder, Part.HEAD)
    # A head that goes on through an edit does the setup in its own sandbox.
    if not preparation.head_sandbox() and await first_of(
        _set_up_by_head(preparation),
        lock.take(lambda: _wait_for_head(context)),
    ):
        preparation.set_head_sandbox("")
        preparation.set_head_sandbox(await _set_up(preparation))
    lock.release()
    context.ready("set up")
    await first_of(_setup_is_gone(preparation), PartUpdater(context, None).run())


def _wait_for_head(context: PartContext) -> None:
    if (head := context.folder.progress(Part.HEAD)) and head.ready and head.failed:
        context.pass_on(PartFailure(head.code, head.message, head.output))
    else:
        context.step("waiting", "waiting for the head to stop or to be set up")


async def _set_up_by_head(preparation: Preparation) -> None:
    while not preparation.head_sandbox():
        await asyncio.sleep(0.5)


async def _setup_is_gone(preparation: Preparation) -> None:
    while identity := preparation.head_sandbox():
        if await _was_pruned(preparation, identity):
            return preparation.set_head_sandbox("")
        for _ in range(CHECK_CONTAINER_EVERY):
            if preparation.head_sandbox():
                await asyncio.sleep(1.0)


async def _set_up(preparation: Preparation) -> str:
    sandbox = await preparation.prepared_sandbox()
    async with sandbox.opened():
        commands = CommandRunner(preparation, sandbox, {})
        # A `ray start` that asks gets no answer here, and ends with the sandbox.
        await first_of(commands.run(setup_only=True), commands.asked())
    return sandbox.identity


async def _was_pruned(preparation: Preparation, identity: str) -> bool:
    """`docker system prune` removes a standby's container, which is not running."""
    with contextlib.suppress(PartFailure):
        if isinstance(sandbox := preparation.sandbox(), ContainerSandbox):
            sandbox.identity = identity
            return not await sandbox.exists()
    return False
