import asyncio
import os

import pytest

from nodeagent.codec import Malformed
from nodeagent.net import handshake, links, transport
from nodeagent.net.address import Address
from nodeagent.net.connection import MAX_FRAME
from nodeagent.net.keys import KeyRing
from tests.net.hosts import until, with_hosts


async def linked_pair(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    a.send(b, b"first")
    await until(lambda: b.messages)
    b.messages.clear()
    return a, b


@with_hosts
async def test_messages_arrive_in_order_and_answers_share_the_link(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    payloads = [b"", b"x", os.urandom(16384), os.urandom(100_000), b"last"]
    for payload in payloads:
        a.send(b, payload)
    await until(lambda: len(b.messages) == len(payloads))
    b.send(a, b"answer")
    await until(lambda: a.messages)
    assert b.messages == [("a", payload) for payload in payloads]
    assert a.messages == [("b", b"answer")]
    assert a.connection_count == 1


@with_hosts
async def test_simultaneous_dials_lose_nothing_and_leave_one_link(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    for number in range(200):
        a.send(b, bytes([number]))
        b.send(a, bytes([number]))
        await asyncio.sleep(0)
    await until(lambda: len(a.messages) == len(b.messages) == 200)
    await until(lambda: a.connection_count == b.connection_count == 1)
    assert a.closed_links == b.closed_links == []


@with_hosts
async def test_a_stopped_peer_is_reported_and_reached_again_when_it_returns(hosts):
    a, b = await linked_pair(hosts)
    await b.stop()
    await until(lambda: a.closed_links)
    a.send(b, b"into the void")
    again = await hosts.start("b", port=hosts.port(b.address))
    await until(lambda: again.messages, lambda: a.send(b, b"hello"))
    assert a.closed_links == ["b"]
    assert b.closed_links == []


@with_hosts
async def test_an_idle_link_closes_unreported_and_is_dialled_again(hosts, monkeypatch):
    monkeypatch.setattr(transport, "SWEEP_SECONDS", 0.01)
    a, b = await linked_pair(hosts)
    monkeypatch.setattr(links, "IDLE_SECONDS", 0)
    await until(lambda: a.connection_count == b.connection_count == 0)
    a.send(b, b"again")
    await until(lambda: b.messages)
    assert a.closed_links == b.closed_links == []


@with_hosts
async def test_a_changed_address_is_dialled_anew(hosts):
    a, old = await linked_pair(hosts)
    new = await hosts.start("b")
    a.send(new, b"moved")
    await until(lambda: new.messages)
    assert old.messages == []


@with_hosts
async def test_the_heir_to_an_address_gets_nothing_meant_for_its_predecessor(hosts):
    a, heir = await hosts.start("a"), await hosts.start("heir")
    a.transport.send("dead", heir.address, b"for the dead")
    a.send(heir, b"for the heir")
    await until(lambda: heir.messages and a.connection_count == 1)
    assert heir.messages == [("a", b"for the heir")]


@with_hosts
async def test_a_heartbeat_overtakes_the_largest_snapshot(hosts):
    a, b = await linked_pair(hosts)
    a.send(b, b"open", bulk=True)
    await until(lambda: b.messages)
    a.send(b, bytes(MAX_FRAME), bulk=True)
    a.send(b, b"heartbeat")
    await until(lambda: len(b.messages) == 3)
    assert [len(payload) for _, payload in b.messages] == [4, 9, MAX_FRAME]


@with_hosts
async def test_messages_to_a_peer_that_does_not_read_are_dropped(hosts):
    a, b = await linked_pair(hosts)
    for _ in range(100):  # The loop does not turn, so b reads nothing.
        a.send(b, bytes(2**20))
    await until(lambda: ("a", b"end") in b.messages, lambda: a.send(b, b"end"))
    assert 4 <= sum(len(payload) == 2**20 for _, payload in b.messages) < 30


@with_hosts
async def test_only_the_newest_messages_wait_for_a_dial(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    for number in range(1000):
        a.send(b, b"%d" % number)
    await until(lambda: ("a", b"999") in b.messages)
    assert len(b.messages) == links.MAX_WAITING_MESSAGES


@with_hosts
async def test_a_dial_that_gets_no_answer_is_abandoned(hosts, monkeypatch):
    monkeypatch.setattr(links, "HELLO_SECONDS", 0.05)
    a, silent = await hosts.start("a"), hosts.port()
    a.transport.send("b", silent.address, b"lost")
    await until(lambda: a.connection_count == 1)
    await until(lambda: a.connection_count == 0)
    monkeypatch.undo()
    b = await hosts.start("b", port=silent)
    a.send(b, b"found")
    await until(lambda: b.messages)
    assert b.messages == [("a", b"found")]


@with_hosts
async def test_a_datagram_arrives_with_its_source(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    a.transport.send_datagram(Address("not an address", 1), b"dropped")
    a.transport.send_datagram(b.address, b"ping")
    await until(lambda: b.datagrams)
    assert b.datagrams == [(b"ping", a.address)]


@with_hosts
async def test_a_datagram_under_another_key_is_not_delivered(hosts):
    a, b = await hosts.start("a"), await hosts.start("b")
    stranger = await hosts.start("stranger", keys=KeyRing.generate())
    stranger.transport.send_datagram(b.address, b"foreign")
    a.transport.send_datagram(b.address, b"ours")
    await until(lambda: b.datagrams)
    assert b.datagrams == [(b"ours", a.address)]


@with_hosts
async def test_a_malformed_message_is_dropped_but_a_bug_reaches_the_owner(hosts):
    a, b = await linked_pair(hosts)

    def on_message(_, payload):
        raise Malformed("junk") if payload == b"junk" else KeyError("bug")

    b.transport.on_message = on_message
    a.send(b, b"junk")
    a.send(b, b"fine")
    await until(lambda: hosts.failures)
    assert isinstance(hosts.failures.pop(), KeyError)


@with_hosts
async def test_silent_connections_are_bounded_and_keep_no_peer_out(hosts, monkeypatch):
    monkeypatch.setattr(handshake, "MAX_STRANGERS", 4)
    a, b = await hosts.start("a"), await hosts.start("b")
    idle = [await asyncio.open_connection(b.address.host, b.address.port) for _ in range(10)]
    a.send(b, b"let me in")
    await until(lambda: b.messages)
    assert b.connection_count == 4
    for _, writer in idle:
        writer.close()


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n"])
@with_hosts
async def test_a_client_that_does_not_speak_tls_is_hung_up_on(hosts, monkeypatch, sent):
    monkeypatch.setattr(handshake, "STRANGER_SECONDS", 600 if sent else 0.05)
    b = await hosts.start("b")
    reader, writer = await asyncio.open_connection(b.address.host, b.address.port)
    writer.write(sent)
    await reader.read()
    writer.close()
    assert b.connection_count == 0
