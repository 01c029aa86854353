"""What has been done on this host, so that a restart repeats none of it.

Each slot holds only what was last done there. A file that is changed back is thus applied again.
"""

import enum
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from nodeagent.exec.keeper import processes
from nodeagent.ray.orders import Part, digest
from nodeagent.ray.parts.locks import SETUP, Lock
from nodeagent.ray.parts.post import Post

HEAD_WAITS_FOR = 300.0
"""For a worker's step, which may in its turn be waiting for the head."""
Slot = tuple[object, ...]


class Done(enum.Enum):
    FOR_GOOD = enum.auto()
    WHILE_THIS_PART_RUNS = enum.auto()
    NOT_AT_ALL = enum.auto()


class Marks:
    def __init__(self, post: Post) -> None:
        self._post, self._folder = post, post.home / "done"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self.lock = Lock(post.home, SETUP)

    def read(self, slot: Slot) -> str:
        try:
            return self._path(slot).read_text()
        except FileNotFoundError:
            return ""

    def write(self, slot: Slot, text: str) -> None:
        draft = self._folder / f".{os.getpid()}"
        draft.write_text(text)
        draft.replace(self._path(slot))

    def clear(self, slot: Slot) -> None:
        self._path(slot).unlink(missing_ok=True)

    async def once(self, slot: Slot, content: str, step: Callable[[], Awaitable[Done]]) -> None:
        """The head and the worker of one host take turns, since both may change the same files."""
        if self._holds(slot, content):
            return
        is_worker = self._post.orders.part is Part.WORKER
        message = f"waiting for the {'head' if is_worker else 'worker'}'s setup to end"
        await self.lock.take(
            lambda: self._post.step("waiting_for_setup", message),
            float("inf") if is_worker else HEAD_WAITS_FOR,
        )
        try:
            if not self._holds(slot, content):
                self.clear(slot)
                if (done := await step()) is Done.FOR_GOOD:
                    self.write(slot, content)
                elif done is Done.WHILE_THIS_PART_RUNS and (own := processes.find(os.getpid())):
                    self.write(slot, f"{content} {own.pid} {own.ticks}")
        finally:
            self.lock.release()

    def _holds(self, slot: Slot, content: str) -> bool:
        marked, *holder = self.read(slot).split(" ")
        if holder:
            found = processes.find(int(holder[0]))
            if found is None or found.dead or found.ticks != int(holder[1]):
                return False
        return marked == content

    def _path(self, slot: Slot) -> Path:
        return self._folder / digest(*slot)
