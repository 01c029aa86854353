"""asyncssh's event loop, on a thread of its own, so that each host's steps are plain calls."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class Loop:
    """It lasts as long as the command does, and the connections end with it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def wait(self, work: Awaitable[T], within: float | None = None) -> T:
        """Raises TimeoutError."""

        async def limited() -> T:
            async with asyncio.timeout(within):
                return await work

        return asyncio.run_coroutine_threadsafe(limited(), self._loop).result()
