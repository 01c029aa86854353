"""Which images are here only because this agent pulled them, and when each was last used.

- An image becomes ours when our pull brings an id that the engine did not have.
- It stops being ours when anyone else pulls, tags or loads it. The engine's events tell of that.
  It forgets them when it restarts, so an image's names and the time of its last tag count too.
- Whatever is in doubt is not ours.

Each has a file that is named by its id, and whose time is that of its last use. So marking a use
and giving an image up both work on a full disk.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from nodeagent.codec import Codec, Malformed
from nodeagent.exec.docker.engine import (
    EARLIEST_EVENT_NS,
    Engine,
    EngineDown,
    EngineError,
    parse_time,
)
from nodeagent.exec.docker.references import as_listed, split_reference
from nodeagent.exec.threads import Threads
from nodeagent.files import write_durably

_EVENTS = {
    "type": ["image", "container"],
    "event": ["pull", "tag", "load", "import", "delete", "destroy"],
}

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class PulledImage:
    names: tuple[str, ...]
    """The tags and digests that our pulls gave it."""
    pulled_at: float
    """When our last pull of it had ended, on the wall clock, which the engine shares."""

    def was_tagged_since(self, entry: Any) -> bool:
        # With the containerd store a pull sets this time too, and so does losing the last tag.
        text = (entry.get("Metadata") or {}).get("LastTagTime")
        tagged_at = parse_time(text) if text and entry.get("RepoTags") else None
        return tagged_at is not None and tagged_at > self.pulled_at


_CODEC = Codec[PulledImage](PulledImage)


def names_of(entry: Any) -> list[str]:
    return [*(entry.get("RepoTags") or ()), *(entry.get("RepoDigests") or ())]


@dataclass(slots=True)
class _Pulls:
    """Our pulls of one name that overlap. The engine's events do not say who pulled."""

    under_way: int = 0
    succeeded: int = 0
    events: int = 0

    @property
    def someone_else_pulled(self) -> bool:
        return self.events > self.under_way + self.succeeded


class PulledImages:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._folder = engine, folder
        self._disk = Threads("exec-images", 1)
        self._images: dict[str, PulledImage] = {}
        self._used_at: dict[str, float] = {}
        self._pulls: dict[str, _Pulls] = {}
        self._read_until_ns = EARLIEST_EVENT_NS
        self._changing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._images)

    def load(self) -> None:
        """Blocks."""
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(OSError, Malformed):
                used_at, image = path.stat().st_mtime, _CODEC.decode(path.read_bytes())
                self._images[path.name], self._used_at[path.name] = image, used_at

    def close(self) -> None:
        self._disk.close()

    def unused_since(self, moment: float) -> list[str]:
        """Their ids, the least recently used first."""
        found = (image for image, used_at in self._used_at.items() if used_at <= moment)
        return sorted(found, key=self._used_at.__getitem__)

    def is_ours(self, entry: Any) -> bool:
        """Whether the engine's description of an image shows that no one else has named it."""
        if (image := self._images.get(entry["Id"])) is None:
            return False
        return set(names_of(entry)) <= set(image.names) and not image.was_tagged_since(entry)

    def mark_used(self, image: str, at: float) -> None:
        if image in self._used_at and at > self._used_at[image]:
            self._used_at[image] = at
            self._disk.start(self._set_time, image, at)

    async def forget(self, image: str) -> None:
        if self._images.pop(image, None):
            del self._used_at[image]
            with contextlib.suppress(OSError):
                await self._disk((self._folder / image).unlink)

    async def catch_up(self) -> None:
        """Takes in what has happened in the engine since the last call."""
        async with self._changing:
            for event in await self._engine.events_after(self._read_until_ns, _EVENTS):
                await self._apply_event(event)
                self._read_until_ns = event["timeNano"]

    @contextlib.asynccontextmanager
    async def pulling(self, name: str) -> AsyncIterator[None]:
        """Goes around each of our pulls."""
        name = as_listed(name)
        try:
            before, takes_a_tag = await self._look_before(name)
        except EngineError as error:
            log.warning("pull_not_recorded", image=name, error=error.message)
            before, takes_a_tag = None, True
        pulls = self._pulls.setdefault(name, _Pulls())
        pulls.under_way += 1
        try:
            yield
            with contextlib.suppress(EngineDown, EngineError):
                await self.catch_up()
                async with self._changing:
                    if entry := await self._engine.image(name):
                        await self._record_pull(name, entry, before, takes_a_tag)
            pulls.succeeded += 1
        finally:
            pulls.under_way -= 1
            if not pulls.under_way:
                del self._pulls[name]

    async def _look_before(self, name: str) -> tuple[set[str], bool]:
        """The ids that the engine has, and whether someone else gave one of them this name."""
        await self.catch_up()
        listed = await self._engine.call("GET", "/images/json", {"all": "1"}) or ()
        async with self._changing:
            entry = await self._engine.image(name)
            image = self._images.get(entry["Id"]) if entry else None
            # Our pull is about to cover that trace.
            if image and name not in self._pulls and image.was_tagged_since(entry):
                await self._give_up(entry["Id"], name)
                image = None
        named_by_us = image is not None and name in image.names
        return {each["Id"] for each in listed}, bool(entry) and not named_by_us

    async def _record_pull(
        self, name: str, entry: Any, before: set[str] | None, takes_a_tag: bool
    ) -> None:
        image, known = entry["Id"], self._images.get(entry["Id"])
        if self._pulls[name].someone_else_pulled:
            return await self._give_up(image, name)
        if known is None and (before is None or image in before):
            return
        repository = split_reference(name)[0]
        names = {each for each in names_of(entry) if each.startswith(f"{repository}@")}
        # Whoever had that tag must go on finding an image under it.
        if not takes_a_tag:
            names.add(name)
        if known:
            names.update(known.names)
        self._images[image] = record = PulledImage(tuple(sorted(names)), time.time())
        self._used_at[image] = record.pulled_at
        # The task need not wait for the sync. The one thread keeps writes in their order.
        self._disk.start(self._write, image, record)

    def _write(self, image: str, record: PulledImage) -> None:
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            write_durably(self._folder / image, _CODEC.encode(record))
        except OSError as error:
            log.warning("pull_not_recorded", id=image, error=str(error))

    def _set_time(self, image: str, at: float) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._folder / image, (at, at))

    async def _apply_event(self, event: Any) -> None:
        action, actor, at = event["Action"], event["Actor"], event["timeNano"] / 1e9
        if action == "pull" and (pulls := self._pulls.get(as_listed(actor["ID"]))):
            pulls.events += 1
        elif not self._images:
            return
        elif action == "destroy":
            name = (actor.get("Attributes") or {}).get("image", "")
            if image := await self._engine.image_id(name):
                self.mark_used(image, at)
        elif action == "delete":
            if self._pulled_before(actor["ID"], at):
                await self.forget(actor["ID"])
        elif (image := await self._engine.image_id(actor["ID"])) and self._pulled_before(image, at):
            await self._give_up(image, actor["ID"])

    def _pulled_before(self, image: str, moment: float) -> bool:
        return image in self._images and self._images[image].pulled_at < moment

    async def _give_up(self, image: str, name: str) -> None:
        if image in self._images:
            log.info("image_kept", image=name, reason="someone else has pulled or tagged it")
            await self.forget(image)
