"""Starting a program of ours that outlives the agent: a guard, a tap, a holder or a proxy."""

import asyncio
import os
import sys
from pathlib import Path

from nodeagent.exec import systemd
from nodeagent.exec.context import ExecContext
from nodeagent.model.launch import Launch


def bare_python(script: Path) -> list[str]:
    return [sys.executable, "-I", "-S", str(script)]


def bare_environment() -> dict[str, str]:
    """All that Python needs to start, and nothing else of the agent's."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


async def start_detached(
    context: ExecContext, unit: str, launch: Launch, command: list[str], restart: bool = False
) -> None:
    """As a unit, or else with `--fork`, for which it leaves the agent once it is ready.

    With `restart`, a unit that fails is started again. Raises Refusal or OSError.
    """
    if context.under_systemd:
        await systemd.start_unit(unit, launch, command, context.host.name, restart)
        return
    starter = await asyncio.create_subprocess_exec(
        *command,
        "--fork",
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.DEVNULL,
        env=bare_environment(),
        start_new_session=True,
    )
    if code := await starter.wait():
        raise OSError(f"{unit} exited with code {code}")
