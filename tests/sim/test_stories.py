"""Single faults in a quiet cluster, where more can be asked than that the promises hold."""

import math
import random

import pytest

from nodeagent.cluster.messages import Envelope, Pulse
from nodeagent.election.lease import EXTENSION
from nodeagent.ledger.messages import HeartbeatReply
from nodeagent.ledger.records import Roster
from nodeagent.model.spec import JobSpec, OnLost, Placement
from nodeagent.state.host_commands import Forget
from tests.sim import progress
from tests.sim.executor import program
from tests.sim.scenario import Scenario
from tests.sim.users import OWNERS
from tests.sim.world import World

FOR_EVER = program(math.inf)
IMPATIENT = {"on_lost": OnLost.REPLACE, "lost_after": 3}
HEAD_SERVICE = JobSpec(FOR_EVER, name="one", service=True, placement=Placement.HEAD)


def settled(*head_priorities):
    world = World(Scenario.quiet(*head_priorities), random.Random(0))
    progress.wait(world, lambda: progress.unsettled(world))
    return world


def head_of(world):
    return next((host for host in world.hosts if host.executor.head_epoch is not None), None)


def start(world, spec, through=None, within=5):
    job = world.users.submit(spec, through)
    progress.wait(world, lambda: not world.promises.runs[job.id] and "it waits", within)
    return world.promises.runs[job.id][0]


@pytest.mark.parametrize("fault", ["kill", "reboot", "freeze", "isolate"])
def test_losing_the_head_stops_no_other_work_and_holds_up_no_new_job(fault):
    world = settled(1, 1, 0, 0, 0)
    head = head_of(world)
    epoch, others = head.executor.head_epoch, [host for host in world.hosts if host is not head]
    processes = [start(world, JobSpec(FOR_EVER, gpus=1, node=host.name)) for host in others]

    getattr(world.faults, fault)(head, 10)
    job = world.users.submit(JobSpec(program(0.1)), through=others[-1])
    world.timeline.run(1.5)
    assert job.accepted and len(world.promises.runs[job.id]) == 1
    world.timeline.run(3.5)
    successor = head_of(world)
    assert successor in others and successor.executor.head_epoch == epoch + 1

    world.timeline.run(10)
    assert head_of(world) is successor
    assert all(process.running for process in processes)
    progress.demand(world)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_restarting_the_heads_agent_moves_nothing(size):
    world = settled(*[1] * size)
    process = start(world, HEAD_SERVICE)
    world.faults.restart(process.host, EXTENSION - 2)
    world.timeline.run(EXTENSION + 5)
    assert process.running and not world.history.replica.state.lease.extended


def test_a_head_that_shuts_down_is_succeeded_before_its_lease_would_end():
    world = settled(1, 1, 1)
    process = start(world, HEAD_SERVICE)
    world.faults.shut_down(process.host, 60)
    world.timeline.run(1.5)
    assert [other.host for other in world.promises.running] == [head_of(world)] != [process.host]


def test_the_head_moves_to_its_heir_with_its_jobs():
    world = settled(1, 1, 1)
    process = start(world, HEAD_SERVICE)
    heir = next(host for host in world.hosts if host is not process.host)
    world.users.move_head(heir)
    world.timeline.run(4)
    assert [other.host for other in world.promises.running] == [head_of(world)] == [heir]


@pytest.mark.parametrize(
    ("deed", "why"),
    [
        (lambda world, head: world.faults.reboot(head, 60), "stopped renewing its lease"),
        (lambda world, head: world.faults.restart(head, 60), "did not return from a restart"),
        (lambda world, head: world.faults.shut_down(head, 60), "shut down"),
        (lambda world, head: world.users.drain(head, evict=False), "is draining"),
        (lambda world, head: world.users.move_head(world.hosts[2]), "was asked to hand over"),
    ],
)
def test_the_event_log_says_why_the_head_changed(deed, why):
    world = settled(2, 1, 1)
    head, event_log = head_of(world), world.history.replica.state.event_log
    before = event_log.last_id
    deed(world, head)
    progress.wait(world, lambda: head_of(world) in (head, None) and "no successor")
    (event,) = (event for event in event_log.after(before) if event.code == "new_head")
    assert event.message.startswith(f"{head_of(world)} is head (epoch 2): {head} {why}")


def test_without_quorum_work_goes_on_and_a_request_is_refused():
    world = settled(1, 1, 1)
    process = start(world, JobSpec(FOR_EVER, retries=1, lost_after=2, node="h2"))
    for host in world.hosts[:2]:
        world.faults.reboot(host, 20)
    world.timeline.run(5)
    job = world.users.submit(JobSpec(program(0.1)), through=process.host)
    world.timeline.run(25)
    assert process.running and job.refused == "no_quorum"
    progress.demand(world)


def test_a_late_word_from_a_wiped_host_does_not_take_its_name_back():
    world = settled(1, 0, 0, 0)
    leader = head_of(world)
    host = next(h for h in world.hosts if h.disk.node not in world.history.roster.members)
    old = host.disk.node
    # The leader's gossip may be slow to give the old id up.
    leader.agent.membership.forget(old)
    world.faults.wipe(host, 0.1)
    process = start(world, JobSpec(FOR_EVER, node=host.name), through=leader, within=10)
    world.faults.isolate(host, 4)
    world.timeline.run(3.5)
    leader.deliver(leader.disk.node, old, Envelope(Pulse(leader.agent.node.raft.term)))
    world.timeline.run(5)
    assert process.running


def test_reports_that_come_out_of_order_still_show_that_a_host_lives():
    world = settled(1, 0, 0)
    leader, host = head_of(world), world.hosts[2]
    node, term = host.disk.node, leader.agent.node.leader.term
    overtaken = term.contacts[node].report
    process = start(world, JobSpec(FOR_EVER, **IMPATIENT, node=host.name))
    world.faults.freeze(host, 6)
    for second in range(6):
        world.timeline.after(second, leader.deliver, leader.disk.node, node, Envelope(overtaken))
    world.timeline.run(10)
    assert process.running


@pytest.mark.parametrize("entry_in_flight", [False, True])
def test_a_leader_that_was_frozen_holds_that_time_against_no_one(entry_in_flight):
    world = settled(1, 0)
    leader, host = world.hosts
    process = start(world, JobSpec(FOR_EVER, **IMPATIENT, node=host.name))
    world.timeline.run(0.1)
    if entry_in_flight:
        agent = leader.agent
        agent.post(agent.node.raft.change_roster, Roster((agent.id,)), leader.clock.now())
    world.faults.freeze(leader, 5)
    world.timeline.run(8)
    assert process.running


def test_a_late_pulse_does_not_bring_back_a_host_that_was_forgotten():
    world = settled(1, 1, 1, 0)
    head, gone = head_of(world), world.hosts[-1]
    leader, node = head.agent.node.leader, gone.disk.node
    gone.cut_power()
    gone.retired = True
    hosts = world.history.replica.state.hosts
    progress.wait(world, lambda: not hosts[node].silent and "it is not yet missed")
    world.users.ask(Forget(node), head)
    while node in hosts:
        world.timeline.run(0.001)

    leader.receive(node, Pulse(leader.term.number), head.clock.now())
    world.timeline.run(2)
    assert node not in hosts


def test_a_late_word_from_a_forgotten_voter_does_not_cost_a_living_one_its_vote():
    world = settled(1, 0, 0)
    leader, living, gone = world.hosts
    node, raft = gone.disk.node, leader.agent.node.raft
    gone.cut_power()
    gone.retired = True
    hosts = world.history.replica.state.hosts
    progress.wait(world, lambda: not hosts[node].silent and "it is not yet missed")
    world.users.ask(Forget(node), leader)
    leader.deliver(leader.disk.node, node, Envelope(HeartbeatReply(raft.term, 1)))
    # As after a partition: the ledger's messages flow again, but no report has come yet.
    leader.agent.node.leader.term.void_contact(living.disk.node, leader.clock.now())
    world.timeline.run(5)
    assert world.history.roster == Roster((leader.disk.node,), (living.disk.node,))


@pytest.mark.parametrize("limit", [4.0, 4.06, 4.12, 4.18])
def test_a_backfilled_task_that_starts_just_too_late_delays_no_reservation(limit):
    """The limits put its last moment at different times between two of the leader's looks."""
    world, (ann, bob) = settled(1), OWNERS
    world.reservations.watching, executor = True, world.hosts[0].executor
    executor.start_up_seconds = lambda _: 0.01
    due = world.timeline.now + limit
    world.users.submit(JobSpec(program(9, timeout=limit, stop_grace=0), gpus=1), owner=bob)
    world.timeline.run(0.2)
    holder = world.users.submit(JobSpec(program(0.1), gpus=2), owner=ann)
    world.timeline.run(0.2)
    short = world.users.submit(JobSpec(program(9, timeout=1, stop_grace=0), gpus=1), owner=bob)
    executor.start_up_seconds = lambda _: due - 1 + 0.22 - world.timeline.now
    world.timeline.run(0.2)
    executor.start_up_seconds = lambda _: 0.01
    world.timeline.run(due + 0.15 - world.timeline.now)
    assert world.history.replica.state.jobs[short.id].tasks[0].attempts
    assert world.promises.runs[holder.id]
