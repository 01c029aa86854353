import pytest

from nodeagent.errors import Reason
from nodeagent.model.launch import HealthCheck
from nodeagent.model.spec import Placement
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.host_commands import Drain
from tests.schedule.harness import GIB, Cluster, cards


def test_hosts_are_counted_by_cause_and_the_odd_one_is_named():
    cluster = Cluster(64)
    cluster.change_host("gpu-07", gpus=(), gpu_fault=Reason("driver_mismatch", ""))
    cluster.do(Drain("gpu-01"))
    cluster.do(Drain("gpu-02"))
    cluster.submit(gpus=5, array=61)
    assert cluster.why(cluster.submit(gpus=4)) == (
        "no_room",
        "needs 4 GPUs on one host: 61 hosts have too few free, 2 are draining, "
        "gpu-07 has a driver mismatch",
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpus": 9}, "needs 9 GPUs on one host: 3 hosts have too few GPUs"),
        (
            {"gpus": 1, "gpu_model": "B200", "gpu_memory": 180 * GIB},
            "needs 1 B200 GPU of 180 GiB on one host: 3 hosts have too few GPUs of that kind",
        ),
        ({"cpus": 65}, "needs 65 CPUs on one host: 3 hosts have too few CPUs"),
        (
            {"cpus": 1, "memory": 10240 * GIB},
            "needs 1 CPU and 10240 GiB of memory on one host: 3 hosts have too little memory",
        ),
        ({"image": "busybox"}, "needs Docker on one host: 3 hosts have no Docker"),
        ({"node": "gpu-99"}, "needs room on gpu-99: there is no host named gpu-99"),
        ({"gpus": 9, "node": "gpu-02"}, "needs 9 GPUs on gpu-02: gpu-02 has too few GPUs"),
        ({"labels": {"a": "b"}}, "needs room on one host with a=b: 3 hosts lack the labels"),
        ({"gpus": 8, "nodes": 4}, "needs 8 GPUs on each of 4 hosts: only 3 hosts would do"),
    ],
)
def test_a_job_that_no_host_could_run_is_told_so(keys, message):
    cluster = Cluster(3, docker_fault=Reason("no_docker", ""))
    assert cluster.why(cluster.submit(**keys)) == ("no_host_can_run", message)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cpus": 8}, "needs 8 CPUs on one host: 3 hosts have too few free CPUs"),
        (
            {"memory": 100 * GIB},
            "needs 100 GiB of memory on one host: 3 hosts have too little free memory",
        ),
        (
            {"gpus": 4, "cpus": 2},
            "needs 4 GPUs and 2 CPUs on one host: 3 hosts have too few free GPUs",
        ),
        (
            {"service": True, "health": HealthCheck(port=8000)},
            "needs port 8000 on one host: 3 hosts have that port taken",
        ),
    ],
)
def test_a_job_that_waits_for_room_is_told_what_is_taken(keys, message):
    cluster = Cluster(3)
    health = HealthCheck(port=8000)
    cluster.submit(gpus=6, cpus=60, memory=500 * GIB, service=True, replicas=3, health=health)
    assert cluster.why(cluster.submit(**keys)) == ("no_room", message)


def test_a_gang_is_told_how_many_hosts_would_do():
    cluster = Cluster()
    for name in ("a1", "a2", "a3", "b1", "b2"):
        cluster.add_host(name, labels={"fabric": name[0]})
    cluster.silence("a3")
    assert cluster.why(cluster.submit(gpus=8, nodes=3, same="fabric"))[1] == (
        "needs 8 GPUs on each of 3 hosts with the same fabric: "
        "only 2 hosts with the same fabric would do, a3 is not answering"
    )


def test_a_bare_number_never_comes_before_the_word_hosts():
    cluster = Cluster(4, docker_fault=Reason("docker_down", ""))
    cluster.silence("gpu-03")
    cluster.silence("gpu-04")
    assert cluster.why(cluster.submit(image="busybox"))[1] == (
        "needs Docker on one host: gpu-01 and gpu-02 have their Docker engine down, "
        "gpu-03 and gpu-04 are not answering"
    )


def test_unknown_gpu_memory_is_not_called_a_lack_of_gpus():
    cluster = Cluster()
    cluster.add_host("spark", cards("spark", 1, "NVIDIA GB10", None))
    assert cluster.why(cluster.submit(gpus=1, gpu_memory=40 * GIB))[1] == (
        "needs 1 GPU of 40 GiB on one host: spark does not report its GPU memory"
    )


def test_gpus_busy_outside_are_told_apart_from_ours():
    cluster = Cluster(1, gpus=1)
    cluster.set_presence("gpu-01", foreign={"GPU-gpu-01-0": "python (pid 7)"})
    message = "needs 1 GPU on one host: gpu-01 has GPUs busy outside nodeagent"
    assert cluster.why(cluster.submit(gpus=1))[1] == message


def test_a_reserved_host_names_the_job_that_it_waits_for():
    cluster = Cluster(2)
    cluster.submit(gpus=1)
    cluster.do(Drain("gpu-02"))
    large = cluster.submit(gpus=8)
    assert cluster.why(cluster.submit(gpus=1))[1] == (
        f"needs 1 GPU on one host: gpu-01 is reserved for job {large}, gpu-02 is draining"
    )


def test_a_head_job_hears_only_of_the_head():
    cluster = Cluster(1)
    cluster.add_host("cpu", gpus=0)
    cluster.submit(gpus=8)
    cluster.set_presence("gpu-01", head_epoch=1)
    job = cluster.submit(gpus=1, placement=Placement.HEAD)
    assert cluster.why(job)[1] == "needs 1 GPU on the head: gpu-01 has too few free"


def test_an_empty_cluster_says_so():
    cluster = Cluster()
    assert cluster.why(cluster.submit())[1] == "needs room on one host: the cluster has no hosts"


def test_a_job_larger_than_its_owners_cap_is_told_that_it_can_never_run():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 4))
    cluster.submit(gpus=3)
    assert cluster.why(cluster.submit(gpus=2)) == (
        "gpu_cap",
        "needs 2 GPUs on one host: alice holds 3 GPUs and may hold at most 4",
    )
    assert cluster.why(cluster.submit(gpus=4, nodes=2)) == (
        "larger_than_gpu_cap",
        "needs 4 GPUs on each of 2 hosts: it can never run while alice may hold at most 4 GPUs",
    )
