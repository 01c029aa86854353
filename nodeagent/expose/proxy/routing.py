"""Choosing the host for each request to one exposed port.

The leader's list is where it starts. A host that fails a request gets no other until it says that
it has a ready copy. Such a failure may also mean that the list is out of date, as it is while this
host has no agent, so then every host is asked.
"""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from nodeagent import clock
from nodeagent.expose.proxy.connections import AcceptedConnection
from nodeagent.expose.proxy.copies import Copies
from nodeagent.expose.proxy.hops import HOST_ANSWERS_WITHIN, HOST_LOST_AFTER, Hops
from nodeagent.expose.proxy.messages import PortRoute, ProxyAddress
from nodeagent.expose.proxy.upstream import Traffic, Upstream
from nodeagent.forwarding.holding import hold_until_found

COPY_FOUND_WITHIN = 30.0
MOST_GREETINGS_AWAITED = 16
_SILENT_CALLER_HELD_FOR = 2.0
"""One that has finished sending has mostly left, but may be waiting for its answer."""
_ASK_AGAIN_AFTER = 0.2
_ASK_ALL_AFTER, _ASK_ALL_AT_LEISURE_AFTER = 0.5, 3.0


class Router:
    def __init__(self, route: PortRoute, copies: Copies, hops: Hops) -> None:
        self.job, self._port, self._version = route.job, route.port, route.version
        self._copies, self._hops = copies, hops
        self.is_closed = False
        self.speaks_http = False
        """This version has answered in HTTP, so it will not be the first to speak."""
        self.greetings = asyncio.Semaphore(MOST_GREETINGS_AWAITED)
        """So that callers who say nothing cannot use up a copy's connections."""
        self.idle: set[AcceptedConnection] = set()
        """Callers that have no request under way."""
        self._listed: Counter[ProxyAddress] = Counter()
        self._ready: dict[ProxyAddress, int] = {}
        """The other hosts that are worth a try, with the number of their copies."""
        self._others: list[ProxyAddress] = []
        self._load: Counter[ProxyAddress | None] = Counter()
        self._asking: dict[ProxyAddress, asyncio.Task[None]] = {}
        self._is_listed_here = False
        self._asked_at = self._asked_all_at = 0.0

    def follow(self, route: PortRoute, proxies: Sequence[ProxyAddress], own: ProxyAddress) -> None:
        if route.version != self._version:
            self._version, self.speaks_http = route.version, False
        listed = Counter(host for host in route.hosts if host != own)
        self._others = [host for host in proxies if host != own]
        self._is_listed_here = own in route.hosts
        # Only what has changed in the list is news. The rest is known better here.
        for host in listed.keys() | self._listed.keys():
            if not listed[host]:
                self._ready.pop(host, None)
            elif listed[host] != self._listed[host]:
                self._ready[host] = listed[host]
        self._listed = listed

    @contextlib.contextmanager
    def idling(self, caller: AcceptedConnection) -> Iterator[None]:
        self.idle.add(caller)
        try:
            yield
        finally:
            self.idle.discard(caller)

    def close(self) -> None:
        """Requests under way go on."""
        self.is_closed = True
        for caller in self.idle:
            caller.end()

    async def connect(self, caller: AcceptedConnection, traffic: Traffic) -> Upstream | None:
        """None if no copy was ready in time. Raises EOFError if the caller has left meanwhile."""
        began_at = clock.now()

        async def find() -> Upstream | bool | None:
            held_for = clock.now() - began_at
            has_left = caller.reader.at_eof() and held_for > _SILENT_CALLER_HELD_FOR
            if has_left or caller.writer.is_closing():
                raise EOFError
            # A host that is slow is better than none.
            patience = min(HOST_ANSWERS_WITHIN + held_for, HOST_LOST_AFTER)
            return self.is_closed or await self._try_each(traffic, patience)

        found = await hold_until_found(find, COPY_FOUND_WITHIN)
        return found if isinstance(found, Upstream) else None

    async def _try_each(self, traffic: Traffic, patience: float) -> Upstream | None:
        for host in self._in_order():
            if host is not None and host not in self._ready:
                continue  # It has failed another request meanwhile.
            if upstream := await self._connect_to(host, traffic, patience):
                if self._is_list_in_doubt():
                    self._ask_around(_ASK_ALL_AT_LEISURE_AFTER)
                return upstream
        self._ask_around(_ASK_ALL_AFTER)
        return None

    def _is_list_in_doubt(self) -> bool:
        is_gone_here = self._is_listed_here and not self._copies.offered(self.job, self._port)
        return is_gone_here or not self._listed.keys() <= self._ready.keys()

    def _in_order(self) -> list[ProxyAddress | None]:
        """The least busy first, and equals by lot, each copy alike. None is this host."""
        copies: dict[ProxyAddress | None, int] = dict(self._ready.items())
        if here := len(self._copies.offered(self.job, self._port)):
            copies[None] = here

        def rank(host: ProxyAddress | None) -> tuple[int, float]:
            return self._load[host] // copies[host], random.expovariate(copies[host])

        return sorted(copies, key=rank)

    async def _connect_to(
        self, host: ProxyAddress | None, traffic: Traffic, patience: float
    ) -> Upstream | None:
        with contextlib.ExitStack() as loaded:
            self._load[host] += 1
            loaded.callback(self._load.subtract, [host])
            if host is None:
                upstream = await self._copies.connect(self.job, self._port, traffic)
            else:
                upstream = await self._hops.connect(host, self.job, self._port, traffic, patience)
            if upstream:
                upstream.on_close.push(loaded.pop_all())
            elif host is not None:
                self._ready.pop(host, None)
            return upstream

    def _ask_around(self, all_after: float) -> None:
        now = clock.now()
        if now - self._asked_at < _ASK_AGAIN_AFTER:
            return
        self._asked_at, hosts = now, set(self._listed)
        if now - self._asked_all_at >= all_after:
            self._asked_all_at, hosts = now, hosts.union(self._others)
        for host in hosts - self._ready.keys() - self._asking.keys():
            self._asking[host] = asyncio.create_task(self._ask(host))

    async def _ask(self, host: ProxyAddress) -> None:
        try:
            if copies := await self._hops.count_ready(host, self.job, self._port):
                self._ready[host] = copies
        finally:
            del self._asking[host]
