"""A head service that pauses with its lease is ended only for a successor."""

from dataclasses import replace

import pytest

from nodeagent.cluster.assessment import assess
from nodeagent.cluster.overview import overview_of
from nodeagent.election.grantor import WAIT_FOR_AGENT
from tests.sim import progress
from tests.sim.test_stories import FOR_EVER, HEAD_SERVICE, head_of, settled, start

PAUSING = replace(HEAD_SERVICE, name="lab-head", launch=replace(FOR_EVER, stop_gently=True))


def with_head(*head_priorities):
    world = settled(*head_priorities)
    process = start(world, PAUSING)
    world.timeline.run(1)
    return world, process, [host for host in world.hosts if host is not process.host]


def assert_paused_and_goes_on(world, process, seconds):
    world.timeline.run(seconds - 0.01)
    assert process.running and process.paused
    world.timeline.run(3)
    assert process.running and not process.paused
    assert world.promises.runs[process.key.job] == [process]
    progress.demand(world)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("fault", ["freeze", "kill"])
@pytest.mark.parametrize("seconds", [3, 4, 10])
def test_a_short_absence_of_its_agent_names_no_successor(size, fault, seconds):
    world, process, _ = with_head(*[1] * size)
    getattr(world.faults, fault)(process.host, seconds)
    assert_paused_and_goes_on(world, process, seconds)


@pytest.mark.parametrize("fault", ["freeze", "kill", "isolate"])
@pytest.mark.parametrize("seconds", [3, 300])
def test_it_outlasts_the_absence_of_all_the_others(fault, seconds):
    world, process, others = with_head(1, 1, 1)
    for host in others:
        getattr(world.faults, fault)(host, seconds)
    assert_paused_and_goes_on(world, process, seconds)


def test_it_outlasts_a_stall_of_every_agent():
    world, process, _ = with_head(1, 1, 1)
    for host in world.hosts:
        world.faults.freeze(host, 60)
    assert_paused_and_goes_on(world, process, 60)


@pytest.mark.parametrize("fault", ["freeze", "kill", "isolate", "restart"])
def test_it_waits_for_as_long_as_no_other_host_can_be_head(fault):
    world, process, others = with_head(1, 0, 0)
    getattr(world.faults, fault)(process.host, 120)
    world.timeline.run(60)
    leader = next(host for host in others if host.agent.node.leader)
    overview = overview_of(leader.agent.node, True, leader.clock.now())
    problem, *_ = assess(overview, {host.disk.node for host in others}).problems
    assert "it has paused lab-head" in problem.message
    assert_paused_and_goes_on(world, process, 60)


@pytest.mark.parametrize(
    ("fault", "other_job", "address", "delay"),
    [
        ("isolate", False, False, 0),
        ("reboot", False, False, 0),
        ("freeze", True, False, 0),
        ("freeze", False, True, 0),
        ("freeze", False, False, WAIT_FOR_AGENT),
    ],
)
def test_a_successor_is_late_only_if_the_host_is_up_and_nothing_else_needs_a_head(
    fault, other_job, address, delay
):
    world, process, others = with_head(1, 1, 1)
    if other_job:
        start(world, HEAD_SERVICE)
    for follower in (host.agent.node.follower for host in others):
        follower.describe(follower.facts, replace(follower.condition, has_head_address=address))
    getattr(world.faults, fault)(process.host, 30)
    world.timeline.run(delay + 3)
    assert head_of(world) is None
    world.timeline.run(1)
    assert head_of(world) in others
    world.timeline.run(30)
    assert not process.running and not world.tally["resumptions of a head"]
    progress.demand(world)


def test_a_move_does_not_wait_for_a_paused_head():
    world, process, others = with_head(1, 1, 1)
    world.faults.kill(process.host, 30)
    world.timeline.run(4)
    world.users.move_head(others[0])
    world.timeline.run(1)
    assert head_of(world) is others[0]
