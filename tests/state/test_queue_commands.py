"""Holding a job, releasing it, and giving it another priority."""

from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.jobs import ServiceController
from nodeagent.state.cluster_commands import RaiseLevel
from nodeagent.state.queue_commands import HoldJob, ReleaseJob, SetPriority
from nodeagent.state.views import Viewer
from tests.schedule.harness import ROOT, Cluster, user

ALICE, BOB = user("alice"), user("bob")


@pytest.fixture
def cluster():
    cluster = Cluster(2, gpus=1)
    cluster.do(RaiseLevel(2))
    return cluster


def test_a_held_sweep_stops_nothing_and_starts_no_more(cluster):
    job = cluster.submit(gpus=1, array=4)
    cluster.now += 5
    cluster.do(HoldJob(job, ALICE))
    assert [attempt.stop for attempt in cluster.live()] == [None, None]
    cluster.end(job)
    assert not cluster.live()
    cluster.do(ReleaseJob(job, ALICE))
    assert [attempt.key.rank for attempt in cluster.attempts(job)] == [2, 3]


def test_a_held_job_says_who_and_since_when_also_without_a_leader(cluster):
    job = cluster.submit(gpus=2, array=2)
    cluster.now += 5
    cluster.do(HoldJob(job, ALICE))
    leaderless = Viewer(cluster.state, lambda job, task: Reason("no_quorum", ""), lambda it: None)
    for view in (cluster.view(job), leaderless.job(cluster.state.jobs[job])):
        assert view.held and view.since == cluster.now
        assert view.reason.code == "held" and view.reason.message.startswith("held by alice")
        assert {task.reason for task in view.tasks} == {view.reason}


@pytest.mark.parametrize("keys", [{"retries": 1}, {"retries": 1, "nodes": 2}, {"service": True}])
def test_a_held_job_that_runs_does_not_start_again_until_it_is_released(cluster, keys):
    job = cluster.submit(**keys)
    cluster.start(job)
    cluster.do(HoldJob(job, ALICE))
    assert (cluster.view(job).state, cluster.why(job)[0]) == ("running", "held")
    cluster.end(job, 0, code=1)
    cluster.obey_stops()
    cluster.wait(100)
    assert (cluster.view(job).state, cluster.why(job)[0]) == ("pending", "held")
    cluster.do(ReleaseJob(job, ALICE))
    cluster.wait(100)
    assert len(cluster.where(job)) == keys.get("nodes", 1)


def test_an_offer_that_is_on_its_way_comes_to_nothing_and_frees_its_room(cluster):
    cluster.claims = False
    job, other = cluster.submit(gpus=1, nodes=2), cluster.submit(gpus=1, nodes=2)
    assert len(cluster.offers) == 1
    cluster.claims = True
    cluster.do(HoldJob(job, ALICE))
    assert cluster.where(other) and not cluster.where(job)
    cluster.do(ReleaseJob(job, ALICE))
    cluster.end(other)
    assert cluster.where(job)


def test_an_owner_cannot_undo_what_an_admin_did_and_no_one_else_can_do_anything(cluster):
    job = cluster.submit(gpus=2)
    for command in (HoldJob(job, BOB), ReleaseJob(job, BOB), SetPriority(job, BOB, 1)):
        assert cluster.do(command).refusal.code == "forbidden"
    for command in (HoldJob(job, ALICE), HoldJob(job, ROOT), SetPriority(job, ROOT, -1)):
        assert cluster.do(command).action == "done"
    assert cluster.do(HoldJob(job, ALICE)).action == "unchanged"
    for command in (ReleaseJob(job, ALICE), SetPriority(job, ALICE, 9)):
        assert cluster.do(command).refusal.code == "forbidden"
    assert (cluster.view(job).held, cluster.view(job).priority) == (True, -1)
    cluster.cancel(job)
    assert cluster.do(HoldJob(job, ALICE)).refusal.code == "already_ended"
    assert cluster.why(job)[0] == "cancelled"


@pytest.mark.parametrize(("by", "order"), [(ALICE, (0,)), (ROOT, (2, 0))])
def test_only_an_admins_priority_passes_other_peoples_work(cluster, by, order):
    busy = cluster.submit("carol", gpus=1, nodes=2)
    jobs = [cluster.submit(owner, gpus=1, nodes=2) for owner in ("bob", "alice", "alice")]
    cluster.do(SetPriority(jobs[2], by, 5))
    cluster.end(busy)
    for index in order:
        cluster.end(jobs[index])


@pytest.mark.parametrize("is_held_first", [True, False])
def test_an_update_stops_no_copy_while_the_service_is_held(cluster, is_held_first):
    job = cluster.apply_service(replicas=2).job
    cluster.start(job)
    if is_held_first:
        cluster.do(HoldJob(job, ROOT))
    assert cluster.apply_service(replicas=2, command=("new",)).action == "updated"
    cluster.obey_stops()
    cluster.do(HoldJob(job, ROOT))
    cluster.start(job)
    assert [attempt.stop for attempt in cluster.attempts(job)] == [None, None]
    cluster.do(ReleaseJob(job, ROOT))
    for _ in range(2):
        cluster.obey_stops(), cluster.start(job)
    assert [attempt.version for attempt in cluster.attempts(job)] == [2, 2]


def test_a_files_new_priority_replaces_the_owners_and_not_an_admins(cluster):
    job = cluster.apply_service().job
    for by, given, shown in ((ALICE, 7, 7), (ROOT, 8, 3)):
        cluster.do(SetPriority(job, by, 3))
        cluster.apply_service(priority=given)
        assert cluster.view(job).priority == shown


def test_a_part_of_a_larger_whole_cannot_be_held(cluster):
    class Whole(ServiceController):
        def whole_of(self, job):
            return "the Ray cluster lab"

        def variables_for(self, job, launch):
            return {}

    job = cluster.do(replace(cluster.submission(service=True), owner=ROOT)).job
    cluster.state.extensions["whole"] = Whole()
    assert "the Ray cluster lab" in cluster.do(HoldJob(job, ROOT)).refusal.message


def test_a_held_services_copy_leaves_an_unlisted_host_only_at_the_release(cluster):
    job = cluster.apply_service(hosts=("gpu-01",)).job
    cluster.do(HoldJob(job, ROOT))
    cluster.apply_service(hosts=("gpu-02",))
    assert cluster.attempts(job)[0].stop is None
    cluster.do(ReleaseJob(job, ROOT))
    cluster.obey_stops()
    assert cluster.where(job) == ["gpu-02"]
