"""What people see of an array, cancelling parts of it, and running it again."""

import json
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from nodeagent.api import shapes
from nodeagent.client.records import JobInfo
from nodeagent.cluster.assignments import assignment
from nodeagent.codec import Codec
from nodeagent.ctl.prospect import ProspectNews
from nodeagent.ctl.sweep import sweep_summary
from nodeagent.errors import Reason, Refusal
from nodeagent.jobfile.arrays import array, index_list
from nodeagent.model.launch import AttemptKey, Owner, Stamp
from nodeagent.model.reports import AttemptReport, Phase
from nodeagent.model.spec import Placement
from nodeagent.model.task import Stage
from nodeagent.state.cancellations import (
    RANGES_IN_A_STEP,
    CancelOwn,
    CancelTasks,
    in_steps,
    own_work,
)
from nodeagent.state.job_commands import Observe, Submit
from nodeagent.state.reruns import rerun_of
from nodeagent.state.task_views import TaskFilter, page_of, runs_of
from nodeagent.state.views import JobView, State, Viewer
from tests.schedule.harness import ROOT, Cluster, user

ALICE, BOB = user("alice"), user("bob")
FAILED, CANCELLED = [Stage.FAILED], [Stage.CANCELLED]


@pytest.fixture
def cluster():
    cluster = Cluster(hosts=2, gpus=2)
    cluster.state.level = 2
    for host in cluster.state.hosts.values():
        cluster.state.put_host(replace(host, facts=replace(host.facts, level=2)))
    return cluster


def sweep(cluster, text, **keys):
    fields = array(text)
    return cluster.submit(
        gpus=1, **{"array": fields} if isinstance(fields, int) else fields, **keys
    )


def finish(cluster, job, failing=(), below=10**9):
    while live := [it for it in cluster.state.jobs[job].live_attempts() if it.key.rank < below]:
        cluster.end_attempt(live[0], code=3 if live[0].key.rank in failing else 0)


def shown(cluster, job):
    return shapes.job(cluster.view(job))


def counts(cluster, job):
    return {state: number for state, number in shown(cluster, job)["counts"].items() if number}


def cancel_tasks(cluster, job, text, by=ALICE):
    return cluster.do(CancelTasks(job, by, index_list(text)))


def viewer(cluster):
    return Viewer(cluster.state, lambda job, task: Reason("no_room", ""), lambda attempt: None)


def all_pages(cluster, job, wanted, start=0):
    ranks = []
    while start is not None:
        page = page_of(viewer(cluster), cluster.state.jobs[job], wanted, start, 7)
        ranks, start = ranks + [task.rank for task in page.tasks], page.resume
    return ranks


def rerun(cluster, job, stages=(), by=ALICE):
    return rerun_of(cluster.state.jobs[job], by, stages)


def submit_again(cluster, job, stages):
    again = rerun(cluster, job, stages)
    return cluster.do(Submit(f"{job}+", again.owner, again.spec)).job


def test_two_failures_in_500_are_counted_named_and_not_taken_for_500_gpus(cluster):
    job = sweep(cluster, "500")
    finish(cluster, job, failing=(317, 437), below=450)
    assert counts(cluster, job) == {"succeeded": 448, "failed": 2, "starting": 4, "pending": 46}
    assert shown(cluster, job)["gpus"] == 4
    assert cluster.why(job)[1].startswith("2 of 500 tasks failed; task 454: ")
    finish(cluster, job)
    shape = shown(cluster, job)
    assert (shape["array"], shape["task_count"], shape["gpus"]) == ("500", 500, 1)
    assert [task["rank"] for task in shape["tasks"] if task["state"] == "failed"] == [317, 437]
    assert cluster.why(job)[1].startswith("2 of 500 tasks failed; task 317: exited with code 3")
    assert len(shape["counts"]) == 8 and shape["exit_code"] == 3


def test_a_waiting_gang_shows_the_gpus_of_all_its_tasks(cluster):
    assert shown(cluster, cluster.submit(nodes=3, gpus=2))["gpus"] == 6


def test_the_view_of_100_000_tasks_has_few_and_counts_all(cluster):
    job = sweep(cluster, "100000")
    finish(cluster, job, failing=range(5, 40, 3), below=50)
    ranks = [task["rank"] for task in shown(cluster, job)["tasks"]]
    assert ranks == [0, *range(5, 35, 3), 50, 51, 52, 53, 54]
    assert counts(cluster, job) == {"succeeded": 38, "failed": 12, "starting": 4, "pending": 99946}
    assert viewer(cluster).job(cluster.state.jobs[job], 777).tasks[-1].rank == 777
    cluster.cancel(job)
    cluster.obey_stops()
    assert counts(cluster, job) == {"succeeded": 38, "failed": 12, "cancelled": 99950}
    assert cluster.why(job) == ("cancelled", "cancelled by root, after 12 of 100000 tasks failed")


def test_a_view_from_the_last_release_is_counted_from_its_tasks(cluster):
    job = sweep(cluster, "6")
    cluster.end(job, 0, code=1)
    codec, view = Codec(JobView), replace(cluster.view(job), gpus=None)
    view.counts.clear()
    shape = shapes.job(codec.decode(codec.encode(view)))
    assert (shape["counts"], shape["gpus"]) == (shown(cluster, job)["counts"], 4)
    older = {key: value for key, value in shape.items() if key not in ("counts", "task_count")}
    assert JobInfo.from_json(older).counts == {"failed": 1, "starting": 4, "pending": 1}


@pytest.mark.parametrize("text", ["9%2", "2000%2"])
def test_only_a_task_that_its_limit_keeps_back_says_so(cluster, text):
    holder = cluster.submit(nodes=2, gpus=2)
    job = sweep(cluster, text)
    assert cluster.why(job)[0] == "no_room"
    cluster.end(holder)
    assert cluster.why(job)[0] == "array_limit" and len(cluster.attempts(job)) == 2


def test_any_tasks_of_a_large_array_with_gaps_can_be_listed(cluster):
    job = sweep(cluster, "1-12,20-9000:2")
    finish(cluster, job, failing=(3, 4, 22), below=24)
    cluster.start(job, 26)
    cancel_tasks(cluster, job, "8998")
    assert all_pages(cluster, job, TaskFilter((State.FAILED,)), 4) == [4, 22]
    assert all_pages(cluster, job, TaskFilter((State.RUNNING, State.CANCELLED))) == [26, 8998]
    assert all_pages(cluster, job, TaskFilter(started=True)) == [*range(1, 13), *range(20, 32, 2)]
    among = TaskFilter(among=index_list("2-11:3,15,8995-9999"))
    assert all_pages(cluster, job, among) == [2, 5, 8, 11, 8996, 8998, 9000]
    runs = list(runs_of(viewer(cluster), cluster.state.jobs[job]))
    assert runs[:4] == [
        (1, 2, "succeeded"),
        (3, 4, "failed"),
        (5, 12, "succeeded"),
        (20, 20, "succeeded"),
    ]
    assert (26, 26, "running") in runs and runs[-2:] == [
        (8998, 8998, "cancelled"),
        (9000, 9000, "pending"),
    ]


def test_cancelled_tasks_are_shown_as_such_while_the_rest_go_on(cluster):
    job = sweep(cluster, "1-8", retries=2)
    assert cancel_tasks(cluster, job, "2,7-99").action == "done"
    assert counts(cluster, job) == {"starting": 3, "stopping": 1, "pending": 2, "cancelled": 2}
    cluster.obey_stops()
    reasons = {
        it.rank: it.reason.message for it in cluster.view(job).tasks if it.state == "cancelled"
    }
    assert reasons == dict.fromkeys((2, 7, 8), "cancelled by alice")
    assert cancel_tasks(cluster, job, "2").action == "unchanged"


def test_a_wrong_request_cancels_no_task(cluster):
    job, gang = sweep(cluster, "1-8"), cluster.submit(nodes=2)
    before = dict(cluster.state.jobs)
    assert cancel_tasks(cluster, job, "2", BOB).refusal.code == "forbidden"
    assert "no task 70;" in cancel_tasks(cluster, job, "2,70").refusal.message
    assert cancel_tasks(cluster, gang, "1").refusal.code == "not_an_array"
    assert cluster.state.jobs == before


@pytest.mark.parametrize(
    "keys", [{"nodes": 1}, {"service": True}, {"placement": Placement.EVERY_NODE, "node": "gpu-01"}]
)
def test_what_is_no_array_is_cancelled_whole_even_with_one_task(cluster, keys):
    before = cluster.state.jobs[job := cluster.submit(**keys)]
    assert len(before.tasks) == 1
    assert cancel_tasks(cluster, job, str(before.tasks.ranks[0])).refusal.code == "not_an_array"
    assert cluster.state.jobs[job] is before


def test_the_task_of_an_array_of_one_stays_cancelled(cluster):
    cancel_tasks(cluster, job := sweep(cluster, "1", retries=2), "0")
    cluster.obey_stops()
    assert cluster.view(job).state == "cancelled"


def test_a_long_list_of_tasks_is_checked_whole_and_cancelled_in_short_steps(cluster):
    job, chosen = sweep(cluster, "9000"), sorted(random.Random(1).sample(range(9000), 4500))
    with pytest.raises(Refusal, match="no task 9000;"):
        in_steps(job, range(9000), index_list([*chosen, 9000]))
    assert in_steps(job, range(9000), index_list([*range(5000)])) == [index_list("0-4999")]
    steps = in_steps(job, range(9000), index_list(chosen))
    assert max(map(len, steps)) == RANGES_IN_A_STEP
    running = {it.key.rank for it in cluster.attempts(job)}
    for step in steps:
        cluster.do(CancelTasks(job, ALICE, step))
        cluster.obey_stops()
    tasks = cluster.state.jobs[job].tasks
    assert list(tasks.ranks_in(Stage.CANCELLED)) == chosen
    assert set(filter(tasks.has_run, chosen)) <= running


def test_a_cancelled_sweep_tells_how_to_run_the_rest(cluster):
    def hint():
        record = json.loads(json.dumps(shown(cluster, job)))
        return sweep_summary(None, JobInfo.from_json(record))[-1]

    cancel_tasks(cluster, job := sweep(cluster, "6"), "5")
    assert hint().endswith(f"`nodeagentctl rerun --cancelled {job}`.")
    cluster.end(job, 1, code=1)
    assert hint().endswith(f"rerun --failed {job}`; add --cancelled for what was cancelled.")


def test_a_sweep_whose_dependency_failed_tells_to_rerun_that_first(cluster):
    job = sweep(cluster, "3", after=(prep := cluster.submit(),))
    cluster.end(prep, code=1)
    hint = sweep_summary(None, JobInfo.from_json(json.loads(json.dumps(shown(cluster, job)))))[-1]
    assert hint.endswith(f"had to succeed first, and then `nodeagentctl rerun {job}`.")


def test_cancelling_ones_own_starts_none_of_them_and_spares_the_rest(cluster):
    running = cluster.submit(nodes=2, gpus=2)
    waiting = [sweep(cluster, "150") for _ in range(5)]
    follower = cluster.submit(after_any=(waiting[0],))
    service, bobs = cluster.submit(service=True, name="web"), cluster.submit("bob", gpus=9)
    kept, *steps = own_work(cluster.state, "alice")
    assert kept.services == ("web",) and len(steps) == 2
    for step in steps:
        cluster.do(CancelOwn(replace(ALICE, admin=True), (*step.jobs, bobs, "gone")))
        cluster.obey_stops()
    assert set(cluster.state.unfinished) == {service, bobs}
    assert cluster.placed == [running, service] and cluster.view(follower).state == "cancelled"


def test_an_adopted_job_is_not_roots_own(cluster):
    report = AttemptReport(AttemptKey("abcdef012345", 0, 1), Phase.RUNNING)
    cluster.do(Observe("gpu-01", (report,)))
    assert cluster.view("abcdef012345").owner == "root"
    own = cluster.submit("root")
    assert [job for step in own_work(cluster.state, "root") for job in step.jobs] == [own]


def test_failed_tasks_run_again_under_their_indexes_and_see_the_first_count(cluster):
    before = cluster.submit()
    job = sweep(cluster, "10-29%3", env={"A": "1"}, after=(before,))
    cluster.end(before)
    finish(cluster, job, failing=(12, 27))
    for ranks in ([12, 27], [27]):
        job = submit_again(cluster, job, FAILED)
        given = [assignment(cluster.state, it, Stamp()) for it in cluster.attempts(job)]
        assert [it.key.rank for it in given] == ranks
        assert (given[0].env, given[0].launch.env) == ({"NODEAGENT_TASKS": "20"}, {"A": "1"})
        finish(cluster, job, failing=(27,))
    assert (shown(cluster, job)["array"], shown(cluster, job)["after"]) == ("27-27%3", ())


def test_unfinished_and_cancelled_tasks_are_left_out_with_a_word(cluster):
    job = sweep(cluster, "6")
    cancel_tasks(cluster, job, "5")
    with pytest.raises(Refusal, match="no failed task so far; --cancelled"):
        rerun(cluster, job, FAILED)
    cluster.end(job, 1, code=1)
    again = rerun(cluster, job, FAILED)
    assert again.spec.indexes == "1"
    assert "4 unfinished tasks" in again.warnings[0] and "1 cancelled task" in again.warnings[1]
    assert rerun(cluster, job, FAILED + CANCELLED).spec.indexes == "1,5"


def test_a_plain_job_and_a_gang_run_again_whole_and_only_if_they_failed(cluster):
    plain, gang, good = cluster.submit(), cluster.submit(nodes=2), cluster.submit()
    cluster.end(plain, code=1)
    cluster.end(gang, 1, code=1)
    cluster.obey_stops()
    cluster.end(good)
    for job in (plain, gang):
        assert rerun(cluster, job, FAILED).spec == cluster.state.jobs[job].spec
    with pytest.raises(Refusal, match="has no failed task, and is succeeded"):
        rerun(cluster, good, FAILED)
    assert rerun(cluster, good).spec == cluster.state.jobs[good].spec


def test_an_every_node_job_runs_again_where_it_failed(cluster):
    job = cluster.submit(placement=Placement.EVERY_NODE)
    cluster.end(job, 0)
    cluster.end(job, 1, code=1)
    assert cluster.where(submit_again(cluster, job, FAILED)) == ["gpu-02"]


def test_no_one_gains_rights_by_a_rerun(cluster):
    job = cluster.submit()
    with pytest.raises(Refusal, match="belongs to alice"):
        rerun(cluster, job, by=BOB)
    assert rerun(cluster, job, by=ROOT).owner == ALICE
    as_admin = replace(cluster.state.jobs[job], owner=Owner("alice", 7, 7, admin=True))
    assert rerun_of(as_admin, ALICE, ()).owner == ALICE
    with pytest.raises(Refusal, match="Ray cluster"):
        rerun(cluster, cluster.submit(stop_gently=True))
    with pytest.raises(Refusal, match="no record"):
        rerun_of(replace(as_admin, adopted=True), ROOT, ())


def test_a_long_wait_in_a_moving_queue_takes_few_lines():
    news, start = ProspectNews(), datetime.now(UTC) + timedelta(hours=3)

    def told(second, position, shift=0):
        moment = start + timedelta(seconds=shift)
        job = JobInfo(state="pending", queue_position=position, expected_start=moment)
        return news.take(job, second)

    lines = [line for second in range(3600) if (line := told(second, 4000 - second))]
    assert len(lines) == 8 and lines[0].startswith("is number 4000 in the queue, and should start")
    assert told(5000, 1) and not told(7000, 1, shift=20) and told(9000, 1, shift=600)
