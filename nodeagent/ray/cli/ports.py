"""Connections from this machine to a Ray cluster's ports, through the agents."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from functools import partial

from nodeagent import clock
from nodeagent.client.connection import AgentConnection, Remark, route
from nodeagent.client.local_port import LocalPort
from nodeagent.client.tunnel import HOLD_SECONDS, NOT_YET, pass_on, too_old
from nodeagent.errors import Refusal
from nodeagent.forwarding.streams import StreamPair
from nodeagent.ray.cli.gateway import RayGateway

NO_DASHBOARD = (
    "Ray's dashboard, which `ray job` needs too, does not answer now; "
    "`nodeagentctl ray status` shows the state of its head."
)


def require_ports(client: AgentConnection, cluster: str, remark: Remark) -> None:
    """Raises the Refusal that each connection would meet."""
    try:
        client.retrying(partial(client.get, _route(cluster, "dashboard")), remark, NOT_YET)
    except Refusal as refusal:
        if refusal.code == "not_found":
            raise too_old() from None
        raise


def still_has_token(client: AgentConnection, cluster: str, token: str) -> bool:
    """False once it was taken down, or closed to this user. Raises a Refusal if nobody can say."""
    try:
        return bool(client.get(route("ray", "token", name=cluster))["token"] == token)
    except Refusal as refusal:
        if refusal.code in ("no_ray_cluster", "forbidden"):
            return False
        raise


def gateway_to(client: AgentConnection, cluster: str, token: str, remark: Remark) -> RayGateway:
    to_dashboard, to_client_server = (
        partial(_connect, client, _route(cluster, port), remark) for port in ("dashboard", "client")
    )
    return RayGateway(token, to_dashboard, to_client_server)


async def serve_http(gateway: RayGateway, here: LocalPort, remark: Remark) -> None:
    async def carry(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(sock=connection)
            await gateway.carry_http(reader, writer)
            await writer.wait_closed()

    await here.serve(carry, remark)


def _route(cluster: str, port: str) -> str:
    return route("ray", "ports", port, name=cluster)


@contextlib.asynccontextmanager
async def _connect(
    client: AgentConnection, target: str, remark: Remark
) -> AsyncIterator[StreamPair]:
    """A cause that will not pass is raised as a Refusal, once the connection has ended of it."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    final: list[str] = []
    give_up_at = clock.now() + HOLD_SECONDS

    def tell(cause: str) -> None:
        remark(cause)
        final[:] = [cause] if clock.now() < give_up_at else []

    def may_return() -> bool:
        final.clear()
        return True

    with theirs:
        reader, writer = await asyncio.open_connection(sock=ours)
        passing = asyncio.create_task(pass_on(client, target, tell, theirs, may_return))
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
            passing.cancel()
            await asyncio.wait([passing])
            if not passing.cancelled():
                passing.result()
            if final:
                raise Refusal("no_way_to_ray", final[0])
