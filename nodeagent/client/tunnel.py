"""A TCP connection from this machine to a port in the cluster, through the agents.

with LocalPort(8888) as here:
    await here.serve(partial(pass_on, client, port_route(job, 8888), remark), remark)
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import aiohttp

from nodeagent import clock, frames
from nodeagent.client.connection import READ_PASSING, AgentConnection, Remark, route
from nodeagent.client.websocket import locate, open_websocket
from nodeagent.errors import Refusal
from nodeagent.exec.port_frames import carry
from nodeagent.exec.tcp_reset import reset

HOLD_SECONDS = 60.0
SILENT_AFTER = 20.0
"""The other end sends a frame each second."""
NOT_YET = (
    *READ_PASSING, "not_started", "not_running", "not_listening", "docker_down", "host_error"
)  # fmt: skip
"""What may pass, as a task starts, starts again or moves."""
_RETRY_EVERY = 0.5


def port_route(job: str, port: int, task: int | None = None) -> str:
    """A plain GET of it is refused unless the task listens there now."""
    return route("jobs", job, "ports", str(port), task=task)


async def pass_on(
    client: AgentConnection,
    target: str,
    remark: Remark,
    connection: socket.socket,
    may_return: Callable[[], bool] = lambda: True,
) -> None:
    """Carries a non-blocking `connection` to its end, and closes it.

    While `target` cannot be reached but `may_return`, it is held, for HOLD_SECONDS at most.
    """
    give_up_at = clock.now() + HOLD_SECONDS
    while True:
        try:
            return await _try_once(client, target, connection)
        except Refusal as refusal:
            remark(refusal.message)
            if refusal.code not in NOT_YET or clock.now() > give_up_at or not may_return():
                return reset(connection)
        await asyncio.sleep(_RETRY_EVERY)


async def _try_once(client: AgentConnection, target: str, connection: socket.socket) -> None:
    """Raises a Refusal only if nothing has been read from `connection`."""
    path = await locate(client)
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(SILENT_AFTER):
                websocket = await stack.enter_async_context(open_websocket(path, target))
        except aiohttp.WSServerHandshakeError as error:
            raise _refused(error.status) from None
        except (aiohttp.ClientError, OSError):
            raise client.lost() from None

        async def receive() -> bytes | None:
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(SILENT_AFTER):
                    message = await websocket.receive()
                if message.type is aiohttp.WSMsgType.BINARY:
                    return bytes(message.data)
            return None

        while (frame := await receive()) != frames.OPEN:
            if frame is None:
                raise Refusal("link_lost", "The way to the port broke.")
            if frame[:1] == frames.ERROR:
                code, _, message = frame[1:].decode(errors="replace").partition(" ")
                raise Refusal(code, message)
        await carry(connection, websocket.send_bytes, receive, ends_first=False)


def _refused(status: int) -> Refusal:
    if status == 404:
        return too_old()
    if status == 429:
        return Refusal("too_busy", "The agent has too many requests open.")
    return Refusal("refused", f"The agent refused the connection, with status {status}.")


def too_old() -> Refusal:
    return Refusal("agent_too_old", "The agent in use is too old to forward a port; upgrade it.")
