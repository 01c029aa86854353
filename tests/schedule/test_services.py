import pytest

from nodeagent.errors import Reason
from nodeagent.model.reports import Ending
from nodeagent.model.spec import Placement
from nodeagent.state.host_commands import Drain, Forget, Resume
from nodeagent.state.job_commands import GiveUp
from tests.schedule.harness import Cluster


def serve(cluster, **keys):
    job = cluster.apply_service(image="v1", **keys).job
    cluster.start(job)
    return job


def images(cluster, job):
    """What each copy runs, with a mark on those that are told to stop."""
    spec_of = cluster.state.jobs[job].spec_of
    return [spec_of(a.version).launch.image + "!" * bool(a.stop) for a in cluster.attempts(job)]


def halted_update():
    cluster = Cluster(3)
    job = serve(cluster, replicas=3)
    cluster.apply_service(image="bad", replicas=3)
    cluster.obey_stops()
    for _ in range(7):
        cluster.end(job, 0, code=1)
        cluster.wait(60)
    cluster.end(job, 0, code=1)
    return cluster, job


def finish_update(cluster, job):
    for _ in range(4):
        cluster.obey_stops()
        cluster.start(job)
    assert not cluster.view(job).updating


def test_a_service_that_keeps_ending_backs_off_up_to_a_minute_until_it_is_steady():
    cluster = Cluster(1)
    job = serve(cluster)
    for lived, pause in [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (0, 32), (0, 60), (61, 1)]:
        cluster.wait(lived)
        cluster.end(job, code=0)
        cluster.wait(pause - 0.5)
        assert cluster.why(job)[0] == "backing_off"
        cluster.wait(0.5)
        assert cluster.where(job)


def test_replicas_are_spread_before_they_share_a_host():
    cluster = Cluster(3)
    hosts = cluster.where(serve(cluster, gpus=1, replicas=4))
    assert hosts == ["gpu-01", "gpu-02", "gpu-03", "gpu-01"]


def test_an_every_node_service_follows_the_hosts_that_can_run_it():
    cluster = Cluster(2)
    cluster.add_host("cpu", gpus=0)
    job = serve(cluster, gpus=1, placement=Placement.EVERY_NODE)
    cluster.add_host("gpu-03")
    assert cluster.where(job) == ["gpu-01", "gpu-02", "gpu-03"]
    cluster.do(Forget("gpu-01"))
    assert [task.node for task in cluster.view(job).tasks] == ["gpu-02", "gpu-03"]
    cluster.do(Drain("gpu-02"))
    cluster.obey_stops()
    assert cluster.where(job) == ["gpu-03"]
    cluster.do(Resume("gpu-02"))
    assert cluster.where(job) == ["gpu-02", "gpu-03"]


def test_an_every_node_job_runs_once_on_each_host_that_was_there():
    cluster = Cluster(2)
    job = cluster.submit(placement=Placement.EVERY_NODE)
    cluster.add_host("late")
    assert cluster.where(job) == ["gpu-01", "gpu-02"]
    cluster.end(job)
    assert cluster.view(job).state == "succeeded"


def test_a_head_service_runs_only_under_the_lease_and_follows_it():
    cluster = Cluster(2)
    job = serve(cluster, placement=Placement.HEAD)
    assert cluster.why(job) == ("no_room", "needs Docker on the head: there is no head")
    cluster.set_presence("gpu-02", head_epoch=4)
    (attempt,) = cluster.attempts(job)
    assert (attempt.host, attempt.epoch) == ("gpu-02", 4)
    cluster.silence("gpu-02")
    cluster.do(GiveUp(attempt.key, Reason("host_lost", "gpu-02 is no longer the head")))
    cluster.set_presence("gpu-01", head_epoch=5)
    assert [(each.host, each.epoch) for each in cluster.attempts(job)] == [("gpu-01", 5)]


def test_applying_an_unchanged_service_restarts_nothing():
    cluster = Cluster(2)
    job = serve(cluster, replicas=2)
    before = cluster.state.freeze()
    outcome = cluster.apply_service(image="v1", replicas=2)
    assert (outcome.action, outcome.job, cluster.state.freeze()) == ("unchanged", job, before)


@pytest.mark.parametrize("keys", [{"replicas": 3}, {"placement": Placement.EVERY_NODE}])
def test_an_update_replaces_one_copy_at_a_time_each_once_the_last_is_ready(keys):
    cluster = Cluster(3)
    job = serve(cluster, gpus=8, **keys)
    assert cluster.apply_service(image="v2", gpus=8, **keys).action == "updated"
    for rank in range(3):
        done, left = ["v2"] * rank, ["v1"] * (2 - rank)
        assert images(cluster, job) == [*done, "v1!", *left]
        cluster.obey_stops()
        cluster.start(job, rank, ready=False)
        assert images(cluster, job) == [*done, "v2", *left]
        assert cluster.view(job).updating
        cluster.start(job, rank)
    assert not cluster.view(job).updating


def test_an_update_halts_when_the_new_version_fails():
    cluster, job = halted_update()
    assert images(cluster, job) == ["v1", "v1"]
    assert cluster.view(job).state == "running"
    message = "the new version failed: exited with code 1 on gpu-01"
    assert cluster.why(job) == ("update_halted", message)


def test_going_back_restores_the_failed_copy_at_once_and_leaves_the_others_alone():
    cluster, job = halted_update()
    untouched = cluster.attempts(job)
    cluster.apply_service(image="v1", replicas=3)
    assert images(cluster, job) == ["v1", "v1", "v1"]
    finish_update(cluster, job)
    assert (cluster.attempts(job)[1:], cluster.why(job)) == (untouched, None)


def test_a_mended_version_takes_a_halted_update_to_its_end():
    cluster, job = halted_update()
    cluster.apply_service(image="v3", replicas=3)
    assert images(cluster, job) == ["v3", "v1", "v1"]
    finish_update(cluster, job)
    assert images(cluster, job) == ["v3", "v3", "v3"]


def test_a_reboot_under_the_new_version_does_not_halt_the_update():
    cluster = Cluster(2)
    job = serve(cluster, replicas=2)
    cluster.apply_service(image="v2", replicas=2)
    cluster.obey_stops()
    cluster.end(job, 0, None, Ending.LOST, reason=Reason("host_lost", "gpu-01 rebooted"))
    cluster.wait(1)
    finish_update(cluster, job)
    assert images(cluster, job) == ["v2", "v2"]


def test_an_update_ends_though_an_old_copy_is_stranded_on_a_dead_host():
    cluster = Cluster(2)
    job = serve(cluster)
    cluster.silence("gpu-01")
    cluster.do(GiveUp(cluster.attempts(job)[0].key, Reason("host_lost", "gpu-01 was silent")))
    cluster.apply_service(image="v2")
    finish_update(cluster, job)
    assert images(cluster, job) == ["v2"]


def test_an_update_passes_a_draining_host_by():
    cluster = Cluster(2)
    job = serve(cluster, placement=Placement.EVERY_NODE)
    cluster.do(Drain("gpu-01"))
    cluster.obey_stops()
    cluster.apply_service(image="v2", placement=Placement.EVERY_NODE)
    finish_update(cluster, job)
    cluster.do(Resume("gpu-01"))
    assert images(cluster, job) == ["v2", "v2"]


def test_a_gang_service_is_updated_as_a_whole():
    cluster = Cluster(2)
    job = serve(cluster, nodes=2)
    cluster.apply_service(image="v2", nodes=2)
    assert images(cluster, job) == ["v1!", "v1!"]
    finish_update(cluster, job)
    assert images(cluster, job) == ["v2", "v2"]


def test_scaling_restarts_nothing():
    cluster = Cluster(3)
    job = serve(cluster, replicas=2)
    first = cluster.attempts(job, 0)
    cluster.apply_service(image="v1", replicas=3)
    assert images(cluster, job) == ["v1", "v1", "v1"]
    cluster.apply_service(image="v1", replicas=1)
    cluster.obey_stops()
    assert (cluster.live(), len(cluster.view(job).tasks)) == (first, 1)
    cluster.apply_service(image="v1", replicas=2)
    assert [attempt.key.number for attempt in cluster.attempts(job)] == [1, 2]


def test_scaling_down_keeps_the_copies_that_serve():
    cluster = Cluster(2)
    job = serve(cluster, replicas=2)
    cluster.end(job, 0, code=1)
    cluster.apply_service(image="v1", replicas=1)
    cluster.wait(60)
    assert (cluster.where(job), images(cluster, job)) == (["gpu-02"], ["v1"])


@pytest.mark.parametrize(
    ("keys", "code"),
    [({"service": False}, "name_in_use"), ({"placement": Placement.HEAD}, "cannot_update")],
)
def test_a_change_that_cannot_roll_is_refused(keys, code):
    cluster = Cluster(1)
    job = serve(cluster)
    assert cluster.apply_service(image="v2", **keys).refusal.code == code
    assert images(cluster, job) == ["v1"]


def test_an_updated_copy_keeps_its_room_on_a_full_cluster():
    cluster = Cluster(hosts=1, gpus=1)
    service = cluster.apply_service(gpus=1, command=("serve", "1")).job
    cluster.start(service)
    waiter = cluster.submit("bob", gpus=1, priority=5)
    cluster.apply_service(gpus=1, command=("serve", "2"))
    cluster.obey_stops()
    assert [attempt.key.job for attempt in cluster.live()] == [service]
    assert cluster.view(waiter).state == "pending"
    assert cluster.view(service).tasks[0].restarted.code == "updated"


@pytest.mark.parametrize("keys", [{"replicas": 3}, {"placement": Placement.EVERY_NODE}])
def test_an_update_at_once_replaces_every_copy_and_no_failure_halts_it(keys):
    cluster, keys = Cluster(3), {"update_at_once": True, **keys}
    job = serve(cluster, gpus=8, **keys)
    cluster.silence("gpu-03")
    cluster.apply_service(image="v2", gpus=8, **keys)
    assert images(cluster, job) == ["v1!", "v1!", "v1!"]
    cluster.obey_stops()
    cluster.end(job, 0, code=1)
    assert cluster.state.jobs[job].halted is None
    assert cluster.apply_service(image="v2", gpus=8, **keys).action == "unchanged"
    cluster.wait(1)
    cluster.silence("gpu-03", False)
    cluster.obey_stops()
    assert (images(cluster, job), cluster.view(job).updating) == (["v2", "v2", "v2"], False)


def test_changing_only_the_manner_of_updates_restarts_nothing():
    cluster = Cluster(2)
    job = serve(cluster, replicas=2)
    assert cluster.apply_service(image="v1", replicas=2, update_at_once=True).action == "updated"
    assert images(cluster, job) == ["v1", "v1"]
