"""The way from other hosts' forwarders to a dashboard that listens on the head's loopback.

The dashboard's Jobs API runs any command, and before Ray 2.52 it asks for no token. So the head
sends each caller random bytes, and connects only one that answers with their HMAC under the token.
"""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncIterator

from nodeagent.forwarding.streams import CONNECT_WITHIN, StreamPair, splice
from nodeagent.ray.config import LOOPBACK, RayCluster
from nodeagent.ray.parts.listeners import listen

_CHALLENGE_BYTES = 32


def _answer_to(challenge: bytes, cluster: RayCluster) -> bytes:
    return hmac.digest(cluster.token.encode(), b"nodeagent dashboard " + challenge, "sha256")


async def authenticate(head: StreamPair, cluster: RayCluster) -> None:
    """Raises OSError or EOFError."""
    reader, writer = head
    writer.write(_answer_to(await reader.readexactly(_CHALLENGE_BYTES), cluster))


@contextlib.asynccontextmanager
async def serving_tunnel(cluster: RayCluster, ip: str) -> AsyncIterator[None]:
    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(CONNECT_WITHIN):
                writer.write(challenge := secrets.token_bytes(_CHALLENGE_BYTES))
                right = _answer_to(challenge, cluster)
                if not hmac.compare_digest(await reader.readexactly(len(right)), right):
                    return
                dashboard = await asyncio.open_connection(LOOPBACK, cluster.dashboard_port)
            with contextlib.closing(dashboard[1]):
                await splice((reader, writer), dashboard)

    with contextlib.ExitStack() as servers:
        if cluster.needs_tunnel(ip):
            servers.callback((await listen(admit, ip, cluster.dashboard_port)).close)
        yield
