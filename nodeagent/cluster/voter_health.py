"""What the leader knows of each host's disk, and of whether a voter's vote can be counted on."""

from dataclasses import replace

from nodeagent.cluster.messages import Condition
from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.ledger.pace import SNAPSHOT_BYTES_A_SECOND, STALLED_AFTER, STALLED_AFTER_WRITES
from nodeagent.model.hosts import Host

BEHIND, STUCK, SILENT = "voter_behind", "voter_stuck", "node_silent"
SAY_SLOW_FROM = 2.0


def condition_of(term: Term, node: str) -> Condition:
    contact = term.contacts.get(node)
    if contact is None or contact.report is None:
        return Condition()
    condition = contact.report.condition
    if contact.report.facts.level > 1:
        return condition
    # An agent of level 1 tells of its ledger's fault only among its notices.
    faults = (notice for notice in condition.notices if notice.code == "disk_fault")
    return replace(condition, ledger_fault=condition.ledger_fault or next(faults, None))


def disk_works(condition: Condition) -> bool:
    """One that is merely full does, since the ledger has room of its own there."""
    full_at_most = condition.disk_fault is None or condition.disk_fault.code == "disk_full"
    return full_at_most and condition.ledger_fault is None


def write_seconds(term: Term, node: str, now: float) -> float:
    """Known only for hosts that hold the ledger, and answer."""
    raft = term.raft
    if node == raft.me:
        return raft.outbox.pace.seconds(now)
    progress = raft.replication.followers.get(node) if raft.replication else None
    return progress.write_seconds if progress and not progress.is_away(now) else 0.0


def slow_disk(term: Term, host: Host, now: float) -> Reason | None:
    seconds = write_seconds(term, host.id, now)
    if seconds < SAY_SLOW_FROM or condition_of(term, host.id).ledger_fault:
        return None
    message = f"The disk of {host.name} is slow: a write of the ledger takes {seconds:.1f} s."
    return Reason("disk_slow", message)


def why_no_vote(term: Term, host: Host, now: float) -> Reason | None:
    """Why this voter could not help to commit an entry now."""
    replication, name = term.raft.replication, host.name
    progress = replication.followers.get(host.id) if replication else None
    if progress is not None and progress.is_away(now):
        return Reason(SILENT, f"The voter {name} is not answering the leader.")
    if fault := condition_of(term, host.id).ledger_fault:
        return fault
    if replication is None or progress is None:
        return None
    patience = max(STALLED_AFTER, STALLED_AFTER_WRITES * progress.write_seconds)
    if now - progress.advanced_at > patience + _seconds_to_store(term, host.id):
        old = progress.reply is not None and not progress.reply.takes_pieces
        remedy = "upgrade its agent" if old else "look at its disk, its network and its log"
        return Reason(STUCK, f"The voter {name} is behind and is not catching up; {remedy}.")
    if replication.is_far_behind(host.id):
        return Reason(BEHIND, f"The voter {name} is catching up, and cannot vote until it has.")
    return None


def _seconds_to_store(term: Term, node: str) -> float:
    assert term.raft.replication is not None
    sending = term.raft.replication.followers[node].sending
    return len(sending.snapshot.state) / SNAPSHOT_BYTES_A_SECOND if sending else 0.0
