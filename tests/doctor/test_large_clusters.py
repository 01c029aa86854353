"""Which paths a large cluster tries, and whom it blames with so few."""

import pytest

from nodeagent.doctor.network_checks import Trip, check_network
from nodeagent.doctor.records import PeerPath
from nodeagent.doctor.survey import choose_paths
from nodeagent.net.address import Address

PEERS = {f"n{number}": Address("127.0.0.1", 7000 + number) for number in range(100)}
RACK = {f"n{number}" for number in range(50, 58)}


def findings(code, measure):
    trips = [
        Trip(node, peer, measure(node, peer))
        for node, peers in choose_paths("n7", PEERS, PEERS, all_paths=False).items()
        for peer in peers.keys() - {node}
    ]
    return [each for each in check_network(trips, PEERS) if each.code == code]


def test_few_paths_are_tried_but_every_host_in_both_directions():
    nodes = [*PEERS, "given up"]
    chosen = choose_paths("n7", nodes, PEERS, all_paths=False)
    assert (chosen.pop("given up"), chosen["n7"]) == ({"n7": PEERS["n7"]}, PEERS)
    assert {len(each) for node, each in chosen.items() if node != "n7"} == {5}
    assert all(node in chosen[peer] for node, each in chosen.items() for peer in each)
    assert choose_paths("n7", nodes, PEERS, all_paths=True) == dict.fromkeys(nodes, PEERS)


def test_a_rack_behind_a_firewall_is_not_blamed_on_the_asker():
    found = findings("tcp_blocked", lambda _, to: PeerPath(to, None if to in RACK else 0.001))
    assert found and not any("wrong address for n7," in each.remedy for each in found)
    assert {node for each in found for node in each.nodes} >= RACK


@pytest.mark.parametrize("skewed", [RACK, RACK | {"n7"}, set(list(PEERS)[:40])])
def test_the_wrong_clocks_are_named_and_no_others(skewed):
    def measure(source, target):
        return PeerPath(target, 0.001, clock_ahead=60 * ((target in skewed) - (source in skewed)))

    (found,) = findings("clock_skew", measure)
    assert set(found.nodes) == skewed
