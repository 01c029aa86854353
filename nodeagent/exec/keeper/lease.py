"""Holding a head job to the lease, whatever has become of the agent.

- It is killed just before the lease ends.
- One that has named a sandbox is paused then, and goes on if the lease of its epoch is renewed. No
  other host can have been head meanwhile, since that takes a later epoch.
- A paused one is killed, without being woken, by a stop or by a lease of another epoch.
"""

import _thread
import marshal
import time

from nodeagent import clock
from nodeagent.exec.keeper.records import Damaged, KeeperPlan, read_slot, write_slot
from nodeagent.exec.keeper.sandbox import SandboxPauser

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

KILL_AHEAD_SECONDS = 0.2
"""Time to find the processes and to sit out one period of a CPU quota."""
_LOOK_EVERY_SECONDS = 0.05
_REPEAT_AFTER_SECONDS = 1.0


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

    def __init__(self, plan: KeeperPlan, sandbox: SandboxPauser | None) -> None:
        self._plan, self._sandbox = plan, sandbox
        self._deadline = 0.0
        self._superseded = False
        self.expired = self._seconds_left() <= 0
        self.paused = False
        self.stopping = False
        """The keeper sets it before it reads `paused`, and the guard reads it after setting that.

        So one of them sees the other, and no graceful stop wakes a paused task.
        """

    @property
    def lapsed(self) -> bool:
        return self.expired or self.paused

    def watch(self, kill: "Callable[[], None]", say: "Callable[[str], None]") -> None:
        _thread.start_new_thread(self._watch, (kill, say))

    def _watch(self, kill: "Callable[[], None]", say: "Callable[[str], None]") -> None:
        try:
            self._await_lapse()
            while self._sandbox and self._pause_until_renewed(self._sandbox, say):
                self._await_lapse(self._sandbox.resume)
        finally:
            self.expired = True
            # A start that is under way may yet add processes.
            while True:
                kill()
                time.sleep(_LOOK_EVERY_SECONDS)

    def _await_lapse(self, resume: "Callable[[], None] | None" = None) -> None:
        """`resume` is called once more, for a parent that was slow to stop after its child."""
        again_at = clock.now() + _REPEAT_AFTER_SECONDS
        while (left := self._seconds_left()) > 0:
            if resume and clock.now() >= again_at and left > KILL_AHEAD_SECONDS:
                resume()
                resume = None
            else:
                # A hung disk must not hold up a pause, so its file is kept in the page cache.
                if self._sandbox:
                    self._sandbox.locate()
                time.sleep(min(left, _LOOK_EVERY_SECONDS))

    def _pause_until_renewed(self, sandbox: SandboxPauser, say: "Callable[[str], None]") -> bool:
        """False if the task is to be killed."""
        self.paused = True
        if self._superseded or self.stopping or not sandbox.pause():
            return False
        began = paused_at = clock.now()
        say("paused, since this host's lease as head has lapsed")
        # It goes on only with time enough to be woken and paused again.
        while self._seconds_left() <= KILL_AHEAD_SECONDS:
            if self._superseded or self.stopping:
                return False
            if clock.now() >= paused_at + _REPEAT_AFTER_SECONDS:
                # Docker may have been adding a process.
                if not sandbox.pause():
                    return False
                paused_at = clock.now()
            time.sleep(_LOOK_EVERY_SECONDS)
        sandbox.resume()
        self.paused = False
        say(f"going on after {clock.now() - began:.1f} s, since the lease is renewed")
        return True

    def _seconds_left(self) -> float:
        if lease := read_lease(self._plan.lease_path, self._plan.boot_id):
            self._superseded |= lease[0] != self._plan.epoch
            self._deadline = 0.0 if self._superseded else lease[1]
        return self._deadline - KILL_AHEAD_SECONDS - clock.now()
