"""`array`, as people and programs write it."""

import random

import pytest

from nodeagent.client.connection import AgentConnection
from nodeagent.client.preparation import JobPreparer
from nodeagent.document.reader import read_document
from nodeagent.jobfile.arrays import index_list
from nodeagent.jobfile.describe import describe, public_keys
from nodeagent.jobfile.keys import to_spec
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.jobfile.reader import job_file_from
from nodeagent.model.indexes import array_text, indexes_in, indexes_of_array, ranges_of, ranges_text
from nodeagent.model.spec import IndexRange, level_of
from nodeagent.model.task_table import Tasks


def spec_with(array, **keys):
    return to_spec({"command": ["true"], "array": array, **keys})


def indexes_of(spec):
    return list(Tasks.of_array(spec, 0.0).ranks)


@pytest.mark.parametrize(
    ("typed", "indexes", "shown"),
    [
        (3, [0, 1, 2], "3"),
        ("3.0", [0, 1, 2], "3"),
        ("3%2", [0, 1, 2], "3%2"),
        ("0-2", [0, 1, 2], "3"),
        ("11,3, 8", [3, 8, 11], "3,8,11"),
        ("1-3 % 2", [1, 2, 3], "1-3%2"),
        ("0-10:4", [0, 4, 8], "0-8:4"),
        ("0-4:2,1-5:2,4,010", [0, 1, 2, 3, 4, 5, 10], "0-5,10"),
        ("7-7", [7], "7-7"),
        ("0-0", [0], "0-0"),
        ("1%4", [0], "0-0%4"),
        ([7], [7], "7-7"),
        ([9, "1-2"], [1, 2, 9], "1-2,9"),
        ("100,200", [100, 200], "100,200"),
    ],
)
def test_each_form_gives_its_indexes_and_reads_back(typed, indexes, shown):
    spec = spec_with(typed)
    assert (indexes_of(spec), spec.array, array_text(spec)) == (indexes, len(indexes), shown)
    assert spec_with(shown) == spec and list(indexes_of_array(shown)) == indexes


@pytest.mark.parametrize("typed", [8, "8", 8.0, "8.00", "+8", " 008 "])
def test_a_count_is_read_as_the_last_release_read_it(typed):
    assert (spec_with(typed).array, level_of(spec_with(typed))) == (8, 1)


@pytest.mark.parametrize("keys", [{"nodes": 2}, {"service": True}, {"placement": "head"}])
@pytest.mark.parametrize("typed", [1, "1", 1.0, None])
def test_a_count_of_one_goes_with_any_kind_of_job(typed, keys):
    assert spec_with(typed, **keys) == to_spec({"command": ["true"], **keys})


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (0, "from 1 to 100000"),
        ("-3", "from 1 to 100000"),
        ("1.000", "whole number"),
        ("10,000", "write 10000"),
        ("0-100000", "lists 100001 tasks"),
        (",".join(["0-9999999"] * 1000), "at most 100000"),
        ("10000000-10000001", "highest index"),
        ("9-3", "write 3-9"),
        ("0-9:0", "step of 0"),
        ("1:30", "no index or range"),
        ("3 7", "no index or range"),
        ("0\u20139", "no index or range"),
        ("3,,7", "lacks an index"),
        ("%4", "lacks an index"),
        ("", "lacks an index"),
        ("9%0", "after %"),
        ("9%2%3", "after %"),
        (True, "no index or range"),
        ([], "lists no index"),
        ([[1]], "single value"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_mistake_is_named(typed, words):
    with pytest.raises(InvalidJob, match=f"array: .*{words}"):
        spec_with(typed)


@pytest.mark.parametrize("keys", [{"nodes": 2}, {"service": True}, {"placement": "head"}])
def test_one_index_is_an_array_too(keys):
    with pytest.raises(InvalidJob, match="array"):
        spec_with("7-7", **keys)
    assert not spec_with("7-7", nodes=1).gang


def test_only_what_is_new_needs_the_new_level():
    levels = [level_of(spec_with(it)) for it in (1000, "0-999", 1001, "1-2", "4%2")]
    assert levels == [1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("name", "line", "indexes"),
    [
        ("a.yaml", "array: 10-50:20%2", [10, 30, 50]),
        ("a.yaml", "array: 3,7,011", [3, 7, 11]),
        ("a.yaml", "array: [3, 010-12]", [3, 10, 11, 12]),
        ("a.yaml", "array:\n  - 4", [4]),
        ("a.json", '"array": [3, 7]}', [3, 7]),
    ],
)
def test_a_file_is_read_as_it_was_typed(tmp_path, name, line, indexes):
    command = "command: a" if name == "a.yaml" else '{"command": "a",'
    (path := tmp_path / name).write_text(f"{command}\n{line}\n")
    assert indexes_of(job_file_from(read_document(path), path).spec) == indexes


def test_check_shows_the_indexes_and_the_limit():
    assert describe(spec_with("1-9:2%3"))[0].endswith("5 tasks (1-9:2), at most 3 at once")
    assert [public_keys(spec_with(it))["array"] for it in (8, "1-8")] == [8, "1-8"]


def test_a_program_may_give_a_range_but_not_an_empty_one():
    prepare = JobPreparer(AgentConnection(""), print).prepare
    assert prepare({"command": ["true"], "array": range(5, 50_000, 5)})[0]["array"] == "5-49995:5"
    with pytest.raises(InvalidJob, match="lists no index"):
        prepare({"command": ["true"], "array": range(0)})


def test_half_of_the_largest_array_fits_in_a_job_however_scattered():
    chosen = sorted(random.Random(1).sample(range(100_000), 50_000))
    assert indexes_of(spec_with(",".join(map(str, chosen)))) == chosen


def test_in_a_list_of_tasks_a_number_is_an_index():
    assert index_list("9-9999999,5") == (IndexRange(5, 5), IndexRange(9, 9_999_999))


def test_any_indexes_survive_being_written_as_ranges():
    rng = random.Random(1)
    for _ in range(200):
        indexes = sorted(rng.sample(range(40), rng.randint(1, 40)))
        ranges = index_list(ranges_text(ranges_of(indexes)))
        assert [index for each in ranges for index in each.indexes] == indexes
        assert indexes_in(ranges_text(ranges)) == indexes
