"""Where blocking calls run: off the event loop, and out of the ledger's way.

These are daemon threads. Python would wait at exit for a ThreadPoolExecutor's, even a hung one.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_Call = tuple["Future[Any]", Callable[[], Any]]


class Threads:
    def __init__(self, name: str, count: int) -> None:
        """Threads are started as they are needed, up to `count`."""
        self._name, self._most = name, count
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = self._unfinished = 0
        self._closed = False

    async def __call__(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await self.start(work, *arguments)

    async def finish(
        self,
        work: Callable[[*Arguments], T],
        *arguments: *Arguments,
        abort: threading.Event | None = None,
    ) -> T:
        """Like a call, but a cancelled caller waits, so nothing is written behind its back.

        It first sets `abort`, for work that can give up early.
        """
        call = self.start(work, *arguments)
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            if abort:
                abort.set()
            await asyncio.gather(call, return_exceptions=True)
            raise

    def start(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError(f"the {self._name} threads are closed")
            if self._started < min(self._unfinished + 1, self._most):
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._started += 1
            self._unfinished += 1
            self._calls.put((future, lambda: work(*arguments)))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """Calls that have not begun are cancelled, and none is waited for."""
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._perform(*call)
            del call
            with self._lock:
                self._unfinished -= 1

    def _perform(self, future: "Future[Any]", work: Callable[[], Any]) -> None:
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001 - it is raised again in the caller
                future.set_exception(error)
