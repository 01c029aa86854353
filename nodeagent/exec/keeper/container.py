"""Starting a head job's container, and killing it with no help from Docker.

Its processes are known by their cgroup, whose name holds the container's id. So they can be found
even if the engine freezes between starting them and saying so.
"""

import _socket
import os

from nodeagent.exec.keeper import processes, records
from nodeagent.exec.keeper.pause import continue_all, stop_all
from nodeagent.exec.keeper.processes import Process, signal
from nodeagent.exec.keeper.stop import GracefulStop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def members(container: str) -> list[Process]:
    name = container.encode()
    pids = [pid for pid in processes.all_pids() if name in processes.read_proc(pid, "cgroup")]
    return [process for pid in pids if (process := processes.find(pid)) and not process.dead]


def first_process(container: str) -> Process | None:
    """Docker's init, whose death takes all the others with it."""
    return min(members(container), key=_age, default=None)


def hold_open(
    init: Process, number: int, grace: float, is_paused: "Callable[[], bool]" = lambda: False
) -> GracefulStop:
    """Holds the init still, which would end the container with its command. SIGCONT lets it."""
    processes.signal_each([init], signal.SIGSTOP)
    children = [process for process in processes.living() if process.parent == init.pid]
    command = min(children, key=_age, default=None)
    stop = GracefulStop(init.pid, command.pid if command else None, number, grace, is_paused)
    stop.resumed = init.stopped
    return stop


def _age(process: Process) -> tuple[int, int]:
    return process.ticks, process.pid


class Container:
    def __init__(self, plan: records.KeeperPlan) -> None:
        self._plan = plan
        self.init: int | None = None
        """A pidfd of its first process."""

    def start(self) -> tuple[str, str]:
        """Returns a cause and a detail if the container is not both running and guarded."""
        code, body = self._post("start")
        if code >= 400:
            return records.ENGINE_REFUSED, body[:800]
        if first := first_process(self._plan.container):
            self.init = processes.open_pidfd(first.pid, first.ticks)
        if self.init is not None and processes.signal_pidfd(self.init, 0):
            return "", ""
        # It has ended already, or it runs where this keeper cannot reach it.
        self.init = None
        self._post("kill")
        return records.UNGUARDED, ""

    def stop(self, number: int, grace: float) -> None:
        """Blocks until its programs have ended."""
        if init := first_process(self._plan.container):
            hold_open(init, number, grace).run()
            processes.signal_each([init], signal.SIGCONT)

    def kill(self) -> None:
        if self.init is not None:
            processes.signal_pidfd(self.init, signal.SIGKILL)
        else:
            processes.signal_each(members(self._plan.container), signal.SIGKILL)

    def pause(self) -> None:
        if self._is_within_reach():
            stop_all(lambda: members(self._plan.container))
        else:
            self._post("pause")

    def resume(self) -> None:
        if self._is_within_reach():
            continue_all(members(self._plan.container))
        else:
            self._post("unpause")

    def _is_within_reach(self) -> bool:
        """Signals work while the engine is down, but need root in the engine's pid namespace."""
        return not os.geteuid() and bool(members(self._plan.container))

    def _post(self, action: str) -> tuple[int, str]:
        """The status and body of the engine's answer, or 0 if there was none."""
        plan = self._plan
        path = f"/v{plan.engine_version}/containers/{plan.container}/{action}"
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        answer = b""
        try:
            link.connect(os.fsencode(plan.engine_socket))
            link.sendall(f"POST {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
            while chunk := link.recv(4096):
                answer += chunk
            return int(answer[9:12]), answer.partition(b"\r\n\r\n")[2].decode(errors="replace")
        except (OSError, ValueError):
            return 0, ""
        finally:
            link.close()
