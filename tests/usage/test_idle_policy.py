"""When GPUs that are held but idle are reported, and when they are taken back."""

import random
from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.exec.idle_gpus import IdleWatch
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, GpuUse, Phase
from nodeagent.notify.digests import next_digest, topics_of
from nodeagent.usage.feature import idle_warnings
from tests.usage.scene import BUSY, IDLE, UsageCluster


def is_stopped(cluster, job):
    return any(attempt.stop for attempt in cluster.attempts(job))


def test_nothing_happens_until_a_rule_is_set():
    cluster = UsageCluster()
    job = cluster.run()
    cluster.tick(300)
    assert cluster.why(job) is None and not idle_warnings(cluster.state)


def test_a_report_names_the_idle_gpus_once_and_ends_with_their_use():
    cluster = UsageCluster(1, report_idle_after=60)
    job = cluster.run(gpus=3, name="train")
    cluster.use(cluster.gpus_of(job)[:1], BUSY)
    cluster.tick(60)
    assert cluster.why(job) is None
    cluster.tick(100)
    cluster.elect()
    cluster.tick(100)
    words = "it has left GPUs 1 and 2 of gpu-01 idle for over 1m"
    assert cluster.why(job) == ("gpus_idle", words) and cluster.view(job).since == 1001
    told = [f"Job {job} (train) of alice: {words}."]
    assert (
        cluster.events("gpus_idle") == told == [it.message for it in idle_warnings(cluster.state)]
    )
    digest = next_digest(topics_of(cluster.state.event_log.after(0)), {}, cluster.now)
    assert [event.message for news in digest.news for event in news.events] == told
    cluster.use(cluster.gpus_of(job), BUSY)
    cluster.tick(1)
    assert cluster.why(job) is None and not idle_warnings(cluster.state)


@pytest.mark.parametrize("keys", [{}, {"nodes": 2}, {"preemptible": True}])
def test_idle_gpus_are_taken_back_after_a_warning_and_the_job_is_not_queued_again(keys):
    cluster = UsageCluster(reclaim_idle_after=60)
    job = cluster.run(retries=3, **keys)
    cluster.tick(31)
    assert "it is stopped once that has lasted 1m" in cluster.why(job)[1]
    cluster.elect()
    cluster.tick(29)
    assert not is_stopped(cluster, job)
    cluster.tick(1)
    assert all(attempt.stop for attempt in cluster.attempts(job))
    cluster.obey_stops()
    code, message = cluster.why(job)
    assert (cluster.view(job).state, code) == ("failed", "gpus_idle")
    assert message.endswith("stood idle for 1m, and an admin has set reclaim_idle_after to 1m")
    assert len(cluster.events("gpus_idle")) == len(cluster.events("gpus_reclaimed")) == 1
    assert cluster.usage()["alice"][2] == 0


def test_a_sweep_loses_only_its_idle_task():
    cluster = UsageCluster(reclaim_idle_after=60)
    job = cluster.run(array=3)
    cluster.use(cluster.gpus_of(job, 0) + cluster.gpus_of(job, 2), BUSY)
    cluster.tick(40)
    assert cluster.why(job)[1].startswith("task 1: it has left GPU")
    cluster.tick(30)
    cluster.obey_stops()
    assert [task.state for task in cluster.view(job).tasks] == ["running", "failed", "running"]


def test_a_new_or_shorter_rule_gives_a_warning_first_and_one_that_is_lifted_clears_it():
    cluster = UsageCluster(report_idle_after=10)
    job = cluster.run()
    cluster.tick(200)
    for rule in (300, 60):
        cluster.set(reclaim_idle_after=rule)
        cluster.tick(20)
        assert not is_stopped(cluster, job)
    assert len(cluster.events("gpus_idle")) == 3
    cluster.set(reclaim_idle_after=None, report_idle_after=None)
    cluster.tick(100)
    assert cluster.why(job) is None and not is_stopped(cluster, job)


@pytest.mark.parametrize("report", [30, None])
@pytest.mark.parametrize("keys", [{"gpus": 4}, {"nodes": 2}, {"service": True, "name": "llm"}])
def test_work_that_uses_one_of_its_gpus_and_a_service_are_only_reported(keys, report):
    cluster = UsageCluster(report_idle_after=report, reclaim_idle_after=30)
    job = cluster.run(**keys)
    cluster.use(cluster.gpus_of(job)[1:2], BUSY)
    cluster.tick(100)
    assert cluster.why(job)[1].endswith("idle for over 30s") and not is_stopped(cluster, job)


@pytest.mark.parametrize(
    "trace",
    [
        {"percent": 1},
        {"percent": None},
        {"memory_mib": 502},
        {"watts": 90},
        {"computing": ("python (pid 7)",)},
    ],
    ids=str,
)
def test_any_trace_of_use_in_one_reading_starts_the_count_afresh(trace):
    cluster = UsageCluster(1, reclaim_idle_after=60)
    job = cluster.run(gpus=2)
    for _ in range(2):
        cluster.tick(55)
        cluster.use(cluster.gpus_of(job)[1:], replace(IDLE, **trace))
        cluster.tick(1)
        cluster.use(cluster.gpus_of(job), IDLE)
    cluster.tick(55)
    assert not is_stopped(cluster, job)
    cluster.tick(10)
    assert is_stopped(cluster, job)


def test_a_gpu_whose_memory_alone_changes_is_reported_and_not_taken_back():
    cluster = UsageCluster(1, report_idle_after=60, reclaim_idle_after=60)
    job = cluster.run()
    for turn in range(8):
        cluster.use(cluster.gpus_of(job), replace(IDLE, memory_mib=500 + turn % 2 * 2))
        cluster.tick(25)
    assert cluster.why(job)[1].endswith("idle for over 1m") and not is_stopped(cluster, job)
    assert len(cluster.events("gpus_idle")) == 1


def test_a_gpu_that_draws_working_power_is_not_idle():
    cluster = UsageCluster(1, reclaim_idle_after=10)
    job = cluster.run()
    cluster.use(cluster.gpus_of(job), replace(IDLE, watts=500))
    cluster.tick(30)
    assert cluster.why(job) is None


@pytest.mark.parametrize("doubt", ["blind", "silent", "excused", "fault", "starting"])
def test_nothing_is_taken_from_a_gang_while_there_is_doubt_of_one_task(doubt):
    cluster = UsageCluster(reclaim_idle_after=60)
    job = cluster.submit(gpus=1, nodes=2)
    cluster.start(job, 0 if doubt == "starting" else None)
    cluster.tick(50)
    last = cluster.attempts(job)[1]
    if doubt == "blind":
        cluster.blind.add(last.node)
    elif doubt == "silent":
        cluster.silence(last.node)
    elif doubt == "excused":
        cluster.excused.add(last.key)
    elif doubt == "fault":
        cluster.change_host(last.node, network_fault=Reason("ib_port_down", "down"))
    cluster.tick(100)
    assert not is_stopped(cluster, job)
    if doubt in ("blind", "excused", "starting"):
        cluster.blind.clear(), cluster.excused.clear(), cluster.start(job)
        cluster.tick(58)
        assert not is_stopped(cluster, job)
        cluster.tick(5)
        assert is_stopped(cluster, job)


def test_a_host_probes_early_for_a_new_task_and_often_only_if_idle_gpus_are_taken_back():
    def probes(use, closely):
        watch, asked = IdleWatch(random.Random(1)), []
        report = AttemptReport(AttemptKey("j", 0, 1), Phase.RUNNING, ("g",), started_at=100.0)
        for now in (100 + step / 2 for step in range(60)):
            watch.look([report], (), [use], asked[-1] if asked else None, now, now)
            asked += [now] if watch.wants_probe(closely, now) else []
        return asked

    assert probes(GpuUse("g", 0), False) == [100.5, 104, 108]
    assert probes(GpuUse("g", 50), True) == [100.5]
    assert len(probes(GpuUse("g", 0), True)) > 15
