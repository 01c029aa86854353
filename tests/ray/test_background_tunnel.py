"""When the tunnel of `ray env` ends. The system tests show what goes through it."""

import asyncio
import socket
import tempfile
from pathlib import Path

import pytest

from nodeagent.client.connection import AgentGone
from nodeagent.errors import Refusal
from nodeagent.ray.cli import background_tunnel
from nodeagent.ray.cli.background_tunnel import BackgroundTunnel


class Agent:
    answer = {"token": "token"}  # noqa: RUF012 - it is only replaced

    def get(self, target):
        if isinstance(self.answer, Refusal):
            raise self.answer
        return self.answer


@pytest.mark.parametrize("cause", ["idle", "disconnect", "down", "down and up"])
def test_it_outlasts_a_lost_network_but_not(cause, monkeypatch):
    monkeypatch.setattr(background_tunnel, "_LOOK_EVERY", 0.001)
    agent = Agent()

    async def scene(control):
        async def ask():
            reader, writer = await asyncio.open_unix_connection(control)
            assert await reader.read() == b""
            writer.close()

        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(control))
        listener.listen()
        running = asyncio.create_task(BackgroundTunnel(agent, "lab", "token").run(listener))
        agent.answer = AgentGone("no_agent", "No route to host")
        await ask()
        assert not (await asyncio.wait([running], timeout=0.02))[0]
        if cause == "idle":
            monkeypatch.setattr(background_tunnel, "IDLE_SECONDS", 0.01)
        elif cause == "disconnect":
            control.unlink()
        else:
            agent.answer = Refusal("no_ray_cluster", "") if cause == "down" else {"token": "new"}
            await ask()
        async with asyncio.timeout(60):
            await running

    # pytest's own folder would make too long a path for a socket.
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(scene(Path(folder, "control")))
        assert not list(Path(folder).iterdir())
