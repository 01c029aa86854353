"""What all the attempts on a host share."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.exec import systemd
from nodeagent.exec.gpus import GpuWatch
from nodeagent.exec.host import HostSettings
from nodeagent.exec.lookups import Lookups
from nodeagent.exec.progress import ProgressFiles
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import AttemptKey


@dataclass
class ExecContext:
    host: HostSettings
    store: AttemptStore
    gpus: GpuWatch
    fetch_upload: Callable[[str], Awaitable[Path]]
    lease: tuple[int, float] | None = None
    under_systemd: bool = field(default_factory=systemd.is_system_service)
    boot: systemd.Boot = field(default_factory=systemd.Boot)
    disk: Threads = field(default_factory=lambda: Threads("exec-disk", 8))
    """For small reads and synced writes."""
    slow: Threads = field(default_factory=lambda: Threads("exec-slow", 4))
    """For what may take minutes: unpacking, and measuring or removing folders."""
    lookups: Lookups = field(init=False)
    """For what may hang on another machine: users, and their files."""
    leftovers: Threads = field(default_factory=lambda: Threads("exec-leftovers", 4))
    """For reading other processes' memory, which hangs if they wait for a mapped file."""
    starts: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(min(16, 4 * len(os.sched_getaffinity(0))))
    )
    """Bounds the starts under way, so that a burst of jobs leaves the agent some CPU."""
    container_starts: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))
    """Apart from `starts`, which a frozen engine would otherwise use up."""
    progress: ProgressFiles = field(init=False)
    on_copies_changed: Callable[[], None] | None = None
    """For whoever routes callers to the attempts' `offered_endpoints`."""
    drain: Callable[[AttemptKey], Awaitable[None]] | None = None
    """Returns when an attempt that is no longer offered has no request under way."""

    def __post_init__(self) -> None:
        self.lookups = Lookups(self.host.name)
        self.progress = ProgressFiles(self.host, self.disk)

    def close(self) -> None:
        for threads in (self.disk, self.slow, self.lookups, self.leftovers):
            threads.close()
