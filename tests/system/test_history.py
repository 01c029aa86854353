"""Finished jobs outlive other people's work, the voters that saw them end, and the cluster."""

import json

from nodeagent.client.connection import route
from tests.agents.rig import lines_of
from tests.waiting import wait_for

LONG_LOG = "".join(f"{number}\n" for number in range(1, 20_001))


def push_out_of_the_ledger(agent):
    for _ in range(6):
        flood = agent.submit("true", array=1000, node="nowhere")
        agent.client.post(route("jobs", flood, "cancel"))


def test_a_job_and_its_log_stay_whatever_is_submitted_after_it(cluster, tmp_path):
    _, agent, _ = cluster.form(3)
    document = {"command": ["sh", "-c", f"echo ran | tee -a {tmp_path}/runs; exit 3"], "name": "a"}
    job = agent.client.post(route("jobs"), document, "my key")["id"]
    before = agent.await_state(job, "failed")
    push_out_of_the_ledger(agent)

    assert agent.try_ctl("wait", job).returncode == 3
    assert [agent.ctl("logs", text) for text in (job, job[:6], "a")] == ["ran"] * 3
    assert agent.job(job) == before
    assert job in agent.ctl("jobs")
    assert [each["id"] for each in json.loads(agent.ctl("jobs", "--json"))].index(job) == 0
    assert len(agent.jobs()) == 7
    wait_for(lambda: agent.status()["jobs"]["cancelled"] == 6, "status to count them all")
    assert "had already ended" in agent.ctl("cancel", job)
    # The same request, sent again long after, must not make the job anew.
    assert agent.client.post(route("jobs"), document, "my key")["action"] == "unchanged"
    assert lines_of(tmp_path / "runs") == ["ran"]


def test_the_history_survives_the_replacement_of_every_voter(cluster):
    first, *others = old = list(cluster.form(3))
    job = first.submit("seq 20000")
    first.await_state(job, "succeeded")
    push_out_of_the_ledger(first)
    # Large jobs bring on a snapshot, so that no newcomer sees the job's end in the ledger's log.
    ballast = dict.fromkeys("AB", "x" * 120000)
    for _ in range(150):
        first.client.post(route("jobs", first.submit("true", node="no", env=ballast), "cancel"))

    new = [cluster.add() for _ in old]
    cluster.start(new)
    for agent in new:
        agent.client.post(route("join"), first.client.get(route("token")))
    for agent in (*others, first):
        agent.ctl("leave")
        agent.kill()
    cluster.await_health(new)

    assert new[0].job(job)["state"] == "succeeded"
    assert new[0].output(job) == LONG_LOG
    assert len(new[0].jobs()) == 157


def test_a_backup_holds_the_history(cluster, tmp_path):
    (agent,) = cluster.form(1)
    job = agent.submit("echo kept")
    agent.await_state(job, "succeeded")
    push_out_of_the_ledger(agent)
    agent.ctl("backup", tmp_path / "backup")
    agent.kill()

    heir = cluster.add()
    heir.start()
    heir.ctl("recover", "--from", tmp_path / "backup", "--yes")
    assert (heir.ctl("logs", job), len(heir.jobs())) == ("kept", 7)


def test_a_damaged_history_is_copied_again_from_the_other_voters(cluster):
    agent, *_ = cluster.form(3)
    job = agent.submit("echo kept")
    agent.await_state(job, "succeeded")
    push_out_of_the_ledger(agent)
    agent.stop()
    for file in (agent.state / "history").iterdir():
        file.write_bytes(b"not a database" * 1000)
    agent.start()

    cluster.await_health()
    assert agent.ctl("logs", job) == "kept"
    wait_for(lambda: len(agent.jobs()) == 7, "the leader's own history to be whole")
