"""Telling systemd how the agent is, and asking it whether the host is going down."""

import asyncio
import faulthandler
import os
import subprocess
from collections.abc import Callable

import structlog

from nodeagent.daemon import libsystemd
from nodeagent.errors import Refusal
from nodeagent.exec.systemd import DEFAULT_PATH, JOB_UNITS

STATUS_EVERY = 1.0
ASK_EVERY = 0.25
ANSWER_WITHIN = 2.0
STOP_WITHIN = 10

log = structlog.get_logger()


class Supervisor:
    """Does nothing unless the agent runs as a `Type=notify` service."""

    def __init__(self) -> None:
        self._awaited = bool(os.environ.get("NOTIFY_SOCKET"))
        if not self._awaited:
            return
        if not libsystemd.is_installed():
            message = "systemd waits for this agent to report, which needs libsystemd."
            raise Refusal("no_libsystemd", message)
        # The watchdog's SIGABRT then leaves in the journal where each thread was stuck.
        faulthandler.enable()

    def tell(self, message: str) -> None:
        if self._awaited:
            libsystemd.notify(message)

    async def keep_informed(self, status: Callable[[], str]) -> None:
        """The watchdog is fed from the event loop, so a stuck loop gets the agent restarted."""
        told = None
        while self._awaited:
            line = " ".join(status().split())
            self.tell("WATCHDOG=1" if line == told else f"WATCHDOG=1\nSTATUS={line}")
            told = line
            await asyncio.sleep(STATUS_EVERY)

    async def host_is_stopping(self) -> bool:
        return self._awaited and await _ask("is-system-running") == "stopping"

    async def outlast_jobs(self) -> None:
        """Returns when systemd has no job's unit left to stop. Their own timeouts bound it."""
        while await _ask("list-jobs", "--no-legend", "--full", JOB_UNITS):
            self.tell(f"EXTEND_TIMEOUT_USEC={STOP_WITHIN * 10**6}\nSTATUS=Waiting for jobs to stop")
            await asyncio.sleep(ASK_EVERY)


async def _ask(*question: str) -> str:
    """What systemctl says, or nothing if it cannot be asked."""
    try:
        answer = await asyncio.to_thread(
            subprocess.run,
            ["systemctl", *question],
            stdout=subprocess.PIPE,
            # Without NOTIFY_SOCKET, on which newer versions would report their own exit.
            env={"PATH": DEFAULT_PATH, "LC_ALL": "C"},
            timeout=ANSWER_WITHIN,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("cannot ask systemd", reason=str(error))
        return ""
    return answer.stdout.decode(errors="replace").strip()
