"""The cluster's default and longest `timeout`."""

from dataclasses import replace

import pytest

from nodeagent.cluster.assignments import assignment
from nodeagent.errors import Reason
from nodeagent.model.launch import Stamp
from nodeagent.model.policy import Policy
from nodeagent.model.reports import Ending
from nodeagent.state.batch import BatchedJob, SubmitMany
from nodeagent.state.cluster_commands import RaiseLevel, SetPolicy
from tests.schedule.harness import ROOT, Cluster, spec, user
from tests.state.test_dependencies import restored


@pytest.fixture
def cluster():
    cluster = Cluster(1)
    cluster.do(RaiseLevel(2))
    return cluster


def enforced(cluster, job):
    (attempt,) = cluster.attempts(job)
    return assignment(cluster.state, attempt, Stamp(0, 1, 1)).launch.timeout


def test_a_job_keeps_the_limit_that_held_when_it_was_submitted(cluster):
    jobs = [cluster.submit(), cluster.submit(timeout=9000)]
    cluster.do(SetPolicy({"max_timeout": 7200}))
    jobs.append(cluster.submit())
    cluster.do(SetPolicy({"default_timeout": 60}))
    jobs += [cluster.submit(), cluster.submit(timeout=7200), cluster.submit(service=True)]
    assert restored(cluster.state).policy == Policy(60, 7200)
    cluster.do(SetPolicy({"default_timeout": None, "max_timeout": None}))
    jobs.append(cluster.submit())
    limits = [None, 9000, 7200, 60, 7200, None, None]
    assert [enforced(cluster, job) for job in jobs] == limits
    assert [cluster.view(job).timeout for job in jobs] == limits


def test_more_than_the_longest_is_only_for_admins_and_for_what_was_taken_before(cluster):
    earlier = cluster.submission(by_name=True, name="long", timeout=9000)
    cluster.do(earlier)
    cluster.do(SetPolicy({"max_timeout": 3600}))
    assert cluster.do(earlier).action == cluster.do(replace(earlier, job="x")).action == "unchanged"
    submit = cluster.submission(timeout=3601)
    assert "at most 1h, not 1h1s" in cluster.do(submit).refusal.message
    jobs = (BatchedJob("a", spec()), BatchedJob("b", submit.spec))
    assert cluster.do(SubmitMany(user("ann"), jobs)).refusal.message.startswith("jobs[1]: ")
    assert list(cluster.state.jobs) == [earlier.job]
    assert cluster.do(replace(submit, owner=ROOT)).action == "created"


def test_the_reason_says_when_the_limit_was_the_clusters(cluster):
    cluster.do(SetPolicy({"default_timeout": 60}))
    given, own = cluster.submit(), cluster.submit(timeout=60)
    for job in (given, own):
        cluster.end(job, code=143, ending=Ending.KILLED, reason=Reason("timeout", "Too long."))
    assert "the cluster's 1m" in cluster.why(given)[1]
    assert cluster.why(own) == ("timeout", "Too long.")


def test_the_default_cannot_be_longer_than_the_longest(cluster):
    cluster.do(SetPolicy({"default_timeout": 60, "max_timeout": 120}))
    for changes in ({"default_timeout": 121}, {"max_timeout": 59}):
        assert cluster.do(SetPolicy(changes)).refusal.code == "bad_request"
    assert cluster.state.policy == Policy(60, 120)


@pytest.mark.parametrize(("timeout", "most"), [(None, 300), (600, 3300)])
def test_a_long_grace_is_no_way_round_the_longest(cluster, timeout, most):
    cluster.do(SetPolicy({"max_timeout": 3600}))
    refusal = cluster.do(cluster.submission(timeout=timeout, stop_grace=most + 1)).refusal
    assert (refusal.code, "stop_grace of at most" in refusal.message) == ("timeout_too_long", True)
    assert cluster.where(cluster.submit(timeout=timeout, stop_grace=most))
