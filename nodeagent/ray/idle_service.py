"""How a host ends its idle worker for good, so that its keeper starts no other that gets work.

No driver gets in between the last look and the end, since the socket through which they come is
put aside meanwhile. One that finds it gone waits, and has the leader wake the worker.
"""

import asyncio
import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from nodeagent.daemon.calls import Calls, Service
from nodeagent.exec.executor import Executor
from nodeagent.model.launch import AttemptKey
from nodeagent.ray.config import FOLDER_VARIABLE, VARIABLE, Part, unpack
from nodeagent.ray.folder import ClusterFolder, RayFolder
from nodeagent.ray.queries import Released


@dataclass(frozen=True, slots=True)
class GiveBack:
    instance: str
    token: str
    key: AttemptKey


GIVE_BACK = Service("ray.give-back", GiveBack, Released)
"""Stops this attempt of a worker, if Ray agrees that it is idle."""


class IdleService:
    def __init__(self, calls: Calls, folder: RayFolder, executor: Executor) -> None:
        self._calls, self._folder, self._executor = calls, folder, executor
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def start(self) -> None:
        """The last agent may have died with a socket put aside."""
        with contextlib.suppress(OSError):
            for instance in await asyncio.to_thread(self._folder.instances):
                await asyncio.to_thread(_put_back, self._folder.cluster(instance))
        self._calls.serve(GIVE_BACK, self._give_back)

    async def _give_back(self, question: GiveBack) -> AsyncGenerator[Released, None]:
        async with self._turns[question.instance]:
            ended = await self._end_if_idle(question)
        yield Released(ended)

    async def _end_if_idle(self, question: GiveBack) -> bool:
        from nodeagent.ray.parts.draining import release_if_idle

        folder, ended = self._folder.cluster(question.instance), False
        closed = copy.copy(folder)
        closed.driver_socket = _aside(folder)
        try:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(os.rename, folder.driver_socket, closed.driver_socket)
                if self._runs_alone(question) and await release_if_idle(closed, question.token):
                    # If this agent has stood still, the keeper may have started another by now.
                    ended = not await asyncio.to_thread(folder.driver_socket.exists)
            if ended:
                self._executor.stop(question.key)
        finally:
            await asyncio.shield(asyncio.to_thread(_put_back, folder, ended))
        return ended

    def _runs_alone(self, question: GiveBack) -> bool:
        """Whether the attempt is here, with no driver's job."""
        running = self._executor.processes()
        for task in running:
            config = unpack(task.launch.env[VARIABLE]) if FOLDER_VARIABLE in task.env else None
            if config and config.part is Part.DRIVER and config.cluster.token == question.token:
                return False
        return any(task.key == question.key for task in running)


def _aside(folder: ClusterFolder) -> Path:
    return folder.driver_socket.with_suffix(".aside")


def _put_back(folder: ClusterFolder, ended: bool = False) -> None:
    """A worker that has started since has a socket of its own, which a link cannot replace."""
    with contextlib.suppress(OSError):
        if not ended:
            os.link(_aside(folder), folder.driver_socket)
    with contextlib.suppress(OSError):
        _aside(folder).unlink()
