import pytest

from nodeagent.errors import Refusal
from nodeagent.ray.launcher.formation import MOMENT, PATIENCE_WITH_HEAD, Sighting, choose_anchor

LONG = PATIENCE_WITH_HEAD + 1


def host(name, peers="", ray=None):
    return Sighting(name, node=name, peers=frozenset(peers), ray=ray)


@pytest.mark.parametrize(
    ("hosts", "waited", "anchor"),
    [
        ([host("a"), host("b")], 0, "a"),
        ([Sighting("a"), host("b", "b", "lab")], 0, "b"),
        ([host("a"), host("b", "bx"), host("c", "cd"), host("d", "cd")], 0, "c"),
        ([host("a"), host("b", "b", "theirs")], 0, "a"),
        ([host("a"), host("b"), Sighting("c")], 0, None),
        ([host("a"), host("b"), Sighting("c")], MOMENT, "a"),
        ([Sighting("a"), host("b"), host("c")], MOMENT, None),
        ([Sighting("a"), host("b"), host("c")], LONG, "b"),
        ([Sighting("a", failed=True), host("b")], 0, "b"),
        ([host("a"), Sighting("b"), Sighting("c")], LONG, None),
    ],
)
def test_whose_cluster_the_others_join(hosts, waited, anchor):
    chosen = choose_anchor("lab", hosts, waited)
    assert (chosen and chosen.host) == anchor


def test_another_ray_cluster_on_the_heads_host_is_left_alone():
    with pytest.raises(Refusal, match="a runs the Ray cluster theirs"):
        choose_anchor("lab", [host("a", "a", "theirs"), host("b")], 0)
