"""Whether this host's disk can take more work.

- A disk is short when less than its reserve is free. The host then takes no more work, and says
  whose results fill it. No result is deleted to make room.
- Unpacking an upload or receiving a folder waits until it would leave the reserve untouched.
- A disk that does not finish a small write is stalled.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.keeper import records
from nodeagent.exec.racing import first_of
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.threads import Threads
from nodeagent.model.reports import TOO_LITTLE_DISK
from nodeagent.sizes import rounded

STALLED_SECONDS = 15.0
STARVED_SECONDS = 10.0
"""How long work may wait for room, with none getting any, before it asks to go elsewhere."""
_LOOK_SECONDS = 0.5
_PROBE_SECONDS = 5.0
_USAGE_SECONDS = 5.0
_RECOVERED = 1.25
ADMITTED = 1.5
"""In reserves: what must be free to end a shortage, and what unpacking must leave free."""


def reserve_of(disk_bytes: int) -> int:
    """2% of the disk, from 16 MiB to 10 GiB, and at most a tenth of it."""
    return min(max(disk_bytes // 50, 16 << 20), 10 << 30, disk_bytes // 10)


@dataclass(frozen=True, slots=True)
class Space:
    path: Path
    total: int
    free: int
    total_inodes: int
    """0 where the file system has no fixed number."""
    free_inodes: int
    device: int = 0

    @classmethod
    def of(cls, path: Path) -> "Space":
        it = os.statvfs(path)
        total, free = it.f_blocks * it.f_frsize, it.f_bavail * it.f_frsize
        return cls(path, total, free, it.f_files, it.f_favail, os.stat(path).st_dev)

    @property
    def reserve(self) -> int:
        return reserve_of(self.total)

    @property
    def inode_reserve(self) -> int:
        return min(self.total_inodes // 20, 10_000)

    def shortage(self, reserves: float) -> str | None:
        if self.free < reserves * self.reserve:
            return f"{rounded(self.free)} free of {rounded(self.total)}"
        if self.free_inodes < reserves * self.inode_reserve:
            return f"{rounded(self.free)} free but only {self.free_inodes} inodes"
        return None

    def fits(self, size: int, files: int) -> bool:
        spare_inodes = self.free_inodes - files >= ADMITTED * self.inode_reserve
        spare_bytes = self.free - size >= ADMITTED * self.reserve
        return spare_bytes and (spare_inodes or not self.total_inodes)


@dataclass(eq=False, slots=True)
class _Claim:
    size: int
    files: int
    since: float
    done: bool = False


class DiskWatch:
    def __init__(self, host: str, store: AttemptStore, usage: Callable[[], Awaitable[str]]) -> None:
        """`usage` gives a sentence on what fills the disk."""
        self._host, self._store, self._describe_usage = host, store, usage
        self._threads = Threads("exec-space", 2)
        self._spaces: list[Space] = []
        """That of the working folders, and then that of the logs."""
        self._short: tuple[Space, str] | None = None
        self._usage: str | None = None
        self._probing_since: float | None = None
        self._probe_error: str | None = None
        self._granted: list[_Claim] = []
        self._waiting: list[_Claim] = []
        self._progress_at = 0.0
        self._look_now = asyncio.Event()
        self._looked = asyncio.Event()

    @property
    def fault(self) -> Reason | None:
        disk = f"{self._host}'s disk at {self._store.root.parent}"
        if self._short:
            space, shortage = self._short
            return Reason(
                "disk_full",
                f"{self._host} takes no more work: its disk at {space.path} has {shortage}. "
                f"{self._usage or ''}`nodeagentctl results` lists results, and "
                "`nodeagentctl rm JOB` deletes a finished job's results and logs.",
            )
        if self._probing_since and clock.now() - self._probing_since > STALLED_SECONDS:
            message = f"{disk} does not answer, so the host takes no more work until it does."
            return Reason("disk_stalled", message)
        if self._probe_error:
            message = f"{disk} cannot be written ({self._probe_error}), so it takes no more work."
            return Reason("disk_fault", message)
        return None

    async def watch(self) -> None:
        await first_of(self._keep_looking(), self._keep_probing(), self._keep_describing())

    @contextlib.asynccontextmanager
    async def room(
        self, size: int, files: int, what: str, waiting: Callable[[Reason], None]
    ) -> AsyncIterator[None]:
        """Waits until `what` fits, and holds the room for it."""
        claim = _Claim(size, files, clock.now())
        self._look_now.set()
        await self._looked.wait()
        self._waiting.append(claim)
        try:
            while not self._fits(claim):
                waiting(self._why_waiting(claim, what))
                await self._looked.wait()
        finally:
            self._waiting.remove(claim)
        self._granted.append(claim)
        self._progress_at = clock.now()
        try:
            yield
        finally:
            claim.done, self._progress_at = True, clock.now()
            self._look_now.set()

    def claimed(self, device: int) -> int:
        """The bytes that the first in line for room on that device is waiting for."""
        return self._waiting[0].size if self._waiting and self._spaces[0].device == device else 0

    def look_again(self) -> None:
        self._look_now.set()

    def close(self) -> None:
        self._threads.close()

    def _why_waiting(self, claim: _Claim, what: str) -> Reason:
        space = self._spaces[0]
        message = f"{what} takes {rounded(claim.size)}, and {self._host}'s disk at {space.path}"
        if claim.size > space.total - ADMITTED * space.reserve:
            raise Refusal("no_room", f"{message} holds only {rounded(space.total)}.")
        if self._granted or clock.now() - max(claim.since, self._progress_at) < STARVED_SECONDS:
            return Reason("awaiting_disk", f"{message} has no room for it yet.")
        return Reason(TOO_LITTLE_DISK, f"{message} has too little free.")

    def _fits(self, claim: _Claim) -> bool:
        claims = [claim, *self._granted]
        space = self._spaces[0]
        size, files = sum(it.size for it in claims), sum(it.files for it in claims)
        return not space.total or space.fits(size, files)

    async def _keep_looking(self) -> None:
        paths = (self._store.work, self._store.root)
        while True:
            self._look_now.clear()
            # Room is held until a look that began after its files were written.
            counted = [claim for claim in self._granted if claim.done]
            with contextlib.suppress(OSError):
                self._spaces = await self._threads(lambda: list(map(Space.of, paths)))
                self._granted = [claim for claim in self._granted if claim not in counted]
                self._judge()
                self._looked.set()
                self._looked = asyncio.Event()
            await first_of(self._look_now.wait(), asyncio.sleep(_LOOK_SECONDS))

    def _judge(self) -> None:
        reserves = _RECOVERED if self._short else 1.0
        shortages = [(it, why) for it in self._spaces if (why := it.shortage(reserves))]
        self._short = next(iter(shortages), None)

    async def _keep_probing(self) -> None:
        while True:
            self._probing_since = clock.now()
            try:
                await self._threads(self._probe)
                self._probe_error = None
            except OSError as error:
                self._probe_error = error.strerror
            self._probing_since = None
            await asyncio.sleep(_PROBE_SECONDS)

    def _probe(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # Wiped under a running agent.
            records.write_slot(str(self._store.root / "probe"), b"", sync=True)
            os.utime(self._store.work)

    async def _keep_describing(self) -> None:
        while True:
            await self._looked.wait()
            if not self._short:
                self._usage = None
                continue
            began = clock.now()
            with contextlib.suppress(OSError):
                self._usage = await self._describe_usage()
            await asyncio.sleep(max(_USAGE_SECONDS, 10 * (clock.now() - began)))
