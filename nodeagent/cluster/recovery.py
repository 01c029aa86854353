"""Starting a new generation of the ledger from a copy of an old one.

- Every message carries its generation. A node that hears of a later one drops its ledger and its
  vote, and starts empty in that one. Messages of an earlier generation count for nothing.
- The copy may lack the last changes. So its jobs start nothing until every host has said what it
  runs and has run, or has been forgotten.
"""

import random
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace

from nodeagent.codec import stored_as
from nodeagent.election.lease import Lease
from nodeagent.ledger.records import Ballot, Roster, Snapshot, Stored
from nodeagent.model.hosts import Facts
from nodeagent.model.launch import AttemptKey
from nodeagent.state.adoption import may_adopt
from nodeagent.state.cluster_state import ClusterState, Recovery
from nodeagent.state.host_commands import Register
from nodeagent.state.replica import SNAPSHOT, Replica, SnapshotState

# The lost voters may have named heads that no survivor has heard of.
SKIPPED_EPOCHS = 1000
_RANDOM_BITS = 24


@dataclass(frozen=True, slots=True)
class LedgerCopy:
    generation: int
    index: int
    snapshot: SnapshotState = field(metadata=stored_as("image"))


def copy_of(stored: Stored) -> LedgerCopy:
    """Applies every entry, since one that is not known to be committed may well have been."""
    replica = Replica(stored.snapshot)
    for entry in stored.entries:
        replica.apply(entry)
    return LedgerCopy(stored.generation, replica.applied, replica.freeze())


def next_generation(known: int, at: float, rng: random.Random) -> int:
    """It follows the clock, to outrank also a recovery that no survivor has heard of."""
    counter = max((known >> _RANDOM_BITS) + 1, int(at))
    return counter << _RANDOM_BITS | rng.getrandbits(_RANDOM_BITS)


def rebuild(
    copy: LedgerCopy,
    source: str,
    me: str,
    *,
    generation: int,
    hosts: Iterable[Facts],
    present: Set[str],
    epoch: int,
    at: float,
) -> Stored:
    """A ledger whose only voter is `me`. `hosts` and `epoch` are what survivors know of."""
    replica = Replica(Snapshot(state=SNAPSHOT.encode(copy.snapshot)))
    state, event_log = replica.state, replica.state.event_log
    event_log.now, event_log.vacancy = at, "the cluster was recovered"
    state.accounts.note_election()
    for facts in hosts:
        if facts.id not in state.hosts:
            Register(facts).change(state, at)
    for host in list(state.members()):
        since = None if host.id in present else host.silent_since or at
        state.put_host(replace(host, silent_since=since))
    awaited = tuple(sorted(host.id for host in state.members()))
    state.recovery = Recovery(state.submissions, awaited, at) if awaited else None
    state.lease = Lease(state.lease.seconds, max(state.lease.epoch, epoch) + SKIPPED_EPOCHS)
    state.head_since = at
    event_log.note("recovered", f"The cluster was recovered from {source}")
    snapshot = Snapshot(copy.index + 1, 1, Roster((me,)), SNAPSHOT.encode(replica.freeze()))
    return Stored(Ballot(1, me), snapshot, (), snapshot.index, generation)


def lacks_result(state: ClusterState, key: AttemptKey) -> bool:
    """Whether a host should report again the end of an attempt that it has long since settled."""
    if (job := state.jobs.get(key.job)) is None:
        return False
    attempt = job.attempt(key)
    return may_adopt(state, key) or (attempt is not None and attempt.live)


def may_come_later(state: ClusterState, key: AttemptKey) -> bool:
    """For a result that is lacking: whether no order is given for it while it goes unmentioned."""
    job = state.jobs.get(key.job)
    return job is not None and job.spec.is_array and not job.has_placed(key)
