"""What is charged to whom, and how much of it is idle or lost."""

from dataclasses import replace

import pytest

from nodeagent.codec import Codec
from nodeagent.errors import Reason
from nodeagent.model.reports import Ending, GpuUse
from nodeagent.model.stalls import STALLED, Stall
from nodeagent.state.accounts import FrozenAccounts
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.job_commands import Erase, Evict, GiveUp
from nodeagent.state.stall_commands import RecordStall
from nodeagent.usage import figures
from tests.schedule.harness import ROOT
from tests.usage.scene import BUSY, UsageCluster

SILENT = Reason("host_lost", "it was silent")


@pytest.fixture
def cluster():
    return UsageCluster(3)


def break_gpu(cluster, attempt):
    fault, gpus = Reason("gpu_lost", "gone"), cluster.state.hosts[attempt.node].resources.gpus
    broken = (replace(it, fault=fault) if it.uuid == attempt.report.gpus[0] else it for it in gpus)
    cluster.change_host(attempt.node, gpus=tuple(broken))


def test_all_kinds_of_work_count_up_to_now_and_stay_when_the_job_is_gone(cluster):
    job = cluster.run(gpus=2, retries=1)
    cluster.run("bob", gpus=4, preemptible=True)
    cluster.run("carol", service=True, name="llm")
    cluster.run("dave", gpus=0)
    cluster.now += 2.5
    cluster.end(job, code=1)
    cluster.now += 1
    cluster.end(job)
    cluster.do(Erase(job, ROOT))
    cluster.now += 96.5
    assert cluster.usage() == {
        "bob": (400, None, 0),
        "carol": (100, None, 0),
        "alice": (7, None, 0),
    }
    assert cluster.usage(60) == {"bob": (240, None, 0), "carol": (60, None, 0)}
    assert cluster.usage(-5) == {}


def test_the_count_begins_with_level_2_and_leaves_the_state_of_level_1_alone():
    cluster = UsageCluster(upgraded=False)
    job = cluster.run(gpus=3)
    cluster.tick(70)
    assert cluster.state.freeze().accounts == FrozenAccounts() and not cluster.records
    cluster.upgrade()
    cluster.now += 10
    cluster.end(job, ending=Ending.LOST)
    assert cluster.usage() == {"alice": (30, None, 30)}


def test_a_snapshot_carries_on_as_the_state_that_it_was_made_from(cluster):
    job, codec = cluster.run(gpus=2), Codec(FrozenState, large=True)
    cluster.tick(65)
    frozen = codec.decode(codec.encode(cluster.state.freeze()))
    cluster.state = ClusterState(frozen)
    assert cluster.state.freeze().accounts == frozen.accounts
    cluster.elect()
    cluster.tick(5)
    cluster.end(job, ended_at=cluster.now)
    cluster.tick(3)
    assert cluster.usage() == {"alice": (140, 140, 0)}


def test_an_end_that_is_heard_of_late_is_charged_to_its_own_time_and_no_counter_falls(cluster):
    job = cluster.run(gpus=2)
    began = cluster.now
    cluster.tick(120)
    (before,) = figures.metrics(cluster.state)
    cluster.end(job, ended_at=began + 10)
    assert cluster.usage() == {"alice": (20, 20, 0)}
    (after,) = figures.metrics(cluster.state)
    assert (before.gpus, after.gpus) == (2, 0)
    assert before.ever == after.ever == figures.OwnerUsage("alice", 240, 240)


def test_a_clock_that_is_set_back_and_then_right_charges_nothing_twice(cluster):
    cluster.now += 10_000
    job = cluster.run()
    cluster.tick(61)
    cluster.now -= 3600
    cluster.elect()
    cluster.do(cluster.submission("bob", gpus=1))
    cluster.now += 30
    cluster.do(cluster.submission("bob", gpus=1))
    assert (cluster.usage()["alice"][0], cluster.usage(45)["alice"][0]) == (91, 45)
    cluster.now += 3600
    cluster.end(job)
    assert cluster.usage()["alice"][0] == 91


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("cause", ["silence", "reboot", "gpu", "late gpu", "stall"])
def test_a_fault_loses_the_whole_attempt_once(cluster, cause, nodes):
    job = cluster.run(gpus=2, nodes=nodes, retries=1)
    cluster.now += 100
    victim = cluster.attempts(job)[-1]
    if cause == "silence":
        cluster.silence(victim.node)
        cluster.do(GiveUp(victim.key, SILENT))
    elif cause == "reboot":
        cluster.end_attempt(victim, None, Ending.LOST)
    elif cause == "stall":
        cluster.do(RecordStall(victim.key, Stall(Reason(STALLED, "still"), 0.0), restart=True))
    elif cause == "gpu":
        break_gpu(cluster, victim)
    else:
        cluster.end_attempt(victim, 1, ended_at=cluster.now)
    cluster.obey_stops()
    if cause == "late gpu":
        assert cluster.usage()["alice"][2] == 0
        break_gpu(cluster, victim)
    if cause == "silence":
        cluster.silence(victim.node, False)
        cluster.obey_stops()
    cluster.now += 50
    cluster.end(job)
    assert cluster.usage() == {"alice": (300 * nodes, None, 200 * nodes)}
    assert cluster.usage(60) == {"alice": (120 * nodes, None, 20 * nodes)}


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("cause", ["error", "timeout", "cancelled", "preempted", "drained"])
def test_nothing_else_is_lost(cluster, cause, nodes):
    job = cluster.run(nodes=nodes, retries=1)
    cluster.now += 100
    victim = cluster.attempts(job)[-1]
    if cause == "cancelled":
        cluster.cancel(job)
    elif cause in ("preempted", "drained"):
        cluster.do(Evict(victim.key, Reason(cause, cause)))
    else:
        cluster.end_attempt(victim, 1, Ending.KILLED if cause == "timeout" else Ending.EXITED)
    cluster.obey_stops()
    assert cluster.usage() == {"alice": (100 * nodes, None, 0)}


def test_a_service_loses_only_the_time_of_its_hosts_silence(cluster):
    (attempt,) = cluster.attempts(cluster.run(service=True, name="llm"))
    cluster.now += 1000
    cluster.silence(attempt.node)
    cluster.now += 10
    cluster.do(GiveUp(attempt.key, SILENT))
    assert cluster.usage() == {"alice": (1010, None, 10)}


def test_idle_time_is_of_each_gpu_and_unknown_where_the_driver_does_not_tell(cluster):
    job, mig, busy = cluster.run(gpus=4), cluster.run("bob"), cluster.run("carol")
    cluster.use(cluster.gpus_of(mig), GpuUse("", None, 500))
    cluster.use(cluster.gpus_of(busy), BUSY)
    cluster.tick(9)
    cluster.use(cluster.gpus_of(job)[:3], BUSY)
    cluster.tick(91)
    assert cluster.usage() == {"alice": (400, 130, 0), "bob": (100, None, 0), "carol": (100, 0, 0)}
    assert cluster.usage(60)["alice"] == (240, 60, 0)


def test_time_without_readings_is_not_idle(cluster):
    job = cluster.run()
    cluster.tick(10)
    cluster.blind.update(cluster.where(job))
    cluster.tick(200)
    cluster.blind.clear()
    cluster.tick(10)
    held, idle, _ = cluster.usage()["alice"]
    assert held == 220 and 20 <= idle <= 100
    assert cluster.usage(120)["alice"][1] <= 50


def test_a_new_leader_counts_what_the_last_had_not_written_and_nothing_twice(cluster):
    cluster.run()
    for _ in range(5):
        cluster.tick(37)
        cluster.elect()
    cluster.tick(1)
    assert cluster.usage() == {"alice": (186, 186, 0)}


def test_an_idle_cluster_writes_nothing_and_a_busy_one_once_a_minute(cluster):
    cluster.tick(200)
    assert not cluster.records
    job = cluster.run(array=20)
    cluster.tick(170)
    assert len(cluster.records) == 3
    cluster.end(job, ended_at=cluster.now)
    cluster.tick(1)
    cluster.elect()
    assert cluster.usage() == {"alice": (3400, 3400, 0)}
    cluster.tick(200)
    assert len(cluster.records) == 4


def test_the_series_has_the_mean_of_each_step(cluster):
    cluster.now = 900_000 + 450
    job = cluster.run(gpus=4)
    cluster.now += 1350
    cluster.end(job)
    cluster.run("bob", gpus=3)
    cluster.now += 100
    day = figures.series(cluster.state, cluster.now - 86_400, cluster.now)
    assert (day.step, day.gpus, day.start + 96 * 900) == (900, 24, 901_800)
    assert day.owners == {"alice": (0,) * 94 + (2, 4, 0), "bob": (0,) * 96 + (3,)}
    week = figures.series(cluster.state, cluster.now - 7 * 86_400, cluster.now)
    assert (week.step, len(week.owners["bob"])) == (3600, 169)
    for since in (-1e12, cluster.now, 1e12):
        assert len(figures.series(cluster.state, since, cluster.now).owners["bob"]) <= 201


def test_metrics_have_the_gpus_and_the_waiting_jobs_of_each_owner(cluster):
    cluster.run(gpus=8, array=5)
    cluster.submit("bob", gpus=1), cluster.submit("bob", gpus=1)
    found = [(it.ever.owner, it.gpus, it.waiting_jobs) for it in figures.metrics(cluster.state)]
    assert found == [("alice", 24, 0), ("bob", 0, 2)]
