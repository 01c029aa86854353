"""A WebSocket to whichever agent a connection leads to now."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
import yarl

from nodeagent.client.connection import AgentConnection
from nodeagent.exec.threads import Threads
from nodeagent.socket_path import short_path

# Logging in blocks, and Python would wait at exit for a thread of the loop's own.
_LOCATING = Threads("locate", 1)


async def locate(client: AgentConnection) -> str:
    """Raises AgentGone."""
    return await _LOCATING(client.locate)


@contextlib.asynccontextmanager
async def open_websocket(path: str, target: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    """Raises aiohttp.ClientError or OSError. Leaving drops it, with no wait for a frozen agent."""
    url = yarl.URL(f"http://agent{target}", encoded=True)
    with short_path(path) as name:
        connector, timeout = aiohttp.UnixConnector(name), aiohttp.ClientTimeout()
        socket = None
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
                yield (socket := await client.ws_connect(url))
        finally:
            # Only now, when it can send nothing: an agent would take its CLOSE for a goodbye.
            if socket is not None:
                await socket.close()
