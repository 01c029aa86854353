"""Asking Ray to end this host's worker, by a command that runs beside it."""

import asyncio
import contextlib
import os
from pathlib import Path

from nodeagent.ray.folder import ClusterFolder
from nodeagent.ray.parts.driver_socket import RAYS_PYTHON, connect, request_pipe

_RELEASE = Path(__file__).with_name("inside") / "release.py"


async def drain_node(folder: ClusterFolder, token: str, stdout: int, *flags: str) -> bool:
    """Runs `ray drain-node` beside the worker, and says whether Ray agreed."""
    return await run_python(
        folder, token, stdout, "-m", "ray.scripts.scripts", "drain-node", *flags
    )


async def run_python(folder: ClusterFolder, token: str, stdout: int, *words: str) -> bool:
    """With Ray's Python, beside the worker. Says whether it succeeded."""
    with request_pipe((RAYS_PYTHON, *words), {}) as stdin:
        if (worker := await asyncio.to_thread(connect, folder, token, stdin, stdout)) is None:
            return False
        with worker:
            # When Ray agrees, the worker may end and take the command with it.
            return await asyncio.get_running_loop().sock_recv(worker, 1) in (b"", b"\0")


async def release_if_idle(folder: ClusterFolder, token: str) -> bool:
    """For the agent. Ray decides at the worker, so no task can slip in."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        node_id = await asyncio.to_thread(folder.node_id_file.read_text)
        # As text, since a worker from before an upgrade has no copy of it.
        program = await asyncio.to_thread(_RELEASE.read_text)
        if await run_python(folder, token, nowhere.fileno(), "-c", program, node_id):
            # Signing off a worker that Ray knows to be gone would hold up the next one.
            await asyncio.to_thread(folder.node_id_file.unlink, missing_ok=True)
            return True
    return False
