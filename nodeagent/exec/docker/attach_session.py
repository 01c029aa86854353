"""A container's own command in a session, as `docker run -it` has it. A holder runs this."""

import asyncio
import json
import socket
from typing import Any, Self

from nodeagent.exec.docker.exec_session import ContainerSession, ExecApi
from nodeagent.exec.session import HANG_UP_SECONDS

# Docker would keep Ctrl-P for its own. No text has these bytes.
_ATTACH = "attach?stream=1&stdin=1&stdout=1&stderr=1&detachKeys=%FF,%FE,%FD,%FC,%FF,%FE,%FD,%FC"


class AttachedContainer(ContainerSession):
    id: str
    _waiting: "asyncio.Task[int]"

    @classmethod
    async def open(cls, api: ExecApi, container: str, terminal: bool) -> Self:
        """Before its start. The exit code is asked for now, since it goes with the container."""
        path = f"/containers/{container}"
        waiting = await api.upgrade(f"{path}/wait?condition=next-exit", None)
        session = cls(api, path, *await api.upgrade(f"{path}/{_ATTACH}", None), terminal)
        session.id, session._waiting = container, asyncio.create_task(_exit_code_in(api, *waiting))
        return session

    async def detach(self) -> None:
        """From a container that has been replaced."""
        self._code = 0
        self._waiting.cancel()
        await self.close()

    async def _describe(self) -> Any:
        state = (await self._api.call("GET", f"{self._path}/json"))["State"]
        return state | {"ContainerID": self.id}

    async def _exit_code(self) -> int:
        return await asyncio.shield(self._waiting)

    async def _end_command(self) -> None:
        if self._terminal:
            await self._api.call("POST", f"{self._path}/kill?signal=HUP")
            await asyncio.wait([self._waiting], timeout=HANG_UP_SECONDS)
        await self._api.call("POST", f"{self._path}/stop")


async def _exit_code_in(api: ExecApi, link: socket.socket, answer: bytes) -> int:
    with api.reaching(), link:
        while data := await asyncio.get_running_loop().sock_recv(link, 4096):
            answer += data
        return int(json.loads(answer)["StatusCode"])
