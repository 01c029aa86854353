"""When Ray is told that a host is lost."""

import pytest

from nodeagent.gossip.members import Member, MemberState
from nodeagent.net.address import Address
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.loss_notice import TRUE_FOR, post_losses, posted_losses
from nodeagent.ray.lost_hosts import FORGOTTEN_WATCHED_FOR, PATIENCE, WATCHED_FOR, LossWatch


class Standby:
    """The watch of host 0. Hosts go by number, and the address of each is `ip` and that."""

    def __init__(self, hosts):
        self.watch, self.hosts, self.now = LossWatch(), hosts, 0.0

    def run(self, seconds, off=(), agent_away=(), unreached=(), forgotten=(), addresses=None):
        """Every address that it called lost in that time."""

        def state(number):
            if number in unreached:
                return MemberState.SUSPECT
            return MemberState.FAILED if number in (*off, *agent_away) else MemberState.ALIVE

        lost = set()
        for _ in range(int(seconds)):
            members = [
                Member(
                    str(n), str(n), Address((addresses or {}).get(n, f"ip{n}"), 1), state=state(n)
                )
                for n in range(self.hosts)
                if n not in forgotten
            ]
            self.watch.observe(members, self.now)
            self.now += 1
            for suspect in self.watch.suspects:
                self.watch.probed(suspect, int(suspect.node) in agent_away, self.now)
            lost.update(self.watch.lost(self.now))
        return lost


def test_a_host_that_answers_nothing_is_lost_once_patience_is_over():
    standby = Standby(3)
    assert not standby.run(PATIENCE - 1, off=[1])
    assert standby.run(1, off=[1]) == {"ip1"}
    assert not standby.run(1)


def test_nothing_is_probed_while_all_is_well():
    standby = Standby(3)
    standby.run(5)
    assert not standby.watch.suspects


@pytest.mark.parametrize("between", [{}, {"agent_away": [1]}])
def test_outages_of_ten_seconds_do_not_add_up(between):
    standby = Standby(3)
    for _ in range(5):
        assert not standby.run(10, off=[1])
        assert not standby.run(1, **between)


def test_a_host_whose_agent_alone_is_away_is_lost_only_when_its_kernel_goes_too():
    standby = Standby(3)
    assert not standby.run(2 * WATCHED_FOR, agent_away=[1, 2])
    assert standby.run(PATIENCE, off=[1], agent_away=[2]) == {"ip1"}


def test_a_host_that_another_agent_still_hears_is_not_lost():
    assert not Standby(3).run(60, unreached=[1])


def test_a_host_that_is_cut_off_from_most_calls_none_lost_even_as_they_return_one_by_one():
    standby = Standby(5)
    assert not standby.run(60, off=[1, 2, 3])
    assert not standby.run(PATIENCE - 1, off=[1])
    assert standby.run(1, off=[1]) == {"ip1"}


def test_time_for_which_the_watcher_stood_still_does_not_count():
    standby = Standby(3)
    standby.run(3, off=[1])
    standby.now += 30
    assert not standby.run(PATIENCE - 1, off=[1])


def test_hosts_that_have_long_been_off_are_not_probed_and_hide_no_later_loss():
    standby, spare = Standby(9), [3, 4, 5, 6, 7, 8]
    standby.run(WATCHED_FOR + 5, off=spare)
    assert not standby.watch.suspects
    assert standby.run(PATIENCE + 1, off=[1, *spare]) == {"ip1"}
    standby.run(1)
    assert standby.run(PATIENCE, off=[3]) == {"ip3"}


def test_hosts_that_are_forgotten_early_are_lost_all_the_same_however_many_they_are():
    standby, spot = Standby(7), [3, 4, 5, 6]
    assert not standby.run(3, off=spot)
    assert standby.run(PATIENCE, forgotten=spot) == {f"ip{n}" for n in spot}
    standby.run(FORGOTTEN_WATCHED_FOR, forgotten=spot)
    assert not standby.watch.suspects


@pytest.mark.parametrize("taken", [{"agent_away": [1]}, {"addresses": {2: "ip1"}}])
def test_a_forgotten_hosts_address_is_not_lost_once_another_has_it(taken):
    standby = Standby(3)
    standby.run(3, off=[1])
    assert not standby.run(30, forgotten=[1], **taken)


def test_a_notice_counts_only_while_the_agent_renews_it(tmp_path):
    folder = RayFolder(tmp_path)
    assert not posted_losses(folder, 100.0)
    post_losses(folder, ("ip1",), 100.0)
    assert posted_losses(folder, 101.0) == {"ip1"}
    assert not posted_losses(folder, 101.0 + TRUE_FOR)
    assert not posted_losses(folder, 5.0), "it is from before a reboot"
