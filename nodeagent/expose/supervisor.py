"""The agent's side of its host's proxy: it starts that, and tells it of routes and copies.

An agent that has yet to hear from a leader passes on the routes that it last knew.
"""

import asyncio
import contextlib
import errno
import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import structlog

from nodeagent.daemon.feature import FeatureContext
from nodeagent.daemon.notifier import Notifier
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.detached import bare_python
from nodeagent.exec.progress import replace_unsynced
from nodeagent.exec.racing import first_of
from nodeagent.expose.link_checks import LinkChecks
from nodeagent.expose.proxy import messages
from nodeagent.expose.proxy.messages import (
    ClosedPort,
    LocalCopy,
    ProxyOrders,
    ProxyStatus,
    RouteTable,
)
from nodeagent.expose.queries import ROUTES, GetRoutes, proxy_of
from nodeagent.forwarding.holding import hold_until_found
from nodeagent.forwarding.streams import StreamPair
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import PortFault
from nodeagent.net.keys import derive
from nodeagent.socket_path import short_path

REVIEW_EVERY = 1.0
"""Nothing announces a new key or a new address."""
STARTS_WITHIN = 20.0
_ASK_AT_MOST_EVERY = 0.1
_EVERYWHERE = ("0.0.0.0", "::")
_PROGRAM = Path(messages.__file__).with_name("__main__.py")

log = structlog.get_logger()


class ProxySupervisor:
    def __init__(self, folder: Path, context: FeatureContext) -> None:
        self._folder, self._context, self._cluster = folder, context, context.cluster
        self._table, self._orders = RouteTable(), ProxyOrders()
        self._stored: ProxyOrders | None = None
        self._status = ProxyStatus()
        self._is_absent = False
        """No proxy answered at the last try, so no request is under way."""
        self._changed = Notifier()
        self._port_faults: tuple[PortFault, ...] = ()
        self._link_faults: tuple[PortFault, ...] = ()

    @property
    def faults(self) -> tuple[PortFault, ...]:
        return (*self._link_faults, *self._port_faults)

    async def run(self) -> None:
        executor = self._context.executor
        executor.route_copies(self._review, self._drain)
        try:
            with contextlib.suppress(OSError, ValueError):
                stored = await asyncio.to_thread((self._folder / messages.ORDERS).read_bytes)
                self._orders = self._stored = messages.orders_in(stored)
                self._table = self._orders.table
            self._review()
            await first_of(
                self._follow_leader(),
                self._keep_reviewing(),
                self._keep_stored(),
                self._keep_up(),
                self._keep_checking_links(),
            )
        finally:
            executor.route_copies(None, None)

    # What the proxy is to do

    async def _follow_leader(self) -> NoReturn:
        cluster, known = self._cluster, None
        while True:
            summary = cluster.summary
            version = (cluster.leader, summary.exposing_changes, summary.hosts_version)
            if version == known or cluster.leader is None or not summary.index:
                await self._context.driver.changed.wait()
                continue
            replies: list[RouteTable] | None = [RouteTable()]
            if summary.exposing_changes:
                try:
                    replies = await cluster.query_leader(ROUTES, GetRoutes())
                except Refusal as refusal:
                    log.warning("cannot learn the exposed ports", cause=refusal.message)
                    replies = None
            if replies:
                self._table, known = replies[0], version
                self._review()
            await asyncio.sleep(_ASK_AT_MOST_EVERY if replies else REVIEW_EVERY)

    async def _keep_reviewing(self) -> NoReturn:
        while True:
            await self._changed.wait(REVIEW_EVERY if self._orders.need_a_proxy else None)
            self._review()

    def _review(self) -> None:
        copies = tuple(
            LocalCopy(
                str(attempt.assignment.key), attempt.assignment.key.job,
                it.exposed.port, it.ip, it.exposed.task_port, it.uid, it.pid,
            )
            for attempt in self._context.executor.running_attempts()
            for it in attempt.offered_endpoints
        )  # fmt: skip
        orders = ProxyOrders(self._table, copies)
        if orders.need_a_proxy or self._orders.keys:
            transport = self._context.transport
            bound, purpose = transport.port.address, f"proxy of {self._cluster.id}".encode()
            orders = replace(
                orders,
                own=proxy_of(self._cluster.facts),
                # Several agents on loopback stand for as many hosts, and none is on the network.
                caller_ips=(bound.host,) if bound.is_loopback else _EVERYWHERE,
                link_ips=_EVERYWHERE if bound.is_wildcard else (bound.host,),
                keys=tuple(derive(key, purpose).hex() for key in transport.keys.keys),
            )
        if orders != self._orders:
            self._orders = replace(orders, serial=self._orders.serial + 1)
            self._changed.notify()

    async def _drain(self, key: AttemptKey) -> None:
        """Returns when the attempt, which has been withdrawn, has no request under way."""
        self._review()
        serial = self._orders.serial
        while not self._is_absent and (
            self._status.serial < serial or str(key) in self._status.draining
        ):
            await self._changed.wait()

    async def _keep_stored(self) -> NoReturn:
        """For the next agent, and for a proxy that systemd starts again while there is none."""
        while True:
            orders = self._orders
            if (wanted := orders if orders.need_a_proxy else None) == self._stored:
                await self._changed.wait()
                continue
            try:
                await asyncio.to_thread(self._store, wanted)
                self._stored = wanted
            except OSError as error:
                log.warning("cannot store the proxy's orders", error=str(error))
                await asyncio.sleep(30 * REVIEW_EVERY)

    def _store(self, orders: ProxyOrders | None) -> None:
        if orders is None:
            return (self._folder / messages.ORDERS).unlink(missing_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        replace_unsynced(self._folder / messages.ORDERS, messages.line_of(orders))

    # The process

    async def _keep_up(self) -> NoReturn:
        link = await self._connect()
        while True:
            if link:
                self._is_absent = False
                with contextlib.closing(link[1]), contextlib.suppress(OSError, EOFError):
                    await first_of(self._keep_telling(link[1]), self._keep_hearing(link[0]))
                self._note_faults(())
                await asyncio.sleep(_ASK_AT_MOST_EVERY)
            self._is_absent, self._status = True, ProxyStatus()
            self._changed.notify()
            while not self._orders.need_a_proxy:
                self._note_faults(())
                await self._changed.wait()
            link = await self._connect() or await self._start()

    async def _connect(self) -> StreamPair | None:
        try:
            with short_path(str(self._folder / messages.CONTROL)) as path:
                return await asyncio.open_unix_connection(path, limit=messages.MAX_LINE_BYTES)
        except OSError:
            return None

    async def _start(self) -> StreamPair | None:
        def prepare() -> None:
            self._folder.mkdir(0o700, exist_ok=True)
            (self._folder / messages.LOCK).touch(0o600)

        try:
            await asyncio.to_thread(prepare)
            command = [*bare_python(_PROGRAM), str(self._folder)]
            async with asyncio.timeout(STARTS_WITHIN):
                while True:
                    # Nothing starts while the last proxy is still on its way out.
                    await self._context.executor.start_helper("proxy", command)
                    if link := await hold_until_found(self._connect, REVIEW_EVERY):
                        return link
        except (OSError, Refusal) as error:
            cause = str(error) or "it did not answer"
        host = self._cluster.facts.name
        reason = Reason(
            "no_proxy", f"The proxy for exposed ports does not start on {host}: {cause}."
        )
        self._note_faults(tuple(PortFault(route.port, reason) for route in self._table.routes))
        await asyncio.sleep(REVIEW_EVERY)
        return None

    async def _keep_telling(self, writer: asyncio.StreamWriter) -> NoReturn:
        told = None
        while True:
            if self._orders is told:
                await self._changed.wait()
            else:
                writer.write(messages.line_of(told := self._orders))
                await writer.drain()

    async def _keep_hearing(self, reader: asyncio.StreamReader) -> NoReturn:
        while True:
            before, self._status = self._status, messages.status_in(await reader.readuntil())
            if self._status.error not in ("", before.error):
                log.warning("the proxy failed a connection", error=self._status.error)
            self._note_faults(tuple(map(self._fault_of, self._status.closed)))
            self._changed.notify()

    def _fault_of(self, closed: ClosedPort) -> PortFault:
        port, host = closed.port, self._cluster.facts.name
        if closed.errno == errno.EADDRINUSE:
            code, state = "port_in_use", f"Port {port} on {host} is in use by something else"
        else:
            cause = os.strerror(closed.errno)
            code, state = "cannot_listen", f"Port {port} on {host} cannot be opened ({cause})"
        jobs = [route.job for route in self._table.routes if route.port == port]
        effect = "other hosts cannot reach the copies there of services with exposed ports"
        effect = f"it does not lead to the service {jobs[0]}" if jobs else effect
        return PortFault(
            port, Reason(code, f"{state}, so {effect}. It is tried again each second.")
        )

    def _note_faults(self, faults: tuple[PortFault, ...]) -> None:
        if faults != self._port_faults:
            self._port_faults = faults
            self._context.report_now()

    async def _keep_checking_links(self) -> NoReturn:
        checks = LinkChecks(self._cluster)
        while True:
            reason = await checks.check(self._table)
            faults = (PortFault(self._cluster.facts.proxy_port, reason),) if reason else ()
            if faults != self._link_faults:
                self._link_faults = faults
                self._context.report_now()
            await asyncio.sleep(REVIEW_EVERY)
            while not (self._table.routes or self._link_faults):
                await self._changed.wait()
