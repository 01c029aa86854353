"""The shared memory, locked memory and open files of a container whose job asks for none.

An engine that may not raise a limit fails the start, and says so nowhere beforehand. So what it can
give is read from its process, and if a start fails all the same, that is remembered.
"""

import contextlib
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

from nodeagent.exec.docker.engine import Engine, listener_pid
from nodeagent.exec.host import count_cpus, memory_bytes
from nodeagent.model.launch import Assignment, Ulimit

_LEAST_SHM = 2 << 30
"""Four workers of a DataLoader hold eight batches, and one of 256 images has 150 MB."""
_OPEN_FILES, _MODEST_OPEN_FILES = 1 << 20, 1 << 16
_CAP_SYS_RESOURCE = 24

Ulimits = tuple[Ulimit, ...]


def shared_memory(assignment: Assignment, host_gpus: int) -> int:
    """Its share of a host's own /dev/shm. It costs only what is used."""
    launch, whole = assignment.launch, memory_bytes() // 2
    shares = (
        whole if assignment.gang else _LEAST_SHM,
        whole * len(assignment.gpus) // max(host_gpus, 1),
        int(whole * (launch.cpus or 0) / count_cpus()),
        # What is used counts against `memory`, which should be the only bound.
        launch.memory or 0,
    )
    return launch.shm_size or min(whole, max(shares))


@dataclass
class EngineLimits:
    choices: list[Ulimits]
    """Best first. The last leaves all to the engine."""
    certain: bool

    def after(self, failed: Ulimits | None) -> Ulimits | None:
        place = self.choices.index(failed) + 1 if failed in self.choices else 0
        return self.choices[place] if place < len(self.choices) else None

    def started_with(self, limits: Ulimits | None) -> None:
        """Only this shows that it was not the job's own limit that failed."""
        if limits in self.choices:
            del self.choices[: self.choices.index(limits)]


_known = weakref.WeakKeyDictionary[Engine, tuple[int, EngineLimits]]()


def limits_of(engine: Engine) -> EngineLimits:
    if engine not in _known or _known[engine][0] != engine.restarts:
        _known[engine] = engine.restarts, _foresee(engine.socket)
    return _known[engine][1]


def _foresee(path: str) -> EngineLimits:
    locked, files, certain = -1, _OPEN_FILES, False
    with contextlib.suppress(OSError, ValueError):
        files = min(files, int(Path("/proc/sys/fs/nr_open").read_text()))
        process = Path(f"/proc/{listener_pid(path)}")  # dockerd, or the systemd that starts it.
        if not (certain := _may_raise_limits(process)):
            table = (process / "limits").read_text()
            locked, most = (_hard_limit(table, row) for row in ("locked memory", "open files"))
            files = min(files, most)
    modest = min(files, _MODEST_OPEN_FILES)
    memlock, nofile = Ulimit("memlock", locked, locked), Ulimit("nofile", files, files)
    choices = ((memlock, nofile), (nofile,), (Ulimit("nofile", modest, modest),), ())
    return EngineLimits(list(dict.fromkeys(choices)), certain)


def _may_raise_limits(process: Path) -> bool:
    """The capability counts only in the first user namespace."""
    capabilities = (process / "status").read_text().partition("CapEff:")[2].split()[0]
    first = (process / "uid_map").read_text().split()[-1:] == [str(2**32 - 1)]
    return first and bool(int(capabilities, 16) & (1 << _CAP_SYS_RESOURCE))


def _hard_limit(table: str, row: str) -> int:
    found = re.search(rf"^Max {row} +\S+ +(\d+)", table, re.MULTILINE)
    return int(found[1]) if found else -1
