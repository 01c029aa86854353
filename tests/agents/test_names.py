"""Which job a name means."""

import pytest

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests.agents.rig import assert_refused


def test_a_name_that_unfinished_jobs_share_is_refused_and_any_other_says_its_job(cluster, tmp_path):
    (agent,) = cluster.form(1)
    ids = [agent.start_sleeper(name="exp")[0] for _ in range(3)]
    for words in (("cancel",), ("wait",), ("logs",), ("rm",)):
        assert_refused(agent.try_ctl(*words, "exp"), *ids, code=125 if "wait" in words else 1)
    assert_refused(agent.try_ctl("exec", "exp", "--", "true"), *ids, code=125)
    for request in ("POST cancel", "GET logs", "GET exec", "GET files", "DELETE results"):
        method, part = request.split()
        with pytest.raises(Refusal, match=ids[1]):
            agent.client.call(method, route("jobs", "exp", part))
    assert [job["state"] for job in agent.jobs()] == ["running"] * 3
    assert agent.job("exp")["id"] == ids[2]

    for job in ids[1:]:
        agent.client.post(route("jobs", job, "cancel"))
        agent.await_state(job, "cancelled")
    assert ids[0] in agent.try_ctl("exec", "exp", "--", "true").stderr
    assert ids[0] in agent.ctl("cancel", "exp")
    agent.await_state(ids[0], "cancelled")
    assert f"exp is job {ids[2]}" in agent.try_ctl("logs", "exp").stderr
    assert f"exp is job {ids[2]}" in agent.try_ctl("cp", "exp:", tmp_path / "copy").stderr
