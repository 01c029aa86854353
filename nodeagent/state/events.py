"""What has happened to the cluster, in sentences.

Every replica writes the same event log as it applies entries, so it outlives any host. Events of
tasks have a bound of their own, so that a large job cannot push a change of head out.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from nodeagent.election.lease import Lease
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Attempt, Job, Task
from nodeagent.model.reports import Ending
from nodeagent.state.lifecycle import how_it_ended

KEPT_EVENTS = 1000
"""Of the cluster, and as many again of tasks."""


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    """Rises. It follows the clock, so that it goes on rising after an older ledger is restored."""
    at: float
    code: str
    message: str
    node: str | None = None
    job: str | None = None


@dataclass(frozen=True, slots=True)
class FrozenEventLog:
    """All of an EventLog."""

    events: tuple[Event, ...] = ()
    vacancy: str = ""


class EventLog:
    def __init__(self, frozen: FrozenEventLog, now: float) -> None:
        self._of_cluster = deque((e for e in frozen.events if e.job is None), KEPT_EVENTS)
        self._of_tasks = deque((e for e in frozen.events if e.job is not None), KEPT_EVENTS)
        self.last_id = max((event.id for event in frozen.events), default=0)
        self.vacancy = frozen.vacancy
        """Why the last head is head no more."""
        self.now = now
        """The time of the entry that was applied last."""

    def freeze(self) -> FrozenEventLog:
        return FrozenEventLog((*self._of_cluster, *self._of_tasks), self.vacancy)

    def after(self, event_id: int) -> list[Event]:
        events = (event for event in (*self._of_cluster, *self._of_tasks) if event.id > event_id)
        return sorted(events, key=lambda event: event.id)

    def note(self, code: str, text: str, node: str | None = None, job: str | None = None) -> None:
        self.last_id = max(self.last_id + 1, int(self.now * 1000))
        event = Event(self.last_id, self.now, code, f"{text.rstrip('.')}.", node, job)
        (self._of_cluster if job is None else self._of_tasks).append(event)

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
        if was is None and now is not None and before.attempts:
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


def _is_lost(attempt: Attempt) -> bool:
    return attempt.abandoned or attempt.report.ending is Ending.LOST


def _title(job: Job, task: Task) -> str:
    name = f"{job.id} ({job.spec.name})" if job.spec.name else job.id
    return f"Task {task.rank} of job {name}" if len(job.tasks) > 1 else f"Job {name}"
