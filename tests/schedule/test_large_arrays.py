"""Arrays with any indexes, a limit, or very many tasks, in the ledger and in the queue."""

import asyncio
import contextlib
import functools
import random
import sys
from dataclasses import replace

import pytest

from nodeagent.cluster.lookup import find_attempt
from nodeagent.errors import Reason, Refusal
from nodeagent.history import records
from nodeagent.history.records import HistoryRow, Rows, job_in
from nodeagent.ledger.records import Snapshot
from nodeagent.model import spec as specs
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import TAIL_BYTES, AttemptReport, Ending, Phase
from nodeagent.model.spec import IndexRange, level_of
from nodeagent.model.task import Stage
from nodeagent.schedule.queue import WINDOW
from nodeagent.state import kept_output, lifecycle, story
from nodeagent.state.job_commands import Allocation, Cancel, Erase, Evict, GiveUp, Observe, Place
from nodeagent.state.replica import SNAPSHOT, Replica, SnapshotState
from nodeagent.state.views import State, final_state
from tests.schedule.harness import ROOT, Cluster, spec

BY_ALICE = Reason("cancelled", "cancelled by alice")
LOG = {"tail": b"x" * (TAIL_BYTES - 12) + b"\nValueError\n", "log_size": 9000}


def new_cluster(hosts=1, **shape):
    return Cluster(hosts, level=2, **shape)


def running(cluster):
    return sorted(each.key.rank for each in cluster.live() if not each.abandoned)


def attempt_of(cluster, rank):
    return next(each for each in cluster.live() if each.key.rank == rank and not each.abandoned)


def end(cluster, rank, code=0, **more):
    cluster.end_attempt(attempt_of(cluster, rank), code, **more)


def put(cluster, job):
    cluster.state.put_job(job)
    cluster.settle()


def cancel_tasks(cluster, job, *ranges):
    ranges = [IndexRange(*each) for each in ranges]
    put(cluster, lifecycle.cancel_tasks(cluster.state.jobs[job], ranges, BY_ALICE, cluster.now))


def reloaded(state):
    return Replica(Snapshot(state=SNAPSHOT.encode(SnapshotState(state=state.freeze())))).state


def test_only_what_the_last_release_cannot_hold_needs_level_2():
    later = [{"array": 1001}, {"array": 2, "array_limit": 1}, {"indexes": "7"}]
    assert [level_of(spec(**keys)) for keys in [{"array": 1000}, *later]] == [1, 2, 2, 2]


def test_a_task_is_known_by_its_index():
    cluster = new_cluster()
    job = cluster.submit(array=3, indexes="3-11:4")
    assert running(cluster) == [3, 7, 11]
    end(cluster, 7, 1)
    assert find_attempt(cluster.state.jobs[job], 7, None).report.exit_code == 1
    with pytest.raises(Refusal, match="has no task 0; the next that it has is 3"):
        find_attempt(cluster.state.jobs[job], 0, None)
    end(cluster, 3), end(cluster, 11)
    assert "1 of its 3 tasks, first in task 7" in cluster.state.event_log.after(0)[-1].message


def test_an_array_keeps_to_its_limit_and_leaves_the_rest_to_others():
    cluster = new_cluster()
    job = cluster.submit(gpus=1, array=20, array_limit=3)
    assert running(cluster) == [0, 1, 2]
    queue = cluster.scheduler.queue
    assert (queue.waiting_in(job), queue.first_of(job)) == (0, None)
    end(cluster, 1)
    cluster.elect()
    cluster.settle()
    assert running(cluster) == [0, 2, 3]
    assert cluster.where(cluster.submit("bob", gpus=5))


def test_offers_count_against_the_limit_and_the_ledger_takes_none_beyond_it():
    cluster = new_cluster()
    cluster.claims = False
    job = cluster.submit(array=20, array_limit=2)
    cluster.withdraw(cluster.offers[0])
    cluster.settle()
    assert sorted(offer.allocations[0].key.rank for offer in cluster.offers) == [0, 1]
    cluster.claims = True
    cluster.settle()
    cluster.do(Place((Allocation(AttemptKey(job, 2, 1), "gpu-01"),)))
    assert running(cluster) == [0, 1]


def test_a_task_that_backs_off_takes_no_place_under_the_limit_and_then_comes_first():
    cluster = new_cluster()
    cluster.submit(array=5, array_limit=1, retries=3)
    end(cluster, 0, 1), end(cluster, 0, 1)
    assert running(cluster) == [1]
    cluster.wait(5)
    assert running(cluster) == [1]
    end(cluster, 1)
    assert running(cluster) == [0]


def test_an_abandoned_attempt_takes_no_place_under_the_limit():
    cluster = new_cluster(2)
    cluster.submit(array=5, array_limit=1, retries=1)
    (lost,) = cluster.live()
    cluster.silence(lost.node)
    cluster.do(GiveUp(lost.key, Reason(lifecycle.HOST_LOST, "silent")))
    assert attempt_of(cluster, 0).node != lost.node


def test_no_array_has_more_placed_than_one_command_can_stop(monkeypatch):
    monkeypatch.setattr(specs, "MAX_PLACED_OF_AN_ARRAY", 5)
    cluster = new_cluster()
    job = cluster.submit(array=20)
    assert running(cluster) == [0, 1, 2, 3, 4]
    assert cluster.view(job).tasks[5].reason.code == "array_limit"


def test_the_queue_holds_a_window_that_moves_on_and_takes_retries_back():
    cluster = new_cluster(gpus=2)
    job = cluster.submit(gpus=1, array=100_000, retries=1)
    queue = cluster.scheduler.queue
    assert (queue.length(*queue.lines()), queue.waiting_in(job)) == (WINDOW, 4998)
    cancel_tasks(cluster, job, (2, 99_990))
    assert (queue.first_of(job).rank, queue.waiting_in(job)) == (99_991, 9)
    end(cluster, 0, 1), end(cluster, 1)
    assert running(cluster) == [0, 99_991]


def test_cancelled_tasks_do_not_come_back_and_their_array_is_no_success():
    cluster = new_cluster(gpus=3)
    job = cluster.submit(gpus=1, array=6, retries=2)
    cluster.do(Evict(attempt_of(cluster, 2).key, Reason("drained", "its host is draining")))
    cancel_tasks(cluster, job, (1, 2), (4, 400))
    before = cluster.state.jobs[job]
    assert lifecycle.cancel_tasks(before, [IndexRange(1, 2)], BY_ALICE, cluster.now) is before
    end(cluster, 1, 0), end(cluster, 2, 143)
    assert running(cluster) == [0, 3]
    end(cluster, 0), end(cluster, 3)
    ended = cluster.state.jobs[job]
    assert final_state(ended) is State.CANCELLED
    assert ended.cancelled.message == "4 of its 6 tasks cancelled by alice; the rest succeeded"


def test_a_failure_outweighs_cancelled_tasks():
    cluster = new_cluster(gpus=1)
    job = cluster.submit(gpus=1, array=3)
    end(cluster, 0, 1)
    cancel_tasks(cluster, job, (1, 2))
    cluster.obey_stops()
    assert final_state(cluster.state.jobs[job]) is State.FAILED


def test_a_host_that_cannot_start_a_large_arrays_tasks_is_shunned_by_all_of_them():
    cluster = new_cluster(2, gpus=2)
    job = cluster.submit(gpus=1, array=100_000)
    reason = Reason("no_workdir", "no such folder")
    for attempt in list(cluster.state.live_on("gpu-01").values()):
        cluster.end_attempt(attempt, None, Ending.NOT_STARTED, reason=reason)
    tasks = cluster.state.jobs[job].tasks
    assert (tasks[99_999].shunned, tasks.count(Stage.FAILED)) == (("gpu-01",), 0)
    assert not cluster.state.live_on("gpu-01")


def test_a_large_array_keeps_its_first_failures_whole_and_the_last_line_of_the_rest(monkeypatch):
    monkeypatch.setattr(kept_output, "WHOLE_FAILURES", 1)
    cluster = new_cluster()
    job = cluster.submit(gpus=1, array=100_000, retries=1)
    for rank, code in [(0, 1), (0, 1), (1, 1), (1, 1), (2, 0), (3, 1)]:
        cluster.wait(1)
        end(cluster, rank, code, **LOG)
    record = reloaded(cluster.state).jobs[job]
    kept = [[len(it.report.tail) for it in record.tasks[rank].attempts] for rank in range(4)]
    assert kept == [[0, 4096], [0, 167], [41], [4096, 0]]
    assert story.tell(record, 1, True, cluster.now).last_lines.lines == ("ValueError",)
    assert [each.key.rank for each in records.attempts_to_copy(record)] == [0, 1]


def test_a_new_cluster_adopts_tasks_of_any_index():
    cluster = new_cluster()
    keys = [AttemptKey("lost", rank, 1) for rank in (70_000, 999, 9_999_999, 2, 1000)]
    cluster.do(Observe("gpu-01", tuple(AttemptReport(key, Phase.RUNNING) for key in keys)))
    assert sorted(reloaded(cluster.state).live_on("gpu-01")) == sorted(keys)
    for key in keys:
        end(cluster, key.rank)
    assert final_state(cluster.state.jobs["lost"]) is State.SUCCEEDED
    assert not cluster.state.unfinished and not cluster.live()


def test_level_1_adopts_no_rank_that_the_last_release_would_not():
    cluster = Cluster(1)
    cluster.do(Observe("gpu-01", (AttemptReport(AttemptKey("lost", 1000, 1), Phase.RUNNING),)))
    assert not cluster.state.jobs


def test_a_large_record_travels_in_pieces():
    cluster = new_cluster(0)
    cluster.cancel(cluster.submit())
    small = HistoryRow.of(*cluster.state.jobs.values())
    large = replace(small, id="large", record=random.randbytes(2 * records.PIECE_BYTES + 1))
    messages = list(records.in_pieces(Rows((large, small, large))))
    assert max(len(records.ROWS.encode(each)) for each in messages) < records.PIECE_BYTES + 100

    async def sent():
        for message in messages:
            yield message

    async def received():
        return [row async for page in records.joined(sent()) for row in page.rows]

    assert asyncio.run(received()) == [small, large, large]


# What it costs, counted in function calls. One takes about half a microsecond.


@contextlib.contextmanager
def counting_calls():
    calls, previous = [0], sys.getprofile()

    def hear(frame, event, argument):
        calls[0] += event in ("call", "c_call")

    sys.setprofile(hear)
    try:
        yield calls
    finally:
        sys.setprofile(previous)


@functools.cache
def under_way():
    """A snapshot with 100,000 tasks, of which 2,000 have run."""
    cluster = new_cluster()
    job = cluster.submit(gpus=1, array=100_000)
    record = cluster.state.jobs[job]
    template = attempt_of(cluster, 0)
    for rank in range(8, 2008):
        report = AttemptReport(AttemptKey(job, rank, 1), Phase.ENDED, ending=Ending.EXITED)
        attempt = replace(template, report=replace(report, exit_code=rank % 2, tail=b"done\n"))
        stage = Stage.FAILED if rank % 2 else Stage.SUCCEEDED
        task = replace(record.tasks[rank], stage=stage, attempts=(attempt,))
        record = record.with_task(task)
    put(cluster, record)
    return cluster.state, cluster.presence, job


def cancel_whole(cluster, job):
    cluster.do(Cancel(job, ROOT))
    cluster.obey_stops()
    assert cluster.state.for_history


def change_priority(cluster, job):
    put(cluster, replace(cluster.state.jobs[job], owners_priority=5))


def take_over(cluster, job):
    cluster.elect()
    cluster.settle()


def store_and_find(cluster, job):
    cancel_whole(cluster, job)
    record = job_in(HistoryRow.of(cluster.state.jobs[job]).record)
    assert find_attempt(record, 1500, None).report.tail == b"done\n"


def erase(cluster, job):
    cancel_whole(cluster, job)
    cluster.do(Erase(job, ROOT))
    assert find_attempt(cluster.state.jobs[job], 1500, None).report.tail == b""


def end_a_task(cluster, job):
    end(cluster, 3)


def submit_another(cluster, job):
    cluster.submit(gpus=1, array=100_000)


def cancel_a_third(cluster, job):
    cancel_tasks(cluster, job, (2, 99_999, 3))


def load_a_snapshot(cluster, job):
    assert len(reloaded(cluster.state).live_on("gpu-01")) == 8


EVENTS = [
    end_a_task, submit_another, cancel_a_third, load_a_snapshot, change_priority, take_over,
    cancel_whole, store_and_find, erase,
]  # fmt: skip


@pytest.mark.parametrize("event", EVENTS)
def test_nothing_works_through_all_of_100_000_tasks(event):
    cluster, (state, presence, job) = Cluster(), under_way()
    cluster.state, cluster.presence = reloaded(state), dict(presence)
    take_over(cluster, job)
    with counting_calls() as calls:
        event(cluster, job)
    # Merely looking at each task takes 30 calls.
    assert calls[0] < (5000 if event is end_a_task else 150_000)
