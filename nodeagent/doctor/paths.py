"""Real round trips from this host to its peers, small and large, over TCP and UDP."""

import asyncio
import contextlib
import random
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from nodeagent import clock
from nodeagent.daemon.calls import receive_promptly
from nodeagent.doctor.records import ECHO, WALL_CLOCK, PeerPath
from nodeagent.net.address import Address
from nodeagent.net.datagrams import MAX_PAYLOAD
from nodeagent.net.streams import LinkError, Stream
from nodeagent.net.transport import Transport

# All hosts do this at once, and handshakes must not crowd out heartbeats. So from one start to
# the next is a multiple of the last wait for a peer, in vain or not. Busy hosts get more time.
PAUSE_FACTOR = 10
SHORTEST_PAUSE, FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0, 2.0
UDP_TRIES = 5
UDP_ANSWER_WITHIN = 0.4
# Several of the largest frames that any Ethernet carries.
LARGE_TCP_BYTES = 64 * 1024
_IP_MTU, _IPV6_MTU = 14, 24


async def try_paths(transport: Transport, peers: Mapping[str, Address]) -> tuple[PeerPath, ...]:
    pause = FIRST_PAUSE

    def waited(seconds: float) -> None:
        nonlocal pause
        pause = min(max(PAUSE_FACTOR * seconds, SHORTEST_PAUSE), LONGEST_PAUSE)

    async def try_path(peer: str) -> PeerPath:
        address = peers[peer]
        path, (udp, large_udp) = await asyncio.gather(
            _over_tcp(transport, peer, address, waited), _over_udp(transport, address)
        )
        return replace(path, udp=udp, large_udp=large_udp, mtu=_route_mtu(transport, address))

    others = [peer for peer in peers if peer != transport.node_id]
    random.shuffle(others)
    trips: list[asyncio.Task[PeerPath]] = []
    began_at = clock.now()
    async with asyncio.TaskGroup() as group:
        for peer in others:
            if trips:
                await asyncio.wait(trips[-1:], timeout=pause)
                await asyncio.sleep(began_at + pause - clock.now())
            began_at = clock.now()
            trips.append(group.create_task(try_path(peer)))
    return tuple(trip.result() for trip in trips)


async def _over_tcp(
    transport: Transport, peer: str, address: Address, waited: Callable[[float], None]
) -> PeerPath:
    path, began_at = PeerPath(peer), clock.now()
    try:
        async with await transport.open_stream(address, ECHO, peer) as stream:
            seconds, ahead = min([await _bounce(stream, 1) for _ in range(3)])
            waited(clock.now() - began_at)
            path = PeerPath(peer, tcp=seconds, clock_ahead=ahead)
            async with asyncio.timeout(3):
                await _bounce(stream, LARGE_TCP_BYTES)
            return replace(path, large_tcp=True)
    except LinkError as error:
        waited(clock.now() - began_at)
        return replace(path, tcp_fault=error.message)
    except TimeoutError:
        return path


async def _bounce(stream: Stream, size: int) -> tuple[float, float]:
    """The round trip's seconds, and how far the peer's clock is ahead."""
    sent_at, wall = clock.now(), time.time()
    await stream.send(bytes(size))
    frame = await receive_promptly(stream)
    seconds = clock.now() - sent_at
    if len(frame) != WALL_CLOCK.size + size:
        raise LinkError("link_lost", "The echo came back changed.")
    return seconds, WALL_CLOCK.unpack_from(frame)[0] - (wall + seconds / 2)


async def _over_udp(transport: Transport, address: Address) -> tuple[float | None, bool]:
    async def persist(size: int) -> float | None:
        for _ in range(UDP_TRIES):
            seconds = await transport.echoes.round_trip(address, size, UDP_ANSWER_WITHIN)
            if seconds is not None:
                return seconds
        return None

    small = await persist(0)
    return small, small is not None and await persist(MAX_PAYLOAD) is not None


def _route_mtu(transport: Transport, address: Address) -> int | None:
    """What the kernel believes, with whatever routers have told it. Nothing is sent."""
    family, bound = address.family or socket.AF_INET, transport.port.address
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as udp:
        if not bound.is_wildcard:
            udp.bind((bound.host, 0))
        udp.connect((address.host, address.port))
        if family == socket.AF_INET6:
            return udp.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU)
        return udp.getsockopt(socket.IPPROTO_IP, _IP_MTU)
    return None
