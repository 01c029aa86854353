"""What has been done on this host, so that a restart repeats none of it.

Each key holds only what was last done there. A file that is changed back is thus applied again.
"""

import enum
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from nodeagent.exec.keeper import processes
from nodeagent.ray.config import Part, digest
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.locks import SETUP, FileLock

HEAD_WAITS_FOR = 300.0
"""For a worker's step, which may in its turn be waiting for the head."""
StepKey = tuple[object, ...]


class Validity(enum.Enum):
    FOR_GOOD = enum.auto()
    THIS_ATTEMPT = enum.auto()
    NOT_AT_ALL = enum.auto()


class CompletedSteps:
    def __init__(self, context: PartContext) -> None:
        self._context, self._folder = context, context.folder.path / "done"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self.lock = FileLock(context.folder, SETUP)

    def read(self, key: StepKey) -> str:
        try:
            return self._path(key).read_text()
        except FileNotFoundError:
            return ""

    def write(self, key: StepKey, text: str) -> None:
        draft = self._folder / f".{os.getpid()}"
        draft.write_text(text)
        draft.replace(self._path(key))

    def clear(self, key: StepKey) -> None:
        self._path(key).unlink(missing_ok=True)

    async def once(
        self, key: StepKey, content: str, step: Callable[[], Awaitable[Validity]]
    ) -> None:
        """The head and the worker of one host take turns, since both may change the same files."""
        if self._holds(key, content):
            return
        is_worker = self._context.config.part is Part.WORKER
        message = f"waiting for the {'head' if is_worker else 'worker'}'s setup to end"
        await self.lock.take(
            lambda: self._context.step("waiting_for_setup", message),
            float("inf") if is_worker else HEAD_WAITS_FOR,
        )
        try:
            if not self._holds(key, content):
                self.clear(key)
                if (valid := await step()) is Validity.FOR_GOOD:
                    self.write(key, content)
                    self.write((*key, content), content)
                elif valid is Validity.THIS_ATTEMPT and (keeper := processes.find(os.getppid())):
                    self.write(key, f"{content} {keeper.pid} {keeper.ticks}")
        finally:
            self.lock.release()

    def restore(self, key: StepKey, content: str) -> None:
        """Counts a step as done with what it was once done with, whatever has been tried since."""
        if self.read((*key, content)):
            self.write(key, content)

    def renew(self, key: StepKey, content: str) -> bool:
        """Counts a step as done with the new content, if what it left running is still there."""
        marked, *holder = self.read(key).split(" ")
        if is_running := bool(holder) and self._holds(key, marked):
            self.write(key, " ".join((content, *holder)))
        return is_running

    def _holds(self, key: StepKey, content: str) -> bool:
        marked, *holder = self.read(key).split(" ")
        if holder:
            found = processes.find(int(holder[0]))
            if found is None or found.dead or found.ticks != int(holder[1]):
                return False
        return marked == content

    def _path(self, key: StepKey) -> Path:
        return self._folder / digest(*key)
