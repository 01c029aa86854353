import pytest

from nodeagent.model.reports import Written
from nodeagent.model.spec import Placement
from nodeagent.pools.commands import DropPool
from nodeagent.state.cluster_commands import SetGpuCap
from tests.pools.harness import Elastic


@pytest.fixture
def cluster():
    """Three hosts are on and idle, and none is wanted."""
    cluster = Elastic()
    cluster.add_pool(4, least=3)
    cluster.converge()
    cluster.add_pool(4, idle_timeout=100)
    return cluster


def test_the_idle_time_runs_from_the_last_task_however_short(cluster):
    assert cluster.step(99) == {}
    cluster.end(cluster.submit(node="p2"))
    assert cluster.step(1) == {"p1": "draining", "p3": "draining"}
    assert cluster.pool().machines[1].note == "is idle, and stops in 1m40s"


def test_a_host_is_drained_of_its_every_node_services_before_it_is_stopped(cluster):
    cluster.submit(service=True, placement=Placement.EVERY_NODE)
    cluster.submit(service=True, node="p1")
    cluster.head = "p2"
    assert (cluster.step(100), cluster.step(100)) == ({"p3": "draining"}, {})
    assert "p2 stays on, since it is the head" in cluster.pool().reason.message
    cluster.obey_stops()
    assert cluster.step() == {"p3": "stopping"}
    cluster.finish("p3")
    assert cluster.step() == {}
    cluster.silence("p3")
    assert cluster.step() == {"p3": "off"} and "p3" not in cluster.state.hosts


def retry_waiting_on_its_cap(cluster):
    """The job, and the host that has its checkpoint."""
    job = cluster.submit(gpus=1, retries=1)
    cluster.start(job)
    (host,) = cluster.where(job)
    cluster.do(SetGpuCap("alice", 0))
    cluster.end(job, code=1, results=Written(1, 100))
    return job, host


def test_a_host_stays_on_until_a_retry_has_fetched_its_working_folder(cluster):
    job, host = retry_waiting_on_its_cap(cluster)
    assert cluster.step(100).keys() == {"p1", "p2", "p3"} - {host}
    assert f"job {job} has its folder there" in cluster.pool().reason.message
    cluster.set_presence(host, disk_fault=True)
    cluster.add_host("other")
    cluster.do(SetGpuCap("alice", None))
    cluster.wait(2)
    assert cluster.where(job) == ["other"] and host not in cluster.step(100)
    cluster.start(job)
    assert cluster.step()[host] == "draining"


def test_files_that_are_only_in_a_container_keep_no_host_on(cluster):
    job = cluster.submit(gpus=1, retries=1)
    cluster.start(job)
    cluster.do(SetGpuCap("alice", 0))
    cluster.end(job, code=1, results=Written(container="nodeagent-kept"))
    cluster.step(100)
    assert cluster.step(100).keys() == {"p1", "p2", "p3"}


def test_a_lower_maximum_stops_the_host_with_a_retrys_folder_last(cluster):
    _, host = retry_waiting_on_its_cap(cluster)
    cluster.add_pool(4, most=1, idle_timeout=100)
    assert cluster.step().keys() == {"p1", "p2", "p3"} - {host}
    cluster.add_pool(4, most=0, idle_timeout=100)
    assert cluster.step()[host] == "draining"


def test_work_that_lands_after_the_decision_keeps_its_host(cluster):
    cluster.think()
    cluster.now += 100
    decided = cluster.think().switches
    job = cluster.submit(node="p2")
    cluster.head = "p3"
    assert [cluster.do(switch).refusal is None for switch in decided] == [True, False, False]
    assert cluster.attempts(job)[0].stop is None


def test_a_voter_is_stopped_only_after_its_vote_has_moved_and_three_always_stay(cluster):
    cluster.voters = ["base", "p1", "p2"]
    assert cluster.step(100) == {"p3": "draining"}
    assert "the cluster needs its vote" in cluster.pool().reason.message
    cluster.converge()
    cluster.add_host("other", gpus=0)
    assert (cluster.step(), cluster.step(60)) == ({"p1": "draining"}, {})
    cluster.voters = ["base", "other", "p2"]
    assert cluster.step() == {"p1": "stopping"}


def test_a_draining_host_is_taken_back_before_another_is_started(cluster):
    cluster.step(100)
    job = cluster.submit(gpus=8)
    assert cluster.step() == {"p1": "on", "p2": "stopping", "p3": "stopping"}
    assert cluster.where(job) == ["p1"]


def test_a_host_that_will_not_stop_goes_back_into_service(cluster):
    cluster.step(100), cluster.step()
    cluster.finish("p1", "exited with code 1 on base", ("permission denied",))
    assert cluster.step(15) == {"p1": "on"}
    assert cluster.pool().machines[0].fault.output == ("permission denied",)
    assert not cluster.state.hosts["p1"].draining
    assert (cluster.step(4), cluster.step(1)) == ({}, {"p1": "draining"})


def test_a_lower_maximum_stops_idle_hosts_at_once_and_busy_ones_never(cluster):
    cluster.submit(gpus=8, array=2)
    cluster.add_pool(4, most=1)
    cluster.converge()
    assert cluster.having("on") == ["p1", "p2"]


def test_a_vanished_host_is_cleared_up_and_its_name_used_again(cluster):
    cluster.add_pool(3, least=3)
    cluster.silence("p2")
    assert (cluster.step(29), cluster.step(1)) == ({}, {"p2": "stopping"})
    cluster.halt()
    assert (cluster.step(), cluster.step()) == ({"p2": "off"}, {"p2": "starting"})


def test_a_vanished_host_that_may_have_work_is_told_to_start_but_never_to_stop(cluster):
    cluster.add_pool(3, least=3, start_timeout=10)
    cluster.submit(node="p2")
    cluster.silence("p2")
    assert [cluster.step(wait) for wait in (30, 15, 5)] == [
        {"p2": "starting"},
        {"p2": "on"},
        {"p2": "starting"},
    ]


def test_removing_a_pool_gives_back_the_hosts_that_it_was_draining(cluster):
    cluster.step(100)
    cluster.do(DropPool("p"))
    assert not any(host.draining for host in cluster.state.members())


def test_a_stop_command_that_hides_its_failure_is_quoted_all_the_same(cluster):
    cluster.step(100), cluster.step()
    cluster.finish("p1", output=("root@p1: Permission denied (publickey).",))
    assert cluster.step(300) == {"p1": "on"}
    assert "Permission denied" in cluster.pool().machines[0].fault.output[0]


def test_a_stop_command_that_fails_on_a_silent_host_is_shown_until_the_next_start(cluster):
    cluster.add_pool(3, least=2)
    cluster.silence("p2")
    assert cluster.step(30) == {"p2": "stopping"}
    cluster.finish("p2", "exited with code 1 on base", ("permission denied",))
    assert cluster.pool().machines[1].fault.reason.code == "stop_unconfirmed"
    assert cluster.step() == {"p2": "off"}
    fault = cluster.pool().machines[1].fault
    assert "may still be on" in fault.reason.message and fault.output == ("permission denied",)
    cluster.add_pool(3, least=3)
    assert cluster.step() == {"p2": "starting"}
    assert cluster.pool().machines[1].fault is None


def test_a_drain_says_what_it_waits_for(cluster):
    cluster.submit(service=True, placement=Placement.EVERY_NODE)
    cluster.voters = ["base", "p1", "x", "y", "z"]
    cluster.add_host("x"), cluster.add_host("y"), cluster.add_host("z")
    cluster.step(100)
    assert [machine.note for machine in cluster.pool().machines[:2]] == [
        "is draining, and waits for its vote to move",
        "is draining, and waits for 1 task to end",
    ]


def test_a_failed_start_is_forgotten_when_the_host_comes_back_by_itself(cluster):
    cluster.add_pool(3, least=3)
    cluster.submit(node="p2")
    cluster.silence("p2")
    cluster.step(30)
    cluster.finish("p2", "exited with code 1 on base")
    assert cluster.step() == {"p2": "on"}
    cluster.boot("p2")
    cluster.converge()
    assert cluster.pool().machines[1].fault is None
