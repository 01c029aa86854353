"""How a service of the host reports its progress and hears of the head: a JSON file each way.

Files outlive either side, so the agent can restart without a task noticing. A task may be many
releases older than the agent, so a released key keeps its meaning and a new one needs a default.
"""

import asyncio
import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from nodeagent.codec import Codec
from nodeagent.errors import Reason
from nodeagent.exec.folder import name_of
from nodeagent.exec.host import HostSettings
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import Assignment, AttemptKey
from nodeagent.model.reports import Progress

T = TypeVar("T")

HEAD_VARIABLE = "NODEAGENT_HEAD_FILE"
PROGRESS_VARIABLE = "NODEAGENT_PROGRESS_FILE"
MAX_BYTES = 128 * 1024


@dataclass(frozen=True, slots=True)
class HeadNotice:
    """The head file: the cluster as this host's agent sees it."""

    node: str = ""
    ip: str = ""
    boot_id: str = ""
    draining: bool | None = None
    """None while the agent has yet to hear from a leader."""
    epoch: int = 0
    head: str | None = None
    head_ip: str | None = None
    acting: bool = False
    """This host holds the lease of `epoch`."""


@dataclass(frozen=True, slots=True)
class TaskProgress:
    """A progress file."""

    message: str
    code: str = "progress"
    since: float | None = None
    ready: bool = False
    failed: bool = False
    output: tuple[str, ...] = ()
    remark: Reason | None = None
    freshness: tuple[int, ...] = ()


HEAD_NOTICE: Codec[HeadNotice] = Codec(HeadNotice)
_TASK_PROGRESS: Codec[TaskProgress] = Codec(TaskProgress)


class ProgressFiles:
    """`progress/` in the state folder. Only tasks that run as the agent's user can reach it."""

    def __init__(self, host: HostSettings, disk: Threads) -> None:
        self._folder, self._boot_id, self._disk = host.state_dir / "progress", host.boot_id, disk
        self._head_file = self._folder / "head"
        self.notice = HeadNotice()
        self.latest: dict[AttemptKey, Progress] = {}
        self.on_change: Callable[[], None] = lambda: None

    def create(self, key: AttemptKey) -> dict[str, str]:
        """Blocks, and gives the task's variables. A full disk does not stop the start."""
        path = self._folder / name_of(key)
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            path.touch(0o600)
        return {PROGRESS_VARIABLE: str(path), HEAD_VARIABLE: str(self._head_file)}

    def remove(self, key: AttemptKey) -> None:
        with contextlib.suppress(OSError):
            (self._folder / name_of(key)).unlink()

    def load(self) -> None:
        """Blocks."""
        self.notice = read_json(self._head_file, HEAD_NOTICE) or HeadNotice()

    async def announce(self, notice: HeadNotice) -> None:
        def write() -> None:
            self._folder.mkdir(0o700, exist_ok=True)
            write_json(self._head_file, notice)

        if (notice := replace(notice, boot_id=self._boot_id)) != self.notice:
            await self._disk(write)
            self.notice = notice

    async def watch(self, running: Callable[[], list[Assignment]]) -> None:
        while True:
            tasks = [task for task in running() if task.serves_host]
            latest = await self._disk(self._read_all, tasks) if tasks else {}
            if latest != self.latest:
                self.latest = latest
                self.on_change()
            await asyncio.sleep(look_every(tasks))

    def _read_all(self, tasks: Iterable[Assignment]) -> dict[AttemptKey, Progress]:
        # A file that is caught half written counts as it was before.
        found = ((task.key, self._read(task) or self.latest.get(task.key)) for task in tasks)
        return {key: progress for key, progress in found if progress}

    def _read(self, task: Assignment) -> Progress | None:
        if (said := read_json(self._folder / name_of(task.key), _TASK_PROGRESS, MAX_BYTES)) is None:
            return None
        reason, before = Reason(said.code, said.message), self.latest.get(task.key)
        since = before.since if before and before.reason == reason else time.time()
        return Progress(
            task.key, reason, said.since or since,
            said.ready, said.failed, said.output, said.remark, said.freshness,
        )  # fmt: skip


def look_every(tasks: Iterable[Assignment]) -> float:
    """A takeover waits on the services of a host."""
    return 0.25 if any(task.serves_host for task in tasks) else 1.0


def decode_json(data: bytes, codec: Codec[T]) -> T | None:
    """None unless it fits the record's types."""
    try:
        return codec.decode(msgpack.packb(json.loads(data), unicode_errors="replace"))
    except (ValueError, OverflowError, RecursionError):
        return None


def read_json(path: Path, codec: Codec[T], most_bytes: int = -1) -> T | None:
    try:
        # Its owner may hold a lease on it, which would keep a plain open waiting.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return decode_json(file.read(most_bytes), codec)
    except OSError:
        return None


def write_json(path: Path, record: Any) -> None:
    replace_unsynced(path, json.dumps(asdict(record)).encode())


def replace_unsynced(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(0o600)
        draft.write_bytes(data)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A host with a full disk must still follow the head. A reader that is unlucky reads again.
        draft.unlink(missing_ok=True)
        with open(path, "r+b") as file:
            file.write(data)
            file.truncate()
        return
    os.replace(draft, path)
