"""Waking whoever waits for the next change of something."""

import asyncio
import contextlib
from collections.abc import Callable

from nodeagent import clock

LOOK_EVERY = 0.05


class Notifier:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None = None) -> None:
        """Returns at the next `notify`, or after `seconds`. The caller then looks for itself."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()

    async def until(
        self, condition: Callable[[], bool], seconds: float, notified: bool = False
    ) -> bool:
        """Whether it came true in time. It is polled, unless every change is `notified`."""
        give_up_at = clock.now() + seconds
        while not condition() and (left := give_up_at - clock.now()) > 0:
            await self.wait(left if notified else LOOK_EVERY)
        return condition()
