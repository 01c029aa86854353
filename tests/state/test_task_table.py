"""The table of a job's tasks, against a plain dictionary."""

import itertools
import random
from dataclasses import dataclass, replace

import pytest

from nodeagent.codec import Codec, Malformed
from nodeagent.model.indexes import indexes_in
from nodeagent.model.launch import AttemptKey
from nodeagent.model.packed_tasks import PackedTasks, deflated
from nodeagent.model.reports import AttemptReport, Phase, Written
from nodeagent.model.spec import IndexRange
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.model.task_table import Tasks
from tests.schedule.harness import spec

TASKS = Codec(Tasks)
SHAPES = {
    "small": spec(array=150),
    "small with gaps": spec(array=4, indexes="3-11:4,20"),
    "large": spec(array=1030),
    "large with gaps": spec(array=1030, indexes="5-34,40-3037:3"),
}


def ran(task, stage):
    phase = Phase.RUNNING if stage is Stage.PLACED else Phase.ENDED
    report = AttemptReport(AttemptKey("j1", task.rank, task.next_number), phase)
    report = replace(report, tail=b"secret %d" % task.rank, log_size=99, results=Written(1, 2))
    return replace(task, stage=stage, attempts=(Attempt("id", "n1", report, 1.0),))


def withdrawn(task):
    return replace(task, stage=Stage.CANCELLED) if task.stage is Stage.WAITING else task


def assert_same(tasks, plain):
    listed = list(plain.values())
    assert list(tasks) == listed
    assert list(tasks.live()) == [it for it in listed if it.stage is Stage.PLACED]
    assert list(tasks.unsettled()) == [it for it in listed if it.attempts and it.open]
    assert tasks.any_open == any(it.open for it in listed)
    assert [(stage, list(ranks)) for stage, ranks in tasks.runs()] == [
        (stage, [it.rank for it in run])
        for stage, run in itertools.groupby(listed, lambda it: it.stage)
    ]
    for stage in Stage:
        ranks = [it.rank for it in listed if it.stage is stage]
        assert tasks.count(stage) == len(ranks)
        assert list(tasks.ranks_in(stage, 8)) == [rank for rank in ranks if rank >= 8]
        last = itertools.islice(tasks.in_stage(stage, backwards=True), 3)
        assert [it.rank for it in last] == ranks[::-1][:3]
    for rank in (-1, 0, 4, 41, 1029, 1030, 3037, 3038):
        assert (tasks.get(rank), tasks.has(rank)) == (plain.get(rank), rank in plain)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_holds_what_a_dictionary_would_and_says_what_changed(shape):
    rng, asked = random.Random(1), SHAPES[shape]
    ranks = indexes_in(asked.indexes) if asked.indexes else range(asked.array)
    tasks, plain = Tasks.of_array(asked, 1.0), {rank: Task(rank, 1.0) for rank in ranks}
    for step in range(600):
        old, before = tasks, dict(plain)
        if step % 100 == 50:
            some = IndexRange(first := rng.choice(ranks), first + 300, rng.randint(1, 3))
            tasks = tasks.with_open(withdrawn, among=[some])
            plain |= {rank: withdrawn(plain[rank]) for rank in some.indexes if rank in plain}
        elif lowest := list(itertools.islice((it for it in plain.values() if it.open), 10)):
            task = ran(rng.choice(lowest), rng.choice(list(Stage)))
            tasks, plain[task.rank] = tasks.with_task(task), task
        changed = [rank for rank in plain if plain[rank] is not before[rank]]
        assert tasks.changed_ranks(old, below=200) == [rank for rank in changed if rank < 200]
        pairs = [(before[rank], plain[rank]) for rank in changed if plain[rank].attempts]
        assert tasks.changes_since(old) == pairs
        if step % 200 == 199:
            assert_same(old, before)
            read = TASKS.decode(TASKS.encode(tasks))
            assert read == tasks
            tasks = read
    assert_same(tasks, plain)


def test_up_to_a_thousand_tasks_are_stored_as_the_list_that_the_last_release_reads():
    @dataclass(frozen=True)
    class Released:
        tasks: tuple[Task, ...]

    @dataclass(frozen=True)
    class Current:
        tasks: Tasks

    tasks = Tasks.of_array(spec(array=1000), 1.0).with_task(ran(Task(7, 1.0), Stage.FAILED))
    data = Codec(Released).encode(Released(tuple(tasks)))
    assert Codec(Current).encode(Current(tasks)) == data
    assert Codec(Current).decode(data).tasks == tasks


def test_erasing_leaves_no_output_in_any_form():
    tasks = Tasks.of_array(SHAPES["large"], 1.0)
    for rank in range(70):  # A whole page, and part of the next.
        tasks = tasks.with_task(ran(tasks[rank], Stage.FAILED))
    tasks = tasks.with_task(ran(tasks[70], Stage.WAITING)).with_open(withdrawn)
    bare = tasks.without_output()
    reports = [attempt.report for task in bare for attempt in task.attempts]
    assert [(it.tail, it.log_size, it.results) for it in reports] == [(b"", 0, None)] * 71
    assert not any(page.outputs for page in bare.stored().pages)
    assert tasks[3].attempts[0].report.tail == b"secret 3"
    assert bare != tasks


@pytest.mark.parametrize(
    "damage", [{"stages": b"x"}, {"pages": ()}, {"activity": deflated(b"\3" * 1030)}]
)
def test_a_damaged_array_is_malformed(damage):
    stored = replace(Tasks.of_array(SHAPES["large"], 1.0).stored(), **damage)
    with pytest.raises(Malformed):
        TASKS.decode(Codec(PackedTasks).encode(stored))
