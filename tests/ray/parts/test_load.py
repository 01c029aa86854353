import pytest

from nodeagent.ray.parts.inside.load import counted_once

GPU, CPU = {"GPU": 1.0}, {"CPU": 1.0}


@pytest.mark.parametrize(
    ("reported", "unplaced", "inherited", "counted"),
    [
        (6, [GPU] * 3, [GPU] * 3, 3),
        (3, [GPU] * 3, [GPU] * 3, 3),
        (1, [GPU] * 3, [GPU] * 3, 1),
        (9, [GPU] * 4, [GPU] * 3, 6),
        (6, [CPU] * 3, [CPU] * 3, 6),
    ],
)
def test_an_actor_that_waited_through_a_takeover_counts_once(
    reported, unplaced, inherited, counted
):
    bundles = [{"resources": GPU, "rules": []}]
    others = [{"bundles": bundles, "apart": True}, {"bundles": bundles, "count": 6, "of_total": 1}]
    wants = counted_once([{"bundles": bundles, "count": reported}, *others], unplaced, inherited)
    assert wants == [{"bundles": bundles, "count": counted}, *others]
