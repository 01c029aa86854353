import random
from dataclasses import replace

import pytest

from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.membership import Changed, Membership, Send
from nodeagent.gossip.messages import MESSAGES, Ack, Exchange, News, Ping, Rumours, tag
from nodeagent.net.address import Address
from nodeagent.net.datagrams import MAX_DATAGRAM, MAX_PAYLOAD
from tests.gossip.network import Network

ALIVE, SUSPECT, FAILED, LEFT = MemberState
ELSEWHERE = Address("10.9.9.9", 7846)
seeds = pytest.mark.parametrize("seed", range(3))


@seeds
@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_dead_host_is_known_to_all_in_about_three_seconds(size, seed):
    network = Network.settled(size, seed)
    network.kill("n1")
    network.run_until(lambda: network.views("n1") == {FAILED}, 3.5)
    assert network.ever(SUSPECT) == {"n1"}
    assert network.now - 1 < network.nodes["n0"].since("n1") <= network.now


def test_a_hundred_nodes_join_at_once_and_then_notice_a_death():
    network = Network.settled(100)
    network.kill("n0")
    network.run_until(lambda: network.views("n0") == {FAILED}, 5.5)
    assert network.ever(SUSPECT) == {"n0"}


def test_a_crowd_of_newcomers_costs_each_node_a_few_datagrams_and_one_alone_is_rumoured():
    network, sends = Network(), []
    network.on_send = lambda _, send: sends.append(send)
    first = network.start("n0")
    for number in range(1, 50):
        network.join(network.start(f"n{number}"), first)
    network.run(3)
    assert len(sends) < 50 * 15
    network.run_until(network.all_see_all, 25)
    network.run(5)
    network.join(network.start("late"), first)
    network.run_until(network.all_see_all, 1.5)


def test_the_leader_hears_at_once_of_a_crowd_that_joins_through_another_host():
    network = Network.settled(3)
    leader, door = network.nodes["n0"], network.nodes["n1"]
    door.leader = "n0"
    for number in range(40):
        network.join(network.start(f"new{number}"), door)
    network.run_until(lambda: len(leader.members) == 43, 1)


def test_a_word_for_members_adds_strangers_and_revives_no_one():
    network = Network.settled(3)
    node, dead = network.nodes["n0"], network.kill("n1").me
    network.run_until(lambda: network.views("n1") == {FAILED}, 5)
    stranger = Member("new", "new", ELSEWHERE)
    assert node.vouch([dead, stranger], network.now) == [Changed(stranger)]
    assert node.members["n1"].state is FAILED


def test_a_node_whose_answers_come_late_waits_longer_before_it_tries_tcp():
    me, peer = (Member(name, name, Address("10.0.0.1", port)) for port, name in enumerate("ab"))
    node, over_tcp, answers = Membership(me, [], random.Random(0), 0), 0, []
    node.receive(Exchange(peer, (), is_answer=True), 0)
    while (now := node.next_deadline()) < 60:
        if answers and answers[0][0] <= now:
            now, sequence = answers.pop(0)
            node.receive(Ack(sequence), now)
            continue
        for send in node.advance(now):
            if isinstance(getattr(send, "message", None), Ping):
                over_tcp += send.reliable
                answers += [] if send.reliable else [(now + 0.2, send.message.sequence)]
    assert node.members["b"] == peer
    assert over_tcp < 50


def test_a_newcomer_is_probed_in_the_current_round():
    members = [Member(f"n{n}", "", Address("10.0.0.1", n)) for n in range(12)]
    probed_in_time = 0
    for seed in range(5):
        node = Membership(members[0], [], random.Random(seed), 0)
        node.receive(Exchange(members[1], tuple(members[2:11])), 0)
        probed = []
        while len(probed) < 11:
            now = node.next_deadline()
            for send in node.advance(now):
                if isinstance(send.message, Ping):
                    probed.append(send.address)
                    node.receive(Ack(send.message.sequence, introduction=members[11]), now)
        probed_in_time += members[11].address in probed
    assert probed_in_time == 5


def test_an_idle_node_sends_little_and_wakes_only_to_probe():
    network = Network()
    first = network.start("0" * 32)
    for number in range(1, 5):
        network.join(network.start(str(number) * 32), first)
    network.run(10)
    sizes, network.wake_ups = [], 0
    network.on_send = lambda _, send: sizes.append(len(MESSAGES.encode(send.message)))
    network.run(100)
    sealed = sum(sizes) + len(sizes) * (MAX_DATAGRAM - MAX_PAYLOAD)
    assert sealed / 5 / 100 < 520
    assert network.wake_ups / 5 / 100 < 2.1


@seeds
def test_heavy_loss_fails_no_one(seed):
    network = Network.settled(8, seed)
    network.drops = lambda a, b, reliable: network.rng.random() < (0.1 if reliable else 0.25)
    network.run(60)
    assert network.ever(SUSPECT)
    assert not network.ever(FAILED)


def test_two_nodes_that_cannot_reach_each_other_are_vouched_for():
    network = Network.settled(5)
    network.drops = lambda a, b, _: {a, b} == {"n1", "n2"}
    network.run(30)
    assert network.changes == []


@seeds
@pytest.mark.parametrize("end", [0, 1], ids=["mute", "deaf"])
def test_a_half_connected_node_gets_no_healthy_one_failed(end, seed):
    network = Network.settled(6, seed)
    network.drops = lambda *path: path[end] == "n1"
    network.run(15)
    assert network.nodes["n1"]._probes.health_score > 0
    network.run(45)
    network.drops = lambda *_: False
    network.run_until(network.all_see_all, 10)
    assert network.ever(FAILED, ignoring="n1") == {"n1"}


@seeds
def test_the_cluster_works_with_udp_blocked_and_says_so(seed):
    network = Network(seed)
    network.drops = lambda a, b, reliable: not reliable
    first = network.start("n0")
    for number in range(1, 5):
        network.join(network.start(f"n{number}"), first)
    network.run(30)
    assert network.all_see_all()
    assert not network.ever(SUSPECT)
    assert first.udp_blocked() == {"n1", "n2", "n3", "n4"}
    network.kill("n4")
    network.run_until(lambda: network.views("n4") == {FAILED}, 10)
    network.drops = lambda *_: False
    network.run_until(lambda: not first.udp_blocked(), 5)


@seeds
@pytest.mark.parametrize("udp", [True, False])
def test_halves_rejoin_after_ten_minutes_and_condemn_none_of_their_own(udp, seed):
    network = Network.settled(4, seed)

    def side(node_id):
        return node_id < "n2"

    network.drops = lambda a, b, reliable: side(a) != side(b) or not (udp or reliable)
    network.run(600)
    assert network.views("n0") == {ALIVE, FAILED}
    network.changes.clear()
    network.drops = lambda a, b, reliable: not (udp or reliable)
    network.run_until(network.all_see_all, 10)
    assert not network.ever(FAILED)


@seeds
@pytest.mark.parametrize("seconds", [0.6, 30])
def test_a_paused_node_accuses_no_one_on_waking(seconds, seed):
    network = Network.settled(5, seed)

    def pause_with_a_probe_in_flight(sender, send):
        if sender == "n1" and isinstance(send.message, Ping):
            network.on_send = lambda *_: None
            network.pause("n1", seconds)

    network.on_send = pause_with_a_probe_in_flight
    network.run(seconds + 0.5)
    network.run_until(network.all_see_all, 3)
    assert network.ever(SUSPECT) <= {"n1"}


def test_a_suspicion_does_not_run_out_while_its_holder_is_paused():
    network = Network.settled(3)
    accusation = News(replace(network.nodes["n2"].me, state=SUSPECT), "n0")
    node = network.nodes["n1"]
    node.receive(Rumours((accusation,)), network.now)
    for _ in range(2):
        node.advance(network.now + 60)
    assert node.members["n2"].state is SUSPECT


@pytest.mark.parametrize("address", [None, ELSEWHERE])
@pytest.mark.parametrize("down_seconds", [0, 20])
def test_a_restarted_node_is_back_at_once(down_seconds, address):
    network = Network.settled(5)
    network.move(network.nodes["n1"], Address("10.8.8.8", 1))  # Its incarnation is now above 0.
    network.run(2)
    old = network.kill("n1")
    network.run(down_seconds)
    network.start("n1", address or old.me.address, old.members.values())
    network.run_until(network.all_see_all, 0.5)


def test_a_node_that_lost_its_peers_is_found_by_them():
    network = Network.settled(3)
    network.start("n1", network.kill("n1").me.address)
    network.run_until(network.all_see_all, 3)


def test_a_cluster_returns_from_a_power_cut_in_any_order():
    network = Network.settled(4)
    for old in [network.kill(node_id) for node_id in ("n2", "n0", "n3", "n1")]:
        node = network.start(old.me.id, old.me.address, old.members.values())
        network.run(20)
        alive = {member.id for member in node.members.values() if member.state is ALIVE}
        assert alive == set(network.nodes)
    assert network.all_see_all()


def test_remembered_members_count_as_absent_but_are_not_accused():
    network = Network()
    node = network.start("n0", remembered=[Member("n1", "n1", ELSEWHERE)])
    assert node.members["n1"].state is SUSPECT
    other = network.start("n2")
    network.join(other, node)
    network.run(10)
    assert node.members["n1"].state is FAILED
    assert set(other.members) == {"n0", "n2"}


def test_a_move_is_followed_with_no_suspicion():
    network = Network.settled(5)
    network.move(network.nodes["n1"], ELSEWHERE)
    network.run(5)
    assert {node.members["n1"].address for node in network.nodes.values()} == {ELSEWHERE}
    assert not network.ever(SUSPECT)


def test_the_heir_to_an_address_does_not_answer_for_the_dead():
    network = Network.settled(4)
    network.join(network.start("heir", network.kill("n1").me.address), network.nodes["n0"])
    network.run(10)
    assert network.views("n1") == {FAILED}
    assert network.all_see_all()


def test_a_node_that_leaves_is_never_called_failed_and_may_return():
    network = Network.settled(5)
    node = network.nodes["n1"]
    network.perform(node, node.leave(network.now))
    network.run(10)
    assert network.views("n1") == {LEFT}
    assert not network.ever(FAILED)
    network.start("n1", node.me.address, node.members.values())
    network.run_until(network.all_see_all, 0.5)


def test_a_forgotten_node_is_not_dialled_or_relearned_until_it_speaks():
    network = Network.settled(4)
    old = network.kill("n1")
    network.run(5)
    node, dialled = network.nodes["n0"], set()
    node.forget("n1")
    network.on_send = lambda sender, send: dialled.add((sender, send.address))
    network.perform(node, node.receive(network.nodes["n2"].exchange(), network.now))
    network.run(10)
    assert "n1" not in node.members
    assert ("n0", old.me.address) not in dialled
    network.start("n1", old.me.address, old.members.values())
    network.run_until(network.all_see_all, 1)


def test_an_introduction_joins_two_clusters_and_overrules_nothing():
    network = Network.settled(3)
    node, loner = network.nodes["n0"], network.start("loner")
    assert node.introduce(Member("n1", "n1", ELSEWHERE), network.now) == []
    network.perform(node, node.introduce(loner.me, network.now))
    network.run_until(network.all_see_all, 3)


def test_the_longest_records_fit_in_a_datagram_and_absurd_ones_are_ignored():
    def longest(letter):
        return Member(letter * 64, "n" * 253, Address("f" * 45, 65535), 2**62, SUSPECT)

    node = Membership(replace(longest("a"), state=ALIVE), [], random.Random(0), 0)
    absurd = (
        Member("long", "n" * 2000, ELSEWHERE),
        replace(node.me, incarnation=2**64 - 1, state=FAILED),
    )
    effects = node.receive(Exchange(longest("b"), (longest("c"), *absurd)), 0)
    effects += node.receive(Ping(1, "b" * 64, tag(node.me.id), introduction=longest("b")), 0)
    effects += node.advance(0)
    datagrams = [e.message for e in effects if isinstance(e, Send) and not e.reliable]
    assert 900 < max(len(MESSAGES.encode(message)) for message in datagrams) <= MAX_PAYLOAD
    assert "long" not in node.members
    assert node.me.incarnation == 2**62
