"""Safety rules, each broken by a patch. The simulator is only worth trusting if it notices."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

from nodeagent.cluster import requests
from nodeagent.cluster.losses import Losses
from nodeagent.cluster.reachability import Evidence
from nodeagent.election.grantor import Grantor
from nodeagent.exec.keeper.permit import Permit
from nodeagent.exec.reconciler import Reconciler
from nodeagent.ledger.messages import Appended, Vote
from nodeagent.ledger.outbox import Outbox
from nodeagent.ledger.raft import Raft
from nodeagent.ledger.replication import Replication
from nodeagent.state import job_commands, lifecycle
from nodeagent.state.fit import Room
from nodeagent.state.replica import Replica
from tests.sim.scenario import Scenario
from tests.sim.world import simulate


@dataclass(frozen=True)
class BrokenRule:
    violates: tuple[str, ...]
    """The checks that count as noticing it. A crash or a stall does not."""
    patches: tuple[tuple[object, str, object], ...]
    shows_in: Callable[[Scenario], bool]
    """The scenarios worth searching, for a rule that matters only under a certain fault."""

    @contextlib.contextmanager
    def patch(self):
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in self.patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield


def _rule(violates, *patches, shows_in=lambda scenario: scenario.size >= 3):
    return BrokenRule(tuple(violates.split(", ")), patches, shows_in)


def _deposes(scenario):
    return 3 <= scenario.size <= 5 and "depose" in scenario.faults


def _doubles(scenario):
    return (
        scenario.size >= 3 and scenario.weather.doubling > 0.1 and scenario.requests_per_second > 1
    )


def _lacks_quorum_often(scenario):
    return 2 <= scenario.size <= 3 and scenario.faults_per_second > 1 and scenario.seconds > 20


def _sent_unsynced(kind, may_leave=Outbox._may_leave):
    return lambda outbox, message: isinstance(message, kind) or may_leave(outbox, message)


def _every_gpu_is_free(room, need):
    return list(room.host.facts.resources.gpus)


def _open_whatever_its_gpus(state, job, allocation, version, is_open=job_commands._is_open):
    return is_open(state, job, replace(allocation, gpus=()), version)


class _NeverRemembers(dict):
    def __contains__(self, request):
        return False


def _forgetful_replica(replica, snapshot, initialise=Replica.__init__):
    initialise(replica, snapshot)
    replica.outcomes = _NeverRemembers(replica.outcomes)


def _impatient(self, job, attempt, silent_for, now, judge=Losses._judge):
    judge(self, job, attempt, silent_for * 100, now)


def _renews_unanswered(permit, peers, answers, began, now):
    permit.confirm(began)


def _takes_no_pieces(raft, round_, now, reply=Raft._reply):
    return replace(reply(raft, round_, now), takes_pieces=False)


def _sends_large_snapshots(scenario):
    names = {name.rpartition(".")[2] for name in scenario.bounds}
    return scenario.size >= 3 and names >= {
        "MAX_MESSAGE_BYTES", "SNAPSHOT_AFTER_ENTRIES", "TRAILING_ENTRIES"
    }  # fmt: skip


def _cuts_for_long(scenario):
    return scenario.long_faults and "isolate" in scenario.faults


BROKEN_RULES = {
    "vote-not-synced": _rule("vote durable", (Outbox, "_may_leave", _sent_unsynced(Vote))),
    "append-not-synced": _rule("promise 2", (Outbox, "_may_leave", _sent_unsynced(Appended))),
    "stale-log-elected": _rule("leader complete", (Raft, "_is_up_to_date", lambda *_: True)),
    "lease-not-waited-out": _rule(
        "promise 4", (Grantor, "_assumed_expiry", lambda _, now: now + 0.3), shows_in=_deposes
    ),
    "renewal-not-confirmed": _rule(
        "promise 4",
        (Replication, "confirmed_round", lambda replication: replication.round),
        shows_in=_deposes,
    ),
    "stale-orders-obeyed": _rule(
        "promise 3", (Reconciler, "_is_stale", lambda *_: False), shows_in=_doubles
    ),
    "duplicates-applied": _rule(
        "applied once", (Replica, "__init__", _forgetful_replica), shows_in=_doubles
    ),
    "gpus-not-checked": _rule(
        "promise 5",
        (Room, "gpus_for", _every_gpu_is_free),
        (job_commands, "_is_open", _open_whatever_its_gpus),
    ),
    "waiting-job-replaced": _rule(
        "promise 1, promise 3, runs once, verdict",
        (lifecycle, "_may_replace", lambda *_: True),
        shows_in=_deposes,
    ),
    "lost-after-ignored": _rule("promise 1, promise 3, runs once", (Losses, "_judge", _impatient)),
    "missing-agent-called-lost": _rule(
        "promise 1, promise 3, runs once",
        (Evidence, "is_lost", lambda *_: True),
        shows_in=lambda scenario: scenario.long_faults and "kill" in scenario.faults,
    ),
    "cut-off-task-not-paused": _rule(
        "promise 3", (Permit, "probed", _renews_unanswered), shows_in=_cuts_for_long
    ),
    "replaced-task-resumed": _rule(
        "promise 3", (Losses, "doubtful", lambda *_: ()), shows_in=_cuts_for_long
    ),
    "snapshot-sent-whole": _rule(
        "message size", (Raft, "_reply", _takes_no_pieces), shows_in=_sends_large_snapshots
    ),
    "unknown-called-failed": _rule(
        "refused", (requests, "UNANSWERED", requests.NEVER_SENT), shows_in=_lacks_quorum_often
    ),
}


def run(broken, trace, recover, hosts, seed):
    """One seed, with the named rule broken if any. Workers that are not forked must import this."""
    with BROKEN_RULES[broken].patch() if broken else contextlib.nullcontext():
        return simulate(seed, print if trace else None, recover, hosts)
