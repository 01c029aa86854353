"""One port on every host that leads to a live proxy of Ray Serve.

It is open on loopback, and on every address only while Serve's own proxies are. It carries bytes
and reads none, and a proxy is found before the first is sent, so nothing is ever sent twice.
"""

import asyncio
import contextlib
import ipaddress
import json
import random
from typing import NoReturn

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.progress import HeadNotice
from nodeagent.exec.racing import first_of
from nodeagent.forwarding.holding import hold_until_found
from nodeagent.forwarding.listening import ListeningPorts, cause_of
from nodeagent.forwarding.streams import ConnectionHandler, StreamPair, splice
from nodeagent.ray.config import LOOPBACK
from nodeagent.ray.parts import serve_link
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.serve_directory import ROUND, OfferBoard, ProxyDirectory
from nodeagent.ray.parts.serve_link import Purpose
from nodeagent.ray.parts.serve_proxies import LocalProxies
from nodeagent.ray.serve_ports import router_port, serve_port

PROXY_FOUND_WITHIN = 20.0
_HOST_ANSWERS_WITHIN = 1.5
_EVERYWHERE = "0.0.0.0"
_CONNECTED = b"+"
_NO_PROXY = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n"
    b"nodeagent: no proxy of Ray Serve is ready; see `serve status` and `nodeagentctl status`.\n"
)


async def route_to_serve(context: PartContext) -> None:
    await ServeRouter(context, await context.head_notice()).run()


class ServeRouter:
    def __init__(self, context: PartContext, notice: HeadNotice) -> None:
        self._context, self._cluster, self._notice = context, context.cluster, notice
        self._local = LocalProxies(self._cluster.token)
        self._board, self._directory = OfferBoard(), ProxyDirectory(random.Random())
        self._ports = ListeningPorts()

    async def run(self) -> None:
        try:
            await first_of(self._keep_looking(), self._keep_exchanging())
        finally:
            self._ports.close()

    async def _keep_looking(self) -> NoReturn:
        while True:
            self._notice = await self._context.head_notice()
            await self._local.look(self._notice.ip)
            closed_port = await self._open_ports()
            self._context.update(remark=self._shared_port() or closed_port)
            await asyncio.sleep(ROUND)

    def _shared_port(self) -> Reason | None:
        if (port := self._local.shared_port) is None:
            return None
        remedy = "give one of them another port in http_options"
        message = f"Serve shares port {port} with another Ray cluster; {remedy}"
        return Reason("serve_port_shared", message)

    async def _open_ports(self) -> Reason | None:
        """A port that is taken must not stop the forwarder, which all of Ray needs."""
        port = serve_port(self._cluster)
        wanted: dict[tuple[str, int], ConnectionHandler] = {
            (LOOPBACK, port): self._take_client,
            (self._notice.ip, router_port(self._cluster)): self._take_router,
        }
        if self._directory.is_public or self._local.is_public:
            wanted[_EVERYWHERE, port] = self._take_client
        # Without SO_REUSEPORT, loopback would have to close before every address opens.
        for (_, closed), error in (await self._ports.keep(wanted, shared=[port])).items():
            message = f"Serve's address does not work, for want of port {closed}: {cause_of(error)}"
            return Reason("no_serve_port", message)
        return None

    # Which hosts have a proxy

    async def _keep_exchanging(self) -> NoReturn:
        while True:
            if head_ip := self._notice.head_ip:
                with contextlib.suppress(OSError, EOFError, ValueError):
                    await self._exchange_with(head_ip)
            await asyncio.sleep(ROUND / 2)

    async def _exchange_with(self, head_ip: str) -> None:
        async with asyncio.timeout(ROUND):
            reader, writer = await serve_link.call(self._cluster, head_ip, Purpose.OFFERS)
        with contextlib.closing(writer):
            while self._notice.head_ip == head_ip:
                own = {self._notice.ip: self._local.is_public} if self._local.healthy else {}
                writer.write(json.dumps(own).encode() + b"\n")
                async with asyncio.timeout(ROUND):
                    self._directory.hear(_offers_in(await reader.readline()))
                await asyncio.sleep(ROUND)

    async def _take_router(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError):
            async with asyncio.timeout(PROXY_FOUND_WITHIN):
                purpose = Purpose(await serve_link.answer(self._cluster, (reader, writer)))
            while purpose is Purpose.OFFERS:
                offers = self._board.exchange(_offers_in(await reader.readline()), clock.now())
                writer.write(json.dumps(offers).encode() + b"\n")
                await writer.drain()
            if proxy := await self._local_proxy(purpose):
                with contextlib.closing(proxy[1]):
                    writer.write(_CONNECTED)
                    await splice((reader, writer), proxy)

    # Clients

    async def _take_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        is_local = ipaddress.ip_address(writer.get_extra_info("sockname")[0]).is_loopback
        purpose = Purpose.ANY_PROXY if is_local else Purpose.PUBLIC_PROXY
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if proxy := await hold_until_found(lambda: self._find(purpose), PROXY_FOUND_WITHIN):
                with contextlib.closing(proxy[1]):
                    await splice((reader, writer), proxy)
            else:
                writer.write(_NO_PROXY)

    async def _find(self, purpose: Purpose) -> StreamPair | None:
        own_ip = self._notice.ip
        for ip in self._directory.order(own_ip, self._notice.head_ip, clock.now()):
            found = self._local_proxy(purpose) if ip == own_ip else self._proxy_at(ip, purpose)
            if proxy := await found:
                return proxy
        return None

    async def _local_proxy(self, purpose: Purpose) -> StreamPair | None:
        for each in self._local.healthy:
            if each.is_public or purpose is Purpose.ANY_PROXY:
                with contextlib.suppress(OSError):
                    async with asyncio.timeout(_HOST_ANSWERS_WITHIN):
                        return await asyncio.open_connection(*each.address(self._notice.ip))
        return None

    async def _proxy_at(self, ip: str, purpose: Purpose) -> StreamPair | None:
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as on_failure:
            async with asyncio.timeout(_HOST_ANSWERS_WITHIN):
                link = await serve_link.call(self._cluster, ip, purpose)
                on_failure.callback(link[1].close)
                await link[0].readexactly(len(_CONNECTED))
            on_failure.pop_all()
            return link
        self._directory.failed(ip, clock.now())
        return None


def _offers_in(line: bytes) -> dict[str, bool]:
    """Raises ValueError."""
    offers = json.loads(line)
    if not isinstance(offers, dict):
        raise ValueError("the offers are not a mapping")
    return {str(ipaddress.ip_address(ip)): public is True for ip, public in offers.items()}
