"""The copies on this host: which are offered, which still drain, and connecting to one."""

import asyncio
import contextlib
import os
import random
from collections.abc import Iterable

from nodeagent.exec.tcp_reset import abort
from nodeagent.exec.tcp_sockets import listener_at
from nodeagent.expose.proxy.messages import LocalCopy
from nodeagent.expose.proxy.upstream import Traffic, Upstream
from nodeagent.forwarding.dialling import dial

COPY_ACCEPTS_WITHIN = 2.0
"""A full backlog drops the first SYN, and the next comes after a second."""


class Copies:
    def __init__(self) -> None:
        self._offered: dict[tuple[str, int], list[LocalCopy]] = {}
        self._open: dict[LocalCopy, set[Upstream]] = {}
        self._dead: set[LocalCopy] = set()

    def offer(self, copies: Iterable[LocalCopy]) -> None:
        self._offered = {}
        for copy in copies:
            self._offered.setdefault((copy.job, copy.port), []).append(copy)
        self._dead &= self._all_offered()

    def forget_the_dead(self) -> None:
        """For good, since a pid is given out again while no agent is there to say so."""
        self._dead |= {copy for copy in self._all_offered() if not _lives(copy)}

    def draining(self) -> tuple[str, ...]:
        withdrawn = self._open.keys() - self._all_offered()
        busy = {it.attempt for it in withdrawn if any(each.is_busy for each in self._open[it])}
        return tuple(sorted(busy))

    def offered(self, job: str, port: int) -> list[LocalCopy]:
        return [copy for copy in self._offered.get((job, port), ()) if copy not in self._dead]

    def count_ready(self, job: str, port: int) -> int:
        return sum(map(_has_its_address, self.offered(job, port)))

    async def connect(self, job: str, port: int, traffic: Traffic) -> Upstream | None:
        def rank(copy: LocalCopy) -> tuple[int, float]:
            return len(self._open.get(copy, ())), random.random()

        for copy in sorted(self.offered(job, port), key=rank):
            with contextlib.suppress(OSError):
                if upstream := await self._connect(copy, traffic):
                    return upstream
        return None

    async def _connect(self, copy: LocalCopy, traffic: Traffic) -> Upstream | None:
        if not _has_its_address(copy):
            return None
        async with asyncio.timeout(COPY_ACCEPTS_WITHIN):
            streams = await dial(copy.ip, copy.task_port)
        # Meanwhile it may have been found drained, or have left its port to someone else.
        if copy not in self.offered(copy.job, copy.port) or not _has_its_address(copy):
            streams[1].close()
            return None
        upstream = Upstream(streams, traffic)
        upstream.count_in(self._open, copy)
        upstream.on_close.callback(abort, streams[1])
        return upstream

    def _all_offered(self) -> set[LocalCopy]:
        return {copy for copies in self._offered.values() for copy in copies}


def _has_its_address(copy: LocalCopy) -> bool:
    if not _lives(copy):
        return False
    if copy.uid is None:
        return True
    listener = listener_at(copy.ip, copy.task_port)
    return listener is not None and listener.uid == copy.uid


def _lives(copy: LocalCopy) -> bool:
    try:
        if copy.pid is not None:
            os.kill(copy.pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
