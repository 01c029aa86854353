"""Ending a head job with the lease, whatever has become of the agent."""

import _thread
import marshal
import time

from nodeagent import clock
from nodeagent.exec.keeper.records import Damaged, KeeperPlan, read_slot, write_slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

KILL_AHEAD_SECONDS = 0.2
"""Time to find the processes and to sit out one period of a CPU quota."""
_LOOK_EVERY_SECONDS = 0.05


def write_lease(path: str, boot_id: str, epoch: int, deadline: float) -> None:
    write_slot(path, marshal.dumps((boot_id, epoch, deadline), 4), sync=False)


def read_lease(path: str, boot_id: str) -> tuple[int, float] | None:
    """The epoch and deadline. A deadline from another boot is on another clock."""
    try:
        data = read_slot(path)
    except (OSError, Damaged):
        return None
    if data is None:
        return None
    written_in, epoch, deadline = marshal.loads(data)
    return (epoch, deadline) if written_in == boot_id else None


class Guard:
    """Has a thread of its own, since the keeper's can block on the disk or on Docker."""

    def __init__(self, plan: KeeperPlan) -> None:
        self._plan = plan
        self._deadline = 0.0
        self.expired = self._seconds_left() <= 0

    def watch(self, kill: "Callable[[], None]") -> None:
        _thread.start_new_thread(self._watch, (kill,))

    def _watch(self, kill: "Callable[[], None]") -> None:
        while (left := self._seconds_left()) > 0:
            time.sleep(min(left, _LOOK_EVERY_SECONDS))
        self.expired = True
        # A start that is under way may yet add processes.
        while True:
            kill()
            time.sleep(_LOOK_EVERY_SECONDS)

    def _seconds_left(self) -> float:
        if lease := read_lease(self._plan.lease_path, self._plan.boot_id):
            self._deadline = lease[1] if lease[0] == self._plan.epoch else 0.0
        return self._deadline - KILL_AHEAD_SECONDS - clock.now()
