"""Who is sent the ledger while releases are mixed, and in what form."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.client.connection import route
from nodeagent.cluster.node import SNAPSHOT_AFTER_ENTRIES
from nodeagent.levels import LEVEL
from tests.system.upgrade.test_rolling import level_of
from tests.waiting import wait_for


def fill_until_snapshot(cluster, leader):
    def start():
        return cluster.ledgers([leader])[leader]["start"]

    def append(number):
        leader.client.post(route("caps"), {"owner": "bob", "gpus": number % 8})

    before = start()
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(append, range(SNAPSHOT_AFTER_ENTRIES)))
    return wait_for(lambda: (index := start()) > before and index, "a snapshot")


@pytest.mark.timeout(600)
def test_a_voter_of_either_release_catches_up_from_a_snapshot_of_the_other(cluster):
    cluster.add(), cluster.add(), cluster.add(old=False)
    old, _, new = cluster.form(init={"lease": "10s"})
    job = new.submit("echo done", node=new.name)
    new.await_state(job, "succeeded")
    for leader, behind in ((old, new), (new, old)):
        cluster.lead_from(leader, cluster.agents)
        behind.stop()
        index = fill_until_snapshot(cluster, leader)
        behind.start()

        def installed(behind=behind, index=index):
            return cluster.ledgers([behind])[behind]["start"] == index

        wait_for(installed, "the snapshot to arrive", 60)
        cluster.await_health()
        state = cluster.agreed_state(cluster.agents)
        assert [each["id"] for each in state["state"]["jobs"]] == [job]


@pytest.mark.parametrize("upgraded", [1, 3])
def test_an_old_agent_that_joins_later_runs_jobs_but_gets_no_ledger(cluster, upgraded):
    for _ in range(upgraded):
        cluster.add(old=False)
    first, *_ = voters = cluster.form()[:]
    wait_for(lambda: level_of(cluster.agreed_state(voters)) == LEVEL, "the level to rise")
    cluster.join(late := cluster.add(head_priority=9))
    for here, there in ((late, first), (first, late)):
        assert cluster.ctl(here, "run", "--node", there.name, "--", "echo", "ran") == "ran"
    hosts = cluster.agreed_state(voters)["state"]["hosts"]
    (node,) = (host["facts"]["id"] for host in hosts if host["facts"]["name"] == late.name)

    def was_sent_the_ledger():
        rosters = cluster.ledgers([first])[first]["rosters"]
        return any(node in roster["voters"] + roster["learners"] for roster in rosters)

    assert not was_sent_the_ledger()
    cluster.upgrade(late)
    wait_for(was_sent_the_ledger, "the upgraded host to be given the ledger")
