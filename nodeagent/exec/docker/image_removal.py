"""Removing the images that we pulled, the least recently used first, when their disk runs short.

An image stays while any container has it, running or not, while another is built on it, and while
a task that is starting here needs it. Nothing is removed by force, so the engine checks too.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.image_folders import image_folders
from nodeagent.exec.docker.pulled_images import PulledImages, names_of
from nodeagent.exec.space import ADMITTED, Space
from nodeagent.exec.threads import Threads

LOOK_SECONDS = 2.0
RECENT_SECONDS = 600.0
"""On a disk that is always nearly full, each task of an array must not pull its image anew."""
_LOW = 3.0
"""In reserves: with less free, the images go that have not been used recently."""

log = structlog.get_logger()


class ImageRemoval:
    def __init__(
        self,
        engine: Engine,
        pulled: PulledImages,
        wanted: Callable[[], Collection[str]],
        claimed: Callable[[int], int],
    ) -> None:
        """`wanted` gives the names and ids that starting tasks need, and `claimed` the bytes that
        other work waits for on a device."""
        self._engine, self._pulled, self._wanted, self._claimed = engine, pulled, wanted, claimed
        self._disk = Threads("exec-image-disk", 1)
        self._folders: tuple[object, list[Path]] = (None, [])
        """With the engine's description that they came from."""
        self._failed: set[str] = set()
        self._lock = asyncio.Lock()
        self.removing: str | None = None
        self.removed = 0
        """How many so far."""

    async def watch(self) -> None:
        while True:
            removed = False
            if self._pulled and not self._engine.fault:
                with contextlib.suppress(EngineDown, EngineError, OSError):
                    await self._pulled.catch_up()
                    removed = await self._relieve_disk()
            # Some file systems take a moment to show what was freed.
            await asyncio.sleep(LOOK_SECONDS / 4 if removed else LOOK_SECONDS)

    async def make_room(self, size: int, removed_before: int) -> bool:
        """For a pull that began when `removed` had that value. Whether another try may fit."""
        async with self._lock:
            freed = 0
            if self.removed == removed_before:
                with contextlib.suppress(EngineError):
                    while entry := await self._remove_oldest(math.inf, "a pull needs room"):
                        freed += entry.get("Size") or 0
                        if freed >= size:
                            break
            return self.removed != removed_before

    def close(self) -> None:
        self._disk.close()

    async def _relieve_disk(self) -> bool:
        for space in await self._disk(self._measure, self._engine.info):
            left = replace(space, free=space.free - self._claimed(space.device))
            if left.shortage(_LOW):
                unused_since = math.inf if left.shortage(ADMITTED) else time.time() - RECENT_SECONDS
                reason = f"{space.path} has {space.shortage(_LOW) or 'no room for an upload'}"
                async with self._lock:
                    if await self._remove_oldest(unused_since, reason):
                        return True
        return False

    def _measure(self, info: Any) -> list[Space]:
        if self._folders[0] is not info:
            self._folders = info, image_folders(info)
        return list(map(Space.of, self._folders[1]))

    async def _remove_oldest(self, unused_since: float, reason: str) -> Any:
        """The engine's description of the image that went, if any did."""
        await self._pulled.catch_up()
        if not (candidates := self._pulled.unused_since(unused_since)):
            return None
        in_use = await self._in_use()
        for image in (each for each in candidates if each not in in_use):
            try:
                if (entry := await self._engine.image(image)) is None:
                    await self._pulled.forget(image)
                elif self._pulled.is_ours(entry) and await self._remove(entry):
                    name = next(iter(names_of(entry)), image)
                    log.info("image_removed", image=name, id=image, reason=reason)
                    return entry
            except EngineError as error:
                if image not in self._failed:
                    log.warning("image_not_removed", id=image, error=error.message)
                    self._failed.add(image)
        return None

    async def _in_use(self) -> set[str]:
        containers = await self._engine.call("GET", "/containers/json", {"all": "1"})
        found = {container["ImageID"] for container in containers or ()}
        for name in self._wanted():
            if image := await self._engine.image_id(name):
                found.add(image)
        return found

    async def _remove(self, entry: Any) -> bool:
        image = entry["Id"]
        # A task may have been given it since `_in_use`. From here on one waits for the outcome.
        if image in self._wanted():
            return False
        self.removing = image
        try:
            await self._delete(image, names_of(entry))
            self.removed += 1
        finally:
            self.removing = None
        await self._pulled.forget(image)
        return True

    async def _delete(self, image: str, names: list[str]) -> None:
        """An image with several names must lose all but one first."""
        while True:
            try:
                await self._engine.call("DELETE", f"/images/{image}", {"noprune": "1"}, None, None)
                return
            except EngineError as error:
                if "multiple repositories" not in error.message or len(names) < 2:
                    raise
            name = names.pop(0)
            if (entry := await self._engine.image(name)) and entry["Id"] == image:
                await self._engine.call("DELETE", f"/images/{name}", {"noprune": "1"}, None, None)
