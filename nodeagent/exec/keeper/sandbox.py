"""Pausing or killing a host service's sandbox, a pid namespace that may be a container's.

The service names the sandbox in a file. It also names the processes there that end the sandbox
when the service is gone. Those are never paused, so killing a paused service or its keeper still
ends everything, and wakes nothing. The keeper also kills a sandbox that outlives its task.
"""

import marshal
import os

from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.pause import continue_all, stop_all
from nodeagent.exec.keeper.processes import Process, signal
from nodeagent.exec.keeper.records import Damaged, KeeperStatus, read_slot, write_slot

SANDBOX_VARIABLE = "NODEAGENT_SANDBOX_FILE"


def name_sandbox(path: str, first: Process, spared: list[Process]) -> None:
    """The `first` process of the namespace is spared too."""
    known = [(process.pid, process.ticks) for process in (first, *spared)]
    write_slot(path, marshal.dumps(known, 4), sync=False)


class SandboxPauser:
    def __init__(self, path: str, status: KeeperStatus) -> None:
        self._path, self._status = path, status
        self._space = ""
        self._spared: list[tuple[int, int]] = []

    def pause(self) -> bool:
        """False if the service has named no sandbox, or one that is gone or out of reach."""
        self.locate()
        if not self._is_open():
            return False
        stop_all(self._acting)
        return True

    def resume(self) -> None:
        # `nsenter` stops itself when its child does, and is outside the namespace.
        everyone = processes.living()
        below = processes.descendants({self._status.pid}, everyone)
        continue_all([*{*self._members(everyone), *below}])

    def kill(self) -> None:
        """Children first, since the kernel wakes a stopped process group that loses its parent."""
        members = self._members(processes.living())
        members.sort(key=lambda process: (process.ticks, process.pid), reverse=True)
        processes.signal_each(members, signal.SIGKILL)

    def locate(self) -> None:
        try:
            data = read_slot(self._path)
        except (OSError, Damaged):
            data = None
        if data:
            self._spared = marshal.loads(data)
            self._space = _space_of(self._spared[0][0])

    def _is_open(self) -> bool:
        """The kernel gives the number of a namespace that has ended to the next one."""
        if self._space in ("", _space_of(self._status.pid)):
            return False
        pid, ticks = self._spared[0]
        first = processes.find(pid)
        return first is not None and first.ticks == ticks and not first.dead

    def _members(self, everyone: list[Process]) -> list[Process]:
        inside = [process for process in everyone if _space_of(process.pid) == self._space]
        if not self._is_open():
            return []
        return [*{*inside, *processes.descendants({process.pid for process in inside}, everyone)}]

    def _acting(self) -> list[Process]:
        everyone, task = processes.living(), (self._status.task_pid, self._status.task_ticks)
        service = [each for each in everyone if (each.pid, each.ticks) == task]
        members = self._members(everyone)
        return service + [each for each in members if (each.pid, each.ticks) not in self._spared]


def _space_of(pid: int) -> str:
    """Empty for a process that has gone, or that this one may not signal."""
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return ""
