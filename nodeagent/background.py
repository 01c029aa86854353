"""Background tasks with an owner that sees them fail."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from nodeagent.errors import Refusal

T = TypeVar("T")


class Background:
    """Owns tasks. One that raises has broken an invariant, and `on_failure` stops the agent."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self.on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def see_through(self, work: Coroutine[Any, Any, T]) -> T:
        """Goes on if the caller is cancelled, for a change whose half is worse than its whole."""

        async def outcome() -> tuple[T] | Refusal:
            try:
                return (await work,)
            except Refusal as refusal:
                return refusal

        result = await asyncio.shield(self.spawn(outcome()))
        if isinstance(result, Refusal):
            raise result
        value: T = result[0]
        return value

    def child(self) -> "Background":
        """A group that fails to the same owner, and is closed on its own."""
        return Background(self.on_failure)

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self.on_failure(error)
