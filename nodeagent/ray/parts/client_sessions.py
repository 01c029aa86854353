"""Ray Client's server beside this host's worker, where a session does not end with the head.

It runs only while it has callers, and counts as a driver, so a drain waits for it.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn

from nodeagent import clock
from nodeagent.exec.racing import first_of, readable
from nodeagent.forwarding.streams import Connect, StreamPair, splice
from nodeagent.ray.config import LOOPBACK
from nodeagent.ray.parts.context import LOOK_EVERY, PartContext
from nodeagent.ray.parts.driver_socket import RAYS_PYTHON, connect, request_pipe
from nodeagent.ray.parts.programs import OutputPipe

KEPT_FOR = 35.0
"""After its last caller has left. Ray gives a client 30 s to come back."""
STARTS_WITHIN = 20.0
_PROGRAM = Path(__file__).with_name("inside") / "nodeagent_client_server.py"
_VARIABLES = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
"""The server forks only to run a program, and gRPC's handling of a fork can crash the child."""
_PORT = re.compile(r"Ray Client's server has port (\d+)\.")


class LocalClientServer:
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._port: asyncio.Future[int | None] = asyncio.Future()
        self._wanted = asyncio.Event()
        self._callers, self._left_at = 0, 0.0

    async def carry(self, caller: StreamPair, to_head: Connect) -> None:
        """To the head's server where none can run here. Raises OSError or EOFError."""
        # A health check says nothing, and starts nothing.
        greeting = await caller[0].readexactly(1)
        self._wanted.set()
        self._callers += 1
        try:
            port = await asyncio.shield(self._port)
            async with to_head() if port is None else _connected(port) as server:
                server[1].write(greeting)
                await splice(caller, server)
        finally:
            self._callers, self._left_at = self._callers - 1, clock.now()

    async def run(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            if not (await self._context.head_notice()).draining:
                with contextlib.suppress(OSError):
                    await self._serve()
            if not self._port.done():
                self._port.set_result(None)
            self._port = asyncio.Future()
            self._wanted.clear()

    async def _serve(self) -> None:
        folder, token = self._context.folder, self._context.cluster.token
        # As text, since a worker from before an upgrade has no copy of it.
        command = (RAYS_PYTHON, "-c", _PROGRAM.read_text(), folder.node_id_file.read_text())
        with contextlib.ExitStack() as closing:
            stdin, output = closing.enter_context(request_pipe(command, _VARIABLES)), OutputPipe()
            closing.callback(os.close, output.sink)
            worker = await asyncio.to_thread(connect, folder, token, stdin, output.sink)
            if worker is not None:
                closing.enter_context(worker)
                await first_of(readable(worker.fileno()), self._while_needed(output))

    async def _while_needed(self, output: OutputPipe) -> None:
        async with asyncio.timeout(STARTS_WITHIN):
            while not (said := _PORT.search("\n".join(output.tail()))):
                await asyncio.sleep(LOOK_EVERY)
        self._port.set_result(int(said[1]))
        while self._callers or clock.now() < self._left_at + KEPT_FOR:
            await asyncio.sleep(1.0)


@contextlib.asynccontextmanager
async def _connected(port: int) -> AsyncIterator[StreamPair]:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    with contextlib.closing(writer):
        yield reader, writer
