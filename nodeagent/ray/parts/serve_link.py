"""A connection between two hosts' Serve routers. Each end proves that it has the token."""

import enum

from nodeagent.forwarding.links import accept_link, open_link
from nodeagent.forwarding.streams import StreamPair
from nodeagent.ray.config import RayCluster
from nodeagent.ray.serve_ports import router_port

_LINK = b"nodeagent serve"


class Purpose(bytes, enum.Enum):
    OFFERS = b"o"
    ANY_PROXY = b"a"
    PUBLIC_PROXY = b"p"
    """For a client from the network, which must not reach a proxy that is on loopback."""


async def call(cluster: RayCluster, ip: str, purpose: Purpose) -> StreamPair:
    """Raises OSError or EOFError."""
    link = await open_link(ip, router_port(cluster), [cluster.token.encode()], _LINK)
    link[1].write(purpose.value)
    return link


async def answer(cluster: RayCluster, link: StreamPair) -> bytes:
    """The caller's purpose. Raises OSError or EOFError."""
    await accept_link(link, [cluster.token.encode()], _LINK)
    return await link[0].readexactly(1)
