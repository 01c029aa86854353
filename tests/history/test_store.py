import itertools
import sqlite3
from dataclasses import replace

import pytest

from nodeagent.errors import Refusal
from nodeagent.history import store as stores
from nodeagent.history.records import HistoryCursor, HistoryRow
from nodeagent.history.store import HistoryStore
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey, Launch, Owner
from nodeagent.model.reports import AttemptReport, Ending, Phase
from nodeagent.model.spec import JobSpec
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.model.task_table import Tasks
from nodeagent.state import lifecycle
from nodeagent.state.job_commands import Erase
from nodeagent.state.job_filter import JobFilter

ANN, BOB = Owner("ann", 1000, 1000), Owner("bob", 1001, 1001)
DAY = 24 * 3600


def finished(job_id, owner=ANN, ended_at=1.0, tasks=1, name=None):
    def task(rank):
        report = AttemptReport(AttemptKey(job_id, rank, 1), Phase.ENDED, ending=Ending.EXITED)
        report = replace(report, exit_code=0, tail=b"done\n", log_size=5)
        return Task(rank, ended_at, Stage.SUCCEEDED, (Attempt("id", "n1", report, 0.0),))

    spec = JobSpec(Launch(("true",)), name=name, array=tasks)
    return Job(
        job_id, owner, spec, 1, ended_at - 1, Tasks(map(task, range(tasks))), ended_at=ended_at
    )


@pytest.fixture
def store(tmp_path):
    store = HistoryStore(tmp_path / "history" / "cluster.db")
    yield store
    store.close()


def ids(store):
    return [job.id for job in store.catalog.page(JobFilter(), False, None, 1000)]


def prune(store, now):
    while store.prune(now):
        pass


def test_a_job_stays_for_90_days(store):
    store.apply([finished("old", ended_at=DAY), finished("new", ended_at=3 * DAY)])
    prune(store, 91 * DAY)
    assert ids(store) == ["old", "new"]
    prune(store, 92 * DAY)
    assert (ids(store), store.counts()) == (["new"], {"succeeded": 1})


def test_beyond_the_bound_the_owner_with_most_loses_their_oldest(store, monkeypatch):
    monkeypatch.setattr(stores, "MAX_TASKS", 25)
    flood = [finished(f"bob{number}", BOB, 2.0 + number, tasks=10) for number in range(4)]
    store.apply([finished("ann"), *flood])
    prune(store, 10.0)
    assert ids(store) == ["ann", "bob2", "bob3"]


def test_rows_give_the_same_job_in_any_order(tmp_path):
    job = finished("j")
    echo = replace(job, adopted=True, ended_at=9.0)
    rows = [
        HistoryRow.of(job),
        HistoryRow.of(job, with_logs=True),
        HistoryRow.of(lifecycle.erase(job)),
        HistoryRow.of(echo),
    ]
    for number, order in enumerate(itertools.permutations(rows)):
        store = HistoryStore(tmp_path / f"{number}.db")
        store.merge(order)
        assert (store.get("j"), store.counts()) == (lifecycle.erase(job), {"succeeded": 1})
        store.close()


def test_a_second_end_takes_the_place_of_the_first(store):
    store.merge(
        [HistoryRow.of(finished("j"), with_logs=True), HistoryRow.of(finished("j", ended_at=5.0))]
    )
    assert store.get("j").ended_at == 5.0


def test_only_its_owner_or_an_admin_erases_a_job(store):
    store.apply([finished("j"), Erase("j", BOB)])
    assert store.get("j") == finished("j")
    store.apply([Erase("j", ANN)])
    assert store.get("j").tasks[0].attempts[0].report.tail == b""


def test_a_name_finds_only_the_callers_newest_job(store):
    jobs = [finished("a", name="x"), finished("b", ended_at=2.0, name="x")]
    store.apply([*jobs, finished("c", BOB, 3.0, name="x")])
    assert store.candidates("x", "ann") == jobs[1:]


def test_a_cursor_lists_what_changed_since_and_another_stores_lists_all(store):
    store.apply([finished("a"), finished("b")])
    cursor, _ = store.versions(HistoryCursor())
    store.apply([Erase("a", ANN), finished("b")])
    assert [each.id for each in store.versions(cursor)[1]] == ["a"]
    assert len(store.versions(replace(cursor, store="wiped"))[1]) == 2


def test_a_newer_format_is_refused(tmp_path):
    with sqlite3.connect(tmp_path / "later.db") as database:
        database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(Refusal, match="format 99"):
        HistoryStore(tmp_path / "later.db")


def test_a_large_array_is_decoded_once_and_again_when_it_has_changed(store):
    store.apply([finished("large", tasks=1001), finished("small")])
    first = store.get("large")
    assert store.get("small").id == "small" and store.get("large") is first
    store.apply([Erase("large", ANN)])
    assert store.get("large").erased
