"""What `ssh-config` prints, as OpenSSH's client reads it, and what a host name means."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nodeagent.ctl.ssh_proxy import job_and_task
from nodeagent.nodeagentctl import cli


@pytest.mark.parametrize(
    ("host", "meaning"),
    [
        ("train.nodeagent", ("train", None)),
        ("train", ("train", None)),
        ("Llama-3.1.nodeagent", ("Llama-3.1", None)),
        ("Llama-3.1.task12.nodeagent", ("Llama-3.1", 12)),
        ("task1.nodeagent", ("task1", None)),
    ],
)
def test_a_host_name_is_a_job_and_perhaps_a_task(host, meaning):
    assert job_and_task(host, "nodeagent") == meaning


def test_what_the_user_set_for_trusted_hosts_gives_a_jobs_owner_nothing(tmp_path):
    own = "ForwardAgent yes\nForwardX11 yes\n"
    (tmp_path / "config").write_text(CliRunner().invoke(cli, ["ssh-config"]).output + own)

    def settings(*words):
        ssh = ["ssh", "-F", tmp_path / "config", "-G", *words]
        return set(subprocess.check_output(ssh, stdin=subprocess.DEVNULL, text=True).splitlines())

    assert settings("a.nodeagent") >= {"forwardagent no", "forwardx11 no", "batchmode yes"}
    assert "forwardagent yes" in settings("-A", "a.nodeagent") & settings("gpu1")


def test_ssh_runs_the_command_with_each_word_as_it_was_given(tmp_path, monkeypatch):
    program = tmp_path / "it's 100% $mine" / "nodeagentctl"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -IS\nimport sys\nsys.exit(str(sys.argv[1:]))\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "argv", [str(program)])
    monkeypatch.chdir(tmp_path)
    printed = CliRunner().invoke(cli, ["--socket", "a %h.sock", "ssh-config", "--domain", "lab"])
    # With these, ssh would throw away what the command says, and so the cause of a refusal.
    own = "ControlMaster auto\nControlPath control\nControlPersist 1m\n"
    (tmp_path / "config").write_text(printed.output + own)

    ssh = ["ssh", "-F", "config", "me@Train.lab"]
    said = subprocess.run(ssh, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    assert json.loads(said.splitlines()[0].replace("'", '"')) == [
        *("--socket", f"{tmp_path}/a %h.sock", "ssh-proxy", "--domain", "lab"),
        *("--login", "me", "--", "Train.lab"),
    ]


@pytest.mark.parametrize(
    ("words", "variables", "choice"),
    [
        (["ssh-config"], {}, ""),
        (["ssh-config"], {"NODEAGENT_SSH": "me@gpu1,gpu2"}, " --ssh me@gpu1,gpu2"),
        (["ssh-config", "--ssh", "gpu3"], {"NODEAGENT_SOCKET": "/a.sock"}, " --ssh gpu3"),
    ],
)
def test_the_cluster_that_was_chosen_is_written_down(words, variables, choice):
    env = {"NODEAGENT_SSH": None, "NODEAGENT_SOCKET": None} | variables
    assert f"nodeagentctl{choice} ssh-proxy " in CliRunner().invoke(cli, words, env=env).output


@pytest.mark.parametrize(
    "words", [["ssh-config", "--domain", "a *"], ["--socket", "/a\nHost *", "ssh-config"]]
)
def test_what_would_change_the_meaning_of_the_file_is_refused(words):
    result = CliRunner().invoke(cli, words)
    assert result.exit_code == 2 and "ProxyCommand" not in result.output
