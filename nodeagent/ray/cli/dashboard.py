"""`ray dashboard`: Ray's own page and Jobs API, on this machine's loopback."""

import asyncio
import contextlib
import json

from nodeagent.client.connection import AgentConnection
from nodeagent.client.local_port import LocalPort
from nodeagent.ctl.screen import remark, say
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.exec.threads import Threads
from nodeagent.ray.cli.ports import (
    NO_DASHBOARD,
    gateway_to,
    require_ports,
    serve_http,
    still_has_token,
)
from nodeagent.ray.plan import Ports

CHECK_EVERY = 15.0
_MOST_REMEMBERED = 8


def serve_dashboard(
    client: AgentConnection, cluster: str, token: str, port: int | None, as_json: bool
) -> None:
    told: list[str] = []

    def tell(text: str) -> None:
        """A page has many connections, and each meets the same trouble."""
        if text not in told:
            told[:] = [*told[-_MOST_REMEMBERED:], text]
            remark(f"nodeagent: {text}")

    async def serve(here: LocalPort) -> None:
        gateway = gateway_to(client, cluster, token, tell)
        address = f"http://127.0.0.1:{here.port}/{gateway.secret}/"
        say(json.dumps({"address": address, "port": here.port}) if as_json else address)
        remark(
            "Open that in a browser. It needs no token, since its path is a secret that stands in "
            "for Ray's.\nCtrl-C closes it."
        )
        if await gateway.asks_for_token() is None:
            tell(NO_DASHBOARD)
        await first_of(serve_http(gateway, here, tell), _until_gone(client, cluster, token))

    with _listen(client, port) as here:
        require_ports(client, cluster, remark)
        asyncio.run(serve(here))


async def _until_gone(client: AgentConnection, cluster: str, token: str) -> None:
    asking, is_the_same = Threads("token", 1), True
    while is_the_same:
        await asyncio.sleep(CHECK_EVERY)
        with contextlib.suppress(Refusal):  # Each connection says why there is no way.
            is_the_same = await asking(still_has_token, client, cluster, token)
    raise Refusal("no_ray_cluster", f"{cluster} was taken down, or you may no longer use it.")


def _listen(client: AgentConnection, port: int | None) -> LocalPort:
    # On a host, the usual port is the forwarder's, also while that is starting.
    usual = Ports().dashboard if client.is_remote else 0
    try:
        return LocalPort(usual if port is None else port)
    except Refusal as refusal:
        if port is not None:
            raise Refusal(refusal.code, f"{refusal.message} Try --port 0.") from None
        remark(f"{refusal.message} Using another.")
        return LocalPort(0)
