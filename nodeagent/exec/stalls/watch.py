"""Samples this host's tasks, and keeps what the leader is to hear of the quiet ones.

Nothing here ends a task. One whose reading fails or blocks is not watched meanwhile.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.docker.container import ContainerAttempt
from nodeagent.exec.docker.engine import EngineDown, EngineError
from nodeagent.exec.executor import Executor
from nodeagent.exec.stalls import stacks
from nodeagent.exec.stalls.activity import SAMPLE_EVERY, Activity
from nodeagent.exec.stalls.procfs import ProcessTree
from nodeagent.exec.stalls.reader import ProcReader
from nodeagent.exec.stalls.readings import CloseLook, TaskSample
from nodeagent.exec.stalls.sampler import TaskSampler
from nodeagent.exec.stalls.traffic import SocketTable
from nodeagent.exec.stalls.wakings import count_wakings
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import Assignment, AttemptKey
from nodeagent.model.quiet import Quiet, QuietProcess
from nodeagent.wording import listed

STALE_AFTER = 15.0
ENGINE_SECONDS = 1.0
STACKS_SECONDS = 3.0
STACKS_TRIES = 3
STACKS_AT_ONCE = 4
MOST_STACKS = 64
"""Of all the tasks here, since each report repeats them."""
MOST_WAKERS = 32
_ALL, _WAKERS = "all", "wakers"

log = structlog.get_logger()


@dataclass(slots=True)
class _Watched:
    attempt: LocalAttempt
    activity: Activity
    container: str | None = None
    sampler: TaskSampler | None = None
    sample: TaskSample | None = None
    stacks: int = 0
    tries: int = 0


class StallWatch:
    def __init__(
        self,
        executor: Executor,
        may_be_paused: Callable[[Assignment], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._executor, self._may_be_paused, self._on_change = executor, may_be_paused, on_change
        self._watched: dict[AttemptKey, _Watched] = {}
        self._tree = ProcessTree()
        self._read = ProcReader()
        self._memory_threads = Threads("stall-ranks", 4)
        self._quiet: tuple[Quiet, ...] | None = None
        self._sampled_at = 0.0

    @property
    def quiet(self) -> tuple[Quiet, ...] | None:
        return self._quiet if clock.now() - self._sampled_at < STALE_AFTER else None

    def notices(self, host: str) -> tuple[Reason, ...]:
        blocked = [it for it, at in self._read.blocked.items() if clock.now() - at > STALE_AFTER]
        jobs = sorted({each.job for each in blocked if isinstance(each, AttemptKey)})
        if not jobs and _ALL not in blocked:
            return ()
        whom = "any job" if _ALL in blocked else listed(jobs, 8)
        message = f"On {host}, a read of /proc does not return, so a stall of {whom} goes unseen."
        return (Reason("stalls_unwatched", message),)

    async def run(self) -> None:
        with contextlib.closing(self._read), contextlib.closing(self._memory_threads):
            while True:
                before = self._quiet
                try:
                    self._quiet = await self._turn()
                except OSError as error:
                    if before is not None:
                        log.warning("tasks_not_sampled", error=str(error))
                    self._quiet, self._watched = None, {}
                if self._quiet != before:
                    self._on_change()
                await self._pause()

    async def _pause(self) -> None:
        """Meanwhile, the threads that may be making brief connections are watched."""
        activities = [each.activity for each in self._watched.values()]
        seconds = min((each.next_sample_in for each in activities), default=SAMPLE_EVERY)
        until = clock.now() + seconds
        if wakers := [waker for each in activities for waker in each.wakers.items()]:
            some = dict(random.sample(wakers, min(len(wakers), MOST_WAKERS)))
            with contextlib.suppress(OSError):
                counted = await self._read({_WAKERS: partial(count_wakings, some, seconds)})
                for each in activities if counted else ():
                    each.take_wakings(counted[_WAKERS])
        await asyncio.sleep(until - clock.now())

    async def _turn(self) -> tuple[Quiet, ...]:
        self._watched = {
            each.assignment.key: self._watched.get(each.assignment.key)
            or _Watched(each, Activity(each.assignment, clock.now()))
            for each in self._executor.running_attempts()
            if not (each.assignment.service or each.assignment.serves_host or each.stop_order)
            and not each.launch.session  # A shell may well stand idle.
        }
        watched = list(self._watched.values())
        await self._find_containers(watched)
        visible = {key: each for key, each in self._watched.items() if self._is_visible(each)}
        self._sampled_at = now = clock.now()
        samples: dict[AttemptKey, TaskSample | None] = {}
        listing = {_ALL: self._tree.refresh}
        if visible and _ALL in await self._read(listing):
            samples = await self._read({k: partial(self._sample, it) for k, it in visible.items()})
        for key, each in self._watched.items():
            each.sample = samples.get(key)
            each.activity.take_sample(each.sample, now, time.time())
            if each.sample:
                each.activity.take_probe(self._executor.gpu_use, self._executor.gpu_use_at, now)
            if each.activity.asks_for_probe():
                self._executor.probe_gpus_soon()
        idle = {key: each for key, each in visible.items() if each.activity.wants_close_look}
        table = SocketTable()
        looks = await self._read({key: partial(self._look, it, table) for key, it in idle.items()})
        for key, each in idle.items():
            if look := looks.get(key):
                each.activity.take_close_look(look)
            else:
                each.activity.take_sample(None, now, time.time())
        # Between two samples, which would take a py-spy beside the task for the task's own work.
        await self._name_programs([each for each in watched if each.activity.wants_programs])
        verdicts = [each.activity.judge() for each in watched]
        for each in watched:
            each.stacks = each.stacks if each.activity.has_programs else 0
        return tuple(filter(None, verdicts))

    async def _find_containers(self, watched: list[_Watched]) -> None:
        with contextlib.suppress(TimeoutError, EngineDown, EngineError):
            async with asyncio.timeout(ENGINE_SECONDS):
                for each in watched:
                    if isinstance(each.attempt, ContainerAttempt) and each.container is None:
                        state = await each.attempt.inspect()
                        each.container = state.id if state else None

    def _is_visible(self, watched: _Watched) -> bool:
        attempt = watched.attempt
        # An engine that is down passes on no output, and holds up whoever prints.
        if isinstance(attempt, ContainerAttempt) and (
            attempt.engine.fault or not watched.container
        ):
            return False
        return not self._may_be_paused(attempt.assignment)

    def _sample(self, watched: _Watched) -> TaskSample | None:
        # A task that cannot be read goes unwatched, and the others do not.
        with contextlib.suppress(OSError):
            folder = watched.attempt.folder
            watched.sampler = watched.sampler or TaskSampler(folder, watched.container)
            return watched.sampler.sample(self._tree)
        return None

    def _look(self, watched: _Watched, table: SocketTable) -> CloseLook | None:
        with contextlib.suppress(OSError):
            if watched.sampler and watched.sample:
                return watched.sampler.look_closely(watched.sample, self._tree, table)
        return None

    async def _name_programs(self, watched: list[_Watched]) -> None:
        """Whatever is not found in time, in a few turns, is done without."""
        found: dict[AttemptKey, list[QuietProcess]] = {}
        turns = asyncio.Semaphore(STACKS_AT_ONCE)

        async def name(each: _Watched) -> None:
            assert each.sample
            programs = await self._memory_threads(stacks.find_programs, each.sample.processes)
            found[each.attempt.assignment.key], each.stacks = programs, 0
            if sum(it.stacks for it in self._watched.values()) + len(programs) <= MOST_STACKS:
                each.stacks = len(programs)
                await asyncio.gather(*(dump(each, programs, at) for at in range(len(programs))))
            each.tries = 0

        async def dump(each: _Watched, programs: list[QuietProcess], at: int) -> None:
            async with turns:
                programs[at] = await stacks.with_stack(each.attempt, programs[at])

        for each in watched:
            each.tries += 1
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STACKS_SECONDS):
                await asyncio.gather(*map(name, watched))
        for each in watched:
            if each.tries in (0, STACKS_TRIES):
                each.tries = 0
                each.activity.take_programs(tuple(found.get(each.attempt.assignment.key, ())))
