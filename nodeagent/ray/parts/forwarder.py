"""Carries Ray's usual ports, on every host, to whichever host is head.

A new epoch closes every connection. Ray would otherwise wait on a silent one for minutes.
"""

import asyncio
import contextlib
import functools
import resource
from typing import NoReturn

from nodeagent.exec.racing import first_of, for_ever
from nodeagent.ray.folder import Outlook
from nodeagent.ray.orders import LOOPBACK, Part
from nodeagent.ray.parts.listeners import Listener, listeners
from nodeagent.ray.parts.locks import Lock
from nodeagent.ray.parts.post import Failure, Post
from nodeagent.ray.parts.proxy import CONNECT_WITHIN, listen, splice
from nodeagent.ray.parts.tunnel import authenticate

_LISTEN_AGAIN_AFTER = 1.0


async def serve(post: Post) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each of Ray's worker processes has a connection of its own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    await first_of(post.keep_trying(Forwarder(post).run), _needless(post))


async def _needless(post: Post) -> None:
    await post.stopped()
    # A worker that is stopping has yet to tell the head so, and one that drains is still at work.
    await Lock(post.home, Part.WORKER).take()


class Forwarder:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._outlook = Outlook()
        self._open: set[asyncio.StreamWriter] = set()

    async def run(self) -> None:
        """Returns when this host's address has changed, to be run again."""
        self._outlook = await self._post.outlook()
        own_ip = self._outlook.ip
        with contextlib.ExitStack() as servers:
            for listener in await asyncio.to_thread(listeners, self._post.cluster, own_ip):
                servers.callback((await self._listen(listener)).close)
            while self._outlook.ip == own_ip:
                self._post.ready(f"forwarding to {self._outlook.head or 'no head yet'}")
                news = asyncio.ensure_future(self._post.outlook(self._differs))
                await first_of(news, self._stand_in_for_dashboard())
                self._outlook = news.result()
                for writer in self._open:
                    writer.transport.abort()

    def _differs(self, new: Outlook) -> bool:
        old = self._outlook
        return (new.epoch, new.head_ip, new.ip) != (old.epoch, old.head_ip, old.ip)

    async def _stand_in_for_dashboard(self) -> NoReturn:
        """Ray tells clients on every host that its dashboard is on this port of their loopback."""
        cluster, outlook = self._post.cluster, self._outlook
        port = cluster.dashboard_port
        while True:
            if not cluster.private_dashboard or outlook.head_ip in (None, outlook.ip):
                await for_ever()
            # If the head has just left this host, its dashboard may still have the port.
            with (
                contextlib.suppress(Failure),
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
        cluster, outlook, writers = self._post.cluster, self._outlook, [writer]
        self._open.add(writer)
        try:
            if outlook.head_ip is None:
                return
            async with asyncio.timeout(CONNECT_WITHIN):
                head = await asyncio.open_connection(outlook.head_ip, port)
                writers.append(head[1])
                self._open.add(head[1])
                if port == cluster.dashboard_port and cluster.needs_tunnel(outlook.head_ip):
                    await authenticate(head, cluster)
            if outlook is self._outlook:
                await splice((reader, writer), head)
        except (OSError, EOFError):
            # The caller sees its connection close, which is what a head that is down does too.
            return
        finally:
            for each in writers:
                self._open.discard(each)
                each.close()
