"""What the leader does about GPUs that are held but idle, once an admin has set a rule for them.

- A gang is judged as a whole, and any other task by itself. Nothing is decided of one while a host
  of it is silent or has no reading, or while one of its tasks starts or stops.
- Any GPU that has been idle for `report_idle_after`, or else `reclaim_idle_after`, is reported.
- GPUs are taken back only if all of them have been unused for `reclaim_idle_after`, and their owner
  has had a warning for a third of that time. It is given at half. A service's never are.
- The hosts keep the clocks, so a new leader carries on where the last one was.
"""

import math
from collections.abc import Sequence

from nodeagent.cluster.idle_meter import IdleMeter, Readings
from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.model.idle_gpus import GPUS_IDLE, IdleNotice
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Phase
from nodeagent.model.task import Attempt
from nodeagent.state.accounts import holds_gpus
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.idle_commands import NoteIdleGpus, ReclaimGpus, RecordReadings
from nodeagent.values import format_duration
from nodeagent.wording import listed

LOOK_EVERY = 0.5
NAMED_HOSTS = 3


class IdleGpus:
    def __init__(self, term: Term) -> None:
        self._term, self._state = term, term.state
        self.meter = IdleMeter(term.state)
        self._looked_at = -math.inf

    def review(self, now: float) -> None:
        term, state = self._term, self._state
        if state.level < RecordReadings.LEVEL or now - self._looked_at < LOOK_EVERY:
            return
        self._looked_at, wall = now, term.wall_clock()
        readings = {
            each.key: (attempt, each)
            for node, contact in term.contacts.items()
            if contact.report and contact.answers(now)
            for each in contact.report.condition.gpu_readings
            if (attempt := state.live_on(node).get(each.key)) and holds_gpus(attempt)
        }
        self.meter.take(readings, wall)
        # The last of the ledger's room is kept for ending jobs.
        if not term.raft.has_room:
            self.meter.forget()
            return
        if not term.is_pending("readings") and (record := self.meter.due(self._heard(now), wall)):
            term.propose("readings", record)
        for command in verdicts(state, readings, wall):
            term.propose(("idle", command.key), command)

    def _heard(self, now: float) -> set[AttemptKey]:
        """The attempts that their hosts have, and that have not ended."""
        return {
            key
            for node, contact in self._term.contacts.items()
            if contact.answers(now) and (live := self._state.live_on(node))
            if not self._state.hosts[node].silent
            for key, report in contact.attempts.items()
            if key in live and report.phase is not Phase.ENDED
        }


def verdicts(
    state: ClusterState, readings: Readings, wall: float
) -> list[NoteIdleGpus | ReclaimGpus]:
    report, reclaim = state.policy.report_idle_after, state.policy.reclaim_idle_after
    soonest = min(report or math.inf, (reclaim or math.inf) / 2)
    noted = [it for node in state.hosts for it in state.live_on(node).values() if it.idle]
    if soonest == math.inf:
        return [NoteIdleGpus(it.key, None) for it in noted if holds_gpus(it) and not it.stop]
    keys = [each.key for each in noted]
    keys += [
        key for key, (_, it) in readings.items() if max(it.idle_for.values(), default=0) >= soonest
    ]
    suspects = {(key.job, None if state.jobs[key.job].spec.gang else key.rank) for key in keys}
    judged = (
        _judge(state, state.jobs[job], rank, readings, wall) for job, rank in sorted(suspects)
    )
    return [command for command in judged if command]


def _judge(
    state: ClusterState, job: Job, rank: int | None, readings: Readings, wall: float
) -> NoteIdleGpus | ReclaimGpus | None:
    """For one task, or with no `rank` for a gang."""
    current = (task.current for task in (job.tasks if rank is None else [job.tasks[rank]]))
    attempts = [each for each in current if each and holds_gpus(each)]
    if not attempts or not all(_can_be_judged(each, readings) for each in attempts):
        return None
    keeper = next((each for each in attempts if each.idle), attempts[0])
    gpus = {gpu: each for each in attempts for gpu in each.report.gpus}
    sound = {gpu: readings[each.key][1] for gpu, each in gpus.items() if not each.fault}
    idle_for = {gpu: reading.idle_for.get(gpu, 0) for gpu, reading in sound.items()}
    all_for = min(sound[gpu].unused_for.get(gpu, 0) if gpu in sound else 0 for gpu in gpus)
    report, rule, old = state.policy.report_idle_after, state.policy.reclaim_idle_after, keeper.idle
    report, due = report or rule, None
    is_exempt = job.spec.service or job.adopted or keeper.epoch is not None
    if rule is not None and not is_exempt and all_for >= min(report or math.inf, rule / 2):
        which = _named(state, attempts, list(gpus))
        setting = f"an admin has set reclaim_idle_after to {format_duration(rule)}"
        if old and old.rule == rule and old.due is not None:
            if all_for < old.due:
                return None
            why = f"stopped since {which} stood idle for {format_duration(all_for)}, and {setting}"
            return ReclaimGpus(keeper.key, Reason(GPUS_IDLE, why))
        due, least = max(rule, all_for + rule / 3), min(report or math.inf, rule / 2)
        limit = format_duration(math.ceil(due))
        then = f"; it is stopped once that has lasted {limit}, since {setting}"
        longest = all_for
    elif report is not None and (idle := [it for it in idle_for if idle_for[it] >= report]):
        which, least, then, rule = _named(state, attempts, idle), report, "", None
        longest = min(idle_for[gpu] for gpu in idle)
    else:
        return NoteIdleGpus(keeper.key, None) if old else None
    reason = Reason(GPUS_IDLE, f"it has left {which} idle for over {format_duration(least)}{then}")
    if old and old.reason == reason:
        return None
    return NoteIdleGpus(keeper.key, IdleNotice(reason, wall - longest, rule, due))


def _can_be_judged(attempt: Attempt, readings: Readings) -> bool:
    return attempt.key in readings and attempt.report.phase is Phase.RUNNING and not attempt.stop


def _named(state: ClusterState, attempts: Sequence[Attempt], gpus: Sequence[str]) -> str:
    """Such as "GPUs 1 and 2 of gpu-01"."""
    places, wanted = [], set(gpus)
    for attempt in attempts:
        host = state.hosts[attempt.node]
        known = {gpu.uuid: gpu for gpu in host.facts.resources.gpus}
        names = [
            (uuid in known and host.index_of(known[uuid])) or uuid
            for uuid in attempt.report.gpus
            if uuid in wanted
        ]
        if names:
            places.append(f"GPU{'s' if len(names) > 1 else ''} {listed(names, 8)} of {host.name}")
    if len(places) > NAMED_HOSTS:
        return f"{len(gpus)} GPUs of {len(places)} hosts, such as {places[0]},"
    return listed(places)
