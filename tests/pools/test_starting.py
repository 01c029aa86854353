from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.spec import Placement
from nodeagent.pools.commands import SetPool
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.host_commands import Drain
from tests.pools.harness import Elastic
from tests.schedule.harness import cards


@pytest.fixture
def cluster():
    return Elastic()


def test_small_jobs_share_a_host_and_a_launch_is_not_repeated(cluster):
    cluster.add_pool(5)
    job = cluster.submit(gpus=2, array=9)
    decided = cluster.think().switches
    assert list(cluster.step()) == ["p1", "p2", "p3"]
    assert [cluster.do(again).refusal.code for again in decided] == ["outdated"] * 3
    cluster.elect()
    assert cluster.step(60) == {}
    told = "needs 2 GPUs on one host: each of p1, p2 and p3 is starting"
    assert cluster.why_waiting(job) == ("awaiting_hosts", told)


def test_hosts_that_are_stopping_are_no_capacity_but_count_against_the_maximum(cluster):
    cluster.add_pool(10, least=3)
    cluster.converge()
    cluster.add_pool(10, idle_timeout=0)
    cluster.step(), cluster.step()
    cluster.submit(gpus=8, array=10)
    assert len(cluster.step()) == 7
    pool = cluster.pool()
    assert (pool.wanted, pool.reason.code) == (10, "short")
    assert "each of p1, p2 and p3 is stopping" in pool.reason.message
    cluster.halt()
    cluster.converge()
    assert len(cluster.having("on")) == len(cluster.live()) == 10


def test_a_gang_gets_all_of_its_hosts_within_one_fabric_or_none(cluster):
    cluster.add_pool(3, "a", shape={"labels": {"fabric": "a"}})
    cluster.add_pool(6, "b", most=4, shape={"labels": {"fabric": "b"}})
    large = cluster.submit(gpus=8, nodes=5, same="fabric")
    assert cluster.step() == {}
    code, message = cluster.why_waiting(large)
    assert code == "pool_at_max" and message.endswith("exceed max in the pool b (4)")
    cluster.submit(gpus=8, nodes=4, same="fabric")
    assert list(cluster.step()) == ["b1", "b2", "b3", "b4"]


def test_work_that_no_host_could_take_starts_none(cluster):
    cluster.add_pool(3)
    cluster.submit(gpus=1, service=True, placement=Placement.EVERY_NODE)
    cluster.submit(gpus=1, placement=Placement.HEAD)
    whole, huge = cluster.submit(gpus=8), cluster.submit(gpus=9)
    cluster.do(SetGpuCap("bob", 3))
    cluster.submit("bob", gpus=4)
    assert cluster.step() == {}
    code, message = cluster.why_waiting(whole)
    assert code == "no_room" and "every-node services would leave too little" in message
    assert cluster.why_waiting(huge) == (
        "no_host_can_run",
        "needs 9 GPUs on one host: 4 hosts have too few GPUs",
    )


def test_room_that_is_reserved_for_a_gang_is_no_capacity_for_others(cluster):
    for name in ("x", "y"):
        cluster.add_host(name, labels={"old": "yes"})
    cluster.submit(gpus=1, node="x")
    cluster.submit(gpus=8, nodes=2, labels={"old": "yes"})
    cluster.add_pool(2)
    cluster.submit(gpus=1)
    assert cluster.step() == {"p1": "starting"}


def test_a_host_that_is_smaller_than_its_shape_is_not_started_for_that_work_again(cluster):
    cluster.add_pool(1, idle_timeout=10)
    job = cluster.submit(gpus=8)
    cluster.step()
    cluster.boot(gpus=4)
    cluster.step()
    assert cluster.pool().machines[0].lacks == ("4 of 8 GPUs",)
    assert cluster.step(10) == {"p1": "draining"}
    cluster.converge()
    assert (cluster.having("off"), cluster.why_waiting(job)[0]) == (["p1"], "no_host_can_run")


def test_a_faulty_host_gives_its_place_to_another(cluster):
    cluster.add_pool(2, most=1)
    job = cluster.submit(gpus=8)
    cluster.step()
    cluster.boot(gpu_fault=Reason("driver_mismatch", "the driver is newer than its module"))
    assert cluster.step() == {}
    assert cluster.step(30) == {"p1": "on"}
    cluster.converge()
    assert cluster.where(job) == ["p2"]
    assert cluster.pool().machines[0].fault.reason.code == "driver_mismatch"


def test_a_launch_that_never_joins_is_stopped_and_tried_again_ever_later(cluster):
    cluster.add_pool(1, least=1, start_timeout=100)
    assert cluster.step() == {"p1": "starting"}
    for rest in (5, 10, 20):
        cluster.finish("p1", output=("Chassis Power Control: Up/On",))
        assert (cluster.step(99), cluster.step(1)) == ({}, {"p1": "stopping"})
        cluster.finish("p1", "exited with code 1 on base")
        assert (cluster.step(), cluster.step(rest - 1)) == ({"p1": "off"}, {})
        assert cluster.pool().reason == Reason(
            "failing",
            "p1: no agent of that name joined within 1m40s, although its start command "
            "succeeded; p1 is tried again in 1s",
        )
        assert cluster.step(1) == {"p1": "starting"}


def test_a_launch_whose_result_was_lost_with_the_head_still_has_its_deadline(cluster):
    cluster.add_pool(2, least=1, start_timeout=100)
    cluster.step()
    cluster.elect()
    assert cluster.step(105) == {"p1": "stopping"}
    assert cluster.step() == {"p2": "starting"}
    job = cluster.submit(gpus=1)
    cluster.add_host("p1", gpus=0)
    cluster.change_host("p1", gpus=cards("p1", 8))
    assert cluster.where(job) == []


def test_a_host_that_an_operator_has_drained_is_replaced_and_left_alone(cluster):
    cluster.add_pool(2, least=1, most=1, idle_timeout=0)
    cluster.converge()
    cluster.do(Drain("p1"))
    cluster.converge()
    cluster.silence("p1")
    assert (cluster.step(3600), cluster.having("on")) == ({}, ["p1", "p2"])


def test_a_host_can_be_in_only_one_pool(cluster):
    cluster.add_pool(2)
    other = replace(cluster.fleet.pools["p"].spec, name="q")
    assert cluster.do(SetPool(other)).refusal.code == "host_in_pool"
    assert list(cluster.fleet.pools) == ["p"]


def test_a_gang_moves_to_another_fabric_when_a_host_of_the_first_will_not_start(cluster):
    cluster.add_pool(2, "a", shape={"labels": {"fabric": "a"}})
    cluster.add_pool(3, "b", shape={"labels": {"fabric": "b"}})
    job = cluster.submit(gpus=8, nodes=2, same="fabric")
    assert list(cluster.step()) == ["a1", "a2"]
    cluster.boot("a1")
    cluster.finish("a2", "exited with code 1 on base")
    cluster.converge()
    assert cluster.where(job) == ["b1", "b2"]


def test_a_pool_that_starts_a_sound_host_is_not_failing_for_another_that_is_broken(cluster):
    cluster.add_pool(2, least=1)
    cluster.step()
    cluster.finish("p1", "exited with code 1 on base")
    assert cluster.pool().reason.code == "failing"
    cluster.step(), cluster.halt(), cluster.step()
    assert cluster.pool().reason == Reason("starting", "p2 is starting")
    assert cluster.pool().machines[0].fault.reason.code == "start_failed"
