"""A recovered ledger, whose hosts have gone on to attempts that it lacks."""

from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Ending, Phase
from nodeagent.state import job_commands
from nodeagent.state.cluster_state import Recovery
from nodeagent.state.host_commands import Accounted, Forget
from tests.schedule.harness import Cluster


def recovered_with(**keys):
    cluster = Cluster(2)
    cluster.claims = False
    job = cluster.submit(**keys)
    cluster.state.recovery = Recovery(cluster.state.submissions, tuple(cluster.state.hosts), 0.0)
    cluster.claims = True
    cluster.elect()
    cluster.settle()
    return cluster, job


def report(cluster, node, job, rank=0, number=1, code=None):
    ending = {} if code is None else {"ending": Ending.EXITED, "exit_code": code}
    phase = Phase.RUNNING if code is None else Phase.ENDED
    seen = AttemptReport(AttemptKey(job, rank, number), phase, **ending)
    cluster.do(job_commands.Observe(node, (seen,)))


def test_earlier_jobs_wait_for_every_host_and_new_ones_do_not():
    cluster, job = recovered_with()
    assert cluster.where(cluster.submit()) and not cluster.where(job)
    cluster.do(Accounted("gpu-01"))
    assert cluster.why(job)[0] == "recovering" and "what gpu-02 ran" in cluster.why(job)[1]
    cluster.do(Forget("gpu-02"))
    assert cluster.where(job) == ["gpu-01"]


def test_the_latest_attempt_that_is_found_counts():
    cluster, job = recovered_with(retries=5)
    report(cluster, "gpu-01", job, number=1)
    report(cluster, "gpu-02", job, number=3)
    assert [(a.key.number, a.stop is None) for a in cluster.live()] == [(1, False), (3, True)]
    report(cluster, "gpu-02", job, number=3, code=0)
    assert cluster.view(job).state == "succeeded"


def test_a_gang_has_no_verdict_until_every_rank_is_found():
    cluster, job = recovered_with(nodes=2)
    report(cluster, "gpu-02", job, rank=1, code=0)
    assert (cluster.view(job).state, cluster.why(job)[0]) == ("unknown", "recovering")
    report(cluster, "gpu-01", job, rank=0, code=0)
    assert cluster.view(job).state == "succeeded"


def test_a_gang_with_a_rank_that_no_host_has_is_stopped():
    cluster, job = recovered_with(nodes=2)
    report(cluster, "gpu-02", job, rank=1)
    cluster.do(Accounted("gpu-02"))
    cluster.do(Forget("gpu-01"))
    cluster.obey_stops()
    assert (cluster.view(job).state, cluster.live()) == ("failed", [])


def test_an_attempt_that_turns_up_after_the_recovery_displaces_none():
    cluster, job = recovered_with()
    for node in ("gpu-01", "gpu-02"):
        cluster.do(Accounted(node))
    before = cluster.attempts(job)
    report(cluster, "gpu-02", job, number=2)
    assert cluster.live() == before
    assert cluster.state.jobs[job].has_placed(AttemptKey(job, 0, 2))
