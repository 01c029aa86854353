"""The client as a program uses it, with real agents."""

import logging
import multiprocessing
import os
import pickle
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import pytest

from nodeagent.client import Refusal
from nodeagent.client.connection import AgentConnection
from nodeagent.client.preparation import JobPreparer
from nodeagent.client.submission import JobSender
from tests.waiting import wait_for


def refusal_of(action, *arguments, **keys):
    with pytest.raises(Refusal) as caught:
        action(*arguments, **keys)
    return caught.value


def test_a_job_gives_its_code_its_output_and_its_record(client, agent):
    job = client.submit(command=["sh", "-c", r"printf 'é\n\377\nend'; exit 3"], gpus=1, name="one")
    assert job.wait() == job.wait(timeout=0) == 3
    assert job.logs() == "é\n\ufffd\nend"
    assert job.logs(tail=1) == "end"
    assert client.job("one") == client.job(job.id) == job

    info = job.info()
    assert (info.state, info.exit_code, info.tasks[0].node) == ("failed", 3, "n1")
    assert info.submitted_at <= info.ended_at <= datetime.now(UTC)
    assert info.raw == agent.job(job.id) and info in client.jobs()
    assert info not in client.jobs(finished=0)
    with pytest.raises(FrozenInstanceError):
        info.state = "running"

    status = client.status()
    assert (status.cluster, status.quorum, status.head.name) == ("test", True, "n1")
    assert info.tasks[0].gpus[0] in [gpu.uuid for gpu in status.nodes[0].gpus]


def test_a_job_from_start_to_end_takes_one_connection(client, monkeypatch):
    connect, made = AgentConnection._connect, []
    monkeypatch.setattr(AgentConnection, "_connect", lambda *it: made.append(it) or connect(*it))
    send = HTTPConnection.send

    def send_body_late(connection, data):
        """An agent closes a connection whose request it has answered before the body came."""
        if data.startswith(b"{"):
            select.select([connection.sock], [], [], 0.2)
        send(connection, data)

    monkeypatch.setattr(HTTPConnection, "send", send_body_late)
    job = client.submit(command=["echo", "hello"])
    assert (job.wait(), job.logs(), job.cancel().state) == (0, "hello\n", "succeeded")
    refusal_of(client.job, "absent")
    assert client.jobs() and client.status().quorum
    assert len(made) == 1


def test_a_process_inherits_what_it_would_from_run(client, agent, tmp_path, monkeypatch, caplog):
    program = tmp_path / "venv/bin/python"
    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "$PWD $(umask) $COLOUR $FILED $N ${HF_TOKEN-none} $1"\n')
    program.chmod(0o755)
    Path("job.env").write_text("FILED=yes\n")
    shell = {"COLOUR": "red", "HF_TOKEN": "secret", "VIRTUAL_ENV": str(tmp_path / "venv")}
    for name, value in (shell | {"PATH": f"{program.parent}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    umask = os.umask(0o027)
    try:
        job = client.submit(
            command=("python", "HF_TOKEN"),
            env={"N": 3},
            env_file=Path("job.env"),
            timeout=timedelta(minutes=5),
            service=False,
            node=None,
        )
        by_run = agent.ctl("run", "-e", "N=3", "--env-file", "job.env", "--", "python", "HF_TOKEN")
    finally:
        os.umask(umask)
    assert job.wait() == 0
    assert job.logs().strip() == by_run == f"{tmp_path} 0027 red yes 3 none HF_TOKEN"
    assert "look like secrets: HF_TOKEN" in caplog.text

    bare = client.submit(command="echo ${COLOUR-none}", inherit=False)
    assert (bare.wait(), bare.logs()) == (0, "none\n")


def test_an_upload_goes_out_and_results_come_back(client, tmp_path):
    Path("code").mkdir()
    Path("code/input").write_text("data")
    job = client.submit(command="cat input input > output", upload=Path("code"))
    assert job.wait() == 0
    job.copy("output", tmp_path / "one")
    job.copy("", "all")
    assert Path("one").read_text() == Path("all/output").read_text() == "datadata"
    assert refusal_of(job.copy, "absent", "all").code == "no_such_file"


def test_many_jobs_share_one_upload_and_one_reading_of_the_shell(client, agent, monkeypatch):
    Path("input").write_text("data")
    monkeypatch.setenv("COLOUR", "red")
    said = []
    preparer, sender = (
        JobPreparer(agent.client, said.append),
        JobSender(agent.client, said.append, said.append),
    )
    bodies = []
    for word in ("nvidia-smi", "torchrun"):
        bodies.append(sender.attach(*preparer.prepare({"command": [word], "upload": "."})))
        monkeypatch.setenv("COLOUR", "blue")
    assert [body["inherited"]["env"]["COLOUR"] for body in bodies] == ["red", "red"]
    assert bodies[0]["upload"] == bodies[1]["upload"]
    assert [text.split()[0] for text in said] == ["This", "Uploading", "Sent"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"gpu": 1}, "gpu: unknown key; the nearest valid one is gpus"),
        ({"gpus": True}, "gpus: must be a whole number"),
        ({"hosts": {"n1"}}, "hosts: cannot take a value of type set"),
        ({"env_file": "absent"}, "env_file: "),
        ({"inherit": "no"}, "inherit: must be True or False"),
        ({"command": ["python"]}, "standard input"),
    ],
)
def test_a_bad_job_is_refused_by_its_key(client, keys, words):
    refusal = refusal_of(client.submit, **{"command": ["true"], **keys})
    refusal = pickle.loads(pickle.dumps(refusal))  # As from a pool of processes.
    assert refusal.code == "invalid_job" and words in refusal.message


def test_a_job_that_cannot_start_says_why_and_can_be_cancelled(client, caplog):
    job = client.submit(command=["true"], gpus=64)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "no known host can run" in caplog.text
    timed_out = refusal_of(job.wait, timeout=0.1)
    assert isinstance(timed_out, TimeoutError) and timed_out.code == "timed_out"
    assert isinstance(pickle.loads(pickle.dumps(timed_out)), TimeoutError)
    assert "still pending: " in timed_out.message
    assert job.logs() == ""
    assert job.cancel().state == job.cancel().state == "cancelled"
    assert job.wait() == 125 and list(job.follow()) == []
    assert refusal_of(client.job, "absent").code == "no_such_job"
    assert refusal_of(job.logs, task=1).code == "no_such_task"
    client.close()
    assert refusal_of(job.info).code == "closed"


def test_each_line_of_several_tasks_names_its_task(client):
    job = client.submit(command="printf 'a\nb'$NODEAGENT_TASK", array=2)
    expected = ["[0] a\n", "[0] b0\n", "[1] a\n", "[1] b1\n"]
    assert sorted(job.follow()) == expected
    assert job.logs() == "".join(expected)
    assert job.logs(task=1) == "".join(job.follow(task=1)) == "a\nb1"


def test_leaving_the_output_early_leaves_the_job_and_no_thread(client):
    job, before = client.submit(command="echo ready; exec sleep 600"), set(threading.enumerate())
    for line in job.follow():
        assert line == "ready\n"
        break
    wait_for(lambda: set(threading.enumerate()) <= before, "its threads to end", 10)
    assert job.info().state == "running"
    job.cancel()
    assert job.wait() == 143


def test_threads_and_a_forked_child_share_a_client(client):
    def run(number):
        job = client.submit(command=["sh", "-c", f"echo {number}; exit {number}"], cpus=0.01)
        assert (job.wait(), job.logs()) == (number, f"{number}\n")
        return job

    run(0)
    child = multiprocessing.get_context("fork").Process(target=run, args=[9])
    child.start()
    with ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(run, (1, 2, 3)))
    child.join()
    assert child.exitcode == 0
    assert pickle.loads(pickle.dumps(jobs[1])).wait() == 2
