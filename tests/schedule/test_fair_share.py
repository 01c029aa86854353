import pytest

from nodeagent.state.cluster_state import ClusterState
from tests.schedule.harness import GIB, Cluster
from tests.schedule.test_order import next_after_ending, turns_until_placed

HOUR, DAY = 3600, 24 * 3600
SHAPES = [{"gpus": 1}, {"gpus": 1, "memory": GIB}, {"gpus": 8}, {"gpus": 8, "nodes": 2}]


def use(cluster, owner, seconds, **keys):
    job = cluster.running(owner, **{"gpus": 4, "nodes": 2, **keys})
    cluster.wait(seconds)
    cluster.end(job)


def first_to_start(cluster, shape, *owners):
    full = cluster.running("filler", gpus=8, nodes=2)
    jobs = {cluster.submit(owner, **shape): owner for owner in owners}
    return jobs[next_after_ending(cluster, full)[0]]


@pytest.mark.parametrize("shape", SHAPES)
def test_who_has_used_less_goes_first_though_they_came_later(shape):
    cluster = Cluster(2, level=2)
    use(cluster, "alice", 2 * HOUR)
    use(cluster, "bob", HOUR)
    full = cluster.running("filler", gpus=8, nodes=2)
    for node in list(cluster.state.hosts):
        cluster.silence(node)
    jobs = [cluster.submit(owner, **shape) for owner in ("alice", "bob", "carol")]
    assert [cluster.view(job).prospect.position for job in jobs] == [3, 2, 1]
    for node in list(cluster.state.hosts):
        cluster.silence(node, False)
    assert next_after_ending(cluster, full)[0] == jobs[2]


@pytest.mark.parametrize(("days", "first"), [(1, "bob"), (7, "alice")])
def test_use_fades_over_about_a_week(days, first):
    cluster = Cluster(2, level=2)
    use(cluster, "alice", 10 * HOUR)
    cluster.wait(days * DAY)
    use(cluster, "bob", HOUR)
    assert first_to_start(cluster, {"gpus": 1}, "alice", "bob") == first


def test_use_is_remembered_by_a_new_leader_that_starts_from_a_snapshot():
    cluster = Cluster(2, level=2)
    use(cluster, "alice", HOUR)
    cluster.running("carol", gpus=0)
    before = dict(cluster.state.accounts.recent_use)
    cluster.state = ClusterState(cluster.state.freeze())
    cluster.elect()
    assert cluster.state.accounts.recent_use == before
    assert first_to_start(cluster, {"gpus": 1}, "alice", "bob") == "bob"


def test_work_that_still_runs_counts_as_use():
    cluster = Cluster(1, gpus=3, level=2)
    cluster.running("alice", gpus=1)
    cluster.wait(DAY)
    cluster.running("bob", gpus=1)
    last = cluster.running("carol", gpus=1)
    cluster.submit("alice", gpus=1)
    bob = cluster.submit("bob", gpus=1)
    assert next_after_ending(cluster, last) == [bob]


def test_preemptible_work_is_not_charged():
    cluster = Cluster(2, level=2)
    use(cluster, "alice", DAY, preemptible=True)
    assert first_to_start(cluster, {"gpus": 1}, "alice", "bob") == "alice"


def test_a_newcomer_gets_most_of_the_cluster_and_the_shares_then_even_out():
    cluster = Cluster(2, level=2)
    use(cluster, "alice", 7 * DAY)
    use(cluster, "carol", 2 * DAY)
    full = cluster.running("carol", gpus=8, nodes=2)
    jobs = [cluster.submit(owner, gpus=1, array=1000) for owner in ("alice", "bob")]
    cluster.end(full)
    alice, bob = (len(cluster.where(job)) for job in jobs)
    assert 0 < alice < bob - 4
    for _ in range(20):
        cluster.wait(DAY / 2)
        for attempt in cluster.live():
            cluster.end_attempt(attempt)
    assert [len(cluster.where(job)) for job in jobs] == [8, 8]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_ordinary_users_priority_gets_them_ahead_of_no_one_else(shape):
    cluster = Cluster(2, level=2)
    full = cluster.running("filler", gpus=8, nodes=2)
    first = cluster.submit("alice", **shape)
    cluster.submit("bob", priority=1_000_000, **shape)
    assert next_after_ending(cluster, full)[0] == first


@pytest.mark.parametrize("urgent", SHAPES)
@pytest.mark.parametrize("other", SHAPES)
def test_an_ordinary_users_priority_orders_their_own_jobs(urgent, other):
    cluster = Cluster(2, level=2)
    full = cluster.running("filler", gpus=8, nodes=2)
    cluster.submit(**other)
    job = cluster.submit(priority=1, **urgent)
    assert next_after_ending(cluster, full)[0] == job


def test_an_owners_more_urgent_large_job_takes_over_their_reservation():
    cluster = Cluster(1, level=2)
    cluster.running("bob", gpus=1, array=8)
    cluster.submit(gpus=2)
    urgent = cluster.submit(gpus=8, priority=1)
    assert cluster.scheduler.reservation.ticket.job == urgent


@pytest.mark.parametrize("own", [{"priority": 1}, {}])
def test_an_owner_cannot_keep_a_host_to_themselves_behind_their_own_reservation(own):
    cluster = Cluster(1, level=2)
    sweep = cluster.running(gpus=1, array=1000, **own)
    cluster.submit(gpus=8)
    cluster.wait(HOUR)
    job = cluster.submit("bob", gpus=1)
    for _ in range(2):
        cluster.end_attempt(cluster.attempts(sweep)[0])
    assert cluster.where(job)


def test_a_small_job_of_an_owner_who_holds_most_gpus_for_good_still_starts():
    cluster = Cluster(1, gpus=2, level=2)
    cluster.add_host("big", gpus=8)
    served = cluster.running(gpus=8, service=True)
    cluster.wait(DAY)
    for _ in range(3):
        cluster.submit("bob", gpus=1)
    job = cluster.submit(gpus=1)
    assert turns_until_placed(cluster, job, lambda: cluster.submit("bob", gpus=1), [served]) > 10


@pytest.mark.parametrize(("old", "keeps_room"), [({"gpus": 8}, True), ({"gpus": 0}, False)])
def test_an_update_of_a_service_gets_ahead_only_for_the_gpus_that_it_had(old, keeps_room):
    cluster = Cluster(1, level=2)
    service = cluster.apply_service(**old).job
    cluster.start(service)
    filler = None if keeps_room else cluster.running("carol", gpus=8)
    waiting = cluster.submit("root", gpus=8, priority=1)
    cluster.apply_service(gpus=8, cpus=1)
    cluster.obey_stops()
    if filler:
        cluster.end(filler)
    assert [bool(cluster.where(job)) for job in (service, waiting)] == [keeps_room, not keeps_room]
