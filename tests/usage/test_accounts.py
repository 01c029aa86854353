"""What is charged to whom, and how much of it is idle or lost."""

from dataclasses import replace

import pytest

from nodeagent.cluster.recovery import LedgerCopy, rebuild
from nodeagent.codec import Codec
from nodeagent.errors import Reason
from nodeagent.ledger.records import Entry, Roster, Snapshot
from nodeagent.model.reports import AttemptReport, Ending, GpuUse, Phase
from nodeagent.model.stalls import STALLED, Stall
from nodeagent.state.accounts import FrozenAccounts
from nodeagent.state.cluster_state import ClusterState, FrozenState
from nodeagent.state.job_commands import Erase, Evict, GiveUp, Observe
from nodeagent.state.replica import SNAPSHOT, Replica, SnapshotState
from nodeagent.state.stall_commands import RecordStall
from nodeagent.usage import figures
from tests.schedule.harness import ROOT
from tests.usage.scene import BUSY, IDLE, UsageCluster

DAY = 86_400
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
    cluster.tick(61)
    cluster.outage(59)
    cluster.run("bob")
    before = cluster.state.accounts.owners["alice"].ever(cluster.state.accounts.at)
    cluster.end(job, ended_at=cluster.now - 50)
    assert cluster.usage()["alice"] == (140, 120, 0)
    after = figures.metrics(cluster.state)[0]
    assert (before.held / 1000, after.ever.held, after.gpus) == (240, 240, 0)


def test_a_hosts_clock_that_steps_back_erases_no_use(cluster):
    job = cluster.run()
    cluster.tick(200)
    cluster.end(job, ended_at=cluster.now - 150)
    assert cluster.usage()["alice"][0] == 200


def go_away(cluster, attempt, how):
    """For three days. Returns the seconds for which it is known to have run."""
    cluster.tick(100)
    if how == "silent":
        cluster.silence(attempt.node)
        cluster.now += 3 * DAY
    else:
        cluster.outage(3 * DAY)
    return 100 if how == "silent" else 60


@pytest.mark.parametrize("how", ["silent", "no leader"])
def test_a_host_that_was_off_costs_its_tasks_owners_no_hours_and_no_turn(cluster, how):
    (attempt,) = cluster.attempts(cluster.run(gpus=8))
    held = 8 * go_away(cluster, attempt, how)
    assert cluster.usage()["alice"][0] == held
    cluster.silence(attempt.node, False)
    cluster.end_attempt(attempt, None, Ending.LOST, ended_at=cluster.now)
    assert cluster.usage() == {"alice": (held, held, held)}
    assert figures.metrics(cluster.state)[0].ever.held == held
    assert 0 < cluster.state.accounts.recent_use["alice"].as_of(cluster.now).gpu_seconds < held


@pytest.mark.parametrize("how", ["silent", "no leader"])
@pytest.mark.parametrize("has_ended", [False, True])
def test_work_that_ran_on_unheard_is_charged_afterwards(cluster, how, has_ended):
    (attempt,) = cluster.attempts(cluster.run(gpus=8))
    go_away(cluster, attempt, how)
    cluster.silence(attempt.node, False)
    if has_ended:
        cluster.end_attempt(attempt, ended_at=cluster.now - DAY)
    cluster.tick(3)
    held = 8 * (100 + 2 * DAY if has_ended else 103 + 3 * DAY)
    assert cluster.usage()["alice"][::2] == (held, 0)
    assert cluster.usage(DAY / 2).get("alice", [0])[0] == (0 if has_ended else 4 * DAY)


def test_gpus_on_a_dead_host_do_not_count_against_their_owners_share():
    cluster = UsageCluster(2)
    dead, full = cluster.run(gpus=8), cluster.run("filler", gpus=8)
    cluster.silence(cluster.where(dead)[0])
    cluster.cancel(dead)
    jobs = [cluster.submit(owner, gpus=8) for owner in ("alice", "bob")]
    cluster.tick(200)
    cluster.end(full)
    assert [bool(cluster.where(job)) for job in jobs] == [True, False]
    assert "alice" not in cluster.usage()


def test_a_task_that_is_given_up_ends_with_its_hosts_silence_whatever_is_told_later(cluster):
    (attempt,) = cluster.attempts(job := cluster.run(retries=1))
    cluster.now += 100
    cluster.silence(attempt.node)
    cluster.now += 600
    cluster.do(GiveUp(attempt.key, SILENT))
    cluster.end(job)
    cluster.end_attempt(attempt, ended_at=cluster.now - 50)
    assert cluster.usage() == {"alice": (100, None, 100)}


def test_a_recovery_invents_no_hours_and_bills_no_one_for_adopted_jobs(cluster):
    (old,) = cluster.attempts(cluster.run(gpus=8))
    cluster.tick(61)
    copy = LedgerCopy(1, 1, SnapshotState(state=cluster.state.freeze()))
    cluster.now += DAY
    stored = rebuild(
        copy, "a backup", "gpu-01", generation=2, hosts=(), present={*cluster.state.hosts},
        epoch=0, at=cluster.now,
    )  # fmt: skip
    cluster.state = Replica(stored.snapshot).state
    host = next(each for each in cluster.state.members() if each.id != old.node)
    gpus = tuple(gpu.uuid for gpu in host.resources.gpus)
    later = AttemptReport(replace(old.key, number=2), Phase.RUNNING, gpus[:4])
    unknown = AttemptReport(replace(old.key, job="unknown"), Phase.RUNNING, gpus[4:])
    cluster.commit(Observe(host.id, (later, unknown)))
    cluster.now += 100
    assert cluster.usage() == {"alice": (8 * 60 + 400, 8 * 60, 0)}
    assert cluster.usage(3600) == {"alice": (400, None, 0)}


def test_only_the_entry_that_opens_a_term_tells_the_accounts_of_an_election(cluster):
    state = SNAPSHOT.encode(SnapshotState(state=cluster.state.freeze()))
    replica = Replica(Snapshot(state=state))
    replica.apply(Entry(1, 1, roster=Roster(("gpu-01",))))
    assert not replica.state.accounts.freeze().had_election
    replica.apply(Entry(2, 2))
    assert replica.state.accounts.freeze().had_election


@pytest.mark.parametrize("steps", [[-3600], [-3600, 3600], [365 * DAY], [365 * DAY, -365 * DAY]])
def test_a_step_of_the_leaders_clock_neither_charges_nor_redates_anything(cluster, steps):
    cluster.now += 10_000
    job = cluster.run()
    cluster.use(cluster.gpus_of(job), BUSY)
    cluster.tick(61)
    cluster.use(cluster.gpus_of(job), IDLE)
    for step in steps:
        cluster.now += step
        cluster.watches.clear(), cluster.term.contacts.clear()
        cluster.idle._looked_at = 0  # The scene has one clock for the wall's and the monotonic one.
        cluster.tick(61)
    cluster.end(job, ending=Ending.LOST)
    cluster.tick(3)
    held = 61 + 60 * len(steps)
    assert cluster.usage() == {"alice": (held, pytest.approx(held - 61, abs=2), held)}
    cluster.now += 1000
    assert not cluster.usage(900) and cluster.usage(1400) == cluster.usage()


def test_leaders_whose_clocks_differ_charge_nothing_twice(cluster):
    cluster.now += 10_000
    cluster.run()
    for step in (-3600, 3600, -3600, 3600):
        cluster.tick(61)
        cluster.outage(step)
    cluster.tick(1)
    assert cluster.usage()["alice"][0] == pytest.approx(4 * 61, abs=4)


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


@pytest.mark.parametrize("cause", ["error", "cancelled"])
def test_a_silence_after_the_gang_was_stopped_for_another_cause_loses_nothing(cluster, cause):
    first, second = cluster.attempts(job := cluster.run(nodes=2, retries=1))
    cluster.now += 100
    if cause == "cancelled":
        cluster.cancel(job)
    cluster.end_attempt(first, 1, ended_at=cluster.now)
    cluster.now += 5
    cluster.silence(second.node)
    cluster.now += 10
    cluster.do(GiveUp(second.key, SILENT))
    assert cluster.usage() == {"alice": (205, None, 0)}


def test_a_gang_is_lost_as_a_whole_though_its_dead_host_is_heard_of_days_later(cluster):
    _, dead = cluster.attempts(cluster.run(nodes=2))
    cluster.now += 100
    cluster.silence(dead.node)
    cluster.do(Evict(dead.key, SILENT))
    cluster.obey_stops()
    cluster.now += DAY
    cluster.run("bob")
    cluster.tick(2)
    cluster.end_attempt(dead, None, Ending.LOST)
    assert cluster.usage()["alice"] == (200, None, 200)
    assert not cluster.state.freeze().accounts.ended


def test_a_service_loses_nothing(cluster):
    (attempt,) = cluster.attempts(cluster.run(service=True, name="llm"))
    cluster.now += 100
    cluster.silence(attempt.node)
    cluster.now += 10
    cluster.do(GiveUp(attempt.key, SILENT))
    assert cluster.usage() == {"alice": (100, None, 0)}


@pytest.mark.parametrize("is_written_down", [False, True])
def test_a_change_of_use_is_dated_midway_between_two_readings(cluster, is_written_down):
    job = cluster.run()
    cluster.tick(51 if is_written_down else 11)
    idle_until = cluster.now
    cluster.blind.update(cluster.where(job))
    cluster.tick(19)
    cluster.blind.clear()
    cluster.use(cluster.gpus_of(job), BUSY)
    cluster.tick(100)
    assert cluster.usage()["alice"][1] == idle_until + 10 - 1000


def test_time_for_which_a_task_is_excused_is_not_idle(cluster):
    (attempt,) = cluster.attempts(cluster.run())
    cluster.tick(10)
    cluster.excused.add(attempt.key)
    cluster.tick(200)
    cluster.excused.clear()
    cluster.tick(10)
    assert cluster.usage() == {"alice": (220, 20, 0)}


def test_idle_time_is_of_each_gpu_and_unknown_where_the_driver_does_not_tell(cluster):
    job, mig, busy = cluster.run(gpus=4), cluster.run("bob"), cluster.run("carol")
    cluster.use(cluster.gpus_of(mig), GpuUse("", None, 500))
    cluster.use(cluster.gpus_of(busy), BUSY)
    cluster.tick(9)
    cluster.use(cluster.gpus_of(job)[:3], BUSY)
    cluster.tick(91)
    assert cluster.usage() == {
        "alice": (400, 128.5, 0),
        "bob": (100, None, 0),
        "carol": (100, 0, 0),
    }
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
    cluster.tick(1350)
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
