"""The proxy as a whole: its orders, its ports, and when it ends."""

import asyncio
import contextlib
import errno
import functools
import socket
import traceback
from collections.abc import Callable
from typing import Any

from nodeagent import clock
from nodeagent.exec.racing import first_of
from nodeagent.expose.proxy.callers import serve_caller
from nodeagent.expose.proxy.connections import Connections
from nodeagent.expose.proxy.copies import Copies
from nodeagent.expose.proxy.hops import Hops
from nodeagent.expose.proxy.messages import (
    MAX_LINE_BYTES,
    ClosedPort,
    ProxyOrders,
    ProxyStatus,
    line_of,
    orders_in,
)
from nodeagent.expose.proxy.routing import Router
from nodeagent.forwarding.listening import ListeningPorts
from nodeagent.forwarding.streams import ConnectionHandler

REVIEW_EVERY, REVIEW_DRAIN_EVERY = 1.0, 0.05
FIRST_ORDERS_WITHIN = 30.0
LAST_CALLERS_WITHIN = 300.0
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class ProxyServer:
    def __init__(self, orders: ProxyOrders, open_files: int) -> None:
        self._orders, self._ordered = orders, asyncio.Event()
        self._connections, self._copies = Connections(open_files), Copies()
        self._hops, self._ports = Hops(self._copies), ListeningPorts()
        self._routers: dict[int, Router] = {}
        self._agents: dict[asyncio.StreamWriter, ProxyStatus | None] = {}
        """With what each was told last."""
        self._error = ""

    async def run(self, control: socket.socket, is_installed: Callable[[], bool]) -> None:
        asyncio.get_running_loop().set_exception_handler(self._note_error)
        await asyncio.start_unix_server(self._hear_agent, sock=control, limit=MAX_LINE_BYTES)
        await first_of(self._keep_to_orders(is_installed), self._hops.watch_for_lost_hosts())

    async def _keep_to_orders(self, is_installed: Callable[[], bool]) -> None:
        needed_at, obeyed = clock.now(), None
        while is_installed():
            self._ordered.clear()
            if (orders := self._orders) is not obeyed:
                self._obey(obeyed := orders)
            self._copies.forget_the_dead()
            closed, draining = await self._listen(orders), self._copies.draining()
            self._tell(ProxyStatus(orders.serial, draining, closed, self._error))
            if orders.need_a_proxy or draining:
                needed_at = clock.now()
            elif clock.now() - needed_at >= self._patience(orders):
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REVIEW_DRAIN_EVERY if draining else REVIEW_EVERY):
                    await self._ordered.wait()

    def _patience(self, orders: ProxyOrders) -> float:
        if not orders.serial:
            return FIRST_ORDERS_WITHIN
        return LAST_CALLERS_WITHIN if self._connections else 0.0

    def _obey(self, orders: ProxyOrders) -> None:
        self._copies.offer(orders.copies)
        self._hops.introduce(orders.own, [bytes.fromhex(key) for key in orders.keys])
        wanted = {route.port: route for route in orders.table.routes}
        for port, router in list(self._routers.items()):
            if port not in wanted or wanted[port].job != router.job:
                self._routers.pop(port).close()
        for port, route in wanted.items():
            if port not in self._routers:
                self._routers[port] = Router(route, self._copies, self._hops)
            self._routers[port].follow(route, orders.table.proxies, orders.own)

    async def _listen(self, orders: ProxyOrders) -> tuple[ClosedPort, ...]:
        wanted: dict[tuple[str, int], ConnectionHandler] = {
            (ip, port): functools.partial(self._take_caller, port)
            for port in self._routers
            for ip in orders.caller_ips
        }
        if orders.need_a_proxy:
            wanted |= {(ip, orders.own.port): self._take_link for ip in orders.link_ips}
        closed = {
            port: error.errno or 0
            for (ip, port), error in (await self._ports.keep(wanted)).items()
            if ip != "::" or error.errno not in _NO_IPV6
        }
        return tuple(ClosedPort(*each) for each in sorted(closed.items()))

    async def _take_caller(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if (router := self._routers.get(port)) is None:
            return writer.close()
        await self._connections.serve((reader, writer), functools.partial(serve_caller, router))

    async def _take_link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._connections.serve((reader, writer), self._hops.serve)

    async def _hear_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            try:
                while True:
                    self._orders = orders_in(await reader.readuntil())
                    self._agents.setdefault(writer)
                    self._ordered.set()
            finally:
                self._agents.pop(writer, None)

    def _tell(self, status: ProxyStatus) -> None:
        for agent, told in self._agents.items():
            if status != told:
                agent.write(line_of(status))
                self._agents[agent] = status

    def _note_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """One connection's fault must not end the others."""
        error = context.get("exception")
        if not isinstance(error, asyncio.CancelledError | OSError):
            self._error = (
                "".join(traceback.format_exception(error)) if error else context["message"]
            )
