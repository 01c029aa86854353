import asyncio
import os

import pytest

from nodeagent.codec import Malformed
from nodeagent.net import handshake, transport
from nodeagent.net.keys import KeyRing
from nodeagent.net.streams import LinkError
from tests.net.hosts import KEYS, until, with_hosts


async def echo(stream):
    while (frame := await stream.receive()) is not None:
        await stream.send(frame)


async def serving(hosts, handler=echo, **options):
    server = await hosts.start("server", **options)
    server.transport.serve("test", handler)
    return server


async def opened(hosts, handler):
    client, server = await hosts.start("client"), await serving(hosts, handler)
    return await client.transport.open_stream(server.address, "test")


async def refusal(client, address, service="test", node_id=None):
    with pytest.raises(LinkError) as caught:
        await client.transport.open_stream(address, service, node_id)
    assert str(address) in caught.value.message
    return caught.value


@with_hosts
async def test_frames_keep_their_bounds_and_nothing_stays_open(hosts):
    client, server = await hosts.start("client"), await serving(hosts)
    async with await client.transport.open_stream(server.address, "test", "server") as stream:
        assert stream.peer == "server"
        for frame in (b"", b"\xff" * 4, os.urandom(5 * 2**20)):
            await stream.send(frame)
            assert await stream.receive() == frame
    await until(lambda: client.connection_count == server.connection_count == 0)


@with_hosts
async def test_what_a_handler_sent_arrives_before_the_clean_end(hosts):
    async def greet(stream):
        await stream.send(stream.peer.encode())

    stream = await opened(hosts, greet)
    assert [await stream.receive() for _ in range(3)] == [b"client", None, None]
    with pytest.raises(LinkError):
        await stream.send(b"too late")


@with_hosts
async def test_a_sender_waits_for_a_slow_reader(hosts):
    sent = []

    async def flood(stream):
        for number in range(40):
            await stream.send(bytes(2**20))
            sent.append(number)

    stream = await opened(hosts, flood)
    for _ in range(2000):
        await asyncio.sleep(0)
    assert len(sent) < 20
    assert [len(await stream.receive()) for _ in range(40)] == [2**20] * 40
    assert await stream.receive() is None


@with_hosts
async def test_closing_stops_a_handler_that_sends_for_ever(hosts):
    stopped = asyncio.Event()

    async def follow(stream):
        try:
            while True:
                await stream.send(bytes(50_000))
        finally:
            stopped.set()

    async with await opened(hosts, follow) as stream:
        await stream.receive()
    await stopped.wait()


@pytest.mark.parametrize("error", [Malformed("junk"), LinkError("link_lost", "Gone.")])
@with_hosts
async def test_a_handler_that_gives_up_is_not_taken_for_a_clean_end(hosts, error):
    async def fail(stream):
        await stream.send(b"half")
        raise error

    stream = await opened(hosts, fail)
    assert await stream.receive() == b"half"
    with pytest.raises(LinkError) as caught:
        await stream.receive()
    assert caught.value.code == "link_lost"


@with_hosts
async def test_a_stopped_server_is_lost_and_then_unreachable(hosts):
    client, server = await hosts.start("client"), await serving(hosts)
    stream = await client.transport.open_stream(server.address, "test")
    await server.stop()
    with pytest.raises(LinkError, match="was lost"):
        await stream.receive()
    error = await refusal(client, server.address)
    assert (error.code, "connection refused" in error.message) == ("unreachable", True)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": KeyRing.generate()},
        # It trusts the server, so only the server's check of the client can keep it out.
        {"keys": KeyRing((KeyRing.generate().primary, KEYS.primary))},
        {"cluster_id": "another"},
    ],
)
@with_hosts
async def test_an_outsider_is_told_that_its_key_is_wrong(hosts, options):
    outsider, server = await hosts.start("outsider", **options), await serving(hosts)
    assert (await refusal(outsider, server.address)).code == "wrong_key"


@with_hosts
async def test_hosts_half_way_through_a_rotation_still_talk(hosts):
    new = KeyRing.generate().primary
    client = await hosts.start("client", keys=KeyRing((new, KEYS.primary)))
    server = await serving(hosts)
    server.transport.use_keys(KeyRing((KEYS.primary, new)))
    async with await client.transport.open_stream(server.address, "test") as stream:
        await stream.send(b"hello")
        assert await stream.receive() == b"hello"


@with_hosts
async def test_the_wrong_node_service_or_release_is_named(hosts, monkeypatch):
    client, server = await hosts.start("client"), await serving(hosts)
    assert "not node other" in (await refusal(client, server.address, node_id="other")).message
    assert "does not offer 'logs'" in (await refusal(client, server.address, "logs")).message
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "WIRE_VERSION", 9)
        patch.setattr(handshake, "OLDEST_WIRE_VERSION", 8)
        future = await serving(hosts)
    assert "upgrade" in (await refusal(client, future.address)).message


@with_hosts
async def test_a_port_times_out_between_transports_and_serves_the_next(hosts, monkeypatch):
    client, first = await hosts.start("client"), await serving(hosts, keys=KeyRing.generate())
    await first.transport.close()
    with monkeypatch.context() as patch:
        patch.setattr(transport, "STREAM_HELLO_SECONDS", 0.05)
        assert "no answer in time" in (await refusal(client, first.address)).message
    await serving(hosts, port=first.transport.port)
    assert (await client.transport.open_stream(first.address, "test")).peer == "server"
