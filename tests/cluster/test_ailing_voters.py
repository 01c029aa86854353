"""Whole nodes in the simulator, with slow disks, large snapshots and voters that fall behind."""

from dataclasses import replace

import pytest

from nodeagent.cloud.records import CloudNodeType
from nodeagent.cluster import node as node_module
from nodeagent.cluster.assessment import assess, cannot_commit
from nodeagent.cluster.overview import overview_of
from nodeagent.election.lease import Mode
from nodeagent.errors import Reason
from nodeagent.ledger import log, replication
from nodeagent.ledger.messages import Append, SnapshotPiece
from nodeagent.model.spec import JobSpec
from nodeagent.pools.cloud_commands import SetCloud
from tests.pools.cloud_harness import cloud_spec
from tests.sim import progress
from tests.sim.test_stories import FOR_EVER, HEAD_SERVICE, head_of, settled, start


def leader_of(world):
    return next((host for host in world.hosts if host.agent and host.agent.node.leader), None)


def overview(world):
    leader = leader_of(world)
    return overview_of(leader.agent.node, True, leader.clock.now())


def assessment(world):
    return assess(overview(world), {host.agent.id for host in world.hosts if host.agent})


def followers(world):
    voters, leader = world.history.roster.voters, leader_of(world)
    return [host for host in world.hosts if host.disk.node in voters and host is not leader]


def slow_down(hosts, seconds):
    for host in hosts:
        host.disk_delay = lambda: seconds


def withhold(host, kinds):
    deliver = host.deliver
    host.deliver = lambda receiver, sender, envelope: (
        isinstance(envelope.message, kinds) or deliver(receiver, sender, envelope)
    )


def report(host, **faults):
    follower = host.agent.node.follower
    host.agent.post(follower.describe, host.facts(), replace(follower.condition, **faults))


@pytest.mark.parametrize("seconds", [3.5, 8])
def test_slow_disks_keep_the_head_and_a_submission_waits_for_them(seconds):
    world = settled(1, 1, 1)
    head = head_of(world)
    epoch, process = head.executor.head_epoch, start(world, HEAD_SERVICE)
    slow_down(world.hosts, seconds)
    jobs = []
    for host in world.hosts:
        jobs.append(world.users.submit(JobSpec(FOR_EVER), through=host))
        world.timeline.run(1)
    world.timeline.run(40)
    assert all(job.accepted for job in jobs)
    assert (leader_of(world), head.executor.head_epoch) == (head, epoch)
    assert process.running
    found = assessment(world)
    assert [problem.code for problem in found.problems] == ["disk_slow"] * 3
    assert found.bearable_failures == 1


def test_on_slow_disks_a_lost_head_has_one_lasting_successor():
    world = settled(1, 1, 1)
    old = head_of(world)
    slow_down(world.hosts, 3.5)
    old.kill_agent()
    progress.wait(world, lambda: head_of(world) in (None, old) and "no head", 90)
    head = head_of(world)
    epoch = head.executor.head_epoch
    world.timeline.run(60)
    assert head.executor.head_epoch == epoch


def test_leadership_is_not_handed_to_the_head_while_that_would_cost_its_lease():
    world = settled(1, 1, 1)
    leader, heir = leader_of(world), followers(world)[0]
    slow_down(world.hosts, 3.5)
    world.users.move_head(heir)
    progress.wait(world, lambda: head_of(world) is not heir and "no move", 120)
    epoch = heir.executor.head_epoch
    world.timeline.run(30)
    assert (leader_of(world), heir.executor.head_epoch) == (leader, epoch)
    slow_down(world.hosts, 0.002)
    progress.wait(world, lambda: leader_of(world) is not heir and "no hand-over", 20)


@pytest.mark.parametrize("hosts", [3, 4])
def test_a_voter_that_does_not_catch_up_is_not_counted_and_is_replaced(hosts):
    world = settled(*[1] * hosts)
    stuck = followers(world)[0]
    withhold(stuck, Append | SnapshotPiece)
    start(world, JobSpec(FOR_EVER))
    world.timeline.run(15)
    found, replaced = assessment(world), stuck.disk.node not in world.history.roster.voters
    assert (replaced, found.bearable_failures) == (hosts == 4, hosts - 3)
    assert [problem.code for problem in found.problems] == ["voter_stuck"] * (not replaced)


def test_there_is_no_quorum_while_a_majority_is_stuck():
    world = settled(1, 1, 1)
    assert cannot_commit(overview(world)) is None
    for host in followers(world):
        withhold(host, Append)
    world.users.submit(JobSpec(FOR_EVER))
    world.timeline.run(12)
    assert "cannot vote, and it needs 2 of 3 voters" in cannot_commit(overview(world))


@pytest.mark.parametrize(("code", "takes_over"), [("disk_full", True), ("disk_stalled", False)])
def test_only_a_full_disk_will_do_for_a_voter_that_cannot_write(code, takes_over):
    world = settled(1, 1, 1, 1)
    (spare,) = (host for host in world.hosts if host.disk.node not in world.history.roster.voters)
    report(spare, disk_fault=Reason(code, ""))
    world.timeline.run(1)
    report(followers(world)[0], ledger_fault=Reason("disk_fault", ""))
    world.timeline.run(5)
    assert (spare.disk.node in world.history.roster.voters) == takes_over


def test_a_leader_asks_itself_for_a_new_tenure_only_once_its_cut_deadline_is_in_force():
    world = settled(1, 1, 1)
    head = head_of(world)
    node, in_force = head.agent.node, []
    node.may_renew = lambda: bool(in_force)
    head.agent.post(node.follower.part, Mode.EXTENDED, head.clock.now())
    world.timeline.run(0.4)
    assert not world.history.replica.state.lease.extended
    in_force.append(True)
    world.timeline.run(0.3)
    assert world.history.replica.state.lease.extended


def test_a_large_snapshot_is_decoded_outside_the_step(monkeypatch):
    monkeypatch.setattr(node_module, "SNAPSHOT_AFTER_ENTRIES", 4)
    monkeypatch.setattr(node_module, "MAX_BYTES_DECODED_IN_A_STEP", 0)
    monkeypatch.setattr(replication, "SNAPSHOT_PIECE_BYTES", 64)
    monkeypatch.setattr(log, "TRAILING_ENTRIES", 0)
    handed_out, restoration = [], node_module.Node._restoration

    def hold_back(node):
        if each := restoration(node):
            handed_out.append((node, each))

    world = settled(1, 1, 1)
    monkeypatch.setattr(node_module.Node, "_restoration", hold_back)
    late = followers(world)[0]
    late.kill_agent()
    world.timeline.run(3)
    jobs = [world.users.submit(JobSpec(FOR_EVER, gpus=99), leader_of(world)) for _ in range(12)]
    world.timeline.run(3)
    late.start_agent()
    world.timeline.run(3)
    node = late.agent.node
    assert node.raft.log.commit == world.history.replica.applied and not node.replica.state.jobs
    assert leader_of(world).agent.node.raft.replication.followers[node.id].reply.applying
    while handed_out:
        node, each = handed_out.pop()
        late.agent.post(node.restored, each.decode())
        world.timeline.run(1)
    assert node.replica.state.jobs.keys() == {job.id for job in jobs}


def test_a_full_disk_does_not_hand_a_clouds_only_vote_to_a_worker():
    world = settled(1, 0)
    head = head_of(world)
    (worker,) = (host for host in world.hosts if host is not head)
    types = (
        CloudNodeType("h", "", (head.name,), leads=True),
        CloudNodeType("w", "", (worker.name,)),
    )
    world.users.ask(SetCloud(replace(cloud_spec(), node_types=types), {}, 60.0))
    world.timeline.run(1)
    assert world.history.replica.state.may_be_switched_off(worker.name)
    report(head, disk_fault=Reason("disk_full", ""))
    world.timeline.run(3)
    assert world.history.roster.voters == (head.disk.node,)
