"""Pausing a task while it has no permit, and letting it go on when it has one again."""

import time

from nodeagent import clock
from nodeagent.exec.keeper import processes, records
from nodeagent.exec.keeper.peers import PeerProbe
from nodeagent.exec.keeper.permit import Permit, read_confirmation
from nodeagent.exec.keeper.processes import Process, signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

RESUME_WITHIN_SECONDS = 3.0
"""A paused task that is told to stop gets this long for a permit, and is then killed."""
_LOOK_EVERY_SECONDS = 1.0
_LOOK_WHILE_PAUSED_SECONDS = 0.5


class Pauser:
    def __init__(
        self, plan: records.KeeperPlan, pause: "Callable[[], None]", resume: "Callable[[], None]"
    ) -> None:
        assert plan.pause_after is not None
        self._plan, self._pause, self._resume = plan, pause, resume
        self._permit, self._peers = Permit(plan.pause_after), PeerProbe(plan)
        self.paused = False

    def is_permitted(self) -> bool:
        plan = self._plan
        self._permit.confirm(read_confirmation(plan.permit_path, plan.boot_id, plan.attempt))
        return self._permit.holds(clock.now())

    def turn(self) -> None:
        """Returns within about a second."""
        permit = self._permit
        if not self.is_permitted():
            self.paused = True
            # Each time, since a start that was under way may have added processes.
            self._pause()
            time.sleep(_LOOK_WHILE_PAUSED_SECONDS)
        elif self.paused:
            self._resume()
            self.paused = False
        elif (began := clock.now()) >= permit.probe_at:
            permit.probed(*self._peers.probe(), began, clock.now())
        else:
            time.sleep(min(permit.probe_at - began, _LOOK_EVERY_SECONDS))


def stop_all(find: "Callable[[], list[Process]]") -> None:
    """Goes on until none has had time to start another."""
    stopped: set[Process] = set()
    while fresh := [each for each in find() if each not in stopped]:
        # Parents first, so that no shell sees its child stop.
        processes.signal_each(sorted(fresh, key=_age), signal.SIGSTOP)
        stopped.update(fresh)


def continue_all(found: list[Process]) -> None:
    processes.signal_each(sorted(found, key=_age, reverse=True), signal.SIGCONT)


def _age(process: Process) -> tuple[int, int]:
    return (process.ticks, process.pid)
