"""Stopping a container as a keeper stops a process.

Docker's own stop signals the command's process group, and ends the container with the command, so a
wrapper shell takes the program down with it. An agent that can signal the container's processes
holds its init still, and leaves Docker only the kill when the grace is over.
"""

import asyncio
import contextlib
import math
import signal

from nodeagent import clock
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.labels import ContainerState
from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.container import first_process, hold_open
from nodeagent.exec.keeper.processes import Process
from nodeagent.exec.keeper.stop import GracefulStop
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.threads import Threads


async def stop_container(attempt: LocalAttempt, engine: Engine, state: ContainerState) -> None:
    assert attempt.stop_order is not None
    # Each agent that takes up the stop counts from the order, so restarts do not prolong it.
    left = max(0.0, attempt.stop_order.since_boot + attempt.launch.stop_grace - clock.now())

    def begin() -> tuple[Process, GracefulStop] | None:
        init = first_process(state.id)
        if init is None or not processes.may_signal(init):
            return None
        return init, hold_open(init, state.stop_signal, left, lambda: attempt.folder.has("paused"))

    async def signal_programs(init: Process, stop: GracefulStop) -> None:
        while await thread(stop.turn):
            pass
        processes.signal_each([init], signal.SIGCONT)
        await for_ever()

    with contextlib.closing(Threads("container-stop", 1)) as thread:
        begun = await thread(begin)
        # The engine's own count is in whole seconds, and holds if the agent dies.
        by_engine = engine.act(state.id, "stop", {"t": str(math.ceil(left))})
        ours = signal_programs(*begun) if begun else for_ever()
        engine_stopped_it = await first_of(by_engine, ours, asyncio.sleep(left)) == 0
        if not engine_stopped_it:
            await engine.act(state.id, "kill")
