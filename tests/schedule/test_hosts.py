"""Hosts that are drained, lost, forgotten or wiped, and what the ledger keeps."""

from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Ending, Phase
from nodeagent.model.spec import OnLost, Placement
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.host_commands import Drain, Forget, Leave, Resume
from nodeagent.state.job_commands import GiveUp, Observe
from nodeagent.state.lifecycle import KEPT_ATTEMPTS, MAX_LOSSES
from tests.schedule.harness import Cluster

LOST = Reason("host_lost", "gpu-01 was silent for 120 s")


def test_a_drain_moves_services_lets_jobs_finish_and_takes_no_more_until_resumed():
    cluster = Cluster(2)
    job, service = cluster.submit(gpus=1), cluster.submit(gpus=1, service=True)
    cluster.do(Drain("gpu-01"))
    cluster.obey_stops()
    pinned = cluster.submit(node="gpu-01")
    assert [cluster.where(each) for each in (job, service, pinned)] == [["gpu-01"], ["gpu-02"], []]
    cluster.do(Resume("gpu-01"))
    assert cluster.where(pinned) == ["gpu-01"]


def test_an_evicting_drain_moves_a_gang_without_using_a_retry():
    cluster = Cluster(3)
    job = cluster.submit(gpus=8, nodes=2)
    cluster.do(Drain("gpu-02", evict=True))
    cluster.obey_stops()
    assert cluster.where(job) == ["gpu-01", "gpu-03"]


def test_a_job_waits_for_its_silent_host_and_takes_the_result_that_it_brings_back():
    cluster = Cluster(2)
    job = cluster.submit(gpus=8)
    cluster.silence("gpu-01")
    cluster.do(GiveUp(cluster.attempts(job)[0].key, LOST))
    assert (cluster.view(job).state, cluster.where(job)) == ("unknown", ["gpu-01"])
    cluster.silence("gpu-01", False)
    cluster.end(job)
    assert cluster.view(job).state == "succeeded"


def test_a_replaced_attempt_keeps_its_gpus_until_its_host_has_stopped_it():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 8))
    job = cluster.submit(gpus=8, on_lost=OnLost.REPLACE)
    cluster.silence("gpu-01")
    cluster.do(GiveUp(cluster.attempts(job)[0].key, LOST))
    assert cluster.where(job) == ["gpu-02"]
    cluster.silence("gpu-01", False)
    other = cluster.submit("bob", gpus=8)
    assert cluster.where(other) == []
    cluster.obey_stops()
    assert (cluster.where(job), cluster.where(other)) == (["gpu-02"], ["gpu-01"])


def test_a_job_that_loses_host_after_host_fails_in_the_end():
    cluster = Cluster(1)
    job = cluster.submit(on_lost=OnLost.REPLACE)
    for _ in range(MAX_LOSSES + 1):
        cluster.end(job, code=None, ending=Ending.LOST, reason=LOST)
        cluster.wait(60)
    assert cluster.view(job).state == "failed"
    assert len(cluster.state.jobs[job].tasks[0].attempts) == KEPT_ATTEMPTS


def test_forgetting_a_host_fails_its_jobs_or_retries_them():
    cluster = Cluster(2)
    once, again = cluster.submit(gpus=1), cluster.submit(gpus=1, retries=1)
    cluster.silence("gpu-01")
    cluster.do(Forget("gpu-01"))
    cluster.wait(1)
    assert (cluster.view(once).state, cluster.where(again)) == ("failed", ["gpu-02"])
    assert cluster.why(once) == ("host_lost", "gpu-01 was forgotten while the task was on it")


def test_an_every_node_job_does_not_wait_for_a_forgotten_host():
    cluster = Cluster(2)
    cluster.silence("gpu-02")
    job = cluster.submit(placement=Placement.EVERY_NODE)
    cluster.end(job)
    cluster.do(Forget("gpu-02"))
    assert cluster.why(job) == ("host_lost", "task 1: gpu-02 is no longer in the cluster")
    assert cluster.view(job).state == "failed"


def test_only_an_idle_host_may_leave_and_never_the_last():
    cluster = Cluster(2)
    job = cluster.submit()
    assert cluster.do(Leave("gpu-01")).refusal.code == "still_busy"
    cluster.end(job)
    assert cluster.do(Leave("gpu-01")).refusal is None
    assert cluster.do(Leave("gpu-02")).refusal.code == "last_node"
    assert cluster.where(cluster.submit(array=2)) == ["gpu-02", "gpu-02"]


def test_a_wiped_host_takes_over_its_name_and_the_tasks_that_it_finds():
    cluster = Cluster(1)
    found, gone, waiting = (cluster.submit(gpus=4) for _ in range(3))
    kept = cluster.attempts(found)[0]
    cluster.silence("gpu-01")
    cluster.add_host("gpu-01", id="new", replaces="gpu-01", found=(kept.key,))
    assert list(cluster.state.hosts) == ["new"]
    assert [attempt.key.job for attempt in cluster.live()] == [found, waiting]
    assert set(kept.report.gpus).isdisjoint(cluster.view(waiting).tasks[0].gpus)
    assert cluster.why(gone) == ("host_lost", "gpu-01 was wiped, and no longer has the task")


def test_an_attempt_that_the_ledger_lacks_is_adopted_and_holds_its_gpus():
    cluster = Cluster(1, gpus=1)
    stray = AttemptReport(AttemptKey("stray", 2, 3), Phase.RUNNING, ("GPU-gpu-01-0",))
    cluster.do(Observe("gpu-01", (stray,)))
    job = cluster.submit(gpus=1)
    assert [(t.rank, t.attempt, t.state) for t in cluster.view("stray").tasks] == [
        (2, 3, "running")
    ]
    assert cluster.where(job) == []
    cluster.end("stray")
    assert (cluster.view("stray").state, cluster.where(job)) == ("succeeded", ["gpu-01"])


def test_history_drops_the_jobs_that_ended_first_and_never_an_unfinished_one(monkeypatch):
    monkeypatch.setattr("nodeagent.state.cluster_state.HISTORY_ATTEMPTS", 3)
    cluster = Cluster(1)
    jobs = [cluster.submit() for _ in range(6)]
    for job in reversed(jobs[1:]):
        cluster.end(job)
    assert list(cluster.state.jobs) == jobs[:4]


def test_history_is_bounded_in_bytes_too(monkeypatch):
    monkeypatch.setattr("nodeagent.state.cluster_state.HISTORY_BYTES", 10_000)
    cluster = Cluster(1)
    jobs = [cluster.submit() for _ in range(4)]
    for job in jobs:
        cluster.end(job, tail=b"x" * 4096)
    assert list(cluster.state.jobs) == jobs[2:]


def test_a_restored_state_equals_the_original_and_goes_on_alike(monkeypatch):
    monkeypatch.setattr("nodeagent.state.cluster_state.HISTORY_ATTEMPTS", 2)
    original, restored = Cluster(2), Cluster(2)
    original.do(SetGpuCap("bob", 4))
    first, second, third = (original.submit(gpus=4) for _ in range(3))
    original.submit("bob", gpus=2, array=3)
    original.apply_service(gpus=1)
    original.end(second)
    original.end(first)
    restored.state = ClusterState(original.state.freeze())
    restored.elect()
    assert restored.state.freeze() == original.state.freeze()
    assert (restored.live(), +restored.state.gpus_held) == (
        original.live(),
        +original.state.gpus_held,
    )
    for cluster in (original, restored):
        cluster.end(third)
    assert second not in restored.state.jobs
    assert restored.state.freeze() == original.state.freeze()
