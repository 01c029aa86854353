import random

import pytest

from nodeagent.schedule.places import Places
from nodeagent.state.cluster_commands import SetGpuCap
from tests.schedule.harness import GIB, Cluster

GRACE = 10


def positions(cluster, *jobs):
    return [cluster.view(job).prospect.position for job in jobs]


def waits(cluster, *jobs):
    starts = (cluster.view(job).prospect.expected_start for job in jobs)
    return [start and start - cluster.now for start in starts]


def test_owners_alternate_and_a_sweep_stands_before_its_owners_later_jobs():
    cluster = Cluster(1, level=2)
    running = cluster.running("carol", gpus=8)
    sweep, after_sweep = cluster.submit(gpus=1, array=3), cluster.submit(gpus=1)
    bobs = [cluster.submit("bob", gpus=1) for _ in range(5)]
    spare = cluster.submit("dave", gpus=1, preemptible=True)
    urgent = cluster.submit("root", gpus=1, priority=1)
    order = [urgent, sweep, *bobs[:3], after_sweep, *bobs[3:], spare]
    assert positions(cluster, running, *order) == [None, *range(1, 10)]
    assert list(cluster.scheduler.positions.in_order()) == order


@pytest.mark.parametrize("seed", range(10))
def test_jobs_start_in_the_order_of_their_places_when_there_is_room_for_all(seed):
    rng, cluster = random.Random(seed), Cluster(1, level=2)
    for owner in rng.sample("abc", 2):
        job = cluster.running(owner, gpus=rng.randint(1, 8))
        cluster.wait(rng.randint(1, 300))
        cluster.end(job)
    cluster.add_host("large", gpus=200)
    for node in ("gpu-01", "large"):
        cluster.silence(node)
    jobs = [
        cluster.submit(
            rng.choice(["a", "b", "c", "root"]),
            gpus=1,
            array=rng.choice([1, 1, 3]),
            priority=rng.choice([0, 0, 1, -1]),
        )
        for _ in range(30)
    ]
    for job in rng.sample(jobs, 5):
        cluster.cancel(job)
        jobs.remove(job)
    places = dict(zip(positions(cluster, *jobs), jobs, strict=True))
    del cluster.placed[:]
    cluster.silence("large", False)
    assert list(dict.fromkeys(cluster.placed)) == [places[n] for n in range(1, len(jobs) + 1)]


def test_jobs_with_limits_are_each_told_the_time_at_which_they_then_start():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=8, timeout=100)
    cluster.running(gpus=8, timeout=300)
    gang = cluster.submit(gpus=8, nodes=2, timeout=500)
    long, short = (cluster.submit(gpus=8, timeout=it) for it in (1000, 100))
    last = cluster.submit(gpus=4, nodes=2)
    expected = waits(cluster, gang, long, short, last)
    assert expected == [310, 820, 110, 1830]
    began, started = cluster.now, {}
    while last not in started:
        cluster.wait(10)
        for attempt in cluster.live():
            limit = cluster.state.jobs[attempt.key.job].spec.launch.timeout
            if cluster.now >= attempt.placed_at + limit + GRACE:
                cluster.end_attempt(attempt)
        started = {it.key.job: cluster.now - began for it in cluster.live()} | started
    assert [started[job] for job in (gang, long, short, last)] == expected


def test_there_is_no_estimate_behind_a_job_without_a_limit():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=8, timeout=100)
    jobs = [cluster.submit(gpus=8), cluster.submit(gpus=1, timeout=5)]
    assert waits(cluster, *jobs) == [110, None]


def test_there_is_no_estimate_for_room_that_is_reserved_with_no_end():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=1)
    cluster.running(gpus=7, timeout=100)
    jobs = [cluster.submit("bob", gpus=8), cluster.submit("carol", gpus=1, timeout=5)]
    assert waits(cluster, *jobs) == [None, None]


def test_an_estimate_counts_every_task_of_a_sweep_that_is_ahead():
    cluster = Cluster(1, gpus=2, level=2)
    cluster.running(gpus=1, array=6, timeout=90)
    assert waits(cluster, cluster.submit(gpus=1)) == [300]


def test_an_estimate_keeps_to_the_cap_the_memory_and_the_fabric():
    cluster = Cluster(level=2)
    for name in ("a1", "a2", "b1", "b2"):
        cluster.add_host(name, labels={"fabric": name[0]})
    for name, timeout in (("a1", 90), ("a2", 390), ("b1", 190), ("b2", 290)):
        cluster.running("dave", gpus=1, memory=500 * GIB, node=name, timeout=timeout)
    cluster.do(SetGpuCap("dave", 4))
    gang = cluster.submit("bob", memory=100 * GIB, nodes=2, same="fabric")
    assert waits(cluster, gang, cluster.submit("dave", gpus=2, timeout=5)) == [300, 200]


def test_an_estimate_is_never_in_the_past():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=8, timeout=100)
    job = cluster.submit(gpus=1)
    assert waits(cluster, job) == [110]
    cluster.wait(500)
    assert waits(cluster, job) == [0]


def test_each_job_names_what_it_waits_behind():
    cluster = Cluster(2, level=2)
    cluster.do(SetGpuCap("dave", 8))
    daves = cluster.running("dave", gpus=8)
    cluster.running(node="gpu-02")
    late, early = (cluster.running(gpus=1, timeout=it) for it in (200, 100))
    large = cluster.submit("bob", gpus=8)
    kept_out, next_in_line = (cluster.submit("carol", gpus=1) for _ in range(2))
    capped, pinned = cluster.submit("dave", gpus=1), cluster.submit(gpus=1, node="gpu-01")
    jobs = (large, kept_out, next_in_line, capped, pinned)
    assert [cluster.view(job).prospect.behind for job in jobs] == [
        (early, late),
        (large,),
        (kept_out, large),
        (daves,),
        (daves,),
    ]


def test_room_that_is_reserved_is_not_promised_though_its_holder_will_start_elsewhere():
    cluster = Cluster(2, level=2)
    cluster.running(gpus=1, node="gpu-01")
    cluster.running(gpus=8, timeout=7190, node="gpu-02")
    jobs = [cluster.submit("bob", gpus=8), cluster.submit("carol", gpus=1)]
    assert waits(cluster, *jobs) == [7200, 7200]


@pytest.mark.parametrize(("gpus", "bob_first"), [(8, True), (1, False)])
def test_a_lighter_user_is_told_truly_whether_they_pass_the_reservation(gpus, bob_first):
    cluster = Cluster(1, level=2)
    running = cluster.running(gpus=8, timeout=190)
    holder = cluster.submit(gpus=8, timeout=90)
    cluster.wait(100)
    bob = cluster.submit("bob", gpus=gpus, timeout=990)
    order = [bob, holder] if bob_first else [holder, bob]
    assert positions(cluster, *order) == [1, 2]
    assert list(Places(cluster.scheduler).in_order()) == order
    assert waits(cluster, bob, holder) == ([100, 1100] if bob_first else [200, 100])
    assert cluster.view(bob).prospect.behind == ((running,) if bob_first else (holder, running))
    cluster.end(running)
    assert cluster.placed[-1] == (bob if bob_first else holder)
