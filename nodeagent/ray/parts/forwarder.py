"""Carries Ray's usual ports, on every host, to whichever host is head.

A new epoch closes every connection to the head, or Ray would wait on a silent one for minutes.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import NoReturn

from nodeagent.exec.progress import HeadNotice
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.forwarding.listening import allow_most_connections
from nodeagent.forwarding.streams import CONNECT_WITHIN, StreamPair, splice
from nodeagent.ray.config import FORWARDER_IP, LOOPBACK, Part
from nodeagent.ray.parts.client_sessions import LocalClientServer
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.jobs_api import carry_to_dashboard
from nodeagent.ray.parts.listeners import Listener, listen, listeners
from nodeagent.ray.parts.locks import FileLock
from nodeagent.ray.parts.log_subscriptions import LogSubscriptions
from nodeagent.ray.parts.serve_router import route_to_serve
from nodeagent.ray.parts.tunnel import authenticate

_LISTEN_AGAIN_AFTER = 1.0


async def serve(context: PartContext) -> None:
    allow_most_connections()  # Each of Ray's worker processes has one of its own.
    await first_of(Forwarder(context).run(), route_to_serve(context), _no_longer_needed(context))


async def _no_longer_needed(context: PartContext) -> None:
    await context.stop.wait()
    # A worker that is stopping has yet to tell the head so, and one that drains is still at work.
    await FileLock(context.folder, Part.WORKER).take()


class Forwarder:
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._notice = HeadNotice()
        self._open: set[asyncio.StreamWriter] = set()
        self._subscriptions = LogSubscriptions()
        self._client_server = LocalClientServer(context)

    async def run(self) -> None:
        """Returns when this host's address has changed, to be run again."""
        cluster = self._context.cluster
        to_gcs = functools.partial(self._connect, cluster.gcs_port)
        renewing = self._subscriptions.keep_renewing(to_gcs, cluster.token)
        await first_of(self._forward(), renewing, self._client_server.run())

    async def _forward(self) -> None:
        self._notice = await self._context.head_notice()
        own_ip = self._notice.ip
        with contextlib.ExitStack() as servers:
            for listener in await asyncio.to_thread(listeners, self._context.cluster, own_ip):
                servers.callback((await self._listen(listener)).close)
            while self._notice.ip == own_ip:
                self._context.ready(f"forwarding to {self._notice.head or 'no head yet'}")
                news = asyncio.ensure_future(self._context.head_notice(self._differs))
                await first_of(news, self._stand_in_for_dashboard())
                self._notice = news.result()
                for writer in self._open:
                    writer.transport.abort()

    def _differs(self, new: HeadNotice) -> bool:
        old = self._notice
        return (new.epoch, new.head_ip, new.ip) != (old.epoch, old.head_ip, old.ip)

    async def _stand_in_for_dashboard(self) -> NoReturn:
        """Ray tells clients on every host that its dashboard is on this port of their loopback."""
        cluster, notice = self._context.cluster, self._notice
        port = cluster.dashboard_port
        while True:
            if not cluster.private_dashboard or notice.head_ip in (None, notice.ip):
                await for_ever()
            # If the head has just left this host, its dashboard may still have the port.
            with (
                contextlib.suppress(PartFailure),
                contextlib.closing(await self._listen(Listener(LOOPBACK, port, port))),
            ):
                await for_ever()
            await asyncio.sleep(_LISTEN_AGAIN_AFTER)

    async def _listen(self, listener: Listener) -> asyncio.Server:
        carry = functools.partial(self._carry, listener.target)
        return await listen(carry, listener.host, listener.port)

    async def _carry(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        cluster, caller = self._context.cluster, (reader, writer)
        # The caller sees its connection close, which is what a head that is down does too.
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            if port == cluster.dashboard_port:
                return await carry_to_dashboard(caller, functools.partial(self._connect, port))
            if port == cluster.client_port:
                return await self._client_server.carry(
                    caller, functools.partial(self._connect, port)
                )
            async with self._connect(port) as head:
                with self._subscriptions.overhearing(head[0]) as tap:
                    # What is kept is sent again with the token, which the caller may not have.
                    peer = (writer.get_extra_info("peername") or [None])[0]
                    is_local = peer in (LOOPBACK, FORWARDER_IP, self._notice.ip)
                    await splice(caller, head, tap if is_local else None)

    @contextlib.asynccontextmanager
    async def _connect(self, port: int) -> AsyncIterator[StreamPair]:
        cluster, notice = self._context.cluster, self._notice
        if notice.head_ip is None:
            raise ConnectionRefusedError("there is no head")
        with contextlib.ExitStack() as closing:
            async with asyncio.timeout(CONNECT_WITHIN):
                head = await asyncio.open_connection(notice.head_ip, port)
                closing.callback(head[1].close)
                self._open.add(head[1])
                closing.callback(self._open.discard, head[1])
                if port == cluster.dashboard_port and cluster.needs_tunnel(notice.head_ip):
                    await authenticate(head, cluster)
            if notice is not self._notice:
                raise ConnectionAbortedError("the head has changed")
            yield head
