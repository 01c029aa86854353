from dataclasses import replace

import pytest

from nodeagent.model.reports import Ending, Phase
from nodeagent.model.task import Stage
from tests.schedule.harness import GIB, Cluster

GRACE = 10


def blocked(hosts=1, timeout=1000, **wanted):
    """Each host has 6 GPUs free, which are reserved."""
    cluster = Cluster(hosts, level=2)
    blockers = [cluster.running(gpus=2, timeout=timeout, node=node) for node in cluster.state.hosts]
    large = cluster.submit("bob", **{"gpus": 8, "nodes": hosts if hosts > 1 else None, **wanted})
    return cluster, blockers, large


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(("timeout", "starts"), [(990, True), (999, False), (None, False)])
def test_only_a_job_whose_limit_and_grace_end_in_time_uses_reserved_room(hosts, timeout, starts):
    cluster, _, _ = blocked(hosts)
    assert bool(cluster.where(cluster.submit("carol", gpus=1, timeout=timeout))) == starts


def test_a_long_grace_counts():
    cluster, _, _ = blocked()
    assert not cluster.where(cluster.submit("carol", gpus=1, timeout=900, stop_grace=200))


def test_a_short_job_is_found_behind_long_ones_of_the_same_size():
    cluster = Cluster(1, level=2)
    first, _ = (cluster.running(gpus=gpus, timeout=1000) for gpus in (1, 7))
    cluster.submit("bob", gpus=8)
    *_, short = (cluster.submit("carol", gpus=1, timeout=it) for it in (None, 5000, 60))
    cluster.end(first)
    assert cluster.placed[-1] == short


def test_a_gang_backfills_too():
    cluster, _, _ = blocked(2)
    assert len(cluster.where(cluster.submit("carol", gpus=6, nodes=2, timeout=60))) == 2


def test_nothing_backfills_beside_a_job_that_may_end_at_any_time():
    cluster, _, large = blocked(timeout=None)
    assert not cluster.where(cluster.submit("carol", gpus=1, timeout=1))
    assert cluster.view(large).prospect.expected_start is None


def test_a_job_with_a_limit_that_is_in_the_way_too_leaves_that_long_for_backfill():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=1)
    cluster.running(gpus=1, timeout=1000)
    cluster.submit("bob", gpus=8)
    assert cluster.where(cluster.submit("carol", gpus=1, timeout=900))
    assert not cluster.where(cluster.submit("carol", gpus=1, timeout=1100))


def test_a_sweep_that_backfills_is_gone_when_the_reservation_is_due():
    cluster, (blocker,), large = blocked()
    due, sweep = cluster.now + 1000 + GRACE, cluster.submit("carol", gpus=1, array=500, timeout=90)
    while attempts := cluster.attempts(sweep):
        cluster.start(sweep)
        cluster.wait(90 + GRACE)
        for attempt in attempts:
            cluster.end_attempt(attempt)
        assert cluster.view(large).prospect.expected_start == due
    assert due - 200 < cluster.now <= due
    cluster.end(blocker)
    assert cluster.where(large)


def test_what_the_reserved_job_will_not_need_goes_to_anyone():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=5, timeout=1000, memory=GIB)
    cluster.submit("bob", gpus=6)
    assert len(cluster.where(cluster.submit("carol", gpus=1, array=3))) == 2


def test_the_host_that_limits_will_free_first_is_the_one_reserved():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, timeout=9000, node="gpu-01")
    cluster.running(gpus=7, timeout=8000, node="gpu-02")
    cluster.submit("bob", gpus=8)
    assert cluster.scheduler.reservation.nodes == {"gpu-02"}
    assert cluster.where(cluster.submit("carol", gpus=7)) == ["gpu-01"]


@pytest.mark.parametrize(("timeout", "node"), [(600, "gpu-02"), (7 * 24 * 3600, "gpu-01")])
def test_a_limit_that_is_far_off_is_not_preferred_to_a_host_that_is_nearly_free(timeout, node):
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, node="gpu-01")
    cluster.running(gpus=8, timeout=timeout, node="gpu-02")
    cluster.submit("bob", gpus=8)
    assert cluster.scheduler.reservation.nodes == {node}


def test_backfill_does_not_drive_a_reservation_from_its_host():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, node="gpu-01")
    cluster.running(gpus=1, timeout=1000, node="gpu-01")
    cluster.running(gpus=3, node="gpu-02")
    cluster.submit("bob", gpus=8)
    assert cluster.where(cluster.submit("carol", gpus=6, timeout=60)) == ["gpu-01"]
    assert cluster.scheduler.reservation.nodes == {"gpu-01"}


def test_a_limit_counts_from_the_start_by_the_leaders_clock():
    cluster = Cluster(1, level=2)
    (attempt,) = cluster.attempts(cluster.submit(gpus=2, timeout=1000))
    cluster.report(attempt, phase=Phase.RUNNING, started_at=cluster.now + 5000)
    large = cluster.submit("bob", gpus=8)
    assert cluster.view(large).prospect.expected_start == cluster.now + 1000 + GRACE


def test_a_backfilled_job_that_starts_too_late_goes_back_to_the_queue_and_uses_no_retry():
    cluster, (blocker,), large = blocked()
    slow, quick = (cluster.submit("carol", gpus=1, timeout=900) for _ in range(2))
    cluster.start(quick)
    cluster.wait(99)
    cluster.settle()
    assert cluster.attempts(slow)[0].stop is None
    cluster.wait(2)
    cluster.settle()
    assert cluster.attempts(quick)[0].stop is None
    assert cluster.why(slow) == (
        "backfill_missed",
        f"it did not start in time to end before job {large} needs its room",
    )
    cluster.end(slow, code=None, ending=Ending.NOT_STARTED)
    task = cluster.state.jobs[slow].tasks[0]
    assert (task.stage, task.failures, task.shunned) == (Stage.WAITING, 0, ())
    cluster.end(quick)
    cluster.end(blocker)
    assert cluster.where(large)


def test_a_slow_start_is_left_alone_once_the_reserved_job_is_gone():
    cluster, _, large = blocked()
    slow = cluster.submit("carol", gpus=1, timeout=900)
    cluster.cancel(large)
    cluster.wait(500)
    cluster.settle()
    assert cluster.attempts(slow)[0].stop is None


def test_the_clusters_default_limit_serves_as_well_as_a_jobs_own():
    cluster, _, _ = blocked()
    cluster.claims = False
    job = cluster.submit("carol", gpus=1)
    cluster.state.put_job(replace(cluster.state.jobs[job], default_timeout=60))
    cluster.elect()
    cluster.claims = True
    cluster.settle()
    assert cluster.where(job)


def test_a_job_that_is_kept_out_is_told_which_limit_would_let_it_in():
    cluster, _, large = blocked(timeout=3 * 3600 + 100)
    job = cluster.submit("carol", gpus=1)
    assert cluster.why(job)[1] == (
        f"needs 1 GPU on one host: gpu-01 is reserved for job {large}; "
        "a job with `--timeout 3h` may use that room"
    )
    assert cluster.where(cluster.submit("carol", gpus=1, timeout=3 * 3600))


def test_a_service_never_backfills_since_it_comes_back_after_its_limit():
    cluster, _, _ = blocked()
    assert not cluster.where(cluster.submit("carol", gpus=1, timeout=60, service=True))


def test_a_slow_start_is_left_alone_once_the_reservation_has_left_its_host():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=2, timeout=1000, node="gpu-01")
    cluster.running(gpus=8, timeout=3000, node="gpu-02")
    cluster.submit("bob", gpus=8)
    slow = cluster.submit("carol", gpus=1, timeout=900)
    cluster.running("root", gpus=1, priority=1, timeout=9000)
    assert cluster.scheduler.reservation.nodes == {"gpu-02"}
    cluster.wait(500)
    cluster.settle()
    assert cluster.attempts(slow)[0].stop is None
