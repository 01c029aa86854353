"""What the scheduler's work costs on 100 hosts, counted in function calls and not in time."""

import functools
import sys
from collections import defaultdict

import pytest

from nodeagent.schedule import scheduler
from nodeagent.state.cluster_commands import SetGpuCap
from tests.schedule.harness import GIB, Cluster

SHAPES = {
    "one shape": lambda n: {"gpus": 4},
    "300 shapes": lambda n: {"owner": f"user{n % 4}", "gpus": 4, "memory": (1 + n % 75) * GIB},
    "arrays": lambda n: {"gpus": 4, "array": 1000},
}
# A call takes about half a microsecond.
MAX_CALLS_AT_ONCE = 60_000


class Meter:
    """Counts calls, of Python and of built-ins, within each call into the scheduler."""

    def __init__(self):
        self.counts = defaultdict(list)
        self._entry = None

    def __enter__(self):
        self._previous = sys.getprofile()
        sys.setprofile(self._hear)
        return self

    def __exit__(self, *exception):
        sys.setprofile(self._previous)

    def _hear(self, frame, event, argument):
        if self._entry is None:
            if event == "call" and frame.f_code.co_filename == scheduler.__file__:
                self._entry, self._calls = frame, 0
        elif event in ("call", "c_call"):
            self._calls += 1
        elif event == "return" and frame is self._entry:
            self.counts[frame.f_code.co_name].append(self._calls)
            self._entry = None

    @property
    def total(self):
        return sum(map(sum, self.counts.values()))

    @property
    def most(self):
        return max(map(max, self.counts.values()))


@functools.cache
def busy(kind, queued):
    cluster, shape = Cluster(100), SHAPES[kind]
    cluster.submit("filler", gpus=4, array=200)
    for number in range(queued // shape(0).get("array", 1)):
        cluster.commit(cluster.submission(**shape(number)))
    cluster.settle()
    return cluster


def cost(event, kind, queued):
    cluster = busy(kind, queued)
    with Meter() as meter:
        event(cluster, kind)
    return meter.total


def submit(cluster, kind):
    assert not cluster.where(cluster.submit(**SHAPES[kind](0)))


def end_a_task(cluster, kind):
    placed = len(cluster.placed)
    cluster.end_attempt(cluster.live()[0])
    assert len(cluster.placed) == placed + 1


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("event", [submit, end_a_task])
def test_an_event_costs_no_more_with_ten_times_the_queue(event, kind):
    short, long = cost(event, kind, 1000), cost(event, kind, 10_000)
    assert 0 < long <= 1.1 * short
    assert long < MAX_CALLS_AT_ONCE


@pytest.mark.parametrize("kind", SHAPES)
def test_an_idle_pass_does_no_more_than_in_an_empty_cluster(kind):
    def idle_cost(cluster):
        with Meter() as meter:
            cluster.settle()
        return meter.total

    assert idle_cost(busy(kind, 10_000)) == idle_cost(Cluster()) < 20


@pytest.mark.parametrize("kind", SHAPES)
def test_a_new_leader_takes_over_in_short_steps(kind):
    cluster = busy(kind, 10_000)
    with Meter() as meter:
        cluster.elect()
        cluster.settle()
    assert meter.most < MAX_CALLS_AT_ONCE
    end_a_task(cluster, kind)


def test_an_offer_does_not_put_its_owners_other_lines_in_order_again():
    cluster = Cluster(4)
    cluster.commit(cluster.submission(gpus=1, array=32))
    for number in range(500):
        cluster.commit(cluster.submission(gpus=1, node=f"gone-{number}"))
    with Meter() as meter:
        cluster.settle()
    assert len(cluster.placed) == 32
    assert meter.most < MAX_CALLS_AT_ONCE


def test_hundreds_of_lines_that_fit_nowhere_are_worked_through_in_short_steps():
    cluster = Cluster(100)
    for number in range(200):
        cluster.commit(cluster.submission(gpus=2, labels={"rack": str(number)}))
    with Meter() as meter:
        cluster.do(SetGpuCap("alice", 8))
        job = cluster.submit(gpus=1)
    assert cluster.where(job)
    assert meter.most < MAX_CALLS_AT_ONCE
