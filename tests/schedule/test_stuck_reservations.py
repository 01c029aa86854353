"""A reservation that waits for jobs without a time limit, for who knows how long."""

import pytest

from nodeagent.schedule.reasons import stuck_reservations
from nodeagent.schedule.reservation import STUCK_AFTER
from nodeagent.state.fit import Presence
from nodeagent.state.queue_commands import SetPriority
from tests.schedule.harness import Cluster, user
from tests.schedule.test_order import turns_until_placed


def test_it_does_not_keep_other_owners_from_a_reservation_on_other_hosts():
    cluster = Cluster(2, level=2)
    blocker = cluster.running("dave", gpus=1, node="gpu-01")
    stuck = cluster.submit(gpus=8, node="gpu-01")
    for _ in range(8):
        cluster.running("carol", gpus=1)
    job = cluster.submit("bob", gpus=8)
    cluster.wait(STUCK_AFTER)
    assert turns_until_placed(cluster, job, lambda: cluster.submit("carol", gpus=1), [blocker]) <= 8
    assert cluster.where(job) == ["gpu-02"]
    cluster.end(blocker)
    assert cluster.where(stuck) == ["gpu-01"]


def test_each_of_two_reservations_has_its_own_time_for_backfill():
    cluster = Cluster(2, level=2)
    cluster.running("dave", gpus=1, node="gpu-01")
    first = cluster.submit(gpus=8, node="gpu-01")
    cluster.wait(STUCK_AFTER)
    cluster.running("dave", gpus=1, timeout=1000)
    second = cluster.submit("bob", gpus=8)
    assert cluster.where(cluster.submit("carol", gpus=1, array=9, timeout=60)) == ["gpu-02"] * 7
    assert cluster.view(second).prospect.expected_start == cluster.now + 1010
    assert f"gpu-01 is reserved for job {first}" in cluster.why(cluster.submit("carol", gpus=1))[1]


def test_an_owner_cannot_keep_the_cluster_idle_behind_a_job_of_their_own():
    cluster = Cluster(4, level=2)
    notebook = cluster.running(gpus=1)
    gang = cluster.submit(gpus=8, nodes=4)
    sweep = cluster.submit("bob", gpus=1, array=40)
    assert not cluster.where(sweep)
    cluster.wait(STUCK_AFTER)
    assert len(cluster.where(sweep)) == 31 and notebook in cluster.why(gang)[1]
    cluster.end(notebook)
    assert cluster.scheduler.reservation.ticket.job == gang


def test_it_moves_to_a_host_that_its_owners_own_job_does_not_block():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, node="gpu-01")
    other = cluster.running("bob", gpus=2, node="gpu-02")
    job = cluster.submit(gpus=8)
    cluster.wait(STUCK_AFTER)
    assert cluster.where(cluster.submit("carol", gpus=1)) == ["gpu-01"]
    cluster.end(other)
    assert cluster.where(job) == ["gpu-02"]


def test_status_names_it_and_what_it_waits_for():
    cluster = Cluster(2, level=2)
    notebook = cluster.running("bob", gpus=1)
    gang, since = cluster.submit(gpus=8, nodes=2), cluster.now
    assert not list(stuck_reservations(cluster.scheduler))
    cluster.wait(STUCK_AFTER)
    ((reason, at),) = stuck_reservations(cluster.scheduler)
    assert (reason.code, at) == ("reservation_stuck", since)
    assert reason.message.startswith(
        f"Job {gang} keeps 15 GPUs idle while it waits for {notebook} of bob, with no time limit."
    )


def test_a_host_that_misses_a_beat_costs_a_gang_none_of_its_room():
    cluster = Cluster(3, level=2)
    blocker = cluster.running("bob", gpus=1, timeout=600)
    gang, sweep = cluster.submit(gpus=8, nodes=3), cluster.submit("carol", gpus=1, array=30)
    for answers in (False, True):
        cluster.presence["gpu-03"] = Presence(answers=answers)
        cluster.settle()
    assert not cluster.where(sweep)
    cluster.end(blocker)
    assert cluster.where(gang)


def test_its_owners_stream_of_long_tasks_does_not_starve_it():
    cluster, hours = Cluster(2, level=2, gpus=4), 0
    for _ in range(8):
        cluster.running(gpus=1)
        cluster.wait(3600)
    job = cluster.submit(gpus=4)
    cluster.submit(gpus=1, array=500)
    while not cluster.where(job):
        assert (hours := hours + 1) < 48
        cluster.wait(3600)
        cluster.end_attempt(min(cluster.live(), key=lambda attempt: attempt.placed_at))


@pytest.mark.parametrize("keys", [{}, {"service": True}, {"timeout": 7 * 86400}])
def test_a_preemptible_gang_does_not_keep_the_cluster_idle_behind_its_like(keys):
    cluster = Cluster(4, level=2)
    blocker = cluster.running("dave", gpus=1, preemptible=True, **keys)
    gang = cluster.submit(gpus=8, nodes=4, preemptible=True)
    sweep = cluster.submit("bob", gpus=1, array=40, preemptible=True)
    assert not cluster.where(sweep)
    cluster.wait(STUCK_AFTER)
    assert len(cluster.where(sweep)) == 31
    assert f"no room is kept for it where {blocker} may run for long" in cluster.why(gang)[1]


def test_a_new_priority_costs_a_job_none_of_its_room():
    cluster = Cluster(1, level=2)
    *others, last = (cluster.running("carol", gpus=1) for _ in range(8))
    job, sweep = cluster.submit(gpus=8), cluster.submit("bob", gpus=2, array=4)
    for each in others:
        cluster.end(each)
    cluster.do(SetPriority(job, user("alice"), 10))
    cluster.end(last)
    assert cluster.where(job) and not cluster.where(sweep)
