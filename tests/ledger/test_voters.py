import pytest

from nodeagent.ledger.records import Roster
from nodeagent.ledger.voters import VoterStatus, choose_voters, next_roster

WELL = VoterStatus(present=True, caught_up=True, preference=(0,))
AWAY = VoterStatus(present=False, preference=(0,))
DEAD = VoterStatus(present=False, dead=True, preference=(0,))
BEHIND = VoterStatus(present=True, preference=(0,))
PREFERRED = VoterStatus(present=True, caught_up=True, preference=(1,))


def changes(voters, nodes, **standings):
    """Each roster in turn, as `voters+learners`, while `a` leads and nothing else changes."""
    picture = dict.fromkeys(nodes, WELL) | standings
    roster, steps = Roster(tuple(voters)), []
    while following := next_roster(roster, picture, "a"):
        assert len(set(following.voters) ^ set(roster.voters)) <= 1
        assert len(steps) < 20, steps
        roster = following
        steps.append(f"{''.join(sorted(roster.voters))}+{''.join(roster.learners)}".rstrip("+"))
    return steps


@pytest.mark.parametrize(("nodes", "voters"), [(3, 3), (4, 3), (6, 3), (7, 5), (12, 5)])
def test_the_number_of_voters_follows_the_number_of_nodes(nodes, voters):
    assert len(changes("a", "abcdefghijkl"[:nodes])[-1]) == voters


def test_the_second_of_two_nodes_is_a_learner():
    assert changes("a", "ab") == ["a+b"]


def test_newcomers_learn_first_and_are_promoted_one_at_a_time():
    assert changes("a", "abc") == ["a+bc", "ac+b", "abc"]


def test_one_voter_becomes_two_only_when_the_third_is_ready_as_well():
    assert changes("a", "abc", c=BEHIND) == ["a+bc"]
    assert changes("a", "abc", c=AWAY) == []


def test_a_dead_voter_goes_only_after_its_replacement_has_come():
    assert changes("abc", "abcd", c=DEAD) == ["abc+d", "abcd", "abd"]
    assert changes("abc", "abcd", c=DEAD, d=BEHIND) == ["abc+d"]


def test_a_voter_that_is_briefly_away_keeps_its_seat():
    assert changes("abc", "abcd", c=AWAY) == []


def test_deaths_never_shrink_the_voters_below_three():
    assert changes("abc", "abc", c=DEAD) == []
    assert changes("abcde", "abcde", d=DEAD, e=DEAD)[-1] == "abc"


def test_five_voters_stay_while_five_nodes_live():
    assert changes("abcde", "abcdefg", f=DEAD, g=DEAD) == []


def test_voters_shrink_to_one_when_a_third_node_is_taken_out():
    assert changes("abc", "ab") == ["ab", "a", "a+b"]


def test_a_preferred_node_takes_a_seat_but_an_equal_one_does_not():
    assert changes("abc", "abcd", d=PREFERRED)[-1] == "acd"
    assert changes("abc", "abcd") == []


def test_no_change_leaves_the_voters_without_a_majority_that_answers():
    assert changes("abcd", "abcd", c=AWAY, b=DEAD, d=PREFERRED) == ["acd"]
    assert changes("abcd", "abcd", c=AWAY, d=VoterStatus(False, preference=(1,))) == []


def test_a_leader_that_is_not_wanted_never_removes_itself():
    nodes = {"a": WELL, "b": PREFERRED, "c": PREFERRED, "d": PREFERRED}
    roster = Roster(tuple("abcd"))
    assert "a" not in choose_voters(roster, nodes, "a")
    assert next_roster(roster, nodes, "a") is None


def test_a_leaving_voter_that_still_answers_helps_to_remove_a_dead_one():
    roster, nodes = Roster(("a", "b", "c"), ()), {"a": WELL}
    assert next_roster(roster, nodes, "a") is None
    assert next_roster(roster, nodes, "a", leaving={"b"}) == Roster(("a", "b"))


def test_a_leaving_voter_goes_before_one_that_stays_in_the_cluster():
    following = next_roster(Roster(("a", "b", "c"), ()), {"a": WELL, "b": WELL}, "a", leaving={"c"})
    assert following == Roster(("a", "b"))
