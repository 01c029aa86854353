"""The trace and the arithmetic of `make bench ONLY=sharing`."""

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import replace

import pytest

from bench.results import ROOT
from bench.rows import sharing
from bench.sharing import simulated
from bench.sharing import trace as traces
from bench.sharing.lab import parse_notes
from bench.sharing.measures import Exit, Run, Unsound, measure, share_in_use
from bench.sharing.trace import Submission
from bench.systems.sharing_slurm import check_policy
from tests.waiting import wait_for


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


def test_a_task_notes_its_start_and_whether_it_ended_by_itself(tmp_path):
    (notes := tmp_path / "notes").touch()
    command, zero = [ROOT / "bench/sharing/task", notes, "sweep", "600", "0"], time.time()
    env = {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": "2,5", "NODEAGENT_TASK": "0"}

    def noted():
        runs = parse_notes(notes.read_text(), zero, time.time())
        return [(each.task, each.gpus, each.exit) for each in runs]

    subprocess.run(command, env=env | {"SLURM_ARRAY_TASK_ID": "1"}, check=True)
    with subprocess.Popen(command, env=env, start_new_session=True) as task:
        try:
            wait_for(lambda: noted()[1:] == [(0, ("2", "5"), Exit.NOT_YET)], "its start")
            task.terminate()
            assert task.wait() == 143
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(task.pid, signal.SIGKILL)
    assert noted() == [(1, ("2", "5"), Exit.DONE), (0, ("2", "5"), Exit.STOPPED)]


def slurm_says(cycles=3, alices_use=1440, alices_priority=16667):
    others = [owner for owner in traces.OWNERS if owner != "alice"]
    return {
        "sdiag": f"Main:\n\tTotal cycles: 9\nBackfilling stats\n\tTotal cycles: {cycles}\n",
        "sshare": f"root|0|1.0\n|9|\nalice|{alices_use}|0.2\n" + "|0|1\n".join([*others, ""]),
        "sprio": f"alice|1|{alices_priority}\n" + "|1|83333\n".join([*others, ""]),
    }


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"cycles": 0}, "backfill never ran"),
        ({"alices_use": 0}, "did not charge alice"),
        ({"alices_use": 8 * 1440}, "did not charge alice"),
        ({"alices_priority": 83333}, "no difference"),
    ],
)
def test_a_slurm_without_backfill_or_fair_share_by_gpus_is_no_peer(fault, complaint):
    runs = [run(job("long", 0, 180), 0)]
    check_policy(slurm_says(), runs, 60)
    with pytest.raises(Unsound, match=complaint):
        check_policy(slurm_says(**fault), runs, 60)


def test_each_slurm_has_its_own_verdict_and_the_page_a_line_for_each_figure():
    ours = replace(measure([ONE, GANG], SOUND), in_use=90, mean_wait=40)
    clusters = {
        sharing.OURS: ours,
        sharing.FILLED: replace(ours, in_use=96, handovers=[0.1, 0.1, 1.1]),
        sharing.SLURM: replace(ours, in_use=80, mean_wait=51),
        sharing.TUNED: replace(ours, in_use=91, mean_wait=49),
    }
    figures = sharing.figures([clusters])
    assert [it.met for it in figures if it.target] == [True, False, True, False, True, False]
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert [it.title for it in figures if f"\n| {it.title} |" not in page] == []


def test_simulated_preemptible_work_runs_and_gives_way():
    trace = [job("spare", 0, *[90] * 40, gpus=1, preemptible=True), job("urgent", 8.9, 20)]
    found = measure(trace, simulated.play(trace))
    assert (found.victims, found.needless_victims, found.handovers) == (8, 0, [0])
    assert found.in_use == pytest.approx(100)
