"""Two proxies on loopback, with this test as their agents. The copy is on the second host."""

import asyncio
import contextlib
import inspect
import json
import os
import socket
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web

from nodeagent.exec.tcp_reset import reset
from nodeagent.expose.proxy import routing, upstream
from nodeagent.expose.proxy.messages import (
    LocalCopy,
    PortRoute,
    ProxyAddress,
    ProxyOrders,
    RouteTable,
    line_of,
    orders_in,
    status_in,
)
from nodeagent.expose.proxy.server import ProxyServer
from tests.agents.rig import free_port
from tests.waiting import eventually

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
MOST_CONNECTIONS = 20
on_either_host = pytest.mark.parametrize("host", ["near", "far"])


class Proxy:
    def __init__(self, ip):
        self.address = ProxyAddress(ip, free_port(ip))
        self.orders = ProxyOrders(own=self.address, caller_ips=(ip,), link_ips=(ip,), keys=("ab",))

    async def start(self, stack):
        control = stack.enter_context(socket.create_server("", family=socket.AF_UNIX))
        self.server = ProxyServer(ProxyOrders(), 3 * MOST_CONNECTIONS)
        running = asyncio.create_task(self.server.run(control, lambda: True))
        stack.callback(running.cancel)
        self._reader, self._writer = await asyncio.open_unix_connection(control.getsockname())
        stack.callback(self._writer.close)

    async def order(self, **changes):
        self.orders = replace(self.orders, serial=self.orders.serial + 1, **changes)
        self._writer.write(line_of(self.orders))
        while (status := await self.next_status()).serial < self.orders.serial:
            pass
        return status

    async def next_status(self):
        status = status_in(await self._reader.readline())
        assert not status.error, status.error
        return status


class Scene:
    def __init__(self, stack):
        self.stack, self.near, self.far = stack, Proxy("127.0.0.1"), Proxy("127.0.0.2")
        self.host = self.far
        """The copy's."""
        self.port = free_port("127.0.0.1")
        self.url = f"http://127.0.0.1:{self.port}"

    async def offer(self, task_port, **changes):
        copy = LocalCopy("j-0-1", "j", self.port, "127.0.0.1", task_port, os.geteuid(), os.getpid())
        await self.host.order(copies=(replace(copy, **changes),))

    async def serve(self, handle, **changes):
        async def closing(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
                await handle(reader, writer)

        server = await asyncio.start_server(closing, "127.0.0.1", 0)
        self.stack.callback(server.close)
        await self.offer(server.sockets[0].getsockname()[1], **changes)

    async def answer_with(self, answer, **changes):
        """Gives the list of the requests' heads."""
        heads = []

        async def handle(reader, writer):
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer)

        await self.serve(handle, **changes)
        return heads

    async def serve_app(self, handler):
        runner = web.ServerRunner(web.Server(handler))
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        await self.offer(runner.addresses[0][1])
        return await self.stack.enter_async_context(aiohttp.ClientSession())

    async def connect(self, sending=b"", ip="127.0.0.1"):
        streams = await asyncio.open_connection("127.0.0.1", self.port, local_addr=(ip, 0))
        self.stack.callback(streams[1].close)
        streams[1].write(sending)
        return streams

    async def ask(self, request=GET):
        reader, writer = await self.connect(request)
        if request.endswith(b"\r\n\r\n"):
            return await reader.read(1000)
        writer.write_eof()
        return await reader.read()


@contextlib.asynccontextmanager
async def two_proxies():
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        scene = Scene(stack)
        route = PortRoute(scene.port, "j", 1, (scene.far.address,))
        table = RouteTable((route,), (scene.near.address, scene.far.address))
        for proxy in (scene.near, scene.far):
            await proxy.start(stack)
            assert not (await proxy.order(table=table)).closed
        yield scene
        for proxy in (scene.near, scene.far):
            await proxy.order(table=RouteTable(), copies=())


def with_proxies(test):
    async def run(**fixtures):
        async with two_proxies() as scene:
            await test(scene, **fixtures)

    def synchronous(**fixtures):
        asyncio.run(run(**fixtures))

    _, *fixtures = inspect.signature(test).parameters.values()
    synchronous.__signature__ = inspect.Signature(fixtures)
    return synchronous


@pytest.fixture
def short_hold(monkeypatch):
    monkeypatch.setattr(routing, "COPY_FOUND_WITHIN", 0.05)


@pytest.fixture
def few_greetings(monkeypatch):
    monkeypatch.setattr(routing, "MOST_GREETINGS_AWAITED", 2)


async def echo(reader, writer):
    writer.write(await reader.read())


@with_proxies
async def test_bodies_of_every_kind_pass_on_one_connection(scene):
    async def handler(request):
        if "Expect" in request.headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await request.content.read()
        headers = {"X-Seen": request.headers["X-Forwarded-For"]}
        return web.Response(body=body or b"empty", headers=headers)

    async def chunks():
        for _ in range(3):
            yield b"x" * 100_000

    client, large = await scene.serve_app(handler), os.urandom(1_000_000)
    for method, keys, body in (
        ("POST", {"data": b"short"}, b"short"),
        ("HEAD", {}, b""),
        ("PUT", {"data": large, "expect100": True}, large),
        ("POST", {"data": chunks()}, b"x" * 300_000),
        ("GET", {"headers": {"X-Forwarded-For": "forged"}}, b"empty"),
    ):
        async with client.request(method, scene.url, **keys) as answer:
            assert await answer.read() == body
            assert answer.headers["Connection"] == "keep-alive"
    assert answer.headers["X-Seen"] == "forged, 127.0.0.1"


@with_proxies
async def test_pipelined_requests_are_answered_in_order_also_after_the_caller_has_finished(scene):
    heads = await scene.answer_with(OK)
    answers = await scene.ask(GET + b"POST /2 HTTP/1.1\r\nContent-Length: 1\r\n\r\nx")
    assert answers.count(b"\r\n\r\nok") == 2
    assert [head.split()[1] for head in heads] == [b"/", b"/2"]


@with_proxies
async def test_a_streamed_answer_comes_as_it_is_made_and_its_copy_drains(scene):
    go_on = asyncio.Event()

    async def handler(request):
        await (answer := web.StreamResponse()).prepare(request)
        await answer.write(b"data: 1\n")
        await go_on.wait()
        await answer.write(b"data: 2\n")
        return answer

    answer = await (await scene.serve_app(handler)).get(scene.url)
    assert await answer.content.readline() == b"data: 1\n"
    assert (await scene.far.order(copies=())).draining == ("j-0-1",)
    go_on.set()
    assert await answer.read() == b"data: 2\n"
    assert (await scene.far.next_status()).draining == ()


@on_either_host
@with_proxies
async def test_a_request_that_offers_an_upgrade_drains_like_any_other(scene, host, monkeypatch):
    """Java's own client offers h2c with every request."""
    scene.host = getattr(scene, host)
    monkeypatch.setattr(upstream, "STREAM_IDLE_AFTER", 0)

    async def think(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK[:-1])
        await reader.read()

    await scene.serve(think)
    reader, _ = await scene.connect(GET[:-2] + b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
    await reader.readuntil(b"\r\n\r\no")
    assert (await scene.host.order(copies=())).draining


@on_either_host
@with_proxies
async def test_a_copy_that_refuses_an_upload_and_closes_is_heard(scene, host):
    """Closing on unread data resets the connection, and then the next write to it fails."""
    scene.host = getattr(scene, host)

    def refuse():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")

    server = scene.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(30)
    await scene.offer(server.getsockname()[1])
    for _ in range(20):
        head = b"PUT / HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n"
        reader, _ = await scene.connect(head + bytes(1_000_000))
        _, answer = await asyncio.gather(asyncio.to_thread(refuse), reader.read())
        assert answer.startswith(b"HTTP/1.1 413") and answer.endswith(b"\r\n\r\nno")


@on_either_host
@with_proxies
async def test_a_websocket_passes_and_holds_up_no_stop_while_it_is_quiet(scene, host, monkeypatch):
    scene.host = getattr(scene, host)

    async def handler(request):
        await (talk := web.WebSocketResponse()).prepare(request)
        async for message in talk:
            await talk.send_str(message.data.upper())
        return talk

    async with (await scene.serve_app(handler)).ws_connect(scene.url) as talk:
        await talk.send_str("hello")
        assert await talk.receive_str() == "HELLO"
        monkeypatch.setattr(upstream, "STREAM_IDLE_AFTER", 1000)
        assert (await scene.host.order(copies=())).draining
        monkeypatch.setattr(upstream, "STREAM_IDLE_AFTER", 0)
        assert not (await scene.host.next_status()).draining


@pytest.mark.parametrize(
    "sent",
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0", b"\x16\x03\x01" * 100_000, b"PING\r\n", b"GET key"],
    ids=["http2", "tls", "line", "like-http"],
)
@with_proxies
async def test_other_protocols_pass_untouched(scene, sent):
    await scene.serve(echo)
    assert await scene.ask(sent) == sent


@with_proxies
async def test_a_server_may_speak_first(scene):
    async def greet(reader, writer):
        writer.write(b"220 ready\r\n")
        await echo(reader, writer)

    await scene.serve(greet)
    reader, writer = await scene.connect()
    assert await reader.readline() == b"220 ready\r\n"
    writer.write(b"QUIT")
    writer.write_eof()
    assert await reader.read() == b"QUIT"


@with_proxies
async def test_a_caller_that_connects_early_is_not_tied_to_a_copy(scene):
    called = asyncio.Event()
    await scene.serve(lambda reader, writer: called.set() or reader.read())
    reader, writer = await scene.connect()
    await called.wait()
    await scene.answer_with(OK, attempt="j-0-2")
    writer.write(GET)
    assert (await reader.read(1000)).endswith(b"ok")


@with_proxies
async def test_silent_callers_hold_few_of_a_copys_connections(scene, few_greetings):
    opened = []

    async def handle(reader, writer):
        opened.append(reader)
        await echo(reader, writer)

    await scene.serve(handle)
    for _ in range(8):
        await scene.connect()
    await eventually(lambda: len(opened) >= 2, "the copy to be called")
    assert await scene.ask(b"PING\r\n") == b"PING\r\n"
    assert len(opened) == 3


@with_proxies
async def test_a_request_that_reached_a_copy_is_not_sent_again(scene):
    heads = await scene.answer_with(b"")
    assert (await scene.ask()).startswith(b"HTTP/1.1 502")
    assert len(heads) == 1


@with_proxies
async def test_an_answer_that_is_cut_is_not_taken_for_a_whole_one(scene):
    await scene.answer_with(OK[:-1])
    reader, _ = await scene.connect(GET)
    with pytest.raises(ConnectionResetError):
        await reader.read()


@on_either_host
@with_proxies
async def test_a_stream_that_is_cut_is_not_taken_for_a_whole_one_by_its_copy(scene, host):
    scene.host, called = getattr(scene, host), asyncio.Queue()

    async def handle(reader, writer):
        await reader.readexactly(6)
        called.put_nowait(rest := asyncio.create_task(reader.read()))
        await asyncio.wait([rest])

    await scene.serve(handle)
    _, writer = await scene.connect(b"a part")
    rest = await called.get()
    reset(writer)
    with pytest.raises(ConnectionResetError):
        await rest


@with_proxies
async def test_a_copy_hears_that_its_caller_has_left(scene):
    heard = asyncio.Queue()

    async def handle(reader, writer):
        heard.put_nowait(await reader.readuntil(b"\r\n\r\n"))
        heard.put_nowait(await reader.read())

    await scene.serve(handle)
    _, writer = await scene.connect(GET)
    await heard.get()
    writer.close()
    assert await heard.get() == b""


@with_proxies
async def test_a_request_whose_end_is_unclear_reaches_no_copy(scene):
    heads = await scene.answer_with(OK)
    for headers in (
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: -1",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: gzip",
        b"Content-Length : 1",
        b"Cookie: " + b"x" * 70_000,
    ):
        answer = await scene.ask(b"POST / HTTP/1.1\r\n" + headers + b"\r\n\r\n")
        assert answer.startswith(b"HTTP/1.1 400"), headers[:50]
    assert not heads


@with_proxies
async def test_a_broken_chunk_is_the_callers_fault(scene):
    await scene.serve(echo)
    request = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n\r\n"
    assert (await scene.ask(request)).startswith(b"HTTP/1.1 400")


@with_proxies
async def test_empty_lines_before_a_request_change_nothing(scene):
    heads = await scene.answer_with(OK)
    reader, writer = await scene.connect()
    for before in (b"\r\n", b"\r\n\r\n"):
        writer.write(before + GET)
        await reader.readuntil(b"\r\n\r\nok")
    assert [b"x-forwarded-for" in head for head in heads] == [True, True]


@with_proxies
async def test_answers_with_no_body_and_with_no_length_end_where_they_should(scene):
    reader, writer = await scene.connect()
    for head in (b"204 No Content", b"304 Not Modified\r\nContent-Length: 5"):
        await scene.answer_with(b"HTTP/1.1 " + head + b"\r\n\r\nstray")
        writer.write(GET)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 " + head)
    await scene.answer_with(b"HTTP/1.0 200 OK\r\n\r\nall of it")
    writer.write(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert await reader.read() == b"HTTP/1.0 200 OK\r\nconnection: close\r\n\r\nall of it"


@pytest.mark.parametrize("change", [{"uid": 12345}, {"pid": 2**22 + 1}], ids=["user", "dead"])
@with_proxies
async def test_a_port_that_has_passed_to_someone_else_gets_nothing(scene, change, short_hold):
    heads = await scene.answer_with(OK, **change)
    assert b"503 Service Unavailable" in await scene.ask()
    assert not heads


@with_proxies
async def test_a_host_without_the_key_gets_nothing_and_either_key_of_a_rotation_does(
    scene, monkeypatch
):
    heads = await scene.answer_with(OK)
    await scene.far.order(keys=("cd",))
    with monkeypatch.context() as patch:
        patch.setattr(routing, "COPY_FOUND_WITHIN", 0.05)
        assert b"no copy is ready" in await scene.ask()
    assert not heads
    await scene.far.order(keys=("cd", "ab"))
    await scene.near.order(keys=("ab", "cd"))
    assert (await scene.ask()).endswith(b"ok")


@with_proxies
async def test_idle_and_slow_callers_crowd_out_only_themselves(scene):
    await scene.answer_with(OK)
    reader, writer = await scene.connect(GET)
    await reader.readuntil(b"ok")
    beginnings = [b"", b"GET / HTTP/1.1\r\n", b"PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\n"]
    crowd = []
    for start in beginnings * MOST_CONNECTIONS:
        with contextlib.suppress(ConnectionResetError):
            crowd.append((await scene.connect(start, ip="127.0.0.9"))[0])
    await eventually(
        lambda: sum(not it.exception() for it in crowd) < MOST_CONNECTIONS, "room to be made"
    )
    writer.write(GET)
    await reader.readuntil(b"ok")
    assert (await scene.ask()).endswith(b"ok")


@with_proxies
async def test_a_kept_connection_does_not_lead_to_the_ports_next_holder(scene):
    await scene.answer_with(OK)
    reader, _ = await scene.connect(GET)
    await reader.readuntil(b"ok")
    await scene.near.order(table=RouteTable((PortRoute(scene.port, "other", 1),)))
    with pytest.raises(ConnectionResetError):
        await reader.read()


def test_a_proxy_reads_the_orders_of_a_later_agent():
    copy = LocalCopy("j-0-1", "j", 1, "::1", 2, None, None)
    orders = ProxyOrders(RouteTable((PortRoute(1, "j", 1, (ProxyAddress("::2", 3),)),)), (copy,))
    assert orders_in(line_of(orders).replace(b"{", b'{"later": 1, ')) == orders


def test_the_lines_that_a_running_proxy_knows_keep_their_keys():
    """An upgrade does not restart a proxy, so add keys to these and never change one."""
    address = {"ip": "::2", "port": 3}
    route = {"port": 1, "job": "j", "version": 1, "hosts": [address]}
    copy = {"attempt": "a", "job": "j", "port": 1, "ip": "::1", "task_port": 2, "uid": 4, "pid": 5}
    orders = {"table": {"routes": [route], "proxies": [address]}, "copies": [copy], "own": address}
    orders |= {"caller_ips": ["::"], "link_ips": ["::2"], "keys": ["ab"], "serial": 7}
    status = {"serial": 7, "draining": ["a"], "closed": [{"port": 1, "errno": 98}], "error": "e"}
    for known, read in ((orders, orders_in), (status, status_in)):
        assert json.loads(line_of(read(json.dumps(known).encode()))) == known
