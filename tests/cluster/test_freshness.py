"""How old each node says that its copy of the ledger is."""

from nodeagent.cluster.freshness import known_until
from nodeagent.errors import Reason
from nodeagent.model.spec import JobSpec
from tests.cluster.test_ailing_voters import followers, leader_of, report, slow_down
from tests.sim.test_stories import FOR_EVER, settled


def age_at(host):
    as_of = known_until(host.agent.node, host.clock.now(), host.clock.wall())
    return None if as_of is None else host.clock.wall() - as_of


def idle():
    world = settled(1, 1, 1)
    world.timeline.run(60)
    return world


def test_a_voter_is_as_old_as_its_last_contact_however_old_the_last_entry_is():
    world = idle()
    voter, leader = followers(world)[0], leader_of(world)
    assert age_at(leader) is None and 0 < age_at(voter) < 4
    others = [host for host in world.hosts if host is not voter]
    world.network.cut([pair for it in others for pair in ((it, voter), (voter, it))])
    world.timeline.run(100)
    assert age_at(leader) is None and 99 < age_at(voter) < 105


def test_beats_that_waited_for_a_frozen_voter_do_not_make_it_fresh():
    world = idle()
    voter, other = followers(world)
    voter.agent.freeze()
    world.timeline.run(3)
    leader_of(world).kill_agent()
    other.kill_agent()
    world.timeline.run(60)
    voter.agent.thaw()
    assert age_at(voter) > 62


def test_a_leader_that_cannot_commit_vouches_for_nothing_after_its_first_stuck_entry():
    world = idle()
    leader = leader_of(world)
    slow_down(followers(world), 1000)
    for host in followers(world):
        report(host, ledger_fault=Reason("disk_stalled", ""))
    world.timeline.run(1)
    world.users.submit(JobSpec(FOR_EVER), through=leader)
    world.timeline.run(20)
    assert leader_of(world) is leader and 19 < age_at(leader) < 22
