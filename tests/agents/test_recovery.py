"""`recover` and `backup`, after quorum is gone for good."""

import io
import json
import subprocess

from nodeagent import features  # noqa: F401
from nodeagent.daemon import backups
from nodeagent.daemon.backup_file import read_ledger
from tests.agents.rig import AGENT, assert_refused, environment, is_running, lines_of


def events_of(agent):
    return {event["code"]: event["message"] for event in agent.client.get("/v1/events")}


def test_a_survivor_recovers_the_cluster_and_the_old_voters_return_to_it(cluster, tmp_path):
    first, second, last = cluster.form(3, gpus=1)
    epoch = first.await_head()["epoch"]
    job, pid = last.start_sleeper(node="n3", gpus=1)
    far_job, far_pid = last.start_sleeper(node="n2")
    waiter = last.submit(f"echo ran >> {tmp_path}/runs", node="n3", gpus=1)
    assert_refused(last.try_ctl("recover", "--yes"), "has quorum")
    first.kill()
    second.kill()

    unconfirmed = last.try_ctl("recover", "--json")
    plan = json.loads(unconfirmed.stdout)
    assert (unconfirmed.returncode, plan["recovered"], plan["source"]) == (1, False, "n3")
    assert (plan["running"], plan["waiting"]) == (2, 1)
    assert "Missing:     n1, n2 (1 task)" in unconfirmed.stderr
    assert "may be lost" in unconfirmed.stderr and not last.status()["quorum"]
    assert "node forget n2" in last.ctl("recover", "--yes")

    assert last.await_head(epoch)["name"] == "n3"
    assert [last.job(each)["state"] for each in (job, far_job)] == ["running", "unknown"]
    assert is_running(pid) and "n1 and n2" in last.problems()["recovering"]
    last.ctl("cancel", job)
    new = last.submit("true", gpus=1)
    last.await_state(new, "succeeded")
    assert last.job(waiter)["reason"]["code"] == "recovering"

    # Together they are a majority of the old voters.
    cluster.start([first, second])
    cluster.await_health()
    first.await_state(waiter, "succeeded")
    assert lines_of(tmp_path / "runs") == ["ran"]
    assert first.job(new)["state"] == "succeeded"
    assert first.job(far_job)["state"] == "running" and is_running(far_pid)
    assert "from the ledger of n3" in events_of(first)["recovered"]
    old = backups.unpack((first.state / "superseded.backup").read_bytes()).copy.snapshot.state
    assert {each.id for each in old.jobs} == {job, far_job, waiter}


def test_a_backup_replaces_no_other_file_and_a_bad_one_changes_nothing(trio, tmp_path):
    agent, file = trio[1], tmp_path / "backup"
    file.write_text("my notes")
    assert_refused(agent.try_ctl("backup", file), "is no backup", code=2)
    assert_refused(agent.try_ctl("recover", "--from", file), "not made by", code=2)
    assert file.read_text() == "my notes"
    with agent.client.open("GET", "/v1/backup") as response:
        data = response.read()
    file.write_bytes(data[:-1])
    assert_refused(agent.try_ctl("recover", "--from", file, "--yes"), "cut short", code=2)
    file.write_bytes(data.replace(b"backup 2", b"backup 3", 1))
    assert_refused(agent.try_ctl("recover", "--from", file, "--yes"), "newer nodeagent")
    file.write_bytes(backups.pack("another", read_ledger(io.BytesIO(data)).copy, 0.0))
    assert_refused(agent.try_ctl("recover", "--from", file, "--yes"), "another cluster")


def test_a_reset_of_the_only_voter_keeps_its_waiting_jobs(cluster):
    (agent,) = cluster.form(1)
    job = agent.submit("true", node="elsewhere")
    agent.stop()
    (agent.state / "identity").write_bytes(b"damaged")
    reset = [*AGENT, "reset", "--state-dir", agent.state, "--config", agent.folder / "agent.toml"]
    said = subprocess.run(reset, env=environment(), check=True, capture_output=True, text=True)
    assert "recover --from" in said.stderr
    agent.start()
    agent.ctl("recover", "--from", agent.state / "superseded.backup", "--yes")
    assert agent.job(job)["state"] == "pending"
