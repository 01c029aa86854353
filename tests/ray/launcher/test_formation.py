import pytest

from nodeagent.ray.launcher.formation import (
    WAIT_FOR_HEAD,
    WAIT_FOR_HOSTS,
    HostObservation,
    choose_seed,
)

LONG = WAIT_FOR_HEAD + 1


def host(name, peers="", ray=None):
    return HostObservation(name, node=name, peers=frozenset(peers), rays=(ray,) if ray else ())


@pytest.mark.parametrize(
    ("hosts", "waited", "seed"),
    [
        ([host("a"), host("b")], 0, "a"),
        ([HostObservation("a"), host("b", "b", "lab")], 0, "b"),
        ([host("a"), host("b", "bx"), host("c", "cd"), host("d", "cd")], 0, "c"),
        ([host("a"), host("b", "b", "theirs")], 0, "a"),
        ([host("a"), host("b"), HostObservation("c")], 0, None),
        ([host("a"), host("b"), HostObservation("c")], WAIT_FOR_HOSTS, "a"),
        ([HostObservation("a"), host("b"), host("c")], WAIT_FOR_HOSTS, None),
        ([HostObservation("a"), host("b"), host("c")], LONG, "b"),
        ([HostObservation("a", failed=True), host("b")], 0, "b"),
        ([host("a"), HostObservation("b"), HostObservation("c")], LONG, None),
    ],
)
def test_whose_cluster_the_others_join(hosts, waited, seed):
    chosen = choose_seed("lab", hosts, waited)
    assert (chosen and chosen.host) == seed


def test_a_second_ray_cluster_runs_in_the_cluster_of_the_heads_host():
    assert choose_seed("lab", [host("a", "a", "theirs"), host("b")], 0).host == "a"
