"""Transports on loopback addresses, for tests that use real sockets."""

import asyncio
import functools
import inspect

from nodeagent.background import Background
from nodeagent.net.address import Address
from nodeagent.net.keys import KeyRing
from nodeagent.net.transport import Port, Transport

KEYS = KeyRing.generate()


class Host:
    """A transport and all that it has received."""

    def __init__(self, transport):
        self.transport = transport
        self.id = transport.node_id
        self.address = transport.port.address
        self.datagrams, self.messages, self.closed_links = [], [], []
        transport.on_datagram = lambda *arrival: self.datagrams.append(arrival)
        transport.on_message = lambda *arrival: self.messages.append(arrival)
        transport.on_link_closed = self.closed_links.append

    @property
    def connection_count(self):
        return len(self.transport._handshakes.connections)

    def send(self, other, payload, bulk=False):
        self.transport.send(other.id, other.address, payload, bulk=bulk)

    async def stop(self):
        await self.transport.close()
        self.transport.port.close()


class Hosts:
    def __init__(self):
        self.failures = []
        self.background = Background(self.failures.append)
        self.cleanups = []
        self._ports = []

    def port(self, address=None):
        self._ports.append(Port.open(address or Address(f"127.0.0.{len(self._ports) + 2}", 0)))
        return self._ports[-1]

    async def start(self, node_id, keys=KEYS, cluster_id="cluster", port=None):
        transport = Transport(port or self.port(), cluster_id, node_id, keys, self.background)
        self.cleanups.append(transport.close)
        host = Host(transport)
        await transport.start()
        return host

    async def close(self):
        await self.background.close()
        for cleanup in reversed(self.cleanups):
            await cleanup()
        for port in self._ports:
            port.close()


def with_hosts(test):
    """Runs an async test whose first argument is a `Hosts`. A stray exception fails it."""

    async def run(fixtures):
        hosts = Hosts()
        asyncio.get_running_loop().set_exception_handler(lambda _, e: hosts.failures.append(e))
        try:
            async with asyncio.timeout(60):
                await test(hosts, **fixtures)
        finally:
            await hosts.close()
        assert hosts.failures == []

    @functools.wraps(test)
    def wrapper(**fixtures):
        asyncio.run(run(fixtures))

    wrapper.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return wrapper


async def until(condition, each_time=lambda: None):
    async with asyncio.timeout(20):
        while not condition():
            each_time()
            await asyncio.sleep(0.005)
