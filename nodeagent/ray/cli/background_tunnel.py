"""The process behind `ray env` on a machine with no agent. There is one for each Ray cluster.

- Its control socket is named for the cluster's token, so only a caller who has that finds it.
- For each caller, and once a minute, it checks that the token is still the cluster's, and ends if
  not. That also keeps its login open, which it may be unable to make again without a terminal.
- It ends when it has been idle for long, or its control socket is removed, as `disconnect` does.
"""

import asyncio
import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

from nodeagent import clock
from nodeagent.client.connection import PASSING, AgentConnection, Remark
from nodeagent.client.local_port import LocalPort
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.exec.threads import Threads
from nodeagent.own_python import own_python
from nodeagent.ray.cli.ports import (
    NO_DASHBOARD,
    gateway_to,
    require_ports,
    serve_http,
    still_has_token,
)
from nodeagent.ray.cli.tunnel_files import ask_tunnel, control_socket
from nodeagent.ssh.login_folder import locked, name_for

IDLE_SECONDS = 12 * 3600.0
CHECK_EVERY = 60.0
STARTS_WITHIN = 90.0
_LOOK_EVERY = 2.0


def tunnel_variables(
    client: AgentConnection, cluster: str, token: str, remark: Remark
) -> dict[str, str]:
    """What Ray's own commands need. It starts the tunnel if none is running."""
    control = control_socket(cluster, token)
    try:
        with locked(control.with_suffix(".lock"), STARTS_WITHIN):
            if not (answer := ask_tunnel(control, STARTS_WITHIN)):
                require_ports(client, cluster, remark)
                _start(client, cluster, token, control)
                answer = ask_tunnel(control, STARTS_WITHIN)
    except TimeoutError:
        raise Refusal("no_tunnel", "Another command is still starting Ray's tunnel.") from None
    if not answer:
        raise Refusal("no_tunnel", f"The tunnel to Ray failed; see {control.with_suffix('.log')}.")
    if not answer["has_dashboard"]:
        remark(NO_DASHBOARD)
    return dict(answer["variables"])


def _start(client: AgentConnection, cluster: str, token: str, control: Path) -> None:
    """It gets none of our streams, or `$(nodeagentctl ray env)` would wait for its end."""
    control.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, control.with_suffix(".log").open("wb") as log:
        listener.bind(str(control))
        listener.listen()
        process = subprocess.Popen(
            [*own_python(), "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
    assert process.stdin is not None
    with process.stdin:
        pickle.dump((client, cluster, token), process.stdin)


class BackgroundTunnel:
    def __init__(self, client: AgentConnection, cluster: str, token: str) -> None:
        self._client, self._cluster, self._token = client, cluster, token
        self._gateway = gateway_to(client, cluster, token, self._note)
        self._asking, self._over = Threads("token", 2), asyncio.Event()
        self._has_token: bool | None = None
        self._noted: set[str] = set()

    async def run(self, listener: socket.socket) -> None:
        self._control = Path(listener.getsockname())
        self._identity = self._control.stat().st_ino
        self._for_clients = self._control.with_name(f"{name_for(self._gateway.secret)}.ray")
        with LocalPort(0) as here, contextlib.ExitStack() as undo:
            self._port = here.port
            undo.callback(self._remove_sockets)
            servers = (
                await asyncio.start_unix_server(self._gateway.carry_ray_client, self._for_clients),
                await asyncio.start_unix_server(self._answer, sock=listener),
            )
            for server in servers:
                undo.callback(server.close)
            serving = serve_http(self._gateway, here, self._note)
            await first_of(serving, self._until_unwanted(), self._keep_checking())

    async def _until_unwanted(self) -> None:
        while self._has_control_socket() and self._gateway.idle_seconds < IDLE_SECONDS:
            if not await first_of(self._over.wait(), asyncio.sleep(_LOOK_EVERY)):
                return

    async def _keep_checking(self) -> None:
        """After a failure it waits for use, since a login a minute could get the user banned."""
        failed_at = None
        while True:
            await asyncio.sleep(CHECK_EVERY)
            if failed_at is None or self._gateway.idle_seconds < clock.now() - failed_at:
                failed_at = None if await self._check() else clock.now()

    async def _check(self) -> bool:
        """Whether an agent answers, and has not said that it is over."""
        try:
            if not await self._asking(still_has_token, self._client, self._cluster, self._token):
                self._over.set()
        except Refusal as refusal:
            self._note(refusal.message)
            return refusal.code in PASSING
        return not self._over.is_set()

    async def _answer(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), self._gateway.in_use():
            if await self._check():
                if self._has_token is None:
                    self._has_token = await self._gateway.asks_for_token()
                known = self._has_token is not None
                answer = {"variables": self._variables(), "has_dashboard": known}
                writer.write(json.dumps(answer).encode())

    def _variables(self) -> dict[str, str]:
        secret, http = self._gateway.secret, f"http://127.0.0.1:{self._port}"
        address = for_clients = f"ray://unix:{self._for_clients}"
        if not self._has_token:
            # This suits any Ray. An old one sends no token, and knows no RAY_API_SERVER_ADDRESS.
            address = http = f"{http}/{secret}"
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secret,
            "RAY_ADDRESS": address,
            "RAY_API_SERVER_ADDRESS": http,
            "NODEAGENT_RAY_CLIENT": for_clients,
        }

    def _has_control_socket(self) -> bool:
        with contextlib.suppress(OSError):
            return self._control.stat().st_ino == self._identity
        return False

    def _remove_sockets(self) -> None:
        self._for_clients.unlink(missing_ok=True)
        if self._has_control_socket():
            self._control.unlink(missing_ok=True)

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            print(text, flush=True)


if __name__ == "__main__":
    tunnel = BackgroundTunnel(*pickle.load(sys.stdin.buffer))
    asyncio.run(tunnel.run(socket.socket(fileno=int(sys.argv[1]))))
