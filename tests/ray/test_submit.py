"""The forms of `ray submit`, and how its script runs."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import click
import pytest

from nodeagent.errors import Refusal
from nodeagent.ray.cli import commands, rollout
from nodeagent.ray.cli.commands import submit
from nodeagent.ray.cli.script import script_job
from nodeagent.ray.config import ENDS_WORK
from nodeagent.ray.parts.inside import run_command


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("c.yaml", "lab.conf", "shared.yml"):
        Path(name).write_text("cluster_name: lab\n")
    for name in ("s.py", "tool.yaml", "notes"):
        Path(name).write_text("#!/bin/sh\n")
    # As on a Windows disk under WSL, where every file is executable.
    for name in ("shared.yml", "tool.yaml"):
        Path(name).chmod(0o755)


def parsed(line):
    given = submit.make_context("submit", line.split()).params
    flags = [name for name in ("start", "detach", "name") if given[name]]
    file = given["file"] and str(given["file"])
    return file, given["is_script"], " ".join(given["command"]), *flags


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("python x.py --start -d -- y", (None, False, "python x.py --start -d -- y")),
        ("-d -- python c.yaml", (None, False, "python c.yaml", "detach")),
        ("-- c.yaml s.py", (None, False, "c.yaml s.py")),
        ("./tool.yaml s.py", (None, False, "./tool.yaml s.py")),
        ("notes s.py", (None, False, "notes s.py")),
        ("--name c.yaml python", (None, False, "python", "name")),
        ("c.yaml s.py", ("c.yaml", True, "s.py")),
        ("lab.conf s.py", ("lab.conf", True, "s.py")),
        ("shared.yml s.py", ("shared.yml", True, "s.py")),
        ("typo.yaml s.py", ("typo.yaml", True, "s.py")),
        ("-d c.yaml --name n s.py", ("c.yaml", True, "s.py", "detach", "name")),
        ("c.yaml s.py --name n -d --start", ("c.yaml", True, "s.py --name n -d", "start")),
        ("c.yaml s.py a -- --start -- -p", ("c.yaml", True, "s.py a --start -- -p")),
        ("c.yaml --no-config-cache -- s.py --stop", ("c.yaml", True, "s.py --stop")),
        ("c.yaml -- python s.py", ("c.yaml", False, "python s.py")),
    ],
)
def test_the_forms_are_told_apart(line, meaning):
    assert parsed(line) == meaning


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("c.yaml", "Name a script"),
        ("c.yaml s.py --stop", "nodeagentctl down FILE"),
        ("--tmux c.yaml s.py", "use -d"),
        ("c.yaml s.py --port-forward 8888", "ssh -L"),
        ("c.yaml s.py --args=--fast", "after `--`"),
        ("c.yaml s.py -n 5", "after `--` if it is for the script"),
        ("-n other c.yaml s.py", "set cluster_name"),
    ],
)
def test_rays_other_flags_are_refused_with_what_to_do(line, said):
    with pytest.raises(click.UsageError, match=said):
        parsed(line)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"command": ["python", "s.py"]}, "FILE -- COMMAND"),
        ({"command": ["."]}, "--upload"),
        ({"command": ["s.py"], "upload": "other"}, "is not in other"),
    ],
)
def test_a_script_that_cannot_be_sent_is_refused(keys, said):
    with pytest.raises(Refusal, match=said), script_job(keys, in_docker=False):
        pass


def test_a_script_that_cannot_be_read_is_not_taken_for_one_that_failed():
    with socket.socket(socket.AF_UNIX) as unreadable:  # Even for root.
        unreadable.bind("odd.py")
    job = script_job({"command": ["odd.py"]}, in_docker=False)
    with pytest.raises(Refusal, match=r"odd\.py: cannot be read"), job:
        pass


def test_start_advises_no_flag_that_it_lacks(monkeypatch, capsys):
    def apply(*_, **__):
        raise Refusal(ENDS_WORK, "It ends a job.\nNothing was changed. To go ahead, add --yes.")

    Path("c.yaml").write_text("cluster_name: lab\nprovider: {type: aws}\n")
    monkeypatch.setattr(rollout, "apply_to_joined", apply)
    with pytest.raises(SystemExit, match="125"):
        submit.invoke(submit.make_context("submit", ["--start", "c.yaml", "s.py"], obj=Agent({})))
    assert "first run `nodeagentctl apply --yes c.yaml`" in capsys.readouterr().err


class Agent:
    """At the other end of SSH."""

    is_remote = True

    def __init__(self, mounts):
        self._mounts = [{"target": target, "source": source} for target, source in mounts.items()]

    def get(self, target):
        return {"file_mounts": self._mounts}

    def retrying(self, ask, remark):
        return ask()


@pytest.mark.parametrize(
    ("line", "mounts", "is_sent"),
    [
        ("-- python s.py", {}, False),
        ("python -m s", {}, False),
        ("-- sh -c 'python s.py'", {"~/data": "data", "~": "other"}, False),
        ("--upload . -- python {here}/s.py", {}, False),
        ("c.yaml -- python s.py", {}, False),
        ("-- python s.py", {"~/s.py": "/elsewhere/s.py"}, True),
        ("-- python ./s.py", {"/app": "."}, True),
        ("mounts.yaml -- python s.py", {}, True),
        ("--upload . -- python s.py", {}, True),
        ("-- sh -c 'cd ~ && python s.py'", {}, True),
        ("-- /bin/sh theirs.sh . ''", {}, True),
        ("c.yaml s.py", {}, True),
    ],
)
def test_a_laptops_file_is_never_taken_for_the_hosts_stale_copy(line, mounts, is_sent, monkeypatch):
    text = "cluster_name: lab\nprovider: {type: aws}\n"
    Path("c.yaml").write_text(text)
    Path("mounts.yaml").write_text(text + "file_mounts: {~/code: .}\n")
    monkeypatch.setattr(commands, "submit_job", lambda *_, **__: sys.exit(0))
    words = shlex.split(line.format(here=os.getcwd()))
    refusal = pytest.raises(Refusal, match=r"s\.py is on this machine.*\n.*--upload")
    with pytest.raises(SystemExit, match=r"^0$") if is_sent else refusal:
        submit.invoke(submit.make_context("submit", words, obj=Agent(mounts)))


@pytest.mark.parametrize(
    ("command", "mounts", "there"),
    [
        ("python s.py", "{~/code: .}", "s.py"),
        ("python s.py", "{~/s.py: s.py}", "s.py"),
        ("python -m s", "{/app: .}", "s.py"),
        ("python t.py --config=notes", "{~/notes: notes}", "notes"),
        ("python code/s.py", "{~/code: .}", "code/s.py"),
        ("sh -c 'python ~/code/s.py'", "{code/: s.py}", "code/s.py"),
        ("sh -c 'cd ~/code && python s.py'", "{~/code: .}", "code/s.py"),
    ],
)
def test_a_command_runs_only_if_the_hosts_copy_is_the_laptops(
    command, mounts, there, tmp_path, monkeypatch
):
    Path("c.yaml").write_text(f"cluster_name: lab\nprovider: {{type: aws}}\nfile_mounts: {mounts}")
    monkeypatch.setattr(commands, "submit_job", lambda _, __, job, *___, **____: sys.exit(job))
    words = ["c.yaml", "--", *shlex.split(command)]
    with pytest.raises(SystemExit) as sent:
        submit.invoke(submit.make_context("submit", words, obj=Agent({})))
    expected = json.loads(sent.value.code["env"][run_command.EXPECTED_VARIABLE])

    monkeypatch.setenv("HOME", home := str(tmp_path / "home"))
    (copy := Path(home, there)).parent.mkdir(parents=True)
    assert not run_command._stale_files(expected, home)
    copy.write_text("old")
    assert run_command._stale_files(expected, home) == [str(copy)]
    copy.write_text(Path(copy.name).read_text())
    assert not run_command._stale_files(expected, home)


def test_a_script_runs_from_home_and_leaves_its_namesake_there_alone(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "signal.py").write_text("mine")
    Path("signal.py").write_text(
        "import os, sys, time\n"
        "print([sys.path[0], os.getcwd(), os.getenv('RAY_JOB_CONFIG_JSON_ENV_VAR')], flush=True)\n"
        "time.sleep(600)\n"
    )
    with script_job({"command": ["signal.py"]}, in_docker=False) as job:
        config = json.dumps({"runtime_env": {"working_dir": job["upload"]}})
        env = {"HOME": str(home), "NODEAGENT_JOB_ID": "job", "RAY_JOB_CONFIG_JSON_ENV_VAR": config}
        words, pipe = [sys.executable, *job["command"][1:]], subprocess.PIPE
        with subprocess.Popen(
            words, cwd=job["upload"], env=os.environ | env, stdout=pipe, start_new_session=True
        ) as runner:
            try:
                assert runner.stdout.readline().decode() == f"{[str(home), str(home), None]}\n"
            finally:
                os.killpg(runner.pid, signal.SIGTERM)
    assert runner.returncode == 128 + signal.SIGTERM
    assert {path.name: path.read_text() for path in home.iterdir()} == {"signal.py": "mine"}
