"""Telling Ray of the raylets on hosts that the agent has found lost.

The head signs them off, and then lists their hosts in Redis. Every head and worker aborts its
connections to those, since Ray goes on waiting for a dead node's replies: a new GCS places no group
for 20 s, and the owner of a running task does not retry it until a keepalive fails, minutes later.
"""

import asyncio
import contextlib
import subprocess
from typing import NoReturn

from nodeagent import clock
from nodeagent.exec.tcp_sockets import CONNECTED_OR_CONNECTING, inodes_held_by, tcp_sockets
from nodeagent.ray.loss_notice import posted_losses
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.driver_socket import request_pipe
from nodeagent.ray.parts.redis_client import NoAnswer, RedisClient
from nodeagent.ray.parts.sandbox import Sandbox

_SIGNED_OFF = "nodeagent:signed-off"
"""Addresses, with spaces between. The head renews it for as long as they are lost."""
_LISTED_FOR = 3
_HEAD_LOOKS_EVERY = 0.25
_WORKER_LOOKS_EVERY = 1.5
_TRY_AGAIN_AFTER = 10.0


async def sign_off_lost_nodes(context: PartContext, sandbox: Sandbox, python: str) -> NoReturn:
    """For the head."""
    had_nodes: dict[str, bool] = {}
    listed, ask_at = set[str](), 0.0
    async with RedisClient(context.cluster, (await context.head_notice()).ip) as redis:
        while True:
            lost = posted_losses(context.ray_folder, clock.now())
            had_nodes = {ip: had for ip, had in had_nodes.items() if ip in lost}
            if (news := lost - had_nodes.keys()) and clock.now() >= ask_at:
                had_nodes |= await _sign_off(sandbox, python, news)
                ask_at = clock.now() + (_TRY_AGAIN_AFTER if news - had_nodes.keys() else 0)
            if (gone := {ip for ip, had in had_nodes.items() if had}) or listed:
                with contextlib.suppress(NoAnswer):
                    await redis.call("SET", _SIGNED_OFF, " ".join(gone), "EX", _LISTED_FOR)
                await asyncio.to_thread(_abort_connections, sandbox, listed := gone)
            await asyncio.sleep(1.0 if listed else _HEAD_LOOKS_EVERY)


async def follow_lost_nodes(context: PartContext, sandbox: Sandbox) -> NoReturn:
    """For a worker. It aborts again and again, since Ray asks a dead raylet why a task failed."""
    while True:
        head_ip = (await context.head_notice(lambda notice: notice.head_ip)).head_ip
        async with RedisClient(context.cluster, str(head_ip)) as redis:
            while (await context.head_notice()).head_ip == head_ip:
                with contextlib.suppress(NoAnswer):
                    if gone := await redis.call("GET", _SIGNED_OFF):
                        ips = set(gone.decode().split())
                        await asyncio.to_thread(_abort_connections, sandbox, ips)
                await asyncio.sleep(_WORKER_LOOKS_EVERY)


async def _sign_off(sandbox: Sandbox, python: str, ips: set[str]) -> dict[str, bool]:
    """For each host that is settled, whether Ray has ever had a node there.

    It takes a process of its own each time, so that no copy of Ray is in memory between losses.
    """
    entry, program = sandbox.entry_point(python), f"{sandbox.shared}/hook/nodeagent_sign_off.py"
    with request_pipe([python, program, *ips], {}) as stdin:
        async with programs.running(entry.words, entry.env, subprocess.PIPE, 2, stdin) as process:
            said = (await process.communicate())[0].decode(errors="replace").splitlines()
    gone = {ip for ip in ips if f"{ip} gone" in said}
    for ip in gone:
        print(f"nodeagent: Ray now knows that {ip} is lost", flush=True)
    return {ip: ip in gone for ip in ips if ip in gone or f"{ip} unknown" in said}


def _abort_connections(sandbox: Sandbox, ips: set[str]) -> None:
    with contextlib.suppress(OSError):
        found = [it for it in tcp_sockets(CONNECTED_OR_CONNECTING) if str(it.peer_ip) in ips]
        held = inodes_held_by(sandbox.pids()) if found else set()
        for each in found:
            if each.inode in held:
                each.abort()
