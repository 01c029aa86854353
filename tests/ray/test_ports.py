"""The way from a laptop's gateway to an agent."""

import asyncio
import gc
import tempfile
from pathlib import Path

from aiohttp import web

from nodeagent import frames
from nodeagent.client.connection import AgentConnection
from nodeagent.ray.cli.ports import gateway_to


async def _dashboard(request):
    """It answers, and leaves the connection for the caller to drop."""
    websocket = web.WebSocketResponse()
    await websocket.prepare(request)
    await websocket.send_bytes(frames.OPEN)
    async for _ in websocket:
        await websocket.send_bytes(frames.DATA + b"HTTP/1.1 200 OK\r\n\r\n")
    return websocket


def test_a_connection_is_carried_and_dropped_with_no_complaint():
    async def scene(path):
        complaints = []
        asyncio.get_running_loop().set_exception_handler(lambda _, it: complaints.append(it))
        app = web.Application()
        app.router.add_get("/v1/ray/ports/dashboard", _dashboard)
        await (runner := web.AppRunner(app)).setup()
        try:
            await web.UnixSite(runner, path).start()
            gateway = gateway_to(AgentConnection(path), "lab", "token", complaints.append)
            assert await gateway.asks_for_token() is True
            gc.collect()
            assert not complaints
        finally:
            await runner.cleanup()

    # pytest's own folder would make too long a path for a socket.
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(scene(str(Path(folder, "agent"))))
