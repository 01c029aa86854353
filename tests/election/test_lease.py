import random

import pytest

from nodeagent.election.grantor import Candidate, Grantor
from nodeagent.election.holder import CLOCK_DRIFT, FENCING_MARGIN, LeaseHolder, usable
from nodeagent.election.lease import (
    EXTENSION,
    Grant,
    Lease,
    Mode,
    Move,
    Renew,
    Renewed,
    Tenure,
)

HELD = Lease(3.0, epoch=4, node="a", token=7)
RENEWAL = Renew(Tenure(4, 0, 7), serial=1)


def candidate(node, heir=False, in_service=True, rank=(), priority=1, works=True, room=True):
    return Candidate(heir, in_service, works, rank, room, priority, False, node)


class Leader:
    """A grantor that took over at time 100, with a ledger that commits when told to."""

    def __init__(self, lease):
        self.lease, self.proposed, self.round = lease, [], 0
        self.grantor = Grantor(lease, self.proposed.append, self._start_round, 100)

    def _start_round(self, now):
        self.round += 1
        return self.round

    def commit(self, now):
        while self.proposed:
            command = self.proposed.pop(0)
            self.lease = self.lease.after(command)
            self.grantor.applied(command, self.lease, now)

    def proposals_at(self, now, *candidates):
        self.grantor.advance(lambda: candidates, now)
        return self.proposed

    def serve(self, holder, now):
        """Puts the holder's tenure on record, and renews it."""
        for _ in range(2):
            holder.observe(self.lease, now)
            if renew := holder.advance(now):
                self.grantor.renew("a", renew, now)
            self.commit(now)
        for _, answer in self.grantor.confirmed(self.round):
            holder.receive(answer, now)


@pytest.fixture
def leader():
    return Leader(Lease(3.0, epoch=4, node="a"))


@pytest.fixture
def head(leader):
    holder = LeaseHolder("a", random.Random(1), None)
    leader.serve(holder, 100)
    assert holder.acting(100) == 4
    return holder


# The record.


@pytest.mark.parametrize(
    "stale",
    [Grant(4, "b"), Grant(6, "b"), Tenure(3, 7, 8), Tenure(4, 6, 8, Mode.RESIGNED), Move("a")],
)
def test_a_command_made_for_another_state_changes_nothing(stale):
    assert HELD.after(stale) == HELD


def test_a_grant_raises_the_epoch_and_keeps_nothing_of_the_last_head():
    before = HELD.after(Tenure(4, 7, 8, Mode.EXTENDED)).after(Move("b"))
    assert before.after(Grant(5, "b")) == Lease(3.0, 5, "b")


def test_a_resignation_frees_the_lease_and_remembers_the_heir():
    resigned = HELD.after(Move("b")).after(Tenure(4, 7, 8, Mode.RESIGNED))
    assert resigned == Lease(3.0, 4, None, move=Move("b"))


# The grantor.


def test_a_new_leader_waits_out_the_lease_on_record():
    leader = Leader(HELD)
    assert leader.proposals_at(102.99, candidate("b")) == []
    assert leader.proposals_at(103, candidate("b")) == [Grant(5, "b")]


def test_a_new_leader_waits_out_an_extension_too():
    leader = Leader(HELD.after(Tenure(4, 7, 8, Mode.EXTENDED)))
    assert leader.grantor.next_deadline() == 103 + EXTENSION


def test_a_renewal_is_answered_only_when_a_later_round_is_confirmed():
    leader = Leader(HELD)
    leader.grantor.renew("a", RENEWAL, 102)
    assert leader.grantor.confirmed(0) == []
    assert leader.grantor.confirmed(1) == [("a", Renewed(7, 1, 3.0))]
    assert leader.proposals_at(104.99, candidate("b")) == []


def test_nothing_is_renewed_once_a_grant_is_on_its_way():
    leader = Leader(HELD)
    leader.proposals_at(103, candidate("b"))
    leader.grantor.renew("a", RENEWAL, 103)
    assert leader.grantor.confirmed(9) == []


@pytest.mark.parametrize(
    ("sender", "tenure"), [("b", Tenure(4, 0, 7)), ("a", Tenure(3, 0, 7)), ("a", Tenure(4, 0, 6))]
)
def test_only_the_tenure_on_record_is_renewed(sender, tenure):
    leader = Leader(HELD)
    leader.grantor.renew(sender, Renew(tenure, 1), 102)
    assert (leader.grantor.confirmed(9), leader.grantor.next_deadline()) == ([], 103)


def test_a_lease_that_runs_out_with_no_candidate_is_recorded_as_free():
    leader = Leader(HELD)
    leader.proposals_at(103)
    leader.commit(103)
    assert (leader.lease.node, leader.proposals_at(104)) == (None, [])
    assert leader.proposals_at(104, candidate("b")) == [Grant(5, "b")]


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (candidate("b", heir=True), candidate("c", rank=(9,))),
        (candidate("b"), candidate("c", in_service=False, rank=(9,))),
        (candidate("b", rank=(0, 1)), candidate("c", priority=9)),
        (candidate("b", priority=2), candidate("c")),
    ],
)
def test_the_best_candidate_is_named(better, worse):
    assert Leader(Lease()).proposals_at(100, worse, better) == [Grant(1, "b")]


# The holder.


def test_a_grant_confers_nothing_until_it_is_renewed(leader):
    holder = LeaseHolder("a", random.Random(1), None)
    holder.observe(leader.lease, 100)
    assert (holder.named, holder.acting(100)) == (True, None)


def test_a_renewal_counts_from_when_it_was_asked_for(head):
    renew = head.advance(101)
    head.receive(Renewed(renew.tenure.token, renew.serial, 3.0), 103)
    assert head.deadline == 101 + usable(3.0)


def test_the_slowest_clock_ends_the_lease_ahead_of_the_fastest(head, leader):
    held_for = (head.deadline - 100) * (1 + CLOCK_DRIFT)
    assert held_for + FENCING_MARGIN <= leader.grantor.next_deadline() - 100


def test_an_answer_meant_for_an_earlier_agent_is_ignored(head):
    renew, before = head.advance(101), head.deadline
    head.receive(Renewed(renew.tenure.token + 1, renew.serial, 18.0), 101)
    assert head.deadline == before


def test_a_head_that_sees_a_successor_stops_at_once(head):
    head.observe(Lease(3.0, 5, "b"), 101)
    assert head.acting(101) is None


def test_a_restarted_agent_cuts_the_extension_before_it_asks_to_end_it(head, leader):
    head.change_mode(Mode.EXTENDED, 101)
    leader.serve(head, 101)
    assert head.deadline == 101 + usable(3 + EXTENSION)

    restarted = LeaseHolder("a", random.Random(2), (head.epoch, head.deadline))
    assert restarted.acting(110) == 4
    restarted.observe(leader.lease, 110)
    assert restarted.deadline == 110 + usable(3.0)
    leader.serve(restarted, 110)
    assert (leader.lease.epoch, leader.grantor.next_deadline()) == (4, 113)


def test_a_resigning_head_stops_first_and_says_so_later(head, leader):
    head.change_mode(Mode.RESIGNED, 101)
    assert (head.acting(101), head.advance(101 + FENCING_MARGIN)) == (None, None)
    leader.serve(head, 102)
    assert leader.proposals_at(102, candidate("b")) == [Grant(5, "b")]


# Sick disks.


def test_a_new_head_is_waited_for_while_its_tenure_is_slow_to_commit(leader):
    holder = LeaseHolder("a", random.Random(1), None)
    holder.observe(leader.lease, 100)
    for now in range(100, 120):
        leader.grantor.renew("a", holder.advance(now), now)
        assert [type(each) for each in leader.proposals_at(now, candidate("b"))] == [Tenure]
    leader.serve(holder, 120)
    assert holder.acting(120) == 4


@pytest.mark.parametrize("fault", ["works", "room"])
def test_a_host_with_a_sick_disk_is_head_only_if_there_is_no_other(leader, fault):
    sick = candidate("b", priority=9, **{fault: False})
    assert leader.proposals_at(200, sick, candidate("c")) == [Grant(5, "c")]
    assert Leader(HELD).proposals_at(200, sick) == [Grant(5, "b")]
