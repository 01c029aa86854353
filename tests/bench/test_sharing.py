"""The trace and the arithmetic of `make bench ONLY=sharing`."""

from dataclasses import replace

import pytest

from bench.sharing import simulated
from bench.sharing import trace as traces
from bench.sharing.measures import Exit, Run, Unsound, measure, share_in_use
from bench.sharing.trace import Submission


def job(name, at, *seconds, owner="alice", hosts=1, gpus=8, preemptible=False):
    return Submission(name, at, owner, hosts, gpus, seconds, 5, preemptible)


def run(of, start, host="a", task=0, first_gpu=0, stopped_at=None):
    gpus = tuple(str(first_gpu + number) for number in range(of.gpus))
    end, how = (stopped_at, Exit.STOPPED) if stopped_at else (start + of.seconds[task], Exit.DONE)
    return Run(of.name, task, of.owner, host, gpus, start, end, how)


def test_the_trace_is_the_one_that_the_published_figures_are_of():
    trace = traces.draw()
    tasks, gpu_seconds = sum(len(it.seconds) for it in trace), sum(it.gpu_seconds for it in trace)
    assert (len(trace), tasks, gpu_seconds, trace[-1].at) == (65, 165, 26_580, 888.2)


@pytest.mark.parametrize("seed", range(5))
def test_any_trace_nearly_fills_the_cluster_and_keeps_within_its_limits(seed):
    trace = traces.draw(seed)
    assert 0.9 <= traces.load(trace) <= 1
    assert {it.kind for it in trace} == {"single", "sweep", "gang"}
    for each in traces.with_preemptible(trace, seed):
        assert 20 <= min(each.seconds) <= max(each.seconds) <= 180
        assert max(each.seconds) + 10 <= 60 * each.limit_minutes


def test_time_in_which_two_tasks_wait_counts_once_and_time_in_which_none_does_not_at_all():
    runs = [run(job("long", 0, 100), 0), run(job("short", 0, 10), 15, "b")]
    assert share_in_use(runs, [(10, 20)]) == 37.5
    assert share_in_use(runs, [(12, 14), (10, 20), (200, 210)]) == 18.75


def test_waits_are_averaged_over_tasks_and_over_jobs_and_a_gang_waits_for_its_last_host():
    sweep, gang = job("sweep", 0, 20, 20, 20), job("gang", 10, 30, owner="bob", hosts=2)
    runs = [run(sweep, 20 * task, task=task) for task in range(3)]
    runs += [run(gang, 69, "a"), run(gang, 70, "b")]
    found = measure([sweep, gang], runs)
    assert (found.mean_wait, found.mean_wait_of_jobs, found.worst_wait) == (30, 40, 60)
    assert found.mean_wait_by_owner == {"alice": 20, "bob": 60}
    assert found.in_use == pytest.approx(25 * 61 / 70)


def test_a_handover_runs_from_the_last_victims_exit():
    spare = job("spare", 0, 90, 90, 90, gpus=1, preemptible=True)
    urgent, later = job("urgent", 10, 20, gpus=2), job("later", 40, 20, gpus=1)
    exits = enumerate((11, 10, 12))
    runs = [run(spare, 0, task=n, first_gpu=n, stopped_at=at) for n, at in exits]
    runs += [run(urgent, 11.5), run(later, 40, first_gpu=2)]
    found = measure([spare, urgent, later], runs)
    assert (found.handovers, found.victims, found.needless_victims) == ([0.5], 3, 1)
    assert found.mean_wait == 0.75
    assert found.in_use == pytest.approx(100 * (33 + 40) / (32 * 40))
    assert found.in_stopped_runs == pytest.approx(100 * 33 / (32 * 40))


ONE, GANG = job("one", 0, 20), job("gang", 0, 20, hosts=2)
SOUND = [run(ONE, 1), run(GANG, 21), run(GANG, 21, "b")]


@pytest.mark.parametrize(
    ("runs", "complaint"),
    [
        (SOUND[1:], r"never started: one\[0\]"),
        (SOUND[:2], r"never started: gang\[0\]"),
        ([run(ONE, 2), *SOUND[1:]], "given twice"),
        ([*SOUND, run(ONE, 50)], "did not run once"),
        ([*SOUND[:2], run(GANG, 50)], "did not run once"),
        ([run(ONE, 1, stopped_at=5), *SOUND[1:]], "was stopped"),
        ([replace(SOUND[0], user="root"), *SOUND[1:]], "another user"),
        ([replace(SOUND[0], gpus=()), *SOUND[1:]], "another number"),
        ([replace(SOUND[0], end=2), *SOUND[1:]], "for its 20 s"),
        ([*SOUND[:2], replace(SOUND[2], end=99, exit=Exit.NOT_YET)], "for its 20 s"),
    ],
)
def test_a_trace_that_was_not_played_as_written_has_no_figures(runs, complaint):
    assert measure([ONE, GANG], SOUND).worst_wait == 21
    with pytest.raises(Unsound, match=complaint):
        measure([ONE, GANG], runs)


def test_the_simulated_cluster_starts_a_task_as_soon_as_there_is_room():
    trace = [job("all", 5, 30, hosts=4), job("sweep", 10, *[20] * 5, owner="bob")]
    runs = simulated.play(trace)
    assert [each.start for each in runs] == pytest.approx([5] * 4 + [35] * 4 + [55])
    assert measure(trace, runs).in_use == pytest.approx(100)
