"""Starting and stopping plain processes."""

import os
import pwd
import resource
import signal
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from nodeagent.exec.gpus import GpuWatch
from nodeagent.exec.keeper import processes
from nodeagent.model.launch import AttemptKey, Owner, Ulimit
from nodeagent.model.reports import Ending, Phase
from tests.exec.rig import HOST, ME, is_alive, job

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
not_as_root = pytest.mark.skipif(os.geteuid() == 0, reason="needs a user other than root")
NOBODY = Owner("nobody", 4242, 4242)


def environment(report):
    return dict(entry.split("=", 1) for entry in report.tail.decode().splitlines())


def test_exit_code_and_merged_output_are_reported(rig):
    report = rig.run(job("echo out; echo err >&2; exit 3"))
    assert (report.ending, report.exit_code, report.reason) == (Ending.EXITED, 3, None)
    assert (report.tail, report.log_size) == (b"out\nerr\n", 8)
    assert report.started_at <= report.ended_at


def test_death_by_signal_is_128_plus_its_number(rig):
    assert rig.run(job("kill -PIPE $$")).exit_code == 128 + signal.SIGPIPE


def test_starting_twice_runs_once(rig):
    assignment = job(f"echo x >> {rig.folder}/runs")
    rig.start(assignment)
    rig.run(assignment)
    rig.run(assignment)
    assert (rig.folder / "runs").read_text() == "x\n"


def test_a_burst_of_jobs_all_end_with_their_own_codes(rig):
    keys = [rig.start(job(f"exit {code}")) for code in range(40)]
    assert [rig.ended(key).exit_code for key in keys] == list(range(40))
    assert not rig.keepers()


def test_environment_is_clean_and_layered(rig, gpus, monkeypatch):
    monkeypatch.setenv("AGENTS_OWN", "1")
    rig.restart(env={"A": "host", "B": "host", "C": "host"})
    launch_env = {"B": "job", "C": "job", "NODEAGENT_NODE": "forged"}
    assignment = replace(job(["env"], gpus=gpus[1:], env=launch_env), env={"C": "scheduler"})
    env = environment(rig.run(assignment))
    assert "AGENTS_OWN" not in env and "NODEAGENT_EPOCH" not in env
    assert env.items() >= {
        "A": "host",
        "B": "job",
        "C": "scheduler",
        "PATH": os.environ["PATH"],
        "USER": ME.name,
        "NODEAGENT_JOB_ID": assignment.key.job,
        "NODEAGENT_NODE": HOST,
        "NODEAGENT_ATTEMPT": "1",
        "NODEAGENT_TASK": "0",
        "NODEAGENT_GPUS": gpus[1],
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "1",
    }.items()  # fmt: skip


def test_a_task_without_gpus_sees_none(rig):
    report = rig.run(job(["env"], env={"CUDA_VISIBLE_DEVICES": "0"}))
    assert environment(report)["CUDA_VISIBLE_DEVICES"] == ""
    assert "NODEAGENT_GPU_DEVICES" not in environment(report)


def test_a_task_is_told_the_device_nodes_of_its_own_gpus(rig, gpus, tmp_path, monkeypatch):
    (dev := tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (dev / name).touch()
    monkeypatch.setattr("nodeagent.exec.executor.GpuWatch", partial(GpuWatch, root=tmp_path))
    rig.restart()
    env = environment(rig.run(job(["env"], gpus=gpus[1:])))
    assert env["NODEAGENT_GPU_DEVICES"] == f"{dev}/nvidia1,{dev}/nvidiactl"


def test_env_values_are_not_on_the_keepers_command_line(rig):
    rig.running(rig.start(job("sleep 600", env={"TOKEN": "hunter2"})))
    (keeper,) = rig.keepers()
    assert b"hunter2" not in processes.read_proc(keeper.pid, "cmdline")
    assert (rig.state_dir / "exec").stat().st_mode & 0o077 == 0


def test_workdir_and_ulimits_apply(rig):
    limits = (Ulimit("nofile", 100, 200),)
    report = rig.run(job("pwd; ulimit -Sn; ulimit -Hn", workdir=str(rig.folder), ulimits=limits))
    assert report.tail.decode().split() == [str(rig.folder), "100", "200"]


def test_a_gang_gets_all_the_locked_memory_that_it_may(rig):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    report = rig.run(job("ulimit -l", gang=True))
    assert report.tail.decode().strip() in ("unlimited", str(hard // 1024))


@pytest.mark.parametrize(
    ("assignment", "code", "exit_code"),
    [
        (job(["no-such-program"]), "command_not_found", 127),
        (job(["/etc/passwd"]), "not_executable", 126),
        (job(["true"], workdir="/no/such/folder"), "no_workdir", None),
        (job(["true"], gpus=["GPU-gone"]), "gpu_lost", None),
        (job(["true"], env={"A=B": "c"}), "bad_env", None),
        (job(["true", "a\0b"]), "start_failed", None),
        (job(["true"], ulimits=(Ulimit("nonsense", 1, 1),)), "bad_ulimit", None),
        (job(["true"], ulimits=(Ulimit("nofile", 2, 1),)), "start_failed", None),
        (job(["true"], user="no-such-user"), "unknown_user", None),
        (job([]), "no_command", None),
    ],
)
def test_what_cannot_start_says_why_and_where(rig, assignment, code, exit_code):
    report = rig.run(assignment)
    assert (report.ending, report.reason.code) == (Ending.NOT_STARTED, code)
    assert (report.exit_code, report.started_at) == (exit_code, None)
    assert HOST in report.reason.message


def test_a_job_id_is_never_taken_for_a_path(rig):
    assert rig.run(replace(job("true"), key=AttemptKey("../../x y", 0, 1))).exit_code == 0
    assert sorted(os.listdir(rig.state_dir)) == ["exec", "work"]


def test_stop_lets_the_whole_tree_end_gracefully(rig):
    child = 'trap "echo child; exit" TERM; echo $$; sleep 600 & wait'
    key = rig.start(job(f"trap 'wait; exit 7' TERM; setsid sh -c '{child}' & wait", stop_grace=600))
    (pid,) = rig.said(key)
    rig.stop(key)
    report = rig.ended(key)
    assert (report.ending, report.exit_code, report.reason.code) == (Ending.EXITED, 7, "stopped")
    assert report.tail.endswith(b"child\n") and not is_alive(int(pid))


def test_what_ignores_sigterm_is_killed_after_the_grace(rig):
    key = rig.start(job("trap '' TERM; echo up; sleep 600", stop_grace=0.1))
    rig.said(key)
    rig.stop(key)
    assert rig.ended(key).exit_code == 137


def test_daemons_end_with_the_command(rig):
    report = rig.run(job("trap '' TERM; (setsid sleep 600 & echo $!)", stop_grace=0.1))
    assert (report.exit_code, report.reason) == (0, None)
    assert not is_alive(int(report.tail))


def test_timeout_is_a_failure_whatever_the_code(rig):
    report = rig.run(job("trap 'exit 0' TERM; sleep 600 & wait", timeout=0.3))
    assert (report.ending, report.reason.code) == (Ending.KILLED, "timeout")


def test_a_stop_that_comes_first_keeps_the_attempt_from_ever_starting(rig):
    assignment = job(f"touch {rig.folder}/ran")
    rig.stop(assignment.key)
    assert rig.ended(assignment.key).ending is Ending.NOT_STARTED
    assert rig.restart()[assignment.key].phase is Phase.ENDED
    assert rig.run(assignment).ending is Ending.NOT_STARTED
    assert not (rig.folder / "ran").exists()


def test_a_keeper_told_of_shutdown_stops_its_task_which_is_lost(rig):
    key = rig.start(job("trap 'echo saved; exit 0' TERM; echo up; sleep 600 & wait"))
    rig.said(key)
    processes.signal_each(rig.keepers(), signal.SIGTERM)
    report = rig.ended(key)
    assert (report.ending, report.reason.code) == (Ending.LOST, "host_shutdown")
    assert report.tail.endswith(b"saved\n")


@as_root
def test_a_task_runs_as_its_owner_by_name_in_a_folder_of_its_own(rig):
    nobody = pwd.getpwnam("nobody")
    report = rig.run(job("id -u; id -G; touch made; echo $HOME > /dev/stdout", owner=NOBODY))
    uid, groups, home = report.tail.decode().split()
    assert (int(uid), int(groups)) == (nobody.pw_uid, nobody.pw_gid)
    assert os.stat(f"{home}/made").st_uid == nobody.pw_uid


@as_root
def test_an_unknown_owner_keeps_a_free_uid_but_not_anothers(rig):
    assert rig.run(job("id -u", owner=Owner("stranger", 54321, 54321))).tail == b"54321\n"
    report = rig.run(job("id -u", owner=Owner("stranger", 1, 1)))
    assert (report.ending, report.reason.code) == (Ending.NOT_STARTED, "unknown_user")


@as_root
def test_only_an_admin_may_name_another_user(rig):
    assert rig.run(job("id -u; id -G", user="1:2")).tail == b"1\n2\n"
    assert rig.run(job("id", owner=NOBODY, user="root")).reason.code == "user_not_allowed"
    assert rig.run(job("id", owner=NOBODY, user="nobody:0")).reason.code == "user_not_allowed"


@not_as_root
def test_an_agent_that_is_not_root_runs_only_admins_jobs(rig):
    assert int(rig.run(job("id -u", owner=Owner("root", 0, 0, admin=True))).tail) == os.geteuid()
    assert rig.run(job("id", owner=Owner("stranger", 54321, 1))).reason.code == "agent_not_root"


def test_a_keeper_imports_nothing_heavy(rig):
    rig.running(rig.start(job("sleep 600")))
    (keeper,) = rig.keepers()
    python, *options, script = processes.read_proc(keeper.pid, "cmdline").split(b"\0")[:4]
    command = [python, *options, "-X", "importtime", script, rig.folder / "nothing"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "nodeagent.exec.keeper.keep" in imported
    assert not imported & {"typing", "enum", "re", "dataclasses", "socket", "threading"}
