"""Who should vote: a picture of the cluster goes in, the next single change comes out.

- 1 voter below three nodes, then 3, then 5 from seven nodes. With two nodes the other one is a
  learner, so that the ledger has a second copy.
- A newcomer catches up as a learner and is promoted. Only then does the voter it replaces go.
- The set shrinks below three only when an operator has taken hosts out of the cluster.
- Voters are swapped only for a higher preference, never between equals.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from nodeagent.ledger.records import Roster

MOST_VOTERS = 5


@dataclass(frozen=True, slots=True)
class VoterStatus:
    """What the leader knows of a node that belongs to the cluster."""

    present: bool
    """It answers now."""
    dead: bool = False
    """It has been silent for long enough to be replaced."""
    caught_up: bool = False
    too_old: bool = False
    """Its agent could not apply the ledger, so it is never sent it."""
    preference: tuple[int, ...] = ()


def voters_among(nodes: int) -> int:
    return _voter_count(nodes, nodes, 1)


def _voter_count(nodes: int, living: int, voters: int) -> int:
    """`living` and `voters` count among `nodes`, which are those that belong to the cluster."""
    if living >= 7:
        return 5
    if living >= 5 and voters >= 5:
        return 5  # So that the count does not flap at seven.
    if living >= 3:
        return 3
    if nodes >= 3 and voters > 1:
        return 3  # Deaths alone never take it below three.
    return 1


def choose_voters(
    roster: Roster, nodes: Mapping[str, VoterStatus], leader: str, most: int = MOST_VOTERS
) -> list[str]:
    """The voters that the cluster should end up with, best first."""
    living = sum(not status.dead for status in nodes.values())
    current = [node for node in roster.voters if node in nodes]
    count = min(_voter_count(len(nodes), living, len(current)), most)

    def rank(node: str) -> tuple[object, ...]:
        status = nodes[node]
        incumbency = (node == leader, node in roster.voters, node in roster.learners)
        return (not status.dead, status.preference, incumbency, node)

    eligible = [node for node in nodes if node in roster.voters or nodes[node].present]
    chosen = sorted(eligible, key=rank, reverse=True)[:count]
    if len(chosen) < count and len(current) < count:
        # Too few hosts answer to grow. An even number of voters would only add ways to fail.
        return current or chosen[:1]
    return chosen


def next_roster(
    roster: Roster,
    nodes: Mapping[str, VoterStatus],
    leader: str,
    leaving: Set[str] = frozenset(),
    most: int = MOST_VOTERS,
) -> Roster | None:
    """`leaving` holds voters that no longer belong to the cluster, but still answer."""
    wanted = choose_voters(roster, nodes, leader, most)
    newcomers = [node for node in wanted if node not in roster.voters]
    others = [node for node in nodes if node not in roster.voters and not nodes[node].too_old]
    spare = others if len(nodes) == 2 else []
    learners = tuple(sorted({*newcomers, *spare}))
    if learners != roster.learners:
        return replace(roster, learners=learners)

    def answers(node: str) -> bool:
        return node == leader or node in leaving or (node in nodes and nodes[node].present)

    def has_quorum(voters: tuple[str, ...]) -> bool:
        return sum(map(answers, voters)) > len(voters) // 2

    if len(roster.voters) > len(wanted):
        unwanted = [node for node in roster.voters if node not in wanted and node != leader]
        for node in sorted(unwanted, key=lambda node: (answers(node), node in nodes)):
            voters = tuple(voter for voter in roster.voters if voter != node)
            if has_quorum(voters):
                return replace(roster, voters=voters)
    elif newcomers and all(nodes[node].caught_up for node in newcomers):
        voters = (*roster.voters, newcomers[0])
        if has_quorum(voters):
            return Roster(voters, tuple(node for node in learners if node != newcomers[0]))
    return None
