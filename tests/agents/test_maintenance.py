"""Taking hosts out of service, out of the cluster, and back."""

import pytest

from nodeagent.client.connection import route
from tests.agents.chores import cancel, formed
from tests.agents.rig import assert_refused, is_running
from tests.waiting import wait_for


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The last may not be head."""
    with formed(tmp_path_factory.mktemp("three"), 3, eligible=2) as cluster:
        yield cluster


def head_first(cluster):
    head = cluster[0].await_head()["name"]
    return sorted(cluster, key=lambda agent: agent.name != head)


def running_on(job):
    return sorted(task["node"] for task in job["tasks"] if task["state"] == "running")


def await_running_on(agent, job, *names):
    return agent.await_job(job, lambda it: running_on(it) == sorted(names), f"tasks on {names}")


def test_a_drain_moves_services_and_the_head_and_lets_jobs_end(three, tmp_path):
    drained, agent, _ = head_first(three)
    service = agent.submit("exec sleep 600", service=True, replicas=3)
    await_running_on(agent, service, "n1", "n2", "n3")
    job = agent.submit(f"until [ -e {tmp_path}/go ]; do sleep .05; done", node=drained.name)
    agent.await_state(job, "running")

    with agent.spawn_ctl("node", "drain", "--wait", drained.name) as drain:
        try:
            agent.await_job(service, lambda it: drained.name not in running_on(it))
            agent.await_job(service, lambda it: len(running_on(it)) == 3)
            late = agent.submit("true", node=drained.name)
            assert f"{drained.name} is draining" in agent.job(late)["reason"]["message"]
            shown = agent.ctl("explain", drained.name)
            assert "is draining, and still runs 1 task" in shown
            assert job in shown
            assert_refused(drained.try_ctl("leave"), "still runs 1 task")
            assert drain.poll() is None
        finally:
            (tmp_path / "go").touch()
        assert drain.communicate()[0] == f"{drained.name} is draining, and is empty.\n"
    assert agent.await_state(job, "succeeded")["tasks"][0]["attempt"] == 1
    wait_for(lambda: agent.await_head()["name"] == agent.name, "the head to move")
    assert_refused(agent.try_ctl("head", "move", drained.name), "draining")

    agent.ctl("node", "resume", drained.name)
    agent.await_state(late, "succeeded")
    cancel(agent, service)
    three.await_health()


def test_a_drain_now_moves_jobs_too(three):
    agent = three[2]
    job, pid = agent.start_sleeper()
    home = agent.job(job)["tasks"][0]["node"]
    agent.ctl("node", "drain", "--now", "--wait", home)
    assert not is_running(pid)
    assert agent.await_state(job, "running")["tasks"][0]["node"] != home
    agent.client.post(route("nodes", home, "resume"))
    cancel(agent, job)
    three.await_health()


def test_the_head_and_a_voter_leave_and_join_again_and_every_node_follows(three):
    head, heir, voter = head_first(three)
    assert_refused(heir.try_ctl("head", "move", voter.name), "head_priority")
    token = heir.client.get(route("token"))

    def rejoin(agent):
        agent.client.post(route("join"), token)
        three.await_health()
        await_running_on(agent, everywhere, "n1", "n2", "n3")

    assert head.ctl("leave") == f"{head.name} left the cluster."
    assert head.status()["cluster"] is None
    three.await_health([heir, voter])
    assert heir.await_head()["name"] == heir.name
    assert_refused(heir.try_ctl("node", "resume", head.name), "has left")
    everywhere = heir.submit("exec sleep 600", service=True, placement="every-node")
    await_running_on(heir, everywhere, heir.name, voter.name)
    rejoin(head)

    voter.ctl("node", "drain", "--wait", voter.name)
    voter.ctl("leave")
    three.await_health([head, heir])
    assert len(await_running_on(heir, everywhere, "n1", "n2")["tasks"]) == 2
    rejoin(voter)
    cancel(heir, everywhere)


def test_a_lost_hosts_upload_and_service_live_on_and_forget_ends_its_job(cluster, tmp_path):
    lost, agent, other = head_first(cluster.form(3))
    # A host on loopback never stops answering, so silence has to be enough.
    impatient = {"on_lost": "replace", "lost_after": "1s"}
    service = agent.submit("exec sleep 600", service=True, replicas=3, **impatient)
    await_running_on(agent, service, "n1", "n2", "n3")
    stranded, _ = agent.start_sleeper(node=lost.name)
    assert_refused(agent.try_ctl("node", "forget", lost.name), "still answers")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "note").write_text("shipped")
    job = lost.ctl("run", "-d", "--node", "new", "--upload", tmp_path / "code", "cat", "note")
    head = agent.await_head()
    lost.kill()
    agent.await_head(head["epoch"])
    assert_refused(agent.try_ctl("head", "move", lost.name), lost.name)
    assert_refused(agent.try_ctl("exec", stranded, "true"), lost.name, code=125)
    wait_for(lambda: other.node(lost.name)["state"] == "failed", "the loss to be known")
    assert_refused(other.try_ctl("leave"), "Quorum needs", lost.name)
    survivors = (agent.name, other.name)
    agent.await_job(service, lambda it: sum(name in survivors for name in running_on(it)) == 3)

    newcomer = cluster.add("new")
    newcomer.start()
    newcomer.client.post(route("join"), agent.client.get(route("token")))
    agent.await_state(job, "succeeded")
    assert agent.output(job) == "shipped"

    assert f"node forget {lost.name}" in agent.await_state(stranded, "unknown")["reason"]["message"]
    assert agent.ctl("node", "forget", lost.name) == f"{lost.name} is forgotten."
    assert "forgotten" in agent.await_state(stranded, "failed")["reason"]["message"]
    cluster.await_health([agent, other, newcomer])
