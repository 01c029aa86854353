"""A reservation that waits for jobs without a time limit, for who knows how long."""

from nodeagent.schedule.reasons import stuck_reservations
from nodeagent.schedule.reservation import STUCK_AFTER
from nodeagent.state.fit import Presence
from tests.schedule.harness import Cluster
from tests.schedule.test_order import turns_until_placed


def grow_stuck(cluster):
    cluster.wait(STUCK_AFTER)
    cluster.end(cluster.submit("erin"))


def test_it_does_not_keep_other_owners_from_a_reservation_on_other_hosts():
    cluster = Cluster(2, level=2)
    blocker = cluster.running("dave", gpus=1, node="gpu-01")
    stuck = cluster.submit(gpus=8, node="gpu-01")
    for _ in range(8):
        cluster.running("carol", gpus=1)
    job = cluster.submit("bob", gpus=8)
    grow_stuck(cluster)
    assert turns_until_placed(cluster, job, lambda: cluster.submit("carol", gpus=1), [blocker]) <= 8
    assert cluster.where(job) == ["gpu-02"]
    cluster.end(blocker)
    assert cluster.where(stuck) == ["gpu-01"]


def test_each_of_two_reservations_has_its_own_time_for_backfill():
    cluster = Cluster(2, level=2)
    cluster.running("dave", gpus=1, node="gpu-01")
    first = cluster.submit(gpus=8, node="gpu-01")
    grow_stuck(cluster)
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
    grow_stuck(cluster)
    assert len(cluster.where(sweep)) == 31
    cluster.end(notebook)
    assert cluster.scheduler.reservation.ticket.job == gang


def test_it_moves_to_a_host_that_its_owners_own_job_does_not_block():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, node="gpu-01")
    other = cluster.running("bob", gpus=2, node="gpu-02")
    job = cluster.submit(gpus=8)
    grow_stuck(cluster)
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
