"""Blocking calls whose callers go away."""

import asyncio
import contextlib
import threading

from nodeagent.exec.threads import Threads


def test_a_cancelled_caller_aborts_the_work_and_waits_for_its_end():
    began, abort, outcomes = threading.Event(), threading.Event(), []

    def work():
        began.set()
        outcomes.append(abort.wait(30))

    async def scenario():
        with contextlib.closing(Threads("test", 1)) as threads:
            caller = asyncio.ensure_future(threads.finish(work, abort=abort))
            await asyncio.to_thread(began.wait)
            caller.cancel()
            await asyncio.wait([caller])
            assert caller.cancelled() and outcomes == [True]

    asyncio.run(scenario())
