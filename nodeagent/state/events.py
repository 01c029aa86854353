"""What has happened to the cluster, in sentences.

Every replica writes the same event log as it applies entries, so it outlives any host.

- Events of tasks have a bound of their own, so that a large job cannot push a change of head out.
- So have those that name an owner. They are kept in a series for each owner and code, and the
  longest series gives way, so that a sweep pushes out only its own kind.
- What has been dropped can still be counted: by `Event.number`, and by `EventLog.counts`.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeagent.election.lease import Lease
from nodeagent.levels import since
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import Ending
from nodeagent.model.task import Attempt, Task
from nodeagent.state import setbacks
from nodeagent.state.lifecycle import how_it_ended

KEPT_EVENTS = 1000
"""Of the cluster, as many again of tasks, and as many again that name an owner."""
JOB_FAILED, JOB_RESTARTED = "job_failed", "job_restarted"
COUNTED = (JOB_FAILED, JOB_RESTARTED, "stalled", "gpu_fault", "network_fault")
"""None of them is noted below level 2."""
RESTARTS_ALL_NOTED = 8
"""Of a longer run of quick failures only the 16th, the 32nd and so on are."""


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    """Rises. It follows the clock, so that it goes on rising after an older ledger is restored."""
    at: float
    code: str
    message: str
    node: str | None = None
    job: str | None = None
    owner: str | None = field(default=None, metadata=since(2))
    cause: str | None = field(default=None, metadata=since(2))
    """The code of the reason or the fault that is behind it."""
    number: int = field(default=0, metadata=since(2))
    """With an owner, its place in their series of this code, from 1."""


@dataclass(frozen=True, slots=True)
class FrozenEventLog:
    """All of an EventLog."""

    events: tuple[Event, ...] = ()
    vacancy: str = ""
    counts: dict[str, dict[str, int]] = field(default_factory=dict, metadata=since(2))


class EventLog:
    def __init__(self, frozen: FrozenEventLog, now: float) -> None:
        self._of_cluster: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._of_tasks: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._series: dict[tuple[str, str], deque[Event]] = {}
        for event in frozen.events:
            self._keep(event)
        self.counts = dict(frozen.counts)
        """For each code of COUNTED, how many there ever were by cause. Each is replaced whole."""
        self.last_id = max((event.id for event in frozen.events), default=0)
        self.vacancy = frozen.vacancy
        """Why the last head is head no more."""
        self.now = now
        """The time of the entry that was applied last."""

    def freeze(self) -> FrozenEventLog:
        return FrozenEventLog(self._events(), self.vacancy, dict(self.counts))

    def after(self, event_id: int) -> list[Event]:
        events = (event for event in self._events() if event.id > event_id)
        return sorted(events, key=lambda event: event.id)

    def _events(self) -> tuple[Event, ...]:
        owned = (event for key in sorted(self._series) for event in self._series[key])
        return (*self._of_cluster, *self._of_tasks, *owned)

    def note(
        self,
        code: str,
        text: str,
        node: str | None = None,
        job: str | None = None,
        *,
        owner: str | None = None,
        cause: str | None = None,
    ) -> None:
        """`owner` and `cause` need level 2."""
        self.last_id = max(self.last_id + 1, int(self.now * 1000))
        number, message = 0, f"{text.rstrip('.')}."
        if owner is not None:
            series = self._series.get((owner, code))
            number = series[-1].number + 1 if series else 1
        self._keep(Event(self.last_id, self.now, code, message, node, job, owner, cause, number))
        if code in COUNTED:
            self._count(code, cause or "")

    def _keep(self, event: Event) -> None:
        if event.owner is None:
            (self._of_cluster if event.job is None else self._of_tasks).append(event)
            return
        series = self._series
        series.setdefault((event.owner, event.code), deque()).append(event)
        if sum(map(len, series.values())) > KEPT_EVENTS:
            longest = max(series, key=lambda key: (len(series[key]), -series[key][0].id))
            series[longest].popleft()
            if not series[longest]:
                del series[longest]

    def _count(self, code: str, cause: str) -> None:
        causes = self.counts.get(code, {})
        self.counts[code] = causes | {cause: causes.get(cause, 0) + 1}

    def job_changed(self, before: Job, after: Job, tasks: list[tuple[Task | None, Task]]) -> None:
        """For level 2. `tasks` are those that have changed, as they were and as they are."""

        def note(code: str, setback: setbacks.Setback) -> None:
            owner, cause = after.owner.name, setback.cause
            self.note(code, setback.message, setback.host, after.id, owner=owner, cause=cause)

        for was, now in tasks:
            if was is not None and (setback := setbacks.restart(after, was, now)):
                if now.streak <= RESTARTS_ALL_NOTED or now.streak.bit_count() == 1:
                    note(JOB_RESTARTED, setback)
                else:
                    self._count(JOB_RESTARTED, setback.cause)
        if after.ended and not before.ended and (setback := setbacks.failure(after)):
            note(JOB_FAILED, setback)

    def lease_changed(
        self, before: Lease, after: Lease, resigned: bool, hosts: Mapping[str, Host]
    ) -> None:
        if before.node is not None:
            old = hosts.get(before.node)
            name = old.name if old else "the last head"
            self.vacancy = f"{name} {_why_gone(old, before, resigned)}"
            if after.node is None and not resigned:
                self.note("no_head", f"There is no head: {self.vacancy}", name if old else None)
        if (head := hosts.get(after.node or "")) is not None:
            why = self.vacancy or "the cluster had none yet"
            self.note("new_head", f"{head.name} is head (epoch {after.epoch}): {why}", head.name)

    def host_changed(self, before: Host | None, after: Host | None, replaces: bool) -> None:
        if after is None:
            if before is not None and not before.left:
                self.note("node_forgotten", f"{before.name} was forgotten", before.name)
            return
        name, facts = after.name, after.facts
        if before is None:
            how = "joined again, as a new node," if replaces else "joined"
            self.note("node_joined", f"{name} {how} from {facts.ip}", name)
        elif after.left and not before.left:
            self.note("node_left", f"{name} left the cluster", name)
        elif after.silent and not before.silent:
            self.note("node_lost", f"{name} stopped answering", name)
        elif before.silent and not after.silent:
            self.note("node_back", f"{name} answers again", name)
        elif after.draining and not before.draining:
            self.note("node_draining", f"{name} is draining", name)
        elif before.draining and not after.draining:
            self.note("node_resumed", f"{name} takes work again", name)

    def task_changed(self, job: Job, before: Task, after: Task) -> None:
        was, now = before.current, after.current
        same = job.attempt(was.key) if was and not _is_lost(was) else None
        if same is not None and _is_lost(same):
            why = how_it_ended(same).message
            text = f"{_title(job, after)} was lost on {same.host}: {why}"
            self.note("task_lost", text, same.host, job.id)
        if was is None and now is not None and before.attempts and not _is_first(after, now):
            last = before.attempts[-1]
            if last.host != now.host and (last.stop is not None or _is_lost(last)):
                why = how_it_ended(last).message
                text = f"{_title(job, after)} moved from {last.host} to {now.host}: {why}"
                self.note("task_moved", text, now.host, job.id)


def _why_gone(head: Host | None, lease: Lease, resigned: bool) -> str:
    if not resigned:
        restarting = "did not return from a restart of its agent"
        return restarting if lease.extended else "stopped renewing its lease"
    if head is None or head.left:
        return "left the cluster"
    if lease.move is None:
        return "shut down"
    if lease.move.heir is None and head.draining:
        return "is draining"
    return "was asked to hand over" if head.facts.head_priority else "now has head_priority 0"


def _is_first(task: Task, attempt: Attempt) -> bool:
    return attempt.key.number == task.first_number


def _is_lost(attempt: Attempt) -> bool:
    return attempt.given_up or attempt.report.ending is Ending.LOST


def _title(job: Job, task: Task) -> str:
    name = f"{job.id} ({job.spec.name})" if job.spec.name else job.id
    return f"Task {task.rank} of job {name}" if job.has_several_tasks else f"Job {name}"
