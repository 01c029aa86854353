"""Telling Ray's head of the raylets on hosts that the agent has found lost."""

import asyncio
import contextlib
import os
from typing import NoReturn

from nodeagent import clock
from nodeagent.ray.loss_notice import posted_losses
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.driver_socket import request
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.tcp_sockets import CONNECTED_OR_CONNECTING, inodes_held_by, tcp_sockets

_LOOK_EVERY = 0.25
_TRY_AGAIN_AFTER = 10.0


async def sign_off_lost_nodes(context: PartContext, sandbox: Sandbox, python: str) -> NoReturn:
    told: set[str] = set()
    while True:
        lost = posted_losses(context.ray_folder, clock.now())
        if news := lost - told:
            if not await _sign_off(sandbox, python, news):
                await asyncio.sleep(_TRY_AGAIN_AFTER)
                continue
            await asyncio.to_thread(_abort_connections, sandbox, news)
        told = lost
        await asyncio.sleep(_LOOK_EVERY)


async def _sign_off(sandbox: Sandbox, python: str, ips: set[str]) -> bool:
    """In a process of its own each time, so that no copy of Ray is in memory between losses."""
    entry, (out, into) = sandbox.entry_point(python), os.pipe()
    try:
        os.write(into, request([python, f"{sandbox.shared}/hook/nodeagent_sign_off.py", *ips], {}))
        return await programs.run(entry.words, entry.env, programs.OutputPipe(), out) == 0
    finally:
        os.close(out)
        os.close(into)


def _abort_connections(sandbox: Sandbox, ips: set[str]) -> None:
    """The GCS goes on waiting for a dead raylet's replies, and until then places no group.

    A new GCS asks every raylet to release unused bundles, and gives a connection 20 s.
    """
    with contextlib.suppress(OSError):
        held = inodes_held_by(sandbox.pids())
        for each in tcp_sockets(CONNECTED_OR_CONNECTING):
            if each.inode in held and str(each.peer_ip) in ips:
                each.abort()
