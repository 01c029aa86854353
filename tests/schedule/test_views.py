import pytest

from nodeagent.errors import Reason
from nodeagent.model.launch import HealthCheck
from nodeagent.model.reports import Ending
from nodeagent.model.spec import OnLost, Placement
from nodeagent.state.job_commands import Cancel
from tests.schedule.harness import Cluster, user


def summary(cluster, job):
    view = cluster.view(job)
    return view.state, view.exit_code, view.reason and view.reason.code


def test_a_job_from_submission_to_success():
    cluster = Cluster()
    job = cluster.submit(gpus=1, env={"TOKEN": "hunter2"})
    assert summary(cluster, job) == ("pending", None, "no_host_can_run")
    cluster.claims = False
    cluster.add_host("gpu-01")
    assert summary(cluster, job) == ("pending", None, "being_placed")
    cluster.claim(cluster.offers[0])
    assert summary(cluster, job) == ("starting", None, "starting")
    cluster.wait(5)
    cluster.start(job)
    assert summary(cluster, job) == ("running", None, None)
    cluster.wait(5)
    cluster.end(job)
    assert summary(cluster, job) == ("succeeded", 0, None)
    view = cluster.view(job)
    assert (view.submitted_at, view.started_at, view.ended_at) == (1000, 1005, 1010)
    assert [(t.node, t.attempt, t.gpus) for t in view.tasks] == [("gpu-01", 1, ("GPU-gpu-01-0",))]
    assert "hunter2" not in repr(view)


@pytest.mark.parametrize(
    ("ending", "code", "reason", "shown"),
    [
        (Ending.EXITED, 3, None, (3, "exited")),
        (Ending.NOT_STARTED, 127, Reason("command_not_found", ""), (127, "command_not_found")),
        (Ending.KILLED, 143, Reason("timed_out", ""), (143, "timed_out")),
        (Ending.KILLED, 0, Reason("timed_out", ""), (None, "timed_out")),
        (Ending.LOST, None, Reason("host_lost", ""), (None, "host_lost")),
    ],
)
def test_a_failed_job_says_how_it_ended_and_never_has_code_zero(ending, code, reason, shown):
    cluster = Cluster(1)
    job = cluster.submit()
    cluster.end(job, code=code, ending=ending, reason=reason)
    assert summary(cluster, job) == ("failed", *shown)


def test_a_cancelled_job_is_stopping_until_its_host_confirms():
    cluster = Cluster(1)
    running, waiting = cluster.submit(gpus=8, retries=3), cluster.submit(gpus=8)
    assert cluster.do(Cancel(running, user("bob"))).refusal.code == "forbidden"
    cluster.cancel(waiting)
    cluster.cancel(running)
    assert summary(cluster, waiting) == ("cancelled", None, "cancelled")
    assert summary(cluster, running) == ("stopping", None, "cancelled")
    cluster.obey_stops()
    assert summary(cluster, running) == ("cancelled", 143, "cancelled")


def test_an_array_runs_on_after_a_failure_and_ends_with_its_code():
    cluster = Cluster(1)
    job = cluster.submit(array=3)
    cluster.start(job)
    cluster.end(job, 1, code=5)
    assert summary(cluster, job) == ("running", None, "exited")
    cluster.end(job)
    assert summary(cluster, job) == ("failed", 5, "exited")
    assert cluster.why(job)[1] == "1 of 3 tasks failed; task 1: exited with code 5 on gpu-01"


def test_cancelling_an_array_leaves_the_results_that_it_had():
    cluster = Cluster(1)
    job = cluster.submit(gpus=8, array=4)
    cluster.end(job)
    cluster.end(job, code=5)
    cluster.cancel(job)
    cluster.obey_stops()
    states = [task.state for task in cluster.view(job).tasks]
    assert states == ["succeeded", "failed", "cancelled", "cancelled"]


@pytest.mark.parametrize(
    ("keys", "next_step"),
    [
        ({}, "waiting for it to return, or for `nodeagentctl node forget gpu-01`"),
        # A lone host's task has no other hosts by which to pause.
        ({"retries": 1}, "waiting for it to return, or for `nodeagentctl node forget gpu-01`"),
        ({"on_lost": OnLost.REPLACE}, "the task starts elsewhere after 120 s of silence"),
        ({"service": True}, "the task starts elsewhere once the host is gone for 10 s"),
    ],
)
def test_a_job_on_a_silent_host_says_since_when_and_what_comes_next(keys, next_step):
    cluster = Cluster(1)
    job = cluster.submit(**keys)
    cluster.wait(30)
    cluster.silence("gpu-01")
    assert (cluster.view(job).state, cluster.view(job).since) == ("unknown", 1030)
    assert cluster.why(job) == ("host_silent", f"gpu-01 is not answering; {next_step}")


def test_a_service_is_not_ready_until_its_health_check_passes():
    cluster = Cluster(1)
    job = cluster.submit(service=True, health=HealthCheck(port=8000))
    cluster.start(job, ready=False)
    assert summary(cluster, job) == ("running", None, "not_ready")
    cluster.start(job)
    assert summary(cluster, job) == ("running", None, None)


def test_an_every_node_service_that_matches_no_host_says_so():
    cluster = Cluster(1)
    job = cluster.submit(service=True, placement=Placement.EVERY_NODE, labels={"role": "edge"})
    assert summary(cluster, job) == ("pending", None, "no_host_can_run")
    cluster.cancel(job)
    assert summary(cluster, job) == ("cancelled", None, "cancelled")


def test_a_job_that_a_new_leader_has_yet_to_read_is_not_said_to_be_on_offer():
    cluster = Cluster(1)
    cluster.submit(gpus=9, array=1000)
    job = cluster.submit(gpus=9)
    cluster.elect()
    assert summary(cluster, job) == ("pending", None, "no_host_can_run")
