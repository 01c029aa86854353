"""The launcher of a pool that has a start and a stop command."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import IO

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.daemon.driver import Driver
from nodeagent.excerpt import short_lines
from nodeagent.exec.threads import Threads
from nodeagent.pools.commands import FLEET, Ran
from nodeagent.pools.launcher import Launcher, record
from nodeagent.pools.records import KEPT_LINES, Machine, PoolSpec, Power, Run
from nodeagent.values import format_duration

KEPT_BYTES = 8192
_LOOK_EVERY = 0.1
# With these, an agent that the command starts would take itself for this one.
_NOT_PASSED_ON = ("NODEAGENT_", "NOTIFY_SOCKET", "WATCHDOG_", "JOURNAL_STREAM", "INVOCATION_ID")
_THREADS = Threads("power", 4)

log = structlog.get_logger()


class ShellLauncher(Launcher):
    """A command outlives its leader, so the next one waits for it and does not run it again."""

    def __init__(self, driver: Driver, background: Background) -> None:
        self._driver, self._background = driver, background

    def is_ready(self) -> bool:
        return True

    def start(self, pool: PoolSpec, machine: Machine) -> None:
        self._background.spawn(self._run(pool, machine, starting=True))

    def stop(self, pool: PoolSpec, machine: Machine) -> None:
        self._background.spawn(self._run(pool, machine, starting=False))

    async def _run(self, pool: PoolSpec, machine: Machine, starting: bool) -> None:
        def is_on() -> bool:
            return FLEET.of(self._driver.node.replica.state).power_of(machine.name) is Power.ON

        run = await run_command(
            pool.start if starting else pool.stop,
            {"NODEAGENT_HOST": machine.name, "NODEAGENT_POOL": pool.name},
            pool.start_timeout if starting else pool.stop_timeout,
            self._driver.node.follower.facts.name,
            lambda: starting and is_on(),
        )
        if run.failure is not None:
            log.warning("a pool's command failed", host=machine.name, cause=run.failure)
        await record(self._driver, Ran(machine.name, machine.turn, run))


async def run_command(
    words: Sequence[str],
    variables: dict[str, str],
    seconds: float,
    here: str,
    has_worked: Callable[[], bool],
) -> Run:
    """Kills it after `seconds`, unless it has worked by then: it may be the host's very process.

    It writes to a file and not a pipe, so that it can outlive this agent.
    """
    env = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_PASSED_ON)}
    try:
        process, output = await _THREADS(_start, words, env | variables)
    except OSError as error:
        return Run(f"could not be run on {here}", (f"{words[0]}: {error.strerror}",))
    try:
        give_up_at, tail, spared = clock.now() + seconds, b"", False
        while process.poll() is None:
            spared = spared or has_worked()
            if clock.now() >= give_up_at and not spared:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                failure = f"was killed after {format_duration(seconds)} on {here}"
                return Run(failure, _lines(tail + await _THREADS(_end_of, output)))
            tail = await _THREADS(_trim, output) or tail
            await asyncio.sleep(_LOOK_EVERY * (10 if spared else 1))
        code, lines = process.returncode, _lines(tail + await _THREADS(_end_of, output))
    finally:
        _THREADS.start(output.close)
    ending = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    return Run(f"{ending} on {here}" if code else None, lines)


def _start(words: Sequence[str], env: dict[str, str]) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    """Blocks while the program is looked for."""
    with contextlib.ExitStack() as undo:
        output = undo.enter_context(tempfile.TemporaryFile(buffering=0))
        fcntl.fcntl(output, fcntl.F_SETFL, os.O_APPEND)
        process = subprocess.Popen(
            words,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        undo.pop_all()
    return process, output


def _trim(output: IO[bytes]) -> bytes:
    """Empties a file that has grown long, and gives what its end was."""
    if os.fstat(output.fileno()).st_size <= 16 * KEPT_BYTES:
        return b""
    end = _end_of(output)
    output.truncate(0)
    return end


def _end_of(output: IO[bytes]) -> bytes:
    size = os.fstat(output.fileno()).st_size
    return os.pread(output.fileno(), KEPT_BYTES, max(size - KEPT_BYTES, 0))


def _lines(data: bytes) -> tuple[str, ...]:
    return tuple(line.strip() for line in short_lines(data)[-KEPT_LINES:])
