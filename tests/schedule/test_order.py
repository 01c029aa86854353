import pytest

from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.cluster_state import EVERY_OWNER
from nodeagent.state.host_commands import Drain, Forget
from tests.schedule.harness import GIB, Cluster


def next_after_ending(cluster, job, rank=None):
    before = len(cluster.placed)
    cluster.end(job, rank)
    return cluster.placed[before:]


def turns_until_placed(cluster, job, feed, spare=()):
    """Feeds a stream of other jobs, and ends the oldest running one in each turn."""
    for turn in range(60):
        if job in cluster.placed:
            return turn
        feed()
        running = (other for other in cluster.placed if other not in spare)
        cluster.end(next(other for other in running if cluster.attempts(other)))
    raise AssertionError(f"starved: {cluster.why(job)}")


@pytest.mark.parametrize("shape", [{"gpus": 1}, {"gpus": 1, "memory": GIB}, {"gpus": 4}])
def test_an_admins_priority_then_the_owner_with_fewest_gpus_then_first_come(shape):
    cluster = Cluster(1, gpus=4 * shape["gpus"])
    running = cluster.submit("carol", array=3, **shape)
    cluster.submit("alice", **shape)
    alice = cluster.submit("alice", **shape)
    bob, dave = cluster.submit("bob", **shape), cluster.submit("dave", **shape)
    urgent = cluster.submit("root", priority=1, **shape)
    order = [job for rank in range(3) for job in next_after_ending(cluster, running, rank)]
    assert order == [urgent, bob, dave]
    assert next_after_ending(cluster, bob) == [alice]


def test_one_owners_jobs_start_in_the_order_they_came_whatever_their_shape():
    cluster = Cluster(1)
    running = cluster.submit(gpus=8)
    jobs = [cluster.submit(gpus=gpus) for gpus in (1, 4, 1, 2, 1)]
    assert next_after_ending(cluster, running) == jobs[:4]


@pytest.mark.parametrize("memory", [None, GIB])
def test_two_sweeps_share_the_cluster_evenly(memory):
    cluster = Cluster(1)
    alice = cluster.submit("alice", gpus=1, memory=memory, array=50)
    bob = cluster.submit("bob", gpus=1, memory=memory, array=50)
    for rank in range(8):
        cluster.end(alice, rank)
    assert (len(cluster.where(alice)), len(cluster.where(bob))) == (4, 4)


def test_a_cap_holds_back_only_its_owners_gpu_jobs_and_follows_changes():
    cluster = Cluster(1)
    cluster.do(SetGpuCap("alice", 2))
    job = cluster.submit(gpus=1, array=6)
    assert len(cluster.where(job)) == 2
    assert cluster.where(cluster.submit(cpus=1))
    assert cluster.where(cluster.submit("bob", gpus=3))
    cluster.do(SetGpuCap("alice", 3))
    assert len(cluster.where(job)) == 3
    cluster.do(SetGpuCap("alice", 1))
    cluster.end(job, 0)
    assert len(cluster.where(job)) == 2
    cluster.do(SetGpuCap("alice", None))
    assert len(cluster.where(job)) == 5


def test_an_owners_own_cap_beats_the_one_for_everyone():
    cluster = Cluster(1)
    cluster.do(SetGpuCap(EVERY_OWNER, 1))
    cluster.do(SetGpuCap("bob", 3))
    jobs = [cluster.submit(owner, gpus=1, array=4) for owner in ("alice", "bob")]
    assert [len(cluster.where(job)) for job in jobs] == [1, 3]


def test_forgetting_a_host_frees_its_share_of_a_cap():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 1))
    cluster.submit(gpus=1)
    waiting = cluster.submit(gpus=1)
    cluster.silence("gpu-01")
    cluster.do(Forget("gpu-01"))
    assert cluster.where(waiting) == ["gpu-02"]


def test_a_job_over_its_cap_reserves_nothing():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 8))
    cluster.submit(gpus=8, array=2)
    assert cluster.where(cluster.submit("bob", gpus=1)) == ["gpu-02"]


def test_under_a_cap_ones_own_small_jobs_never_starve_ones_large_one():
    cluster = Cluster(2)
    cluster.do(SetGpuCap("alice", 4))
    cluster.submit(gpus=1)
    large, small = cluster.submit(gpus=4), cluster.submit(gpus=1)
    assert cluster.why(small)[1] == (
        "needs 1 GPU on one host: alice holds 1 GPU and may hold at most 4, "
        f"of which 4 are kept for job {large}"
    )
    assert turns_until_placed(cluster, large, lambda: cluster.submit(gpus=1)) == 1


@pytest.mark.parametrize("hopeless", [{"gpus": 5}, {"gpus": 4}, {"gpus": 3, "node": "gone"}])
def test_no_part_of_a_cap_is_kept_for_a_job_that_waiting_would_not_help(hopeless):
    cluster = Cluster(1)
    cluster.do(SetGpuCap("alice", 4))
    cluster.submit(gpus=1, service=True)
    cluster.submit(**hopeless)
    assert cluster.where(cluster.submit(gpus=1))


def test_small_jobs_fill_the_gaps_outside_a_reservation():
    cluster = Cluster(2)
    cluster.submit(gpus=6)
    cluster.submit(gpus=5)
    cluster.submit(gpus=8)
    assert cluster.where(cluster.submit(gpus=1, array=4)) == ["gpu-01"] * 2
    assert cluster.where(cluster.submit(cpus=1, node="gpu-02")) == ["gpu-02"]


@pytest.mark.parametrize("streamer", ["alice", "bob"])
@pytest.mark.parametrize("small", [{"gpus": 1}, {"gpus": 1, "memory": GIB}, {"gpus": 2}])
@pytest.mark.parametrize("large", [{"gpus": 4}, {"gpus": 4, "nodes": 2}])
def test_a_stream_of_small_jobs_never_starves_a_large_one(streamer, small, large):
    cluster = Cluster(2, gpus=4)
    cluster.add_host("big", gpus=16)
    # Alice holds more than the stream ever can, so the order alone is against her.
    served = cluster.submit(gpus=16, service=True)
    for _ in range(8):
        cluster.submit(streamer, **small)
    job = cluster.submit(**large)
    assert (
        turns_until_placed(cluster, job, lambda: cluster.submit(streamer, **small), [served]) < 16
    )


def test_a_stream_of_cpu_jobs_never_starves_one_that_needs_a_whole_host():
    cluster = Cluster(1, cpus=4)
    held = cluster.submit(gpus=2)
    for _ in range(4):
        cluster.submit("bob", cpus=1)
    job = cluster.submit(cpus=4)
    assert turns_until_placed(cluster, job, lambda: cluster.submit("bob", cpus=1), [held]) <= 8


def test_urgent_jobs_that_come_and_go_do_not_cost_a_gang_its_reservation():
    cluster = Cluster(2, gpus=2)
    cluster.add_host("big", gpus=16)
    served = cluster.submit(gpus=16, service=True)
    for _ in range(4):
        cluster.submit("bob", gpus=1)
    job = cluster.submit(gpus=2, nodes=2)

    def feed():
        cluster.submit("bob", gpus=1)
        cluster.end(cluster.submit("root", memory=GIB, priority=1))

    assert turns_until_placed(cluster, job, feed, [served]) == 4


@pytest.mark.parametrize("bob_holds", [0, 1])
def test_a_stream_of_wide_jobs_never_starves_another_owners_small_one(bob_holds):
    cluster = Cluster(1)
    cluster.add_host("desk", gpus=bob_holds)
    held = cluster.submit("bob", gpus=bob_holds, node="desk")
    cluster.submit(gpus=8)
    cluster.submit(gpus=8)
    job = cluster.submit("bob", gpus=1)
    assert turns_until_placed(cluster, job, lambda: cluster.submit(gpus=8), [held]) <= 4


@pytest.mark.parametrize("memory", [None, GIB])
def test_a_gang_does_not_wait_for_the_whole_of_another_owners_earlier_sweep(memory):
    cluster = Cluster(2, gpus=2)
    sweep = cluster.submit(gpus=1, memory=memory, array=100)
    gang = cluster.submit("bob", gpus=2, nodes=2)
    for _ in range(5):
        if not cluster.where(gang):
            cluster.end(sweep, cluster.attempts(sweep)[0].key.rank)
    assert len(cluster.where(gang)) == 2


def test_cancelling_the_reserved_job_frees_its_hosts_at_once():
    cluster = Cluster(1)
    cluster.submit(gpus=1)
    large, small = cluster.submit(gpus=8), cluster.submit(gpus=1)
    assert not cluster.where(small)
    cluster.cancel(large)
    assert cluster.where(small)


def test_only_an_admins_higher_priority_may_use_what_is_reserved():
    cluster = Cluster(1)
    cluster.submit(gpus=1)
    cluster.submit(gpus=8)
    assert not cluster.where(cluster.submit("bob", gpus=1, priority=1))
    assert cluster.where(cluster.submit("root", gpus=1, priority=1))


@pytest.mark.parametrize("hindrance", ["too few hosts", "service", "drain", "silence"])
def test_nothing_is_reserved_for_a_gang_that_waiting_would_not_help(hindrance):
    cluster = Cluster(1 if hindrance == "too few hosts" else 2)
    if hindrance == "service":
        cluster.submit(gpus=1, service=True, node="gpu-02")
    elif hindrance == "drain":
        cluster.do(Drain("gpu-02"))
    elif hindrance == "silence":
        cluster.silence("gpu-02")
    cluster.submit(gpus=8, nodes=2)
    assert cluster.where(cluster.submit(gpus=8)) == ["gpu-01"]


def test_the_fabric_that_is_nearest_to_free_is_the_one_reserved():
    cluster = Cluster()
    for name in ("a1", "a2", "b1", "b2"):
        cluster.add_host(name, labels={"fabric": name[0]})
    for name in ("a1", "a2", "b1"):
        cluster.submit(gpus=8, node=name)
    cluster.submit(gpus=8, nodes=2, same="fabric")
    assert cluster.scheduler.reservation.nodes == {"b1", "b2"}


def test_a_new_leader_keeps_the_order_of_a_queue_that_it_reads_in_pieces():
    cluster = Cluster()
    for _ in range(1200):
        cluster.commit(cluster.submission(gpus=1))
    urgent = cluster.submit(gpus=1, priority=1)
    cluster.elect()
    cluster.add_host("late", gpus=2)
    assert cluster.placed == [urgent, "j1"]
