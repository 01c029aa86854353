"""The client while agents die and come back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.client import Client, Refusal
from tests.agents.rig import lines_of
from tests.waiting import wait_for


def gated(folder):
    return f"echo before; until [ -e {folder}/go ]; do sleep .05; done; echo after; exit 7"


def test_the_leader_dies_during_a_submission_and_a_wait(cluster, tmp_path):
    leader = cluster[cluster.form(3)[0].status()["leader"]]
    other = next(agent for agent in cluster if agent is not leader)
    with ThreadPoolExecutor() as pool, Client(other.socket) as client:
        first = client.submit(command=gated(tmp_path), node=other.name)
        other.await_state(first.id, "running")
        waiting = pool.submit(first.wait)
        leader.freeze()
        keys = {"command": f"echo ran >> {tmp_path}/runs", "node": other.name}
        submitting = pool.submit(client.submit, **keys)
        wait_for(lambda: other.status()["leader"] != leader.name, "the leader to be missed")
        leader.kill()
        (tmp_path / "go").touch()
        assert (waiting.result(), submitting.result().wait()) == (7, 0)
        assert lines_of(tmp_path / "runs") == ["ran"] and len(client.jobs()) == 2


def test_the_agent_restarts_between_calls_and_during_them(cluster, tmp_path, caplog):
    (agent,) = cluster.form(1)
    with ThreadPoolExecutor() as pool, Client(agent.socket) as client:
        job = client.submit(command=gated(tmp_path))
        agent.stop()
        agent.start()
        lines = job.follow()
        assert next(lines) == "before\n" and not caplog.text

        agent.kill()
        calls = [pool.submit(job.wait), pool.submit(client.submit, command=["true"])]
        wait_for(lambda: caplog.text.count("waiting for the agent") >= 3, "all three to say so")
        (tmp_path / "go").touch()
        agent.start()
        assert (calls[0].result(), calls[1].result().wait()) == (7, 0)
        assert list(lines) == ["after\n"] and len(client.jobs()) == 2


def test_every_call_ends_if_the_agent_stays_away(cluster, monkeypatch):
    (agent,) = cluster.form(1)
    monkeypatch.setattr("nodeagent.client.connection.AGENT_RETURNS_WITHIN", 0.1)
    with Client(agent.socket) as client:
        job = client.submit(command="echo up; exec sleep 600")
        lines = job.follow()
        assert next(lines) == "up\n"
        agent.kill()
        calls = [job.wait, job.logs, job.cancel, client.status, lambda: next(lines)]
        for call in [*calls, lambda: client.submit(command=["true"])]:
            with pytest.raises(Refusal) as caught:
                call()
            assert caught.value.code == "no_agent"
