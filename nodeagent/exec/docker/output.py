"""Copying a container's output from the engine into the attempt's log, exactly once.

- A request that follows the log skips and repeats output when the engine rotates its files
  (moby/moby#37646). So the log is followed only while it is well short of its first rotation.
- A request that does not follow reads files that it opened all at once, and is exact. Each asks for
  the last frames, and for twice as many again until they reach back to the cursor.
- The engine's log may have lost the cursor to rotation, or be torn by a full disk, and then cannot
  be read across the tear. How much is missing is not known, so the log gets a line that says so.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import TypeVarTuple

from nodeagent import clock
from nodeagent.exec.docker.engine import Engine, EngineError, read_some
from nodeagent.exec.docker.replay import Frame, Replay, stored_size
from nodeagent.exec.docker.unfinished import Unfinished, unfinished_lines
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.keeper import logfile
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.threads import Threads

Arguments = TypeVarTuple("Arguments")

# Unlike json-file, this driver keeps bytes that are not UTF-8.
LOG_CONFIG = {"Type": "local", "Config": {"max-size": "64m", "max-file": "4", "compress": "false"}}
POLL_SECONDS = 0.25
_UNITS = {"k": 10**3, "m": 10**6}
_FEWEST_FRAMES = 32
_MOST_FRAMES = 2**24
_ENGINE_ERROR = 3
_DOCKER_23 = (1, 42)
_ROTATED = "output is missing here, which Docker dropped before the agent could read it"
_START_IN_DOUBT = "output may be missing here, which Docker dropped before the agent could read it"
_TORN = "output is missing here, which Docker could not store or read; its disk may have been full"


def split_frames(data: bytes) -> tuple[list[Frame], bytes]:
    """Whole frames of the engine's multiplexed stream, and the bytes left over."""
    frames, at = [], 0
    while (end := at + 8 + int.from_bytes(data[at + 4 : at + 8])) <= len(data):
        frames.append((data[at], data[at + 8 : end]))
        at = end
    return frames, data[at:]


async def copy_output(
    engine: Engine, container: str, folder: AttemptFolder, disk: Threads, *, follow: bool
) -> None:
    """With `follow` it goes on until it is cancelled. Without, the container must have ended."""
    details = await engine.container(container)
    config = details["HostConfig"]["LogConfig"]
    size, files = config["Config"]["max-size"], int(config["Config"]["max-file"])
    old = tuple(map(int, engine.version.split("."))) < _DOCKER_23
    replay = await disk.finish(lambda: Replay(folder, patient=follow, drops_newline=old))
    copier = _Copier(engine, container, disk, replay, int(size[:-1]) * _UNITS[size[-1]], files)
    if follow:
        await first_of(copier.follow(), copier.follow_tap(folder, details["Id"]))
        return
    try:
        whole = await copier.catch_up()
    except EngineError:
        whole = False
    if not whole:
        await disk.finish(replay.mark_gap, _TORN)
    await disk.finish(logfile.release_reserve, str(folder.path))


@dataclass
class _Copier:
    engine: Engine
    container: str
    disk: Threads
    replay: Replay
    file_bytes: int
    files: int
    torn: bool = False
    """The last request met a tear."""
    last_fresh: int = 0
    """How many frames were new when the last tail was asked for."""
    unfinished: dict[int, Unfinished] = field(default_factory=dict)
    """The latest from the tap."""
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def follow_tap(self, folder: AttemptFolder, container_id: str) -> None:
        async with contextlib.aclosing(unfinished_lines(folder, container_id, self.disk)) as news:
            async for lines in news:
                self.unfinished = lines
                await self._take_early()
        await for_ever()

    async def follow(self) -> None:
        replay = self.replay
        while True:
            began_at = clock.now()
            await self.catch_up()
            if replay.blank:
                await self._pass(1, follow=True)
                if replay.first is not None:
                    continue
            elif replay.stored < self.file_bytes // 2 and (tail := self._least_tail()):
                await self._pass(tail, follow=True)
            elif not replay.fresh:
                # Finding nothing new may be costly, in a log that is torn or has no line ends.
                await asyncio.sleep(min(4 * (clock.now() - began_at), 60))
            await asyncio.sleep(POLL_SECONDS)

    async def catch_up(self) -> bool:
        """Copies all that the engine has now. False if its log ends in a tear."""
        replay, gap = self.replay, _ROTATED
        if replay.blank:
            first, size = await self._measure()
            if first is None and not self.torn:
                return True
            # The engine drops a file only when all of them are full.
            if first is not None and size < self.file_bytes * (self.files - 1):
                await self._write(replay.start_at, first)
            else:
                gap = _START_IN_DOUBT
        readable = await self._reach_back()
        if replay.caught_up and not self.torn:
            return True
        await self._pass(None)
        if not replay.caught_up and (replay.over or (readable is None and not self.torn)):
            await self._pass(None, after_gap=gap)
        if readable:
            # The pass from the start has ended at the tear, unless chance carried it across.
            await self._pass(readable)
            if replay.caught_up:
                await self._write(replay.mark_gap, _TORN)
            else:
                await self._pass(readable, after_gap=_TORN)
        return readable != 0 and not self.torn

    async def _write(self, work: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        # A failure leaves the replay ahead of its log, so the lock then stays taken.
        await self.writing.acquire()
        await self.disk.finish(work, *arguments)
        self.writing.release()

    async def _take_early(self) -> None:
        if any(line.data for line in self.unfinished.values()):
            await self._write(self.replay.take_early, self.unfinished)

    def _least_tail(self) -> int | None:
        """None if the cursor can be found only from the log's start."""
        anchor = self.replay.anchor
        return self.replay.copied + _FEWEST_FRAMES if anchor and anchor.unique else None

    async def _reach_back(self) -> int | None:
        """Tries ever longer tails. If they meet a tear, it gives the longest that does not."""
        replay, short, too_long = self.replay, 0, None
        usable = self._least_tail()
        tail, first = max(usable or 1, self.last_fresh * 3 // 5), None
        while True:
            await self._pass(tail, look_only=usable is None)
            # The engine does not always send its error, but this log is known not to be empty.
            self.torn = self.torn or replay.first is None
            if self.torn:
                too_long = tail
            elif replay.caught_up:
                self.last_fresh = replay.fresh
                return None
            else:
                short = tail
            if too_long is not None:
                if too_long - short <= 1:
                    return short
                tail = (short + too_long) // 2
            elif replay.first == first or tail > _MOST_FRAMES:
                return None
            else:
                tail, first = 2 * tail, replay.first

    async def _measure(self) -> tuple[Frame | None, int]:
        """The first frame, and an upper bound on the size of the engine's log."""
        first, size = None, 0
        async with contextlib.aclosing(self._frames(None, follow=False)) as batches:
            async for frames in batches:
                first = first or frames[0]
                size += sum(map(stored_size, frames))
        return first, size

    async def _pass(
        self,
        tail: int | None,
        *,
        follow: bool = False,
        after_gap: str | None = None,
        look_only: bool = False,
    ) -> None:
        replay = self.replay
        replay.begin(after_gap, self.file_bytes // 2 if follow else None)
        async with contextlib.aclosing(self._frames(tail, follow)) as batches:
            async for frames in batches:
                if look_only:
                    replay.first = frames[0]
                    return
                await self._write(replay.take, frames)
                await self._take_early()
                if replay.over or (tail and not replay.joined and replay.passed >= tail):
                    return

    async def _frames(self, tail: int | None, follow: bool) -> AsyncGenerator[list[Frame], None]:
        query = {"stdout": "1", "stderr": "1", "timestamps": "1", "follow": str(int(follow))}
        query["tail"] = "all" if tail is None else str(tail)
        self.torn, rest = False, b""
        async with self.engine.stream("GET", f"/containers/{self.container}/logs", query) as body:
            while chunk := await read_some(body):
                frames, rest = split_frames(rest + chunk)
                if frames and frames[-1][0] == _ENGINE_ERROR:
                    self.torn = True
                    frames.pop()
                if frames:
                    yield frames
                    # A backlog is always ready to be read, and would starve the rest of the loop.
                    await asyncio.sleep(0)
