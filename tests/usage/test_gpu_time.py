"""The buckets, against a plain list of all that happened."""

import random

from nodeagent.state.gpu_time import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    Amounts,
    FrozenGpuTime,
    GpuTime,
    Stretch,
    disjoint,
)

START = 1_800_000_000_123


def hold(time, gpus, length):
    time.gpus = gpus
    time.advance(time.at + length)
    return Stretch(time.at - length, time.at, gpus)


def test_a_lone_short_job_is_exact_at_any_age():
    time = GpuTime(FrozenGpuTime(START))
    hold(time, 2, 3456)
    for wait in (SECOND, HOUR, DAY, 500 * DAY):
        hold(time, 0, wait)
        assert time.between(0, time.at).held == 2 * 3456
        assert time.between(START + 1000, time.at).held == 2 * 2456
        assert time.between(START + 3456, time.at) == Amounts()


def test_years_of_work_fit_in_bounded_room_and_are_as_near_as_the_guide_says():
    rng, time, truth = random.Random(1), GpuTime(FrozenGpuTime(START)), []
    for longest in (10 * DAY, 6 * HOUR, 20 * MINUTE, 20 * SECOND, 900):
        for _ in range(200):
            truth.append(held := hold(time, rng.randrange(9), rng.randrange(1, longest)))
            time.add([held._replace(held=0, read=held.held, idle=9, lost=rng.randrange(12))])
    assert len(time.freeze().buckets) < 1300
    assert time.between(0, time.at).held == sum((it.end - it.start) * it.held for it in truth)
    assert time.ever(time.at) == time.between(0, time.at)
    cells = {MINUTE: SECOND, HOUR: MINUTE, DAY: 15 * MINUTE, 7 * DAY: HOUR, 30 * DAY: 6 * HOUR}
    for ago, cell in (cells | {365 * DAY: DAY}).items():
        since = time.at - ago
        exact = sum(max(it.end - max(it.start, since), 0) * it.held for it in truth)
        found = time.between(since, time.at)
        assert abs(found.held - exact) <= 8 * cell / 4
        assert abs(time.held_in_steps([0, since, time.at])[1] - found.held) <= 1
        assert 0 < found.lost <= found.held and 0 < found.idle <= found.read <= found.held


def test_one_long_wait_gives_the_same_sums_as_many_short_ones():
    seldom, often = GpuTime(FrozenGpuTime(START)), GpuTime(FrozenGpuTime(START))
    hold(seldom, 3, 150 * 401 * MINUTE)
    for _ in range(150):
        hold(often, 3, 401 * MINUTE)
    assert seldom.freeze() == often.freeze()


def test_time_that_is_added_afterwards_gives_the_buckets_of_time_that_was_held():
    held, added = GpuTime(FrozenGpuTime(START)), GpuTime(FrozenGpuTime(START))
    late = []
    for length in (40 * DAY + 7, 5 * HOUR, 77 * SECOND, 300, 5 * SECOND):
        late.append(hold(held, 3, length)._replace(held=3 - len(late) % 2))
        hold(added, 3 - late[-1].held, length)
    added.add(late)
    assert added.freeze().buckets == held.freeze().buckets


def test_stretches_that_overlap_are_added_up():
    given = [Stretch(0, 10, lost=1), Stretch(5, 20, lost=2), Stretch(20, 30, lost=2)]
    assert list(disjoint([*given, Stretch(9, 3, lost=5)])) == [
        Stretch(0, 5, lost=1), Stretch(5, 10, lost=3), Stretch(10, 30, lost=2),
    ]  # fmt: skip
