"""Holding a caller while its port leads nowhere. Nothing has been sent, so nothing is repeated."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nodeagent import clock

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


async def hold_until_found(find: Callable[[], Awaitable[T | None]], seconds: float) -> T | None:
    give_up_at, pause = clock.now() + seconds, _FIRST_PAUSE
    while (found := await find()) is None and clock.now() < give_up_at:
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return found
