"""`after` and `after_any`, as the ledger decides them."""

from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.dependency import Dependency, JobEnd
from nodeagent.model.spec import OnLost
from nodeagent.notify.digests import next_digest, topics_of
from nodeagent.notify.payload import payload_of
from nodeagent.state import cluster_state, dependencies
from nodeagent.state.batch import BatchedJob, SubmitMany
from nodeagent.state.cluster_state import ClusterState, Recovery
from nodeagent.state.command import apply
from nodeagent.state.host_commands import Accounted, Forget
from nodeagent.state.job_commands import Cancel, GiveUp
from nodeagent.state.queue_commands import HoldJob, TellDependents
from nodeagent.state.replica import SNAPSHOT, SnapshotState
from tests.schedule.harness import ROOT, Cluster, spec, user
from tests.schedule.test_excluded_hosts import upgraded
from tests.schedule.test_recovery import report
from tests.state.test_stuck import stick

SILENT = Reason("host_lost", "it was silent")


@pytest.fixture
def cluster():
    return upgraded(Cluster(3))


def restored(state):
    stored = SNAPSHOT.encode(SnapshotState(state=state.freeze()))
    return ClusterState(SNAPSHOT.decode(stored).state)


def recover(cluster):
    cluster.state = restored(cluster.state)
    cluster.state.recovery = Recovery(cluster.state.submissions, tuple(cluster.state.hosts), 0.0)
    cluster.elect()
    cluster.settle()


def hear_from_all(cluster):
    for node in list(cluster.state.hosts):
        cluster.do(Accounted(node))


def test_a_job_starts_once_all_that_it_names_are_over(cluster):
    prep, other = cluster.submit(name="prep"), cluster.submit("bob")
    job = cluster.submit(after=(prep,), after_any=(other,), array=2)
    waits = f"waits for job {prep} (prep) to succeed, and for job {other} to end"
    assert cluster.why(job) == ("dependency", waits)
    cluster.end(other, code=1)
    assert cluster.why(job)[1] == f"waits for job {prep} (prep) to succeed"
    cluster.do(HoldJob(prep, ROOT))
    assert cluster.why(job)[1].endswith(f"; {prep} is held by root") and not cluster.where(job)
    cluster.end(prep)
    assert len(cluster.where(job)) == 2


def test_a_retry_is_no_failure_and_one_failed_task_of_an_array_is(cluster):
    sweep = cluster.submit(array=2, retries=1)
    job = cluster.submit(after=(sweep,))
    cluster.end(sweep, 0, code=1)
    cluster.end(sweep, 1)
    assert cluster.why(job)[0] == "dependency"
    cluster.end(sweep, 0, code=1)
    assert cluster.view(job).state == "cancelled"


def test_a_failure_cancels_a_chain_and_each_job_says_where_that_began(cluster):
    first = cluster.submit(name="prep")
    second = cluster.submit(after=(first,))
    third = cluster.submit(after=(second,))
    last, tidy = cluster.submit(after=(third,)), cluster.submit(after_any=(third,))
    cluster.end(first, code=3)
    why = f"job {first} (prep), which had to succeed first, failed"
    assert cluster.why(second) == ("dependency_failed", why)
    why = (
        f"job {third}, which had to succeed first, was cancelled because job {first} (prep) failed"
    )
    assert cluster.why(last) == ("dependency_failed", why) and cluster.where(tidy)


def test_after_any_waits_until_a_cancelled_job_has_stopped_and_after_does_not(cluster):
    first = cluster.submit()
    job, tidy = cluster.submit(after=(first,)), cluster.submit(after_any=(first,))
    cluster.cancel(first)
    late, late_tidy = cluster.submit(after=(first,)), cluster.submit(after_any=(first,))
    assert cluster.view(job).state == cluster.view(late).state == "cancelled"
    assert not cluster.where(tidy) and not cluster.where(late_tidy)
    cluster.obey_stops()
    assert cluster.where(tidy) and cluster.where(late_tidy)


@pytest.mark.parametrize(("on_lost", "waits"), [(OnLost.REPLACE, True), (None, False)])
def test_it_waits_for_a_replaced_task_unless_that_had_to_pause(cluster, on_lost, waits):
    first = cluster.submit(retries=1, on_lost=on_lost)
    job, (lost,) = cluster.submit(after=(first,)), cluster.attempts(first)
    cluster.silence(lost.node)
    cluster.do(GiveUp(lost.key, SILENT))
    cluster.end(first)
    assert cluster.view(first).state == "succeeded" and bool(cluster.where(job)) is not waits
    if waits:
        assert f"may still run on {lost.host}" in cluster.why(job)[1]
        late = cluster.submit(after=(first,))
        assert not cluster.where(late)
        cluster.do(Forget(lost.node))
        assert cluster.where(job) and cluster.where(late)


def test_it_does_not_wait_for_a_process_that_is_killed_but_stuck(cluster):
    first = cluster.submit(on_lost=OnLost.REPLACE)
    job = cluster.submit(after=(first,))
    stick(cluster, cluster.attempts(first)[0], code=0)
    assert cluster.where(job)


@pytest.mark.parametrize(
    ("end", "key", "state"),
    [
        (JobEnd.SUCCEEDED, "after", "starting"),
        (JobEnd.FAILED, "after", "cancelled"),
        (JobEnd.FAILED, "after_any", "starting"),
    ],
)
def test_a_job_that_only_the_history_has_counts_as_it_was_looked_up(cluster, end, key, state):
    submit = cluster.submission(**{key: ("prep",)})
    job = cluster.do(replace(submit, looked_up={"prep": Dependency("old", "prep", end)})).job
    assert (cluster.view(job).state, getattr(cluster.view(job), key)) == (state, ("old",))


def test_a_job_that_left_since_the_look_up_or_can_never_succeed_is_refused(cluster):
    gone = replace(cluster.submission(after=("prep",)), looked_up={"prep": Dependency("old")})
    assert cluster.do(gone).refusal.code == "unknown_dependency"
    service = cluster.apply_service().job
    assert "never succeeds" in cluster.do(cluster.submission(after=(service,))).refusal.message
    assert list(cluster.state.jobs) == [service]


def test_a_repeated_request_is_the_same_job_though_the_name_has_passed_on(cluster):
    first = cluster.submit(name="step")
    submit = cluster.submission(name="step", after=("step",))
    job = cluster.do(replace(submit, looked_up={"step": Dependency(first)})).job
    for looked_up in ({}, {"step": Dependency(job)}):
        for repeat in (submit, replace(submit, job="new", by_name=True)):
            outcome = cluster.do(replace(repeat, looked_up=looked_up))
            assert (outcome.action, outcome.job) == ("unchanged", job)
    other = replace(submit, spec=replace(submit.spec, after=("other",)))
    assert cluster.do(other).refusal.code == "key_reused"


def test_a_service_waits_for_its_first_start_only(cluster):
    first, second = cluster.submit(), cluster.submit()
    service = cluster.apply_service(after=(first,)).job
    assert cluster.apply_service().refusal.code == "cannot_update"
    assert cluster.apply_service(after=(first,), replicas=2).action == "updated"
    assert not cluster.where(service)
    cluster.end(first)
    assert len(cluster.where(service)) == 2
    assert cluster.apply_service(replicas=2).action == "unchanged"
    assert cluster.apply_service(after=(second,)).refusal.code == "cannot_update"


def test_a_batch_is_a_pipeline_or_is_refused_whole(cluster, monkeypatch):
    monkeypatch.setattr(cluster_state, "HISTORY_ATTEMPTS", 1)
    failed = cluster.submit()
    cluster.end(failed, code=1)
    names = {"a": (), "b": ("a",), "c": (failed,), "d": ("c",), "e": (failed, "c")}
    jobs = tuple(BatchedJob(job, spec(after=after)) for job, after in names.items())
    refusal = cluster.do(SubmitMany(user("ann"), (*jobs, BatchedJob("f", spec(after=("g",))))))
    assert refusal.refusal.message.startswith("jobs[5]: ") and "a" not in cluster.state.jobs
    assert cluster.do(SubmitMany(user("ann"), jobs)).action == "created"
    assert list(cluster.state.unfinished) == ["a", "b"] and not cluster.where("b")
    assert [job.id for job in cluster.state.for_history] == [failed, "c", "d", "e"]


@pytest.mark.parametrize("is_chain", [True, False])
def test_a_long_cascade_goes_in_steps_and_alike_from_any_snapshot(cluster, monkeypatch, is_chain):
    monkeypatch.setattr(cluster_state, "HISTORY_ATTEMPTS", 20)
    monkeypatch.setattr(dependencies, "TOLD_IN_AN_ENTRY", 15)
    state, root = cluster.state, cluster.submit(node="nowhere")
    last = root
    for _ in range(110):
        last = cluster.commit(cluster.submission(after=(last if is_chain else root,))).job
    copy, command, steps = restored(state), Cancel(root, ROOT), 0
    while state.unfinished:
        before = len(state.unfinished)
        cluster.commit(command), apply(copy, command, cluster.now)
        assert 0 < before - len(state.unfinished) <= dependencies.TOLD_IN_AN_ENTRY
        assert copy.freeze() == state.freeze()
        copy, command, steps = restored(state), TellDependents(), steps + 1
    assert steps > 5 and root not in state.jobs and not state.dependents.notices
    assert f"job {root}" in cluster.why(last)[1]

    digest = next_digest(topics_of(state.event_log.after(0)), {}, cluster.now)
    assert b"lab: 110 jobs of alice were cancelled. The last" in payload_of("lab", digest.news)


def test_a_wide_cascade_takes_turns_with_another_pipeline(cluster):
    root, first = cluster.submit(node="nowhere"), cluster.submit("bob", node="nowhere")
    job = cluster.submit("bob", after_any=(first,))
    for _ in range(700):
        cluster.commit(cluster.submission(after=(root,)))
    for command in (Cancel(root, ROOT), Cancel(first, ROOT), TellDependents(), TellDependents()):
        cluster.commit(command)
    assert cluster.state.placeable(job) and cluster.state.dependents.notices


def test_a_failure_during_a_recovery_counts_only_once_every_host_is_heard(cluster):
    firsts = [cluster.submit(node="gpu-01"), cluster.submit(node="gpu-01")]
    spared, doomed = (cluster.submit(after=(first,)) for first in firsts)
    recover(cluster)
    for first in firsts:
        cluster.end(first, code=1)
    report(cluster, "gpu-02", firsts[0], number=2, code=0)
    assert cluster.view(doomed).state == "pending"
    hear_from_all(cluster)
    assert cluster.where(spared) and cluster.view(doomed).state == "cancelled"


def test_a_job_that_is_gone_after_a_recovery_leaves_none_waiting(cluster, monkeypatch):
    monkeypatch.setattr(cluster_state, "HISTORY_ATTEMPTS", 1)
    first, other = cluster.submit(), cluster.submit()
    job, tidy = cluster.submit(after=(first,)), cluster.submit(after_any=(first,))
    recover(cluster)
    cluster.end(first, code=1), cluster.end(other)
    assert first not in cluster.state.jobs
    hear_from_all(cluster)
    assert "was lost in the recovery" in cluster.why(job)[1] and cluster.where(tidy)


def test_a_job_that_a_recovery_finds_running_waits_no_more(cluster):
    first = cluster.submit()
    job = cluster.submit(after=(first,))
    recover(cluster)
    report(cluster, "gpu-02", job)
    hear_from_all(cluster)
    cluster.end(first, code=1)
    assert cluster.view(job).state == "running"
