"""Asking Ray to end a worker if that is idle. Ray decides at the worker, so no task can slip in."""

import asyncio
import contextlib
import os
from pathlib import Path

from nodeagent.ray.parts.door import RAYS_PYTHON, enter, request

NODE_FILE = "node-id"


def drain_command(node_id: str, reason: str, message: str) -> list[str]:
    flags = (f"--node-id={node_id}", f"--reason=DRAIN_NODE_REASON_{reason}")
    program = (RAYS_PYTHON, "-m", "ray.scripts.scripts", "drain-node")
    return [*program, *flags, f"--reason-message={message}"]


async def release(home: Path, token: str) -> bool:
    """For the agent, which goes in through the worker's door."""
    with contextlib.ExitStack() as closing, contextlib.suppress(OSError):
        node_id = await asyncio.to_thread((home / NODE_FILE).read_text)
        out, into = os.pipe()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (out, into, nowhere):
            closing.callback(os.close, descriptor)
        command = drain_command(node_id, "IDLE_TERMINATION", "its pool is switching this host off")
        os.write(into, request(command, {}))
        if door := await asyncio.to_thread(enter, home, token, out, nowhere):
            with door:
                # When Ray agrees, the worker may end and take the command with it.
                if any(await asyncio.get_running_loop().sock_recv(door, 1)):
                    return False
            # Signing off a worker that Ray knows to be gone would hold up the next one.
            await asyncio.to_thread((home / NODE_FILE).unlink, missing_ok=True)
            return True
    return False
