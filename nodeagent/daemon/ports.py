"""`forward`: a connection to a port of a task, on whichever host it runs.

After a request, the task's host answers OPEN or ERROR. Then both ways carry the frames of
`exec/port_frames.py`, and the agent on the way keeps nothing of them.
"""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial

from nodeagent import frames
from nodeagent.background import Background
from nodeagent.codec import Codec
from nodeagent.daemon.calls import Calls, Service, kept_alive, receive_promptly
from nodeagent.errors import Refusal
from nodeagent.exec.executor import Executor
from nodeagent.exec.port_frames import carry
from nodeagent.exec.task_ports import TaskPorts
from nodeagent.model.launch import AttemptKey
from nodeagent.net.streams import LinkError, Stream
from nodeagent.net.transport import Transport

SERVICE = "port"


@dataclass(frozen=True, slots=True)
class PortRequest:
    key: AttemptKey
    port: int


_REQUEST: Codec[PortRequest] = Codec(PortRequest)
_CHECK = Service("port-check", PortRequest, PortRequest)


class PortStreams:
    def __init__(
        self, executor: Executor, transport: Transport, calls: Calls, background: Background
    ) -> None:
        self._executor, self._calls, self._background = executor, calls, background
        self._ports = TaskPorts()
        transport.serve(SERVICE, self._serve)
        calls.serve(_CHECK, self._answer_check)

    async def check(self, node: str, request: PortRequest) -> None:
        """Raises a Refusal unless the task listens there."""
        await self._calls.gather(node, _CHECK, request)

    async def open(self, node: str, request: PortRequest) -> Stream:
        stream = await self._calls.open(node, SERVICE)
        await stream.send(_REQUEST.encode(request))
        return stream

    async def _answer_check(self, request: PortRequest) -> AsyncGenerator[PortRequest, None]:
        await self._ports.check(self._executor.running(request.key), request.port)
        yield request

    async def _serve(self, stream: Stream) -> None:
        request = _REQUEST.decode(await receive_promptly(stream))
        with kept_alive(stream, frames.STARTING, self._background):
            try:
                attempt = self._executor.running(request.key)
                connection = await self._ports.connect(attempt, request.port)
            except Refusal as refusal:
                return await stream.send(frames.refusal(refusal.code, refusal.message))
            with connection:
                await stream.send(frames.OPEN)
                await carry(connection, stream.send, partial(_next_frame, stream), ends_first=True)


async def _next_frame(stream: Stream) -> bytes | None:
    with contextlib.suppress(LinkError):
        return await stream.receive()
    return None
