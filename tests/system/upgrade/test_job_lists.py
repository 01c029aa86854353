"""Lists of jobs while releases are mixed."""

import json

import pytest

from nodeagent.client.job_lists import get_page
from nodeagent.errors import Refusal
from tests.waiting import wait_for


@pytest.mark.variant
def test_an_old_leader_gives_no_wrong_list_and_an_old_voter_no_fresh_looking_one(cluster):
    cluster.add(), cluster.add(), cluster.add(old=False)
    old, other, new = cluster.form(init={"lease": "10s"})
    cluster.lead_from(old, cluster.agents)
    done = new.submit("true", name="first")
    new.await_state(done, "succeeded")
    waiting = [new.submit("true", name=f"next-{n}", node="nowhere") for n in range(3)]

    def ids(*words):
        return [job["id"] for job in json.loads(new.ctl("jobs", "--json", *words))]

    assert ids() == [done, *waiting]
    assert (ids("--search", "FIRST"), ids("--owner", "ann")) == ([done], [])
    assert ids("--state", "pending", "--limit", 2) == waiting[1:]
    page = get_page(new.client, {"limit": 3, "total": 1})
    rest = get_page(new.client, {"limit": 3, "cursor": page.cursor})
    assert (page.total, [job["id"] for job in rest.jobs], rest.cursor) == (4, waiting[2:], None)
    assert done in new.ctl("jobs") and done in old.ctl("jobs")
    for agent, parameters in ((new, {"order": "queue"}), (old, {"mine": 1})):
        with pytest.raises(Refusal) as refusal:
            get_page(agent.client, parameters)
        assert refusal.value.code == "agent_too_old"

    cluster.join(late := cluster.add(old=False, head_priority=0))
    wait_for(lambda: len(late.jobs()) == 4, "the new host to be admitted")
    assert [node["name"] for node in late.status()["nodes"] if not node["voter"]] == [late.name]
    old.kill(), new.kill()
    wait_for(lambda: "missing" in late.problems().get("no_quorum", ""), "no leader")
    assert other.process.poll() is None and late.status()["as_of"]
    assert all(job["as_of"] for job in (*late.jobs(), late.job(waiting[0])))
