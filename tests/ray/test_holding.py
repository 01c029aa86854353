"""What the scheduler and the pools make of a file's `min_workers`."""

import pytest

from nodeagent.ray.services import command_for
from tests.pools.test_ray import LAYOUT, ONE_HOST, WithRay
from tests.ray.file.files import THREE_HOSTS, read
from tests.ray.file.test_reader import CLOUD
from tests.ray.test_idle import Lab
from tests.schedule.harness import ROOT


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"gives_back": False}, "min_workers below 3 in its file would let idle workers give them"),
        ({"min_workers": 3}, "min_workers below 3 in its file would let idle workers give them"),
        ({"min_workers": 1}, "workers above its min_workers give them back when idle for 1m"),
    ],
)
def test_a_job_behind_a_worker_is_told_whose_that_is_and_when_it_leaves(keys, rule):
    lab = Lab(**keys)
    _, message = lab.why(lab.submit(gpus=1, node="b"))
    assert f"b has too few free; the Ray cluster lab holds GPUs on b ({rule}" in message
    assert "Ray" not in lab.why(lab.submit(cpus=40, node="b") and lab.submit(cpus=40, node="b"))[1]


@pytest.fixture
def cluster():
    cluster = WithRay()
    cluster.converge()
    cluster.apply(LAYOUT, gives_back=True)
    return cluster


def test_a_host_that_is_started_for_a_job_does_not_lose_its_gpus_to_ray(cluster):
    job = cluster.submit(gpus=8, node="p3")
    cluster.converge()
    assert (cluster.where(job), cluster.running()) == (["p3"], ["p1"])


def test_a_host_that_is_started_for_min_workers_runs_its_worker_at_once(cluster):
    cluster.apply(LAYOUT, gives_back=True, min_workers=2)
    cluster.converge()
    assert cluster.running() == cluster.having("on") == ["p1", "p2"]


def test_a_host_is_started_for_ray_only_when_a_job_has_the_idle_workers_gpus(cluster):
    cluster.rest("p1")
    cluster.reports(ONE_HOST)
    assert cluster.step() == {}
    cluster.submit(gpus=1, node="p1")
    assert cluster.step() == {"p2": "starting"}


def test_two_clusters_that_wait_for_a_whole_host_each_get_one(cluster):
    cluster.apply(LAYOUT, name="team", gives_back=True)
    for name in ("lab", "team"):
        cluster.reports(ONE_HOST, busy=["p1"], name=name)
    assert cluster.step() == {"p2": "starting", "p3": "starting"}


TYPES = "head_node_type: h\navailable_node_types: {h: {min_workers: 0}, w: {max_workers: 3%s}}\n"


@pytest.mark.parametrize(
    ("base", "more", "gives_back"),
    [
        (THREE_HOSTS, "idle_timeout_minutes: 1\n", False),
        (THREE_HOSTS, "min_workers: 0\n", True),
        (CLOUD, "", False),
        (CLOUD, "min_workers: 0\n", True),
        (CLOUD, TYPES % "", False),
        (CLOUD, TYPES % ", min_workers: 0", True),
    ],
)
def test_only_a_file_that_sets_min_workers_gives_gpus_back(base, more, gives_back):
    command = command_for(read(more, base).plan, LAYOUT, None, ROOT)
    assert command.terms.gives_back == gives_back
