"""A connection between two hosts' Serve routers. Each end proves that it has the token."""

import asyncio
import enum
import hmac
import secrets
import socket

from nodeagent.ray.config import RayCluster
from nodeagent.ray.parts.proxy import StreamPair
from nodeagent.ray.serve_ports import router_port

_CHALLENGE_BYTES = 32
_SILENT_SECONDS, _KEEPALIVES = 3, 4
"""So that a client whose proxy's host is lost sees its connection close, as Ray gives that up."""


class Purpose(bytes, enum.Enum):
    OFFERS = b"o"
    ANY_PROXY = b"a"
    PUBLIC_PROXY = b"p"
    """For a client from the network, which must not reach a proxy that is on loopback."""


async def call(cluster: RayCluster, ip: str, purpose: Purpose) -> StreamPair:
    """Raises OSError or EOFError."""
    link = await asyncio.open_connection(ip, router_port(cluster))
    try:
        await _prove(link, cluster, b"caller", b"callee")
    except BaseException:
        link[1].close()
        raise
    link[1].write(purpose.value)
    return link


async def answer(cluster: RayCluster, link: StreamPair) -> bytes:
    """The caller's purpose. Raises OSError or EOFError."""
    await _prove(link, cluster, b"callee", b"caller")
    return await link[0].readexactly(1)


async def _prove(link: StreamPair, cluster: RayCluster, me: bytes, peer: bytes) -> None:
    def proof(role: bytes, challenge: bytes) -> bytes:
        return hmac.digest(cluster.token.encode(), b"nodeagent serve " + role + challenge, "sha256")

    reader, writer = link
    writer.write(challenge := secrets.token_bytes(_CHALLENGE_BYTES))
    writer.write(proof(me, await reader.readexactly(_CHALLENGE_BYTES)))
    right = proof(peer, challenge)
    if not hmac.compare_digest(await reader.readexactly(len(right)), right):
        raise ConnectionAbortedError("the other end does not have this cluster's token")
    set_option = writer.get_extra_info("socket").setsockopt
    set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_SECONDS)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SILENT_SECONDS)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVES)
