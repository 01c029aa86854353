import pytest

from nodeagent.errors import Refusal
from nodeagent.gossip import driver
from nodeagent.gossip.driver import Gossip
from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.peers import load_peers
from nodeagent.net.keys import KeyRing
from tests.net.hosts import until, with_hosts


async def start(hosts, folder, node_id, **options):
    host = await hosts.start(node_id, **options)
    host.changes = []
    me = Member(node_id, node_id, host.address)
    host.gossip = Gossip(
        host.transport, me, folder / node_id, hosts.background, host.changes.append
    )
    hosts.cleanups.append(host.gossip.close)
    await host.gossip.start()
    return host


async def stop(host):
    await host.gossip.close()
    await host.stop()


def state(host, node_id):
    return getattr(host.gossip.membership.members.get(node_id), "state", None)


def all_alive(*group):
    return all(state(host, other.id) is MemberState.ALIVE for host in group for other in group)


async def pair(hosts, folder):
    a, b = await start(hosts, folder, "a"), await start(hosts, folder, "b")
    await b.gossip.join([a.address])
    return a, b


@with_hosts
async def test_a_join_uses_the_address_that_answers_and_leaves_no_connection(hosts, tmp_path):
    a, b = await pair(hosts, tmp_path)
    c = await start(hosts, tmp_path, "c")
    await c.gossip.join([hosts.port().address, c.address, a.address])
    assert [member.id for member in load_peers(tmp_path / "c").members] == ["a", "b"]
    await until(lambda: all_alive(a, b, c))
    await until(lambda: not any(host.connection_count for host in (a, b, c)))
    assert {member.id for member in b.changes} >= {"a", "c"}


@with_hosts
async def test_a_join_tells_a_wrong_key_from_a_closed_port(hosts, tmp_path, monkeypatch):
    a = await start(hosts, tmp_path, "a")
    outsider = await start(hosts, tmp_path, "outsider", keys=KeyRing.generate())
    with pytest.raises(Refusal, match="token") as caught:
        await outsider.gossip.join([a.address])
    assert caught.value.code == "wrong_key"
    await stop(a)
    monkeypatch.setattr(driver, "JOIN_SECONDS", 0.3)
    with pytest.raises(Refusal, match=rf"{a.address} \(connection refused\)") as caught:
        await outsider.gossip.join([a.address])
    assert caught.value.code == "unreachable"


@with_hosts
async def test_a_node_that_left_finds_its_peers_from_disk_at_a_new_address(hosts, tmp_path):
    a, b = await pair(hosts, tmp_path)
    await b.gossip.leave()
    await stop(b)
    await until(lambda: state(a, "b") is MemberState.LEFT)
    again = await start(hosts, tmp_path, "b")
    await until(lambda: all_alive(a, again))
    assert a.gossip.membership.members["b"].address == again.address


@with_hosts
async def test_a_stopped_node_fails_and_stays_forgotten_over_a_restart(hosts, tmp_path):
    a, b = await pair(hosts, tmp_path)
    await stop(b)
    await until(lambda: state(a, "b") is MemberState.FAILED)
    a.gossip.forget("b")
    await stop(a)
    again = await start(hosts, tmp_path, "a")
    again.gossip.introduce(b.gossip.membership.me)
    assert state(again, "b") is None


@with_hosts
async def test_probes_fall_back_to_tcp_when_no_datagram_gets_through(hosts, tmp_path):
    a, b = await pair(hosts, tmp_path)
    a.transport.on_datagram = b.transport.on_datagram = lambda *_: None
    await until(lambda: a.gossip.membership.udp_blocked() == {"b"} and all_alive(a, b))


@with_hosts
async def test_a_damaged_or_unwritable_peers_file_stops_nothing(hosts, tmp_path):
    (tmp_path / "a").write_bytes(b"\xc1 not msgpack")
    a, b = await start(hosts, tmp_path, "a"), await start(hosts, tmp_path / "missing", "b")
    await b.gossip.join([a.address])
    await until(lambda: load_peers(tmp_path / "a").members)
    assert all_alive(a, b)
