"""Lists from the history are what filtering and sorting every record would give."""

import contextlib
import random
import sqlite3
from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.history import catalog
from nodeagent.history import store as stores
from nodeagent.history.records import HistoryCursor, HistoryRow
from nodeagent.history.store import HistoryStore
from nodeagent.model.launch import Launch
from nodeagent.state import lifecycle
from nodeagent.state.job_filter import JobFilter, folded
from nodeagent.state.views import State, final_state
from tests.history.test_store import ANN, BOB, finished, prune

NAMES = [None, "Train", "pre-train 2", "100%", "a_b", "axb", "実験", "STRAẞE", 'say "hi"', "é"]
NAMES += ["a\ufffe", "\uffff", "\ufffd"]
COMMANDS = [("python", "train.py"), ("eval", "--lr=3e-4", "NEAR(a*"), ("x",), ("sh", "-c", "a\nb")]
WORDS = ["train", "%", "_", "a_b", "実験", "験", "strasse", '"hi"', "e\u0301", "near(a*", "x", "zq"]
WORDS += ["ann", "cancel", "job1", "7", "hunter2", "nothing", "\ufffe", "\uffff"]


def made(number, rng):
    job = finished(f"job{number}", rng.choice([ANN, BOB]), name=rng.choice(NAMES))
    launch = Launch(rng.choice(COMMANDS), env={"TOKEN": "hunter2"})
    submitted_at = 1000 + rng.randrange(40) / 4
    return replace(
        job,
        spec=replace(job.spec, launch=launch),
        order=number,
        submitted_at=submitted_at,
        ended_at=submitted_at + rng.random() * 20,
        cancelled=rng.choice([None, Reason("cancelled", "")]),
    )


def a_filter(rng):
    def sometimes(value, otherwise):
        return value if rng.random() < 0.35 else otherwise

    return JobFilter(
        sometimes(rng.choice(["ann", "bob", "an"]), None),
        sometimes(tuple(rng.sample([State.SUCCEEDED, State.CANCELLED, State.RUNNING], 2)), ())[
            : rng.choice([1, 2])
        ],
        sometimes(folded(rng.choice([*WORDS, "n 2"])), ""),
        sometimes(tuple(map(folded, rng.sample(WORDS, rng.choice([1, 1, 2])))), ()),
        sometimes(1000 + rng.random() * 32, None),
    )


def matching(jobs, wanted):
    def admitted(it):
        facts = (it.id, it.owner.name, it.spec.name, it.spec.launch.command)
        return wanted.admits(*facts, final_state(it), it.ended_at)

    return sorted(filter(admitted, jobs), key=lambda job: (job.submitted_at, job.order))


def ids(jobs):
    return [job.id for job in jobs]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Two stores, of which the second has copied the first."""
    rng, folder = random.Random(1), tmp_path_factory.mktemp("catalog")
    jobs = [made(number, rng) for number in range(150)]
    with (
        contextlib.closing(HistoryStore(folder / "first.db")) as first,
        contextlib.closing(HistoryStore(folder / "second.db")) as second,
    ):
        first.apply(rng.sample(jobs, len(jobs)))
        second.merge(first.rows(ids(jobs)).rows)
        yield jobs, first, second


@pytest.mark.parametrize("few_rows", [0, 40, 5000])
def test_whichever_index_is_used_and_whichever_store_gives_the_next_page(
    filled, monkeypatch, few_rows
):
    monkeypatch.setattr(catalog, "FEW_ROWS", few_rows)
    (jobs, *both), rng = filled, random.Random(few_rows)
    for _ in range(200):
        wanted, newest_first = a_filter(rng), rng.random() < 0.5
        expected, found = matching(jobs, wanted), []
        while page := rng.choice(both).catalog.page(
            wanted, newest_first, found[-1] if found else None, 13
        ):
            found += page
        assert ids(found[::-1] if newest_first else found) == ids(expected), wanted

        besides, others = ids(expected[:3]), expected[3:]
        assert both[0].catalog.count(wanted, besides) == (len(others), True), wanted
        last = sorted(others, key=lambda job: job.ended_at)[-5:]
        listed = both[0].catalog.page(wanted, False, None, 99, 5, besides)
        assert ids(listed) == ids(matching(last, wanted)), wanted


@pytest.mark.parametrize(
    ("part", "names"),
    [
        ("TRAIN", {"Train", "pre-train 2"}),
        ("%", {"100%"}),
        ("a_b", {"a_b"}),
        ("straße", {"STRAẞE"}),
        ("E\u0301", {"é"}),
        ("実験", {"実験"}),
        ("a\ufffe", {"a\ufffe"}),
        ("\uffff", {"\uffff"}),
    ],
)
def test_a_name_is_plain_text_in_any_case(filled, part, names):
    _, store, _ = filled
    found = store.catalog.page(JobFilter(name=folded(part)), False, None, 999)
    assert {store.get(job.id).spec.name for job in found} == names


def test_no_variable_is_searched(filled):
    for word in ("hunter2", "token"):
        assert filled[1].catalog.page(JobFilter(words=(word,)), False, None, 9) == []


def test_a_count_that_stops_early_says_so(filled, monkeypatch):
    monkeypatch.setattr(catalog, "MOST_COUNTED", 10)
    assert filled[1].catalog.count(JobFilter(words=("job",)), []) == (10, False)


def test_a_list_reads_no_record(tmp_path):
    with contextlib.closing(HistoryStore(tmp_path / "history.db")) as store:
        store.apply([finished("a", tasks=3), finished("b", tasks=3), finished("c")])
        with sqlite3.connect(tmp_path / "history.db") as database:
            database.execute("UPDATE jobs SET record = x''")
        database.close()
        whole, brief = store.catalog.views("abc", 4), store.catalog.views("azc", None)
    assert [len(view.tasks) for view in whole.values()] == [3, 3]
    assert (brief["a"].tasks, brief["a"].nodes, brief["z"]) == ((), ("n1",), None)


def test_the_index_follows_a_second_end_an_erasure_and_pruning(tmp_path):
    def found(word):
        return ids(store.catalog.page(JobFilter(words=(word,)), False, None, 9))

    path, job = tmp_path / "history.db", finished("j", name="first")
    with contextlib.closing(HistoryStore(path)) as store:
        store.apply([job, finished("j", ended_at=5.0, name="second")])
        assert (found("first"), found("second")) == ([], ["j"])
        store.apply([job := finished("j", ended_at=9.0, name="third")])
        store.merge([HistoryRow.of(lifecycle.erase(job))])
        assert (found("second"), found("third")) == ([], ["j"])
        assert store.catalog.views("j", None)["j"].erased
        prune(store, stores.KEPT_SECONDS + 10)
        assert store.versions(HistoryCursor())[1] == ()
    with contextlib.closing(sqlite3.connect(path)) as database:
        for table in ("summaries", "views", "trigram_uses"):
            assert database.execute(f"SELECT * FROM {table}").fetchall() == []
