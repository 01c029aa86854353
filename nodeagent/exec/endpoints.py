"""Where a copy of a service listens on the task's side of each exposed port.

On the host's network, a port counts only if one of the task's own processes holds it. Otherwise a
job could publish a colleague's notebook, or a service of root's, from the host's loopback.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.tcp_sockets import LISTENING, inodes_held_by, listener_at, tcp_sockets
from nodeagent.model.launch import Assignment, ExposedPort

_CONTAINER_ACCEPTS_WITHIN = 2.0


@dataclass(frozen=True, slots=True)
class CopyEndpoint:
    exposed: ExposedPort
    ip: str
    uid: int | None
    """The listening socket's. None in a container with a network of its own."""
    pid: int | None
    """A process that lives for as long as the task does."""


ENDPOINTS: Codec[tuple[CopyEndpoint, ...]] = Codec(tuple[CopyEndpoint, ...])


def ports_to_serve(assignment: Assignment) -> tuple[ExposedPort, ...]:
    """A gang is one copy, and its first task speaks for it."""
    return () if assignment.gang and assignment.key.rank else assignment.launch.expose


def on_the_host(assignment: Assignment, pids: Callable[[], list[int]]) -> tuple[CopyEndpoint, ...]:
    """`pids` gives the task's processes, with its first one first. Blocks, and raises Refusal."""
    found = []
    for exposed in ports_to_serve(assignment):
        port = exposed.task_port
        bound = {it.ip for it in tcp_sockets(LISTENING) if it.port == port}
        if not bound:
            raise Refusal("not_ready", f"nothing listens on port {port} yet")
        ips = ["127.0.0.1", "::1", *sorted(str(ip) for ip in bound if not ip.is_unspecified)]
        held, owner = inodes_held_by(own := pids()), assignment.owner
        # An agent that is not root cannot look into a container, nor any into a distant engine's.
        is_hidden = assignment.launch.image is not None and (os.geteuid() != 0 or not own)
        for ip in ips:
            if (it := listener_at(ip, port)) and (
                it.inode in held or (is_hidden and (owner.admin or it.uid == owner.uid))
            ):
                found.append(CopyEndpoint(exposed, ip, it.uid, own[0] if own else None))
                break
        else:
            remedy = "stop that, or have the service listen on another port"
            message = f"port {port} is held by a process that is not the task's; {remedy}"
            raise Refusal("not_ready", message)
    return tuple(found)


async def in_a_container(
    assignment: Assignment, ip: str, pids: Callable[[], Awaitable[list[int]]]
) -> tuple[CopyEndpoint, ...]:
    """For one that has a network of its own. Raises Refusal."""
    if not ip:
        raise Refusal("not_ready", "the container has no address")
    for exposed in ports_to_serve(assignment):
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_CONTAINER_ACCEPTS_WITHIN):
                (await asyncio.open_connection(ip, exposed.task_port))[1].close()
            continue
        raise Refusal(
            "not_ready",
            f"nothing accepts on port {exposed.task_port} of the container's address yet; on the "
            f"network {assignment.launch.network_mode}, it must listen on 0.0.0.0",
        )
    pid = next(iter(await pids()), None)
    return tuple(CopyEndpoint(exposed, ip, None, pid) for exposed in ports_to_serve(assignment))
