"""Why a head has no dashboard. `ray start` succeeds without one."""

import asyncio
import contextlib
import subprocess

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.excerpt import short_lines
from nodeagent.exec.keeper.processes import read_proc
from nodeagent.exec.racing import for_ever
from nodeagent.ray.config import DASHBOARD_MISSING, DASHBOARD_OFF
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.driver_socket import request_pipe
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.shared_folder import HookMessage

DASHBOARD_WITHIN = 90.0
_LOOK_EVERY = 3.0
_LOG_READ_WITHIN = 30.0


class MissingDashboard:
    def __init__(self, sandbox: Sandbox, started: HookMessage) -> None:
        self._sandbox, self._started = sandbox, started
        self.reason: Reason | None = None
        """None while it is worth waiting for."""
        if not started.dashboard:
            cause = "it needs ray[default], and a `ray start` without --include-dashboard=false"
            self.reason = Reason(DASHBOARD_OFF, f"Ray's dashboard is off; {cause}")

    async def watch(self) -> None:
        """For as long as its port has not opened."""
        late_at, see = clock.now() + DASHBOARD_WITHIN, f"see dashboard.log in {self._started.logs}"
        while self._started.dashboard:
            await asyncio.sleep(_LOOK_EVERY)
            is_gone = not await asyncio.to_thread(self._is_running)
            if (error := await self._error(is_gone)) or is_gone:
                cause = f" with {error.rstrip('.')}" if error else ""
                self.reason = Reason(DASHBOARD_MISSING, f"Ray's dashboard ended{cause}; {see}")
                break
            if clock.now() > late_at:
                self.reason = Reason(DASHBOARD_MISSING, f"Ray's dashboard is still starting; {see}")
        await for_ever()

    def _is_running(self) -> bool:
        commands = (read_proc(pid, "cmdline") for pid in self._sandbox.pids())
        return any(b"/dashboard/dashboard.py\0" in command for command in commands)

    async def _error(self, is_gone: bool) -> str:
        """The logs are the user's files, so they are read inside, with the user's rights."""
        python, sandbox = self._started.python, self._sandbox
        entry, program = sandbox.entry_point(python), f"{sandbox.shared}/dashboard_error.py"
        words = [python, "-I", program, self._started.logs, *(["gone"] if is_gone else [])]
        with contextlib.suppress(OSError), request_pipe(words, {}) as stdin:
            pipes = (subprocess.PIPE, subprocess.DEVNULL, stdin)
            async with (
                asyncio.timeout(_LOG_READ_WITHIN),
                programs.running(entry.words, entry.env, *pipes) as process,
            ):
                return "".join(short_lines((await process.communicate())[0])[-1:])
        return ""
