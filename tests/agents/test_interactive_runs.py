"""`run -it` and `run -i`, for processes."""

import os
import signal
import time

import pytest

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests.agents.forked_ctl import in_terminal, with_pipes
from tests.agents.rig import Cluster


@pytest.fixture(scope="module")
def agent(tmp_path_factory, forked):
    cluster = Cluster(tmp_path_factory.mktemp("one"), forked)
    try:
        yield cluster.form(1, gpus=1)[0]
    finally:
        cluster.close()


def piped(agent, tmp_path, data, *words):
    """The output, the errors and the exit code."""
    (path := tmp_path / "input").write_bytes(data)
    with path.open("rb") as stdin, with_pipes(agent, *words, text=False, stdin=stdin) as user:
        return user.stdout.read(), user.stderr.read(), user.wait(60)


def ended(agent, name):
    return agent.await_job(name, lambda job: job["ended_at"], "the job's end")


def test_a_shell_waits_for_its_gpu_outlives_the_agent_and_gives_its_code(agent, tmp_path):
    first, _ = agent.start_sleeper(gpus=1)
    (tmp_path / "given").write_text("uploaded")
    words = ("run", "-it", "--gpus", 1, "--name", "shell", "--upload", tmp_path)
    with in_terminal(agent, *words, env={"SHELL": "/bin/sh", "TERM": "vt220"}) as (screen, user):
        screen.expect("in the queue")
        agent.client.post(route("jobs", first, "cancel"))
        screen.type("word=kept; echo $(cat given) $TERM $(stty size) ${NODEAGENT_GPUS%%-*}\r")
        screen.expect("uploaded vt220 30 100 GPU")
        agent.kill()
        screen.expect("Reconnecting")
        screen.type("echo $word > made; exit 7\r")
        agent.launch()
        screen.expect("has results")
        assert user.wait(60) == 7
    job = agent.job("shell")
    assert (job["state"], job["exit_code"], job["tasks"][0]["results"]["files"]) == ("failed", 7, 1)
    assert agent.node("n1")["gpus"][0]["job"] is None
    with pytest.raises(Refusal, match="had a session"):
        agent.client.post(route("jobs", "shell", "rerun"))


def test_ctrl_c_in_the_queue_cancels_the_job(agent):
    with in_terminal(agent, "run", "-it", "--gpus", 2, "--name", "big", "sh") as (screen, user):
        screen.expect("GPU")
        screen.type("\x03")
        screen.expect("Cancelled job")
        assert user.wait(60) == 130
    assert agent.job("big")["state"] == "cancelled"


def test_a_window_that_is_closed_in_the_queue_cancels_the_job(agent):
    with in_terminal(agent, "run", "-it", "--gpus", 2, "--name", "shut", "sh") as (screen, user):
        screen.expect("GPU")
        # The shell passes the hang-up on, and the kernel sends another when the shell has gone.
        while user.poll() is None:
            user.send_signal(signal.SIGHUP)
            time.sleep(0.0002)
    assert agent.job("shut")["state"] == "cancelled"


@pytest.mark.parametrize("how", ["client", "cancel"])
def test_the_job_ends_with_its_session(agent, how):
    words = ("run", "-it", "--name", how, "--stop-grace", "1h", "--", "sh")
    with in_terminal(agent, *words) as (screen, user):
        screen.type("echo $((6 * 7))\r")
        screen.expect("42")
        if how == "client":
            user.send_signal(signal.SIGHUP)
        else:
            agent.client.post(route("jobs", how, "cancel"))
        job = ended(agent, how)
        assert user.wait(60) == 129
    assert job["reason"]["code"] == ("session_ended" if how == "client" else "cancelled")


def test_a_session_that_a_drain_stops_is_not_started_again(agent, tmp_path):
    words = ("run", "-t", "--name", "moved", "sh", "-c", "echo up; sleep 600")
    with in_terminal(agent, *words) as (screen, user):
        screen.expect("up")
        piped(agent, tmp_path, b"", "node", "drain", "--now", "n1")
        screen.expect("n1 is draining")
        assert user.wait(60) == 125
    piped(agent, tmp_path, b"", "node", "resume", "n1")
    assert ended(agent, "moved")["state"] == "cancelled"


def test_input_is_piped_whole_and_stays_out_of_the_log(agent, tmp_path):
    data = os.urandom(2_000_000)
    assert piped(agent, tmp_path, data, "run", "-i", "--name", "cat", "cat") == (data, b"", 0)
    assert agent.output("cat") == ""


def test_input_that_is_cut_off_is_not_taken_for_the_whole(agent, tmp_path):
    words = ("run", "-i", "--name", "cut", "sh", "-c", f"echo up; read x; : > {tmp_path}/whole")
    with with_pipes(agent, *words) as user:
        assert user.stdout.readline() == "up\n"
        user.kill()
    job = ended(agent, "cut")
    assert (job["state"], job["reason"]["code"]) == ("failed", "session_ended")
    assert not (tmp_path / "whole").exists()


def test_piped_input_ends_on_a_terminal_without_a_last_newline(agent, tmp_path):
    assert piped(agent, tmp_path, b"abc", "run", "-it", "wc", "-c") == (b"abc3\r\n", b"", 0)


def test_a_shell_that_could_not_be_typed_at_is_refused(agent, tmp_path):
    _, errors, code = piped(agent, tmp_path, b"", "run", "-t")
    assert code and b"write -it" in errors


def test_a_command_that_does_not_exist_is_named(agent, tmp_path):
    _, errors, code = piped(agent, tmp_path, b"", "run", "-i", "no-such-program")
    assert code == 127 and b"no-such-program was not found" in errors


@pytest.mark.parametrize("key", ["array", "retries", "service", "nodes", "health_port"])
def test_what_makes_no_sense_is_refused_by_name(agent, key):
    with pytest.raises(Refusal, match=f"^{key}: cannot go with -i or -t"):
        agent.client.post(route("jobs"), {"command": "sh", "session": {}, key: 2})
