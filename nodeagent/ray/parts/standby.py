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

CHECK_CONTAINER_EVERY = 30


async def serve(context: PartContext) -> None:
    await first_of(_stand_by(context), context.stop.wait())


async def _stand_by(context: PartContext) -> None:
    """Returns when the head's setup has to be done again."""
    preparation = Preparation(context)
    if not preparation.head_sandbox():
        lock = FileLock(context.folder, Part.HEAD)
        await lock.take(lambda: context.step("waiting", "waiting for the old head to stop"))
        preparation.set_head_sandbox("")
        preparation.set_head_sandbox(await _set_up(preparation))
        lock.release()
    context.ready("set up")
    while (identity := preparation.head_sandbox()) and not await _was_pruned(preparation, identity):
        for _ in range(CHECK_CONTAINER_EVERY):
            if preparation.head_sandbox():
                await asyncio.sleep(1.0)
    preparation.set_head_sandbox("")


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
