from dataclasses import replace

import pytest

from nodeagent.cluster.assignments import assignment
from nodeagent.errors import Reason
from nodeagent.model.launch import PublishedPort, Stamp
from nodeagent.schedule.scheduler import MAX_OPEN_OFFERS
from nodeagent.state.fit import MAX_TASKS_ON_A_HOST
from tests.schedule.harness import GIB, Cluster, cards


@pytest.fixture
def mixed():
    cluster = Cluster()
    cluster.add_host("cpu", gpus=0, cpus=128, docker_fault=Reason("no_docker", ""))
    cluster.add_host("a10", cards("a10", 2, "NVIDIA A10", 23_028), cpus=8, labels={"disk": "ssd"})
    cluster.add_host("a100", cards("a100", 4, "NVIDIA A100-SXM4-40GB", 40_960), memory=1024 * GIB)
    cluster.add_host("h100")
    return cluster


@pytest.mark.parametrize(
    ("keys", "host"),
    [
        ({"gpus": 1}, "a10"),
        ({"gpus": 3}, "a100"),
        ({"gpus": 5}, "h100"),
        ({"gpus": 1, "gpu_model": "h100"}, "h100"),
        ({"gpus": 1, "gpu_model": "A100 40GB"}, "a100"),
        ({"gpus": 3, "gpu_model": "A10"}, None),
        ({"gpus": 1, "gpu_memory": 24 * GIB}, "a10"),
        ({"gpus": 1, "gpu_memory": 32 * GIB}, "a100"),
        ({"gpus": 1, "gpu_memory": 80 * GIB}, "h100"),
        ({"gpus": 1, "cpus": 16}, "a100"),
        ({"cpus": 4}, "cpu"),
        ({"cpus": 4, "image": "busybox"}, "a10"),
        ({"memory": 600 * GIB}, "a100"),
        ({"labels": {"disk": "ssd"}}, "a10"),
        ({"labels": {"disk": "hdd"}}, None),
        ({"gpus": 1, "node": "h100"}, "h100"),
        ({"gpus": 1, "node": "cpu"}, None),
    ],
)
def test_a_job_takes_the_smallest_host_that_has_what_it_asks_for(mixed, keys, host):
    assert mixed.where(mixed.submit(**keys)) == ([host] if host else [])


@pytest.mark.parametrize(
    ("keys", "fit"),
    [({"gpus": 3}, 2), ({"cpus": 0.1}, 10), ({"memory": 200 * GIB}, 2), ({}, MAX_TASKS_ON_A_HOST)],
)
def test_a_host_takes_tasks_until_it_is_full_and_another_when_one_ends(keys, fit):
    cluster = Cluster(1, cpus=1)
    job = cluster.submit(array=fit + 2, **keys)
    assert len(cluster.where(job)) == fit
    cluster.end(job, 0)
    assert [attempt.key.rank for attempt in cluster.attempts(job)] == list(range(1, fit + 1))


def test_a_host_whose_gpu_memory_is_unknown_still_has_gpus():
    cluster = Cluster()
    cluster.add_host("spark", cards("spark", 2, "NVIDIA GB10", None))
    assert cluster.where(cluster.submit(gpus=1)) == ["spark"]
    assert cluster.where(cluster.submit(gpus=1, gpu_model="GB10")) == ["spark"]


def test_the_smallest_gpu_that_will_do_is_taken():
    cluster = Cluster()
    cluster.add_host("mix", cards("big", 1) + cards("small", 1, "NVIDIA L4", 23_034))
    assert cluster.view(cluster.submit(gpus=1)).tasks[0].gpus == ("GPU-small-0",)


def test_faulty_gpus_and_those_busy_outside_are_not_handed_out():
    cluster = Cluster()
    faulty, busy, good = cards("x", 3)
    cluster.add_host("x", (replace(faulty, fault=Reason("gpu_lost", "")), busy, good))
    cluster.set_presence("x", foreign={busy.uuid: "python (pid 7)"})
    job = cluster.submit(gpus=1, array=3)
    assert [task.gpus for task in cluster.view(job).tasks] == [(good.uuid,), (), ()]
    cluster.set_presence("x", foreign={})
    assert [task.gpus for task in cluster.view(job).tasks] == [(good.uuid,), (busy.uuid,), ()]


def test_two_tasks_with_one_port_never_share_a_host():
    cluster = Cluster(2)
    job = cluster.submit(image="nginx", ports=(PublishedPort(80, 80),), array=3)
    assert cluster.where(job) == ["gpu-01", "gpu-02"]


def test_gpu_jobs_are_packed_so_that_whole_hosts_stay_free():
    cluster = Cluster(4)
    used = {cluster.where(cluster.submit(gpus=gpus))[0] for gpus in (1, 4, 2, 6, 1, 2)}
    assert len(used) == 2
    assert len(cluster.where(cluster.submit(gpus=8, nodes=2))) == 2


def test_a_gang_takes_hosts_that_are_already_broken_into():
    cluster = Cluster(4)
    cluster.submit(gpus=2, node="gpu-02")
    cluster.submit(gpus=4, node="gpu-04")
    assert sorted(cluster.where(cluster.submit(gpus=4, nodes=2))) == ["gpu-02", "gpu-04"]


def test_jobs_that_ask_for_nothing_are_spread():
    cluster = Cluster(3)
    assert cluster.where(cluster.submit(array=3)) == ["gpu-01", "gpu-02", "gpu-03"]


def test_a_gang_stays_within_the_smallest_fabric_that_holds_it():
    cluster = Cluster()
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        cluster.add_host(name, labels={"fabric": name[0]})
    cluster.add_host("unlabelled")
    assert cluster.where(cluster.submit(gpus=8, nodes=2, same="fabric")) == ["b1", "b2"]
    assert cluster.where(cluster.submit(gpus=8, nodes=2, same="fabric")) == ["a1", "a2"]
    assert cluster.where(cluster.submit(gpus=8, nodes=2, same="fabric")) == []


def test_an_array_runs_each_task_once_in_order_and_tells_them_how_many_there_are():
    cluster = Cluster(1, gpus=2)
    job, ranks = cluster.submit(gpus=1, array=5), []
    while attempts := cluster.attempts(job):
        ranks.append(attempts[0].key.rank)
        assert assignment(cluster.state, attempts[0], Stamp()).env == {"NODEAGENT_TASKS": "5"}
        cluster.end(job, ranks[-1])
    assert ranks == [0, 1, 2, 3, 4]
    assert cluster.view(job).state == "succeeded"


def test_an_offer_holds_its_room_until_it_is_withdrawn():
    cluster = Cluster(1)
    cluster.claims = False
    first, second = cluster.submit(gpus=8), cluster.submit(gpus=8)
    (offer,) = cluster.offers
    cluster.cancel(first)
    assert cluster.offers == [offer]
    cluster.claims = True
    cluster.withdraw(offer)
    cluster.settle()
    assert cluster.where(second) == ["gpu-01"]


def test_a_withdrawn_offer_is_made_elsewhere_without_a_second_back_off():
    cluster = Cluster(2)
    job = cluster.submit(gpus=1, retries=1)
    cluster.claims = False
    cluster.end(job, code=1)
    cluster.wait(1)
    cluster.withdraw(cluster.offers[0])
    cluster.claims = True
    cluster.set_presence("gpu-01", answers=False)
    assert cluster.where(job) == ["gpu-02"]


def test_open_offers_are_bounded():
    cluster = Cluster(2)
    cluster.claims = False
    job = cluster.submit(array=300)
    assert len(cluster.offers) == MAX_OPEN_OFFERS
    cluster.claims = True
    cluster.settle()
    assert len(cluster.where(job)) == 300
