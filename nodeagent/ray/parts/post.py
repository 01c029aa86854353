"""A part's place on its host: what it hears from the agent, and what it says back.

A failure stays on the board while the part tries again, until it gets further than before.
Otherwise `status` would show the cause only now and then.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NoReturn

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Progress
from nodeagent.ray.folder import Board, Outlook, RayFolder
from nodeagent.ray.orders import BOOT_VARIABLE, FOLDER_VARIABLE, PartConfig

LOOK_EVERY = 0.1
LONGEST_PAUSE = 60.0
MISHAPS_BEFORE_FAILURE = 3
_AGENT_WRITES_WITHIN = 0.6
_AGENT_LEARNS_WITHIN = 10.0


class Failure(Refusal):
    def __init__(self, code: str, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(code, message)
        self.output = tuple(output)


class Mishap(Failure):
    """Something that starting again is expected to cure, such as a process that was killed."""


class Post:
    def __init__(self, orders: PartConfig) -> None:
        self.orders, self.cluster = orders, orders.cluster
        self.folder = RayFolder(Path(os.environ[FOLDER_VARIABLE]))
        self.home = self.folder.make(orders.cluster.instance)
        job, rank, number = (os.environ[f"NODEAGENT_{n}"] for n in ("JOB_ID", "TASK", "ATTEMPT"))
        key = AttemptKey(job, int(rank), int(number))
        self._board = Board(Progress(key, Reason("starting", "starting"), time.time()))
        self._written: Board | None = None
        self._reached: set[Reason] = set()
        self._failures = 0
        self._stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop.set)
        self._write()

    # Hearing

    async def outlook(self, fits: Callable[[Outlook], object] = lambda _: True) -> Outlook:
        """The first one that fits, of those written since this host booted."""
        while True:
            outlook = self.folder.outlook()
            if outlook.boot_id == os.environ[BOOT_VARIABLE] and fits(outlook):
                return outlook
            await asyncio.sleep(LOOK_EVERY)

    async def stopped(self) -> None:
        await self._stop.wait()

    async def is_draining(self) -> bool:
        """Just after a stop, the agent may not yet know why it was ordered."""
        await asyncio.sleep(_AGENT_WRITES_WITHIN)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AGENT_LEARNS_WITHIN):
                return bool((await self.outlook(lambda it: it.draining is not None)).draining)
        return False

    def take_nudge(self) -> bool:
        try:
            self.folder.nudge(self.cluster.instance, self.orders.part).unlink()
        except OSError:
            return False
        self._reached.clear()
        self._failures = 0
        self._say(Reason("retrying", "trying again"))
        return True

    # Saying

    def step(self, code: str, message: str) -> None:
        reason, progress = Reason(code, message), self._board.progress
        if progress.ready or not (progress.failed and reason in self._reached):
            self._reached.add(reason)
            self._say(reason)

    def pass_on(self, failure: Failure) -> None:
        """For another part's failure, which goes from this board with the next step."""
        self._reached.clear()
        self._say(failure.reason, failure=failure)

    def ready(
        self, message: str, remark: Reason | None = None, trouble: Failure | None = None
    ) -> None:
        """`trouble` is a command that failed although Ray is up."""
        self._reached.clear()
        self._failures = 0
        reason = trouble.reason if trouble else Reason("ready", message)
        self._say(reason, True, trouble, remark)

    def tell_of_state(self, freshness: tuple[int, ...], claim: str | None) -> None:
        self._board = Board(self._board.progress, freshness, claim)
        self._write()

    async def keep_trying(self, attempt: Callable[[], Awaitable[object]]) -> NoReturn:
        while True:
            try:
                await attempt()
            except Failure as failure:
                await self._recover_from(failure)
            except Refusal as refusal:
                await self._recover_from(Failure(refusal.code, refusal.message.rstrip(".")))
            except OSError as error:
                await self._recover_from(Failure("host_error", str(error)))

    async def _recover_from(self, failure: Failure) -> None:
        self._failures += 1
        if isinstance(failure, Mishap) and self._failures < MISHAPS_BEFORE_FAILURE:
            self._say(Reason(failure.code, f"restarting, since {failure.message}"))
            return
        self._say(failure.reason, failure=failure)
        until = clock.now() + min(2.0 ** min(self._failures - 1, 10), LONGEST_PAUSE)
        while clock.now() < until and not self.take_nudge():
            await asyncio.sleep(LOOK_EVERY)

    def _say(
        self,
        reason: Reason,
        ready: bool = False,
        failure: Failure | None = None,
        remark: Reason | None = None,
    ) -> None:
        before = self._board.progress
        if reason != before.reason:
            print(f"nodeagent: {reason.message}", flush=True)
        since = before.since if reason == before.reason else time.time()
        output = failure.output if failure else ()
        progress = Progress(before.key, reason, since, ready, bool(failure), output, remark)
        self._board = Board(progress, self._board.freshness, self._board.claim)
        self._write()

    def _write(self) -> None:
        # A full disk must not stop Ray. The next word tries again.
        with contextlib.suppress(OSError):
            if self._board != self._written:
                self.folder.write_board(self.cluster.instance, self.orders.part, self._board)
                self._written = self._board
