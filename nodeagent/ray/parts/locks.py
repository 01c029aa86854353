"""Locks between a host's parts. The kernel frees one when its holder dies."""

import asyncio
import fcntl
import os
from collections.abc import Callable

from nodeagent import clock
from nodeagent.ray.folder import ClusterFolder

SETUP = "setup"
"""Held for a step that may change the host, which the head's and the worker's setups share."""
_TRY_EVERY = 0.05


class FileLock:
    def __init__(self, folder: ClusterFolder, name: str) -> None:
        self._descriptor = os.open(folder.path / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)

    async def take(
        self, on_waiting: Callable[[], None] = lambda: None, at_most: float = float("inf")
    ) -> None:
        """After `at_most` seconds it returns without the lock."""
        give_up_at = clock.now() + at_most
        while not self._try() and clock.now() < give_up_at:
            on_waiting()
            await asyncio.sleep(_TRY_EVERY)

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _try(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
