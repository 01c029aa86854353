"""Where a copy of a service listens on the task's side of each exposed port.

On the host's network, a port counts only if one of the task's own processes holds it. Otherwise a
job could publish a colleague's notebook, or a service of root's, from the host's loopback.
"""

import asyncio
import contextlib
import os
from dataclasses import dataclass

from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.task_listeners import ForeignListener, TaskListeners
from nodeagent.exec.tcp_sockets import TcpSocket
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


def on_the_host(assignment: Assignment, listeners: TaskListeners) -> tuple[CopyEndpoint, ...]:
    """Blocks, and raises Refusal."""
    owner, root = assignment.owner, listeners.root
    # An agent that is not root cannot look into a container, nor any into a distant engine's.
    is_hidden = assignment.launch.image is not None and (os.geteuid() != 0 or root is None)

    def is_trusted(listener: TcpSocket) -> bool:
        return is_hidden and (owner.admin or listener.uid == owner.uid)

    found = []
    for exposed in ports_to_serve(assignment):
        port = exposed.task_port
        try:
            ip, listener = listeners.find(port, is_trusted)
        except ConnectionRefusedError:
            raise Refusal("not_ready", f"nothing listens on port {port} yet") from None
        except ForeignListener:
            remedy = "stop that, or have the service listen on another port"
            message = f"port {port} is held by a process that is not the task's; {remedy}"
            raise Refusal("not_ready", message) from None
        found.append(CopyEndpoint(exposed, ip, listener.uid, root.pid if root else None))
    return tuple(found)


async def in_a_container(
    assignment: Assignment, ip: str, pid: int | None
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
    return tuple(CopyEndpoint(exposed, ip, None, pid) for exposed in ports_to_serve(assignment))
