"""Safety rules, each broken by a patch. The simulator is only worth trusting if it notices."""

import contextlib
import math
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
from nodeagent.model.task import PREEMPTED
from nodeagent.schedule import backfill, lines, rooms
from nodeagent.schedule.preemption import Preemptions
from nodeagent.schedule.reserver import Reserver
from nodeagent.state import dependencies, job_commands, lifecycle, successors
from nodeagent.state.cluster_state import ClusterState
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
    """Seeds with sharing are left out, since less runs there for a fault to strike."""
    return _sharing_rule(violates, *patches, shows_in=lambda it: not it.sharing and shows_in(it))


def _sharing_rule(violates, *patches, shows_in):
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
    return _strikes_for_long(scenario, "isolate")


def _strikes_for_long(scenario, kind):
    """On enough hosts that two faults at once leave a leader."""
    is_common = 2 * scenario.faults.count(kind) >= len(scenario.faults)
    return scenario.longest_fault > 30 and scenario.size >= 5 and is_common


def _shares(scenario):
    is_busy = scenario.requests_per_second > 2 and scenario.faults_per_second < 1
    return scenario.sharing and is_busy and scenario.size <= 4


def _crowded(*streams):
    return lambda scenario: {"small", *streams} <= {*scenario.streams}


def _backfills_slowly(scenario):
    streams = {*scenario.streams}
    return scenario.slow_starts > 0.1 and "short" in streams and not streams & {"unlimited", "wide"}


def _placed_as_preemptible(job, attempt, at, place=lifecycle.place):
    return place(job, replace(attempt, preemptible=True), at)


def _blames_the_victim(spec, task, at, verdict=lifecycle._verdict):
    last = task.attempts[-1]
    if last.stop is not None and last.stop.code == PREEMPTED:
        task = task.with_attempt(replace(last, stop=None))
    return verdict(spec, task, at)


def _placeable_unless(reason):
    def placeable(state, job_id):
        job = state.unfinished.get(job_id)
        return None if job is None or getattr(job, reason) else job

    return placeable


def _only_success_is_told(state, job, needs_success, end_of=dependencies._end_of):
    end = end_of(state, job, needs_success)
    return None if needs_success and end != "succeeded" else end


def _put_without_limit(state, job, found, at, put_new=dependencies.put_new):
    put_new(state, replace(job, spec=replace(job.spec, array_limit=None)), found, at)


def _any_limit_will_do(line, held, wall):
    return held is not None and not line.preemptible and line.longest_run < math.inf


def _run_without_grace(job, version):
    return job.timeout_of(version) or math.inf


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
        shows_in=lambda scenario: _strikes_for_long(scenario, "kill"),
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
    "old-copy-stopped-first": _rule("no gap", (successors, "may_start_first", lambda *_: False)),
    "ordinary-task-preempted": _sharing_rule(
        "preemption", (lifecycle, "place", _placed_as_preemptible), shows_in=_crowded()
    ),
    "preemption-uses-a-retry": _sharing_rule(
        "verdict", (lifecycle, "_verdict", _blames_the_victim), shows_in=_crowded("preemptible")
    ),
    "hold-ignored": _sharing_rule(
        "hold", (ClusterState, "placeable", _placeable_unless("awaited")), shows_in=_shares
    ),
    "condition-ignored": _sharing_rule(
        "dependency", (ClusterState, "placeable", _placeable_unless("hold")), shows_in=_shares
    ),
    "doomed-job-kept": _sharing_rule(
        "doomed", (dependencies, "_end_of", _only_success_is_told), shows_in=_shares
    ),
    "array-limit-ignored": _sharing_rule(
        "array", (dependencies, "put_new", _put_without_limit), shows_in=_shares
    ),
    "nothing-reserved": _sharing_rule(
        "starvation", (Reserver, "_reserve", lambda *_: None), shows_in=_crowded()
    ),
    "long-task-backfilled": _sharing_rule(
        "due time",
        (backfill, "may_backfill", _any_limit_will_do),
        (backfill.Backfills, "is_late", lambda *_: False),
        shows_in=_crowded(),
    ),
    "late-backfill-kept": _sharing_rule(
        "due time, room left",
        (backfill.Backfills, "is_late", lambda *_: False),
        shows_in=_backfills_slowly,
    ),
    "grace-not-counted": _sharing_rule(
        "room left",
        (lines, "longest_run", _run_without_grace),
        (rooms, "longest_run", _run_without_grace),
        shows_in=_crowded(),
    ),
    "victims-not-stopped": _sharing_rule(
        "holder starts",
        (Preemptions, "take_orders", lambda _: []),
        shows_in=_crowded("preemptible"),
    ),
}


def run(broken, trace, recover, hosts, seed):
    """One seed, with the named rule broken if any. Workers that are not forked must import this."""
    with BROKEN_RULES[broken].patch() if broken else contextlib.nullcontext():
        return simulate(seed, print if trace else None, recover, hosts)
