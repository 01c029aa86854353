"""What a new agent makes of what the last one left."""

import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec.folder import AttemptRecord, StopOrder
from nodeagent.exec.keeper import processes
from nodeagent.model.launch import Stamp
from nodeagent.model.reports import Ending, Phase
from tests.exec.rig import Rig, folder_of, is_alive, job
from tests.waiting import wait_for


def gated(rig, then, **options):
    """Says its pid, and goes on when `go` exists."""
    return job(f"echo $$; until [ -e {rig.folder}/go ]; do sleep 0.02; done; {then}", **options)


def test_a_running_task_is_adopted_with_its_pid_gpus_and_log(rig, gpus):
    key = rig.start(gated(rig, "echo $$; exit 4", gpus=gpus))
    before, (pid,) = rig.running(key), rig.said(key)
    assert rig.restart() == {key: before}
    (rig.folder / "go").touch()
    assert rig.ended(key).exit_code == 4
    assert rig.said(key) == [pid, pid]


def test_an_exit_code_from_while_no_agent_ran_is_collected(rig):
    key = rig.start(gated(rig, "exit 5"))
    rig.running(key)
    rig.close()
    (rig.folder / "go").touch()
    wait_for(lambda: not rig.keepers(), "the keeper's end")
    report = rig.open()[key]
    assert (report.phase, report.exit_code) == (Phase.ENDED, 5)
    assert rig.restart(boot_id="two") == {key: report}


def test_timeout_and_a_begun_stop_need_no_agent(rig):
    stubborn = "trap 'echo term' TERM; echo up; while :; do sleep 0.02; done 2>/dev/null"
    timed = rig.start(job(stubborn, timeout=0.5, stop_grace=0.1))
    stopped = rig.start(job(stubborn, stop_grace=0.5))
    rig.said(stopped)
    rig.stop(stopped)
    rig.said(stopped, lines=2)
    rig.close()
    wait_for(lambda: not rig.keepers(), "the keepers' ends")
    reports = rig.open()
    assert (reports[timed].ending, reports[timed].reason.code) == (Ending.KILLED, "timeout")
    assert (reports[stopped].exit_code, reports[stopped].reason.code) == (137, "stopped")


def test_a_stop_that_was_only_recorded_is_carried_out(rig):
    key = rig.start(job("sleep 600"))
    rig.running(key)
    rig.close()
    folder_of(rig, key).write_stop(StopOrder(0.0))
    rig.open()
    assert rig.ended(key).exit_code == 143


def test_a_recorded_attempt_starts_after_recovery_but_not_after_a_reboot(rig):
    same_boot, earlier_boot = job("echo ran"), job("echo ran")
    rig.close()
    folder_of(rig, same_boot.key).create(AttemptRecord(same_boot, "one"))
    folder_of(rig, earlier_boot.key).create(AttemptRecord(earlier_boot, "zero"))
    rig.open()
    assert rig.ended(same_boot.key).tail == b"ran\n"
    report = rig.ended(earlier_boot.key)
    assert (report.ending, report.reason.code, report.tail) == (Ending.LOST, "host_rebooted", b"")


def test_each_job_runs_once_however_the_agent_is_killed(rig):
    rig.close()
    runs = rig.folder / "runs"
    runs.touch()
    jobs = [job(f"echo {number} >> {runs}") for number in range(40)]
    for _ in range(3):
        before = runs.read_text()
        agent = rig.spawn_agent(*jobs)
        wait_for(
            lambda before=before: runs.read_text() != before or before.count("\n") == len(jobs),
            "a job to run",
            interval=0.001,
        )
        time.sleep(random.uniform(0, 0.02))
        agent.kill()
        agent.wait()
    rig.open()
    assert {rig.ended(key).exit_code for key in map(rig.start, jobs)} == {0}
    assert sorted(map(int, runs.read_text().split())) == list(range(40))


def test_a_second_keeper_for_one_attempt_starts_nothing(rig):
    key = rig.start(job(f"echo x >> {rig.folder}/runs; echo up; sleep 600"))
    rig.said(key)
    (keeper,) = rig.keepers()
    command = processes.read_proc(keeper.pid, "cmdline").split(b"\0")[:-1]
    subprocess.run(command, check=True, timeout=30)
    assert (rig.folder / "runs").read_text() == "x\n"


def test_a_reboot_loses_a_task_and_spares_the_new_holder_of_its_pid(rig):
    key = rig.start(job("echo $$; exec sleep 600"))
    (pid,) = rig.said(key)
    report = rig.restart(boot_id="two")[key]
    assert (report.ending, report.reason.code) == (Ending.LOST, "host_rebooted")
    assert is_alive(int(pid))


@pytest.mark.parametrize("agent_away", [False, True])
def test_a_killed_keepers_tree_is_ended_before_the_loss_is_reported(rig, agent_away):
    script = "(setsid sleep 600 & echo $!); (env -i sleep 600 & echo $!); echo $$; exec sleep 600"
    key = rig.start(job(script))
    pids = rig.said(key, lines=3)
    rig.running(key)
    if agent_away:
        rig.close()
    processes.signal_each(rig.keepers(), signal.SIGKILL)
    if agent_away:
        rig.open()
    report = rig.ended(key)
    assert (report.ending, report.reason.code) == (Ending.LOST, "keeper_killed")
    assert not any(is_alive(int(pid)) for pid in pids)


def test_keepers_are_adopted_after_a_wipe_but_not_by_another_agent(rig, gpus):
    key = rig.start(gated(rig, "echo after; exit 6", gpus=gpus, workdir="/"))
    before, (pid,) = rig.running(key), rig.said(key)
    rig.close()
    shutil.rmtree(rig.state_dir)
    with Rig() as neighbour:
        assert neighbour.open() == {}
    assert rig.open() == {key: before}
    assert rig.exec(key, "echo $NODEAGENT_GPUS")[1].decode().strip() == ",".join(gpus)
    (rig.folder / "go").touch()
    assert rig.ended(key).exit_code == 6
    assert rig.chunks(key) == [(len(pid) + 1, b"after\n")]


def test_a_frozen_keeper_still_holds_its_gpus_after_a_wipe(rig, gpus, monkeypatch):
    monkeypatch.setattr("nodeagent.exec.keeper_link._RESTORE_SECONDS", 0.05)
    key = rig.start(job("sleep 600", gpus=gpus))
    rig.running(key)
    rig.close()
    processes.signal_each(rig.keepers(), signal.SIGSTOP)
    shutil.rmtree(rig.state_dir)
    report = rig.open()[key]
    assert (report.phase, report.gpus) == (Phase.RUNNING, tuple(gpus))


def test_a_damaged_record_does_not_run_the_job_again(rig):
    assignment = job(f"echo x >> {rig.folder}/runs")
    rig.run(assignment)
    rig.close()
    (folder_of(rig, assignment.key).path / "assignment").write_bytes(b"\xc1")
    rig.open()
    assert rig.run(assignment).exit_code == 0
    assert (rig.folder / "runs").read_text() == "x\n"


def test_a_settled_attempt_is_not_recovered_but_keeps_its_log_and_result(rig):
    assignment = job("echo done", env={"TOKEN": "hunter2"})
    report = rig.run(assignment)
    rig.settle(report.key, stamp=Stamp(1, 2, 3))
    rig.call(rig.executor.settle, [], Stamp(1, 1, 1))
    assert rig.restart() == {} and rig.stamp == Stamp(1, 2, 3)
    assert rig.log(report.key) == b"done\n"
    assert rig.run(assignment) == report
    kept = filter(Path.is_file, rig.state_dir.rglob("*"))
    assert not any(b"hunter2" in path.read_bytes() for path in kept)


def test_a_running_attempt_cannot_be_settled(rig):
    live, ended = rig.start(job("sleep 600")), rig.run(job("true")).key
    rig.running(live)
    rig.call(rig.executor.settle, [live], Stamp(1, 1, 1))
    rig.settle(ended, stamp=Stamp(1, 1, 2))
    assert list(rig.restart()) == [live]


def test_a_later_format_is_refused(rig):
    rig.close()
    (rig.state_dir / "exec/format").write_text("3\n")
    with pytest.raises(Refusal, match="format 2"):
        rig.open()
