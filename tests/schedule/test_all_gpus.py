from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.reports import Ending, Gpu
from nodeagent.model.spec import Placement
from nodeagent.state.cluster_commands import SetGpuCap
from tests.schedule.harness import Cluster, cards

ALL = {"placement": Placement.EVERY_NODE, "all_gpus": True}
PENDING = Reason("gpu_probe_pending", "nvidia-smi has not answered yet")
MIG = tuple(Gpu(f"MIG-{index}", "NVIDIA A100 MIG 1g.10gb") for index in range(3))


def held(cluster, job):
    return {attempt.host: len(attempt.report.gpus) for attempt in cluster.attempts(job)}


def one_broken(host):
    first, *rest = cards(host, 8)
    return (replace(first, fault=Reason("gpu_lost", "it fell off the bus")), *rest)


def test_each_task_holds_what_its_host_has():
    cluster = Cluster(1)
    cluster.add_host("cpu", gpus=0)
    cluster.add_host("mig", gpus=MIG)
    job = cluster.apply_service(**ALL).job
    cluster.add_host("sick", gpus=one_broken("sick"))
    assert held(cluster, job) == {"gpu-01": 8, "cpu": 0, "mig": 3, "sick": 7}
    assert cluster.where(cluster.submit(gpus=1)) == []


def test_a_job_that_asks_for_several_mig_instances_gets_them():
    cluster = Cluster(1, gpus=MIG)
    assert held(cluster, cluster.submit(gpus=2, gpu_model="MIG")) == {"gpu-01": 2}


def test_it_waits_for_other_tasks_and_outside_processes():
    cluster = Cluster(1)
    other = cluster.submit("bob", gpus=1)
    job = cluster.apply_service(**ALL).job
    assert cluster.why(job) == ("no_room", "needs all 8 GPUs on gpu-01: gpu-01 has too few free")
    cluster.set_presence("gpu-01", foreign={"GPU-gpu-01-5": "python (pid 7)"})
    cluster.end(other)
    assert cluster.why(job)[1].endswith("gpu-01 has GPUs busy outside nodeagent")
    cluster.set_presence("gpu-01", foreign={})
    assert held(cluster, job) == {"gpu-01": 8}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (PENDING, "has yet to find its GPUs"),
        (Reason("driver_mismatch", ""), "has a driver mismatch"),
    ],
)
def test_it_does_not_start_without_gpus_after_a_reboot(fault, words):
    cluster = Cluster(1)
    job = cluster.apply_service(**ALL).job
    cluster.change_host("gpu-01", gpus=(), gpu_fault=fault)
    cluster.end(job, 0, None, Ending.LOST)
    cluster.wait(60)
    assert cluster.why(job) == ("no_room", f"needs every GPU on gpu-01: gpu-01 {words}")
    cluster.change_host("gpu-01", gpus=cards("gpu-01", 8), gpu_fault=None)
    assert held(cluster, job) == {"gpu-01": 8}


def test_a_change_of_health_counts_from_the_next_attempt():
    cluster = Cluster(1)
    job = cluster.apply_service(**ALL).job
    for gpus, healthy in [(one_broken("gpu-01"), 7), (cards("gpu-01", 8), 8)]:
        before = cluster.attempts(job)
        cluster.change_host("gpu-01", gpus=gpus)
        assert cluster.attempts(job) == before
        cluster.end(job, code=1)
        cluster.wait(60)
        assert held(cluster, job) == {"gpu-01": healthy}


def test_an_offer_of_fewer_than_are_now_healthy_is_not_taken():
    cluster = Cluster(1, gpus=one_broken("gpu-01"))
    cluster.claims = False
    job = cluster.apply_service(**ALL).job
    cluster.claims = True
    cluster.change_host("gpu-01", gpus=cards("gpu-01", 8))
    assert held(cluster, job) == {"gpu-01": 8}


@pytest.mark.parametrize("gpus", [1, 4])
def test_a_stream_of_small_jobs_does_not_starve_it(gpus):
    cluster = Cluster(1, gpus=gpus)
    cluster.add_host("big")
    running = [cluster.submit("bob", gpus=1, node="gpu-01") for _ in range(gpus)]
    job = cluster.apply_service(**ALL).job
    for _ in range(20):
        running.append(cluster.submit("bob", gpus=1, node="gpu-01"))
        if cluster.attempts(running[0]):
            cluster.end(running.pop(0))
    assert held(cluster, job) == {"gpu-01": gpus, "big": 8}


def test_its_gpus_count_against_its_owners_cap():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 12))
    job = cluster.apply_service(**ALL).job
    assert (held(cluster, job), cluster.why(job)[0]) == ({"gpu-01": 8}, "gpu_cap")
    cluster.do(SetGpuCap("alice", None))
    assert held(cluster, job) == {"gpu-01": 8, "gpu-02": 8}


def test_an_update_can_go_to_all_gpus_and_back():
    cluster = Cluster(1)
    job = cluster.apply_service(placement=Placement.EVERY_NODE, gpus=1).job
    for keys, gpus in [(ALL, 8), ({"placement": Placement.EVERY_NODE, "gpus": 2}, 2)]:
        cluster.apply_service(**keys)
        cluster.obey_stops()
        assert held(cluster, job) == {"gpu-01": gpus}
