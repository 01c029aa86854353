"""Sweeps through nodeagentctl, the client and the API, on real agents."""

import hashlib
import os
import random
import sys
import time

import pytest

from nodeagent.client import Client, Refusal
from nodeagent.client.connection import route
from tests.agents.rig import Cluster, assert_refused
from tests.agents.test_permissions import as_root, call_as_nobody
from tests.waiting import wait_for

FORGETFUL = (
    sys.executable,
    "-c",
    "from nodeagent.daemon import uploads; from nodeagent.state import cluster_state; "
    "from nodeagent.daemon import upload_folder; upload_folder.MAX_STORED_BYTES = 200_000; "
    "from nodeagent.main import main; "
    "uploads.REVIEW_EVERY = 0.2; cluster_state.HISTORY_ATTEMPTS = 0; main()",
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, forked):
    """The ledger keeps only the last job that ended, so any other is read from the history."""
    cluster = Cluster(tmp_path_factory.mktemp("pair"), forked)
    try:
        cluster.add(gpus=2, head_priority=1).program = FORGETFUL
        cluster.add(gpus=2, head_priority=0)
        yield cluster.form()
    finally:
        cluster.close()


@pytest.fixture
def agent(pair):
    """It does not lead, so every query crosses the wire."""
    return pair[1]


def test_a_sweeps_failures_run_again_the_next_morning(pair, agent, tmp_path):
    script = "echo $NODEAGENT_TASK of $NODEAGENT_TASKS $WORD | tee out; [ $NODEAGENT_TASK != 7 ]"
    (tmp_path / "go.sh").write_text(script)
    flags = ("--array", "3,7-8%2", "--upload", tmp_path, "-e", "WORD=kept", "--name", "night")
    earlier = {path.name.removeprefix("spare-") for path in pair[0].state.glob("uploads/*")}
    first = agent.try_ctl("run", *flags, "sh", "go.sh")
    job = agent.job("night")["id"]
    assert sorted(first.stdout.splitlines()) == [f"[{n}] {n} of 3 kept" for n in (3, 7, 8)]
    assert first.returncode == 1 and first.stderr.splitlines()[-3:] == [
        f"Tasks of job {job}: 2 succeeded, 1 failed.",
        "Failed: 7.",
        f"Run it again with `nodeagentctl rerun --failed {job}`.",
    ]
    assert agent.client.get(route("jobs", job, "grid"))["runs"] == [
        [3, 3, "succeeded"], [7, 7, "failed"], [8, 8, "succeeded"]
    ]  # fmt: skip
    page = agent.client.get(route("jobs", job, "tasks", state="succeeded", limit=1))
    assert ([task["rank"] for task in page["tasks"]], page["next"]) == ([3], 8)

    agent.await_state(agent.submit("true"), "succeeded")
    uploads = pair[0].state.glob("uploads/*")
    (copy,) = (path for path in uploads if path.name.removeprefix("spare-") not in earlier)
    (agent.state / "uploads" / copy.name).unlink()
    os.utime(copy, (time.time() - 43200,) * 2)
    wait_for(lambda: not copy.exists(), "the upload to become a spare")
    again = Client(agent.socket).job(agent.ctl("rerun", "--failed", "night"))
    assert (again.wait(), again.logs(), again.info().array) == (1, "7 of 3 kept\n", "7-7%2")
    assert agent.output(again.id) == "7 of 3 kept\n"
    again.copy("out", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "7 of 3 kept\n"

    for each in pair:
        (each.state / "uploads" / copy.name).unlink()
    with pytest.raises(Refusal, match="still has the upload"):
        again.rerun()


def test_nothing_is_missed_of_an_array_whose_record_has_only_some_tasks(agent, tmp_path):
    script = "echo $NODEAGENT_TASK | tee out; [ $NODEAGENT_TASK -lt 4 ]"
    (empty := tmp_path / "empty").mkdir()
    (empty / "file").touch()
    gate = tmp_path / "gate"
    script = f"until [ -e {gate} ]; do sleep 0.1; done; {script}"
    job = Client(agent.socket).submit(command=script, array="1-1100%4", upload=empty)
    agent.await_job(job.id, lambda it: it["counts"]["running"] == 4)
    assert job.info().reason.code == "array_limit"
    waiting = agent.try_ctl("logs", "--task", "900", job.id).stderr
    assert waiting.startswith(f"Task 900 of job {job.id} has not started: ")
    with pytest.raises(Refusal, match=f"Task 900 of job {job.id} has not started"):
        agent.client.get(route("jobs", job.id, "logs", task=900))
    told = agent.ctl("cancel", "--task", "6-1099", job.id)
    assert told == f"Tasks of job {job.id}: 1094 cancelled, 4 running, 2 waiting."
    with agent.spawn_ctl("logs", "-f", job.id) as following:
        gate.touch()
        lines = following.communicate(timeout=120)[0].splitlines()
    expected = [f"[{n}] {n}" for n in (*range(1, 6), 1100)]
    assert sorted(lines) == sorted(expected) and job.logs().splitlines() == expected
    assert not job.info().has_every_task and list(job.follow(task=3)) == ["3\n"]
    assert [task.rank for task in job.tasks()] == list(range(1, 1101))
    assert job.explain(task=2).story.tasks[0].rank in [it.rank for it in job.explain(task=2).tasks]
    told = agent.ctl("explain", job.id)
    assert "3 succeeded, 3 failed, 1094 cancelled.\nFailed: 4-5,1100.\n" in told
    assert "The table has 5 of 1100 tasks" in told
    agent.ctl("cp", "--all-tasks", f"{job.id}:", tmp_path / "all")
    assert sorted(int(path.read_text()) for path in tmp_path.glob("all/*/out")) == [
        *range(1, 6),
        1100,
    ]
    with pytest.raises(Refusal, match="has no task 0"):
        job.logs(task=0)


def test_a_long_list_of_tasks_is_cancelled_whole_or_not_at_all(agent):
    job = Client(agent.socket).submit(command=["true"], array=100_000, gpus=9)
    scattered = random.Random(1).sample(range(100_000), 3000)
    with pytest.raises(Refusal, match="has no task 200000"):
        job.cancel_tasks([*scattered, 200_000])
    assert job.info().counts["cancelled"] == 0
    assert job.cancel_tasks(scattered).counts["cancelled"] == 3000
    assert job.cancel_tasks(range(100_000)).state == "cancelled"


def test_jobs_that_take_up_spare_uploads_keep_to_their_owners_share(pair):
    def spare():
        digest = hashlib.sha256(data := os.urandom(60_000)).hexdigest()
        (folder := pair[0].state / "uploads").mkdir(exist_ok=True)
        (folder / f"spare-{digest}").write_bytes(data)
        return digest

    job, second = pair[0].submit("true", gpus=9, upload=spare()), spare()
    for each in pair:
        with pytest.raises(Refusal, match="one user may have"):
            each.submit("true", gpus=9, upload=second)
    pair[0].client.post(route("jobs", job, "cancel"))


def test_a_repeated_request_makes_one_job_even_by_a_name(agent):
    agent.await_state(agent.submit("false", name="twice"), "failed")
    target = route("jobs", "twice", "rerun")
    first, second = (agent.client.post(target, {"failed": True}, "key") for _ in range(2))
    assert (first["action"], second["action"], second["id"]) == (
        "created",
        "unchanged",
        first["id"],
    )
    agent.await_state(first["id"], "failed")


@as_root
def test_users_rerun_and_cancel_only_their_own(agent):
    def ask(path, body=None):
        return call_as_nobody(agent, "POST", f"/v1/{path}", body)

    waiting = {"command": ["true"], "gpus": 9, "array": 2}
    roots = agent.submit("true", gpus=9, array=2, env={"TOKEN": "hunter2"})
    assert (
        ask(f"jobs/{roots}/rerun")[0] == ask(f"jobs/{roots}/tasks/cancel", {"tasks": 1})[0] == 403
    )
    theirs = ask("jobs", waiting)[1]["id"]
    service = ask("jobs", {"command": ["true"], "gpus": 9, "service": True, "name": "web"})[1]["id"]
    assert Client(agent.socket).job(theirs).rerun().info().owner == "nobody"
    assert ask(f"jobs/{theirs}/rerun")[0] == 201
    assert ask("cancel-mine") == (200, {"jobs": 3, "services": ["web"], "wholes": []})
    assert agent.job(roots)["state"] == agent.job(service)["state"] == "pending"

    assert agent.ctl("cancel", "--mine") == "Cancelled 1 job."
    assert Client(agent.socket).cancel_mine().jobs == 0
    assert_refused(agent.try_ctl("rerun", "--failed", roots), "no failed task", "--cancelled")
    agent.client.post(route("jobs", service, "cancel"))


def test_a_waiting_job_tells_its_place_its_start_and_its_terms(agent):
    done = agent.submit("true")
    agent.await_state(done, "succeeded")
    holder = agent.submit("sleep 600", nodes=2, gpus=2, timeout="2h")
    agent.await_state(holder, "running")
    job = agent.submit("true", gpus=1, timeout="90m", after=done)
    agent.await_job(job, lambda it: it["expected_start"])
    place = "is number 1 in the queue"
    with agent.spawn_ctl("wait", job) as waiting:
        try:
            line = waiting.stderr.readline()
            told = agent.ctl("explain", job)
        finally:
            agent.client.post(route("jobs", holder, "cancel"))
        assert (waiting.communicate(timeout=120)[1], waiting.returncode) == ("", 0)
    assert "is pending: needs 1 GPU" in line and f". It {place}, and should start by " in line
    assert f"It {place}, behind {holder}, and should start by " in told
    assert f"It runs after the success of {done}. Its time limit is 1h30m" in told
