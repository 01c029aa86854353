import pytest

from nodeagent.cluster.assignments import assignment
from nodeagent.errors import Reason
from nodeagent.model.launch import Stamp
from nodeagent.model.spec import OnLost
from nodeagent.state.host_commands import Drain, Forget
from nodeagent.state.job_commands import GiveUp
from tests.schedule.harness import Cluster


def environments(cluster, job):
    return [assignment(cluster.state, attempt, Stamp()).env for attempt in cluster.attempts(job)]


def lose_host_of(cluster, job, rank):
    (attempt,) = cluster.attempts(job, rank)
    cluster.silence(attempt.node)
    cluster.do(GiveUp(attempt.key, Reason("host_lost", f"{attempt.host} was silent for 120 s")))
    cluster.obey_stops()
    return attempt


def test_a_gang_starts_whole_on_different_hosts_or_not_at_all():
    cluster = Cluster(2)
    job = cluster.submit(gpus=1, nodes=3)
    assert cluster.live() == []
    cluster.add_host("gpu-03")
    assert cluster.where(job) == ["gpu-01", "gpu-02", "gpu-03"]


def test_a_gang_takes_no_allocation_if_one_host_drains_while_it_is_on_offer():
    cluster = Cluster(3)
    cluster.claims = False
    job = cluster.submit(gpus=8, nodes=2)
    cluster.do(Drain("gpu-02"))
    cluster.claim(cluster.offers[0])
    assert cluster.live() == []
    cluster.claims = True
    cluster.settle()
    assert cluster.where(job) == ["gpu-01", "gpu-03"]


def test_a_gang_gets_what_torchrun_reads():
    cluster = Cluster(2)
    first, second = environments(cluster, cluster.submit(gpus=4, nodes=2))
    port = first["MASTER_PORT"]
    assert 1024 < int(port) < 32768
    assert first == {
        "NODEAGENT_TASKS": "2",
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "4",
        "PET_NODE_RANK": "0",
        "NODE_RANK": "0",
        "PET_MASTER_ADDR": "10.0.0.1",
        "PET_MASTER_PORT": port,
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": port,
    }
    assert second == {**first, "PET_NODE_RANK": "1", "NODE_RANK": "1"}


@pytest.mark.parametrize(("env", "processes"), [({}, "1"), ({"PET_NPROC_PER_NODE": "3"}, "3")])
def test_a_cpu_gang_runs_one_process_a_host_unless_its_owner_says_otherwise(env, processes):
    cluster = Cluster(1)
    (environment,) = environments(cluster, cluster.submit(nodes=1, env=env))
    assert environment["PET_NPROC_PER_NODE"] == processes


def test_gangs_on_one_host_get_different_ports(monkeypatch):
    monkeypatch.setattr("nodeagent.schedule.offers.RENDEZVOUS_PORTS", range(20_000, 20_008))
    cluster = Cluster(1)
    jobs = [cluster.submit(gpus=1, nodes=1) for _ in range(8)]
    assert len({environments(cluster, job)[0]["MASTER_PORT"] for job in jobs}) == 8


def test_a_gang_succeeds_when_its_last_task_does():
    cluster = Cluster(2)
    job = cluster.submit(nodes=2)
    cluster.start(job)
    cluster.end(job, 1)
    assert cluster.view(job).state == "running"
    cluster.end(job, 0)
    assert (cluster.view(job).state, cluster.view(job).exit_code) == ("succeeded", 0)


def test_one_failure_stops_the_gang_and_gives_it_its_exit_code():
    cluster = Cluster(3)
    job = cluster.submit(gpus=8, nodes=3)
    cluster.start(job)
    cluster.end(job, 1, code=7)
    assert cluster.view(job).state == "stopping"
    cluster.obey_stops()
    assert (cluster.view(job).state, cluster.view(job).exit_code) == ("failed", 7)
    assert cluster.why(job) == ("exited", "task 1: exited with code 7 on gpu-02")


def test_a_retry_starts_the_whole_gang_again_once_all_of_it_has_stopped():
    cluster = Cluster(4)
    job = cluster.submit(gpus=8, nodes=2, retries=2)
    cluster.end(job, 1, code=7)
    cluster.wait(60)
    assert [attempt.key.number for attempt in cluster.live()] == [1]
    cluster.obey_stops()
    assert [attempt.key.number for attempt in cluster.live()] == [2, 2]
    cluster.end(job, 1, code=7)
    cluster.obey_stops()
    assert cluster.why(job)[1] == "starts again in 2 s, after: exited with code 7 on gpu-03"
    cluster.wait(2)
    assert [attempt.key.number for attempt in cluster.live()] == [3, 3]
    cluster.end(job, 0, code=9)
    cluster.obey_stops()
    assert (cluster.view(job).state, cluster.view(job).exit_code) == ("failed", 9)


def test_a_gang_that_waits_for_a_lost_host_frees_its_other_gpus_and_does_not_run_twice():
    cluster = Cluster(3)
    job = cluster.submit(gpus=8, nodes=2, retries=1, on_lost=OnLost.WAIT)
    lose_host_of(cluster, job, 1)
    cluster.wait(600)
    assert (cluster.view(job).state, cluster.where(job)) == ("unknown", ["gpu-02"])
    cluster.do(Forget("gpu-02"))
    cluster.wait(1)
    assert cluster.where(job) == ["gpu-01", "gpu-03"]


def test_a_gang_that_replaces_a_lost_host_starts_again_without_it():
    cluster = Cluster(3)
    job = cluster.submit(gpus=8, nodes=2, on_lost=OnLost.REPLACE)
    lose_host_of(cluster, job, 0)
    assert cluster.where(job) == ["gpu-03", "gpu-02"]
    assert environments(cluster, job)[1]["MASTER_ADDR"] == "10.0.0.3"
    cluster.silence("gpu-01", False)
    cluster.obey_stops()
    assert [attempt.host for attempt in cluster.live()] == ["gpu-02", "gpu-03"]
