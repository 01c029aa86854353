"""The hop from the proxy that was called to the one on a copy's host, and both its ends.

After the proofs, the caller names its traffic, a port and a job. One byte answers: how many copies
are ready there, or 0 to refuse. The link then carries one connection's bytes.
"""

import asyncio
import contextlib
import errno
import functools
import struct
from collections.abc import Sequence
from typing import NoReturn

from nodeagent import clock
from nodeagent.exec.tcp_reset import reset
from nodeagent.expose.proxy.connections import AcceptedConnection
from nodeagent.expose.proxy.copies import COPY_ACCEPTS_WITHIN, Copies
from nodeagent.expose.proxy.messages import ProxyAddress
from nodeagent.expose.proxy.upstream import Traffic, Upstream
from nodeagent.forwarding.links import accept_link, open_link
from nodeagent.forwarding.streams import StreamPair

HOST_ANSWERS_WITHIN = 1.0
"""Then a request tries another host."""
HOST_LOST_AFTER = 4.0
"""Then what is under way there fails. A connection's third SYN is sent after 3 s."""
_WATCH_EVERY = 0.5
_QUESTION_WITHIN = 10.0
_QUESTION = struct.Struct("!cHB")
_ONLY_ASKING = b"?"
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


class Hops:
    def __init__(self, copies: Copies) -> None:
        self._copies, self._own = copies, ProxyAddress("", 0)
        self._keys: Sequence[bytes] = ()
        self._open: dict[ProxyAddress, set[Upstream]] = {}

    def introduce(self, own: ProxyAddress, keys: Sequence[bytes]) -> None:
        self._own, self._keys = own, keys

    async def connect(
        self, host: ProxyAddress, job: str, port: int, traffic: Traffic, within: float
    ) -> Upstream | None:
        link, _ = await self._ask(host, traffic.value, job, port, within)
        if link is None:
            return None
        upstream = Upstream(link, traffic)
        upstream.count_in(self._open, host)
        # A FIN would keep one of this host's ports for a minute, for each request.
        upstream.on_close.callback(reset, link[1])
        return upstream

    async def count_ready(self, host: ProxyAddress, job: str, port: int) -> int:
        link, ready = await self._ask(host, _ONLY_ASKING, job, port, HOST_LOST_AFTER)
        if link:
            link[1].close()
        return ready

    async def _ask(
        self, host: ProxyAddress, kind: bytes, job: str, port: int, within: float
    ) -> tuple[StreamPair | None, int]:
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as on_failure:
            async with asyncio.timeout(within):
                link = await open_link(host.ip, host.port, self._keys, _purpose(host))
            on_failure.callback(reset, link[1])
            link[1].write(_QUESTION.pack(kind, port, len(job.encode())) + job.encode())
            async with asyncio.timeout(within + COPY_ACCEPTS_WITHIN):
                (ready,) = await link[0].readexactly(1)
            if ready:
                on_failure.pop_all()
                return link, ready
        return None, 0

    async def serve(self, link: AcceptedConnection) -> None:
        async with asyncio.timeout(_QUESTION_WITHIN):
            await accept_link(link.streams, self._keys, _purpose(self._own))
            kind, port, length = _QUESTION.unpack(await link.reader.readexactly(_QUESTION.size))
            job = (await link.reader.readexactly(length)).decode(errors="replace")
        if kind == _ONLY_ASKING:
            return link.writer.write(bytes([min(255, self._copies.count_ready(job, port))]))
        traffic = Traffic.REQUEST if kind == Traffic.REQUEST else Traffic.STREAM
        if (copy := await self._copies.connect(job, port, traffic)) is None:
            return link.writer.write(bytes(1))
        with contextlib.closing(copy):
            link.writer.write(bytes([min(255, len(self._copies.offered(job, port)))]))
            await copy.splice(link)

    async def watch_for_lost_hosts(self) -> NoReturn:
        """TCP would send an unanswered request again for a quarter of an hour.

        TCP_USER_TIMEOUT would also cut a link whose reader is merely slow. So the host's kernel is
        asked, which answers however busy its proxy is.
        """
        probes: dict[ProxyAddress, asyncio.Task[None]] = {}
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            long_ago = clock.now() - _WATCH_EVERY
            for host, links in self._open.items():
                if host not in probes and any(link.opened_at < long_ago for link in links):
                    probes[host] = asyncio.create_task(self._end_links_if_lost(host))
                    probes[host].add_done_callback(functools.partial(probes.pop, host))

    async def _end_links_if_lost(self, host: ProxyAddress) -> None:
        links = set(self._open.get(host, ()))
        try:
            async with asyncio.timeout(HOST_LOST_AFTER):
                reset((await asyncio.open_connection(host.ip, host.port))[1])
        except OSError as error:
            if isinstance(error, TimeoutError) or error.errno in _UNREACHABLE:
                for link in links:
                    link.reader.set_exception(ConnectionAbortedError("its host is lost"))
                    reset(link.writer)


def _purpose(callee: ProxyAddress) -> bytes:
    """With the address in it, nobody can pass a proof on from one host to pose as another."""
    return f"nodeagent expose {callee.ip} {callee.port}".encode()
