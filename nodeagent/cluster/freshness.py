"""Up to when a copy of the ledger is known to be true.

A beat that has only just been read may have been sent long ago. So a node goes by the ticket that
the beat quotes, which is its own time from before a majority last stood behind that leader.
"""

from nodeagent.cluster.node import Node
from nodeagent.cluster.term import Term
from nodeagent.cluster.voter_health import why_no_vote
from nodeagent.state.replica import RECORD


def known_until(node: Node, now: float, wall_clock: float) -> float | None:
    """Of this node's own copy. None while it leads, and can record what it hears of."""
    replica = node.replica
    last_entry_at = replica.state.event_log.now
    if node.leader is None:
        own = (node.generation, replica.applied)
        return max(last_entry_at, confirmed_until(node, own, now, wall_clock))
    if replica.applied >= node.raft.log.last_index or _can_commit(node.leader.term, now):
        return None
    (stuck,) = node.raft.log.between(replica.applied, replica.applied + 1)
    return RECORD.decode(stuck.command).at if stuck.command else last_entry_at


def confirmed_until(node: Node, copy: tuple[int, int], now: float, wall_clock: float) -> float:
    """What this node's last beat says of a copy of that generation and index. 0 if nothing."""
    follower = node.follower
    if follower.beat is None or copy < (node.generation, follower.beat.summary.index):
        return 0.0
    return max(wall_clock - (now - follower.confirmed_at), 0.0)


def _can_commit(term: Term, now: float) -> bool:
    roster, hosts = term.raft.log.roster, term.state.hosts
    unable = {it for it in roster.voters if it in hosts and why_no_vote(term, hosts[it], now)}
    return term.raft.me not in unable and len(roster.voters) - len(unable) >= roster.majority
