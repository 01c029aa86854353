"""Does all that the head needs on this host, short of starting Ray, and leaves a receipt."""

import asyncio
import contextlib

from nodeagent.exec.racing import first_of
from nodeagent.ray.orders import Part, digest
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.locks import Lock
from nodeagent.ray.parts.post import Failure, Post
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.script import Script

CHECK_CONTAINER_EVERY = 30


class Receipt:
    """Names the sandbox that is set up for this file, on this boot."""

    _SLOT = ("standby",)

    def __init__(self, preparation: Preparation, boot_id: str) -> None:
        self._marks, self._content = preparation.marks, digest(preparation.digest, boot_id)

    def read(self) -> str:
        content, _, identity = self._marks.read(self._SLOT).partition(" ")
        return identity if content == self._content else ""

    def write(self, identity: str) -> None:
        self._marks.write(self._SLOT, f"{self._content} {identity}")

    def withdraw(self) -> None:
        self._marks.clear(self._SLOT)


async def serve(post: Post) -> None:
    preparation, lock = Preparation(post), Lock(post.home, Part.HEAD)

    async def stand_by() -> None:
        receipt = Receipt(preparation, (await post.outlook()).boot_id)
        if not receipt.read():
            await lock.take(lambda: post.step("waiting", "waiting for the old head to stop"))
            try:
                receipt.withdraw()
                receipt.write(await _set_up(preparation))
            finally:
                lock.release()
        post.ready("set up")
        while receipt.read() and not await _was_pruned(preparation, receipt.read()):
            for _ in range(CHECK_CONTAINER_EVERY):
                await asyncio.sleep(1.0 if receipt.read() else 0)
        receipt.withdraw()

    await first_of(post.keep_trying(stand_by), post.stopped())


async def _set_up(preparation: Preparation) -> str:
    sandbox = await preparation.prepared_sandbox()
    async with sandbox.opened():
        script = Script(preparation, sandbox, {})
        # A `ray start` that asks gets no answer here, and ends with the sandbox.
        await first_of(script.perform(setup_only=True), script.asked())
    return sandbox.identity


async def _was_pruned(preparation: Preparation, identity: str) -> bool:
    """`docker system prune` removes a standby's container, which is not running."""
    with contextlib.suppress(Failure):
        if isinstance(sandbox := preparation.sandbox(), ContainerSandbox):
            sandbox.identity = identity
            return not await sandbox.exists()
    return False
