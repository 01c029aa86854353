"""Finding processes through /proc, and signalling them with no risk from a reused pid."""

import os

from nodeagent import linux_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
else:
    # `signal` imports `enum`, which would add a third to a keeper's start.
    import _signal as signal  # noqa: F401


class Process:
    """As it was at one moment. Two are equal if they are the same process."""

    __slots__ = ("_signals", "busy", "dead", "parent", "pid", "session", "stopped", "ticks")

    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()
        self.pid = pid
        self.parent = int(fields[1])
        self.session = int(fields[3])
        self.ticks = int(fields[19])
        # A process whose first thread has left shows as a zombie while the others run.
        self.dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        self.busy = fields[0] in (b"R", b"D")
        self.stopped = fields[0] == b"T"
        self._signals = fields[29:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Process) and (self.pid, self.ticks) == (other.pid, other.ticks)

    def __hash__(self) -> int:
        return hash((self.pid, self.ticks))

    def handles(self, number: int) -> bool:
        """With a handler, or by blocking the signal in order to wait for it."""
        blocked, _, caught = map(int, self._signals)
        return bool((blocked | caught) >> (number - 1) & 1)

    def ignores(self, number: int) -> bool:
        return bool(int(self._signals[1]) >> (number - 1) & 1)


def read_proc(pid: int, name: str) -> bytes:
    """Empty if the process has gone or is not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def find(pid: int) -> Process | None:
    stat = read_proc(pid, "stat")
    return Process(pid, stat) if stat else None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def living() -> list[Process]:
    return [process for pid in all_pids() if (process := find(pid)) and not process.dead]


def descendants(roots: set[int], among: list[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def open_pidfd(pid: int, ticks: int) -> int | None:
    """A handle on the process that has this pid and start time, if there still is one."""
    before = find(pid)
    if before is None or before.ticks != ticks:
        return None
    try:
        pidfd = linux_calls.pidfd_open(pid)
    except ProcessLookupError:
        return None
    if (after := find(pid)) and after.ticks == ticks:
        return pidfd
    os.close(pidfd)
    return None


def signal_pidfd(pidfd: int, number: int) -> bool:
    """False only if the process is there and may not be signalled."""
    try:
        linux_calls.pidfd_send_signal(pidfd, number)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return True


def signal_each(processes: list[Process], *numbers: int) -> None:
    for process in processes:
        if (pidfd := open_pidfd(process.pid, process.ticks)) is not None:
            for number in numbers:
                signal_pidfd(pidfd, number)
            os.close(pidfd)


def may_signal(process: Process) -> bool:
    if (pidfd := open_pidfd(process.pid, process.ticks)) is None:
        return False
    try:
        return signal_pidfd(pidfd, 0)
    finally:
        os.close(pidfd)
