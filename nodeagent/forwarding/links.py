"""A connection between two hosts' forwarders. Each end proves that it has the key.

Anyone could listen on a forwarder's port while that is down, and must get no traffic by it.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Sequence

from nodeagent.forwarding.dialling import dial
from nodeagent.forwarding.streams import StreamPair

_CHALLENGE_BYTES = _PROOF_BYTES = 32
_SILENT_SECONDS, _KEEPALIVES = 3, 4
"""So that a client whose server's host is lost sees its connection close."""


async def open_link(ip: str, port: int, keys: Sequence[bytes], purpose: bytes) -> StreamPair:
    """The first key proves, and any may have. Raises OSError or EOFError."""
    link = await dial(ip, port)
    try:
        await _prove(link, keys, purpose + b" caller", purpose + b" callee")
    except BaseException:
        link[1].close()
        raise
    return link


async def accept_link(link: StreamPair, keys: Sequence[bytes], purpose: bytes) -> None:
    """Raises OSError or EOFError."""
    await _prove(link, keys, purpose + b" callee", purpose + b" caller")


async def _prove(link: StreamPair, keys: Sequence[bytes], me: bytes, peer: bytes) -> None:
    reader, writer = link
    writer.write(challenge := secrets.token_bytes(_CHALLENGE_BYTES))
    writer.write(hmac.digest(keys[0], me + await reader.readexactly(_CHALLENGE_BYTES), "sha256"))
    proof = await reader.readexactly(_PROOF_BYTES)
    right = (hmac.digest(key, peer + challenge, "sha256") for key in keys)
    if not any(hmac.compare_digest(proof, each) for each in right):
        raise ConnectionAbortedError("the other end does not have this cluster's key")
    notice_loss(writer, _SILENT_SECONDS, _KEEPALIVES)


def notice_loss(writer: asyncio.StreamWriter, silent_seconds: int, probes: int) -> None:
    """The kernel then ends a quiet connection whose other end has gone."""
    set_option = writer.get_extra_info("socket").setsockopt
    set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, silent_seconds)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, silent_seconds)
    set_option(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
