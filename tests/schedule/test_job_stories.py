"""A job's attempts, why they ended, and the time that they lost."""

from dataclasses import replace

import pytest

from nodeagent.api import shapes
from nodeagent.client.records import JobInfo
from nodeagent.codec import Codec
from nodeagent.ctl.follow import Narrator
from nodeagent.ctl.story import show_stacks, show_story
from nodeagent.daemon.queries import GetJob, revision
from nodeagent.daemon.query_service import _in_depth
from nodeagent.errors import Reason
from nodeagent.history.records import HistoryRow, job_in
from nodeagent.model.jobs import Job
from nodeagent.model.reports import Ending, ErrorOrigin, LastError
from nodeagent.model.spec import OnLost
from nodeagent.model.stalls import STALLED, Stall
from nodeagent.state import story
from nodeagent.state.job_commands import Erase, Evict, GiveUp
from tests.schedule.harness import ROOT, Cluster, user

NO_WORK = Reason(STALLED, "no sign of work")


@pytest.fixture
def cluster():
    cluster = Cluster(4)
    cluster.state.level = 2
    return cluster


def work(cluster, job, seconds, rank=None):
    """Starts the next attempt 70 s from now, which is after any back-off."""
    cluster.wait(70)
    cluster.start(job, rank)
    cluster.wait(seconds)


def crash(cluster, job, rank=0, code=1, **more):
    cluster.end(job, rank, code, ended_at=cluster.now, **more)
    stop_the_rest(cluster)


def stop_the_rest(cluster):
    for attempt in cluster.live():
        if attempt.stop and not attempt.abandoned:
            cluster.end_attempt(attempt, 143, reason=Reason("stopped", ""), ended_at=cluster.now)


def mark(cluster, job, rank, **fields):
    record = cluster.state.jobs[job]
    task = record.tasks[rank]
    cluster.state.put_job(record.with_task(task.with_attempt(replace(task.current, **fields))))
    return task.current


def told(cluster, job, rank=None):
    return story.tell(cluster.state.jobs[job], rank, True, cluster.now)


def info(cluster, job, caller="alice"):
    query = GetJob(job, user(caller), stacks=True, story=True)
    view = _in_depth(cluster.view(job), cluster.state.jobs[job], query)
    assert revision(view) == revision(cluster.view(job))
    return JobInfo.from_json(shapes.job(view))


def test_time_is_lost_from_the_last_sign_of_work_to_the_next_start(cluster):
    job = cluster.submit(gpus=8, nodes=2, retries=3, on_lost=OnLost.REPLACE)
    work(cluster, job, 1000)
    crash(cluster, job, 1, 7)

    work(cluster, job, 2300)
    hung = mark(cluster, job, 0, stall=Stall(NO_WORK, cluster.now - 300))
    assert told(cluster, job).tasks[0].attempts[-1].lost == 300
    cluster.do(Evict(hung.key, NO_WORK))
    stop_the_rest(cluster)

    work(cluster, job, 3000)
    (off,) = cluster.attempts(job, 1)
    cluster.silence(off.node)
    cluster.wait(25)
    cluster.do(GiveUp(off.key, Reason("host_lost", "it was silent")))
    stop_the_rest(cluster)

    work(cluster, job, 4000)
    fault = Reason("gpu_lost", "Xid 79")
    cluster.do(Evict(mark(cluster, job, 1, fault=fault).key, fault))
    stop_the_rest(cluster)

    work(cluster, job, 5000)
    cluster.end(job, ended_at=cluster.now)
    (gang,) = told(cluster, job).tasks
    assert [
        (it.number, it.ran, it.end and it.end.code, it.culprit, it.used_retry, it.lost)
        for it in gang.attempts
    ] == [
        (1, 1000, "exited", 1, True, 70),
        (2, 2000, STALLED, 0, True, 370),
        (3, 3000, "host_lost", 1, False, 95),
        (4, 4000, "gpu_lost", 1, False, 70),
        (5, 5000, None, None, False, None),
    ]
    assert (gang.totals.lost, gang.retries_used, gang.retries_left) == (605, 2, 1)


def test_a_rebooted_host_lost_its_time_from_when_it_fell_silent(cluster):
    job = cluster.submit(retries=1)
    work(cluster, job, 100)
    node = cluster.attempts(job)[0].node
    for away in (10, 200):
        cluster.silence(node)
        cluster.wait(away)
        cluster.silence(node, False)
    crash(cluster, job, code=None, ending=Ending.LOST, reason=Reason("host_rebooted", ""))
    work(cluster, job, 5)
    first, second = told(cluster, job).tasks[0].attempts
    assert (first.ran, first.lost, first.used_retry) == (110, 270, False)
    assert (second.ran, second.over) == (5, False)


def test_while_a_task_waits_its_lost_time_grows(cluster):
    job = cluster.submit(retries=1)
    work(cluster, job, 100)
    cluster.claims = False
    crash(cluster, job)
    cluster.wait(500)
    assert told(cluster, job).tasks[0].totals.lost == 500


@pytest.mark.parametrize("keys", [{"service": True}, {"retries": 1000, "nodes": 3}])
def test_a_crash_loop_takes_bounded_room_and_its_totals_stay_right(cluster, keys):
    job, sizes = cluster.submit(**keys), []
    for _ in range(140):
        work(cluster, job, 100)
        crash(cluster, job)
        sizes.append(len(Codec(Job).encode(cluster.state.jobs[job])))
    (task,) = told(cluster, job).tasks
    last = 140 if "service" in keys else 141  # A job's retry has been placed at once.
    assert (task.totals.attempts, task.totals.ran, task.totals.lost) == (last, 14000, 139 * 70)
    assert [it.number for it in task.attempts] == list(range(last - 54, last + 1))
    assert sizes[-1] < 1.02 * sizes[70]
    assert not any(each.past.summaries for each in list(cluster.state.jobs[job].tasks)[1:])

    cluster.cancel(job)
    for attempt in cluster.attempts(job):
        cluster.end_attempt(attempt, None, Ending.NOT_STARTED, ended_at=cluster.now)
    stored = job_in(HistoryRow.of(cluster.state.jobs[job]).record)
    assert story.tell(stored, None, True, cluster.now + 999).tasks[0].totals == task.totals


def test_at_level_1_nothing_is_noted(cluster):
    cluster.state.level = 1
    job = cluster.submit(retries=9)
    for _ in range(7):
        work(cluster, job, 100)
        cluster.silence(node := cluster.attempts(job)[0].node)
        cluster.silence(node, False)
        crash(cluster, job)
    record = Codec(Job).encode(cluster.state.jobs[job])
    assert not any(name in record for name in (b"past", b"level", b"silent_since", b"clock_ahead"))


def test_an_array_tells_of_its_troubled_tasks_only(cluster, capsys, monkeypatch):
    monkeypatch.setattr(story, "SUMMARIES_OF_A_JOB", 12)
    job = cluster.submit(array=6, retries=20)
    for code in range(1, 11):
        work(cluster, job, 100, rank=4)
        crash(cluster, job, 4, code, tail=b"one\n\x1b]52;c;x\x07two\n")
    (task,) = told(cluster, job).tasks
    assert (task.rank, [it.number for it in task.attempts], task.totals.attempts) == (4, [10], 11)
    assert [it.number for it in told(cluster, job, 4).tasks[0].attempts] == list(range(5, 12))
    show_story(info(cluster, job), None)
    shown = capsys.readouterr().out
    assert "1 of 6 tasks lost" in shown and "exited with code 10" in shown
    assert shown.endswith("  one\n  \\x1b]52;c;x\\x07two\n")


def test_lines_and_stacks_are_for_the_owner_and_go_with_the_logs(cluster, capsys):
    job = cluster.submit(array=3)
    work(cluster, job, 100)
    for rank, stacks in enumerate(["wait (a.py:1)", "load (a.py:9)", "wait (a.py:1)"]):
        mark(cluster, job, rank, stall=Stall(NO_WORK, cluster.now, stacks))
    assert "a.py" not in str(shapes.job(cluster.view(job)))
    show_stacks(info(cluster, job), None)
    shown = capsys.readouterr().out
    assert "of tasks 0 and 2" in shown and shown.count("wait (a.py:1)") == 1

    error = LastError(ErrorOrigin.OWN, cluster.now, 5, 1, b"a.py has a bug\n")
    cluster.end(job, code=1, ended_at=cluster.now, error=error, tail=b"a.py FAILED")
    assert info(cluster, job).story.last_lines.lines == ("a.py has a bug",)
    assert "a.py" not in str(info(cluster, job, "bob").raw)
    cluster.do(Erase(job, ROOT))
    assert b"a.py" not in Codec(Job).encode(cluster.state.jobs[job])


def test_a_stalled_task_speaks_for_an_array_whose_others_wait_or_have_failed(cluster):
    job = cluster.submit(array=6, gpus=8)
    work(cluster, job, 100)
    crash(cluster, job, 0)
    mark(cluster, job, 2, stall=Stall(NO_WORK, cluster.now))
    assert cluster.why(job) == (STALLED, "1 of 6 tasks failed; task 2: no sign of work")


def test_an_attached_run_hears_of_each_trouble_and_each_restart_once(cluster, capsys):
    job = cluster.submit(gpus=1, nodes=2, retries=3)
    narrator = Narrator(info(cluster, job))

    def heard():
        for _ in range(2):
            narrator.tell(info(cluster, job))
        lines = capsys.readouterr().err.splitlines()
        return [line.removeprefix(f"nodeagent: job {job} ") for line in lines]

    work(cluster, job, 100)
    mark(cluster, job, 1, stall=Stall(NO_WORK, cluster.now))
    assert heard() == ["is running: task 1: no sign of work"]
    fault = Reason("gpu_lost", "Xid 79")
    attempt = mark(cluster, job, 1, stall=None, fault=fault)
    assert heard() == ["is running: task 1: Xid 79"]
    cluster.do(Evict(attempt.key, fault))
    stop_the_rest(cluster)
    assert heard() == ["starts attempt 2, after: task 1: Xid 79"]

    work(cluster, job, 100)
    host = cluster.where(job)[1]
    cluster.end(job, 1, 7)
    assert heard() == []
    stop_the_rest(cluster)
    assert heard() == [f"starts attempt 3, after: task 1: exited with code 7 on {host}"]
    work(cluster, job, 100)
    assert heard() == []


def test_a_stopped_torchrun_shows_the_programs_last_lines_and_not_its_own(cluster):
    stop = b"W1231 api.py:723] Received Signals.SIGTERM death signal, shutting down workers\n"
    traceback = b"torch.distributed.elastic.multiprocessing.api.SignalException: got signal: 15\n"
    for tail, shown in ((b"step 7\n" + stop + traceback, ("step 7",)), (traceback, None)):
        job = cluster.submit(retries=1)
        work(cluster, job, 100)
        cluster.do(Evict(cluster.attempts(job)[0].key, NO_WORK))
        cluster.end(job, code=1, tail=tail, log_size=len(tail))
        last = told(cluster, job).last_lines
        assert (last and last.lines) == shown


def test_an_attached_sweep_tells_once_that_its_tasks_wait_for_room(cluster, capsys):
    job = cluster.submit(array=8, gpus=8)
    narrator = Narrator(info(cluster, job))
    for rank in range(3):
        narrator.tell(info(cluster, job))
        cluster.end(job, rank)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_an_attached_sweep_does_not_tell_of_each_task_that_waits_for_its_own_limit(capsys):
    cluster = Cluster(1, level=2)
    job = cluster.submit(array=4, array_limit=1)
    narrator = Narrator(info(cluster, job))
    for rank in range(3):
        assert info(cluster, job).reason.code == "array_limit"
        narrator.tell(info(cluster, job))
        cluster.end(job, rank)
    assert capsys.readouterr().err == ""
