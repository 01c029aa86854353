"""Waiting tasks, in lines of equal need, so that a pass looks at lines and not at tasks.

Of a large array it holds a window: the waiting tasks with the lowest indexes. Those that back off
count, so a sweep whose every task fails does not race ahead of its retries.
"""

import heapq
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from nodeagent.model.jobs import Job
from nodeagent.model.spec import MAX_ARRAY_TASKS, MAX_TASKS
from nodeagent.model.task import Stage, Task
from nodeagent.schedule.lines import Line, Ticket, keeps_its_room
from nodeagent.state.lifecycle import back_off

MAX_ADMITTED_AT_ONCE = 1000
WINDOW = MAX_TASKS


class _Waiting(NamedTuple):
    ticket: Ticket
    line: Line
    due: float


@dataclass(slots=True)
class _Members:
    line: Line
    tickets: set[Ticket] = field(default_factory=set)
    heap: list[Ticket] = field(default_factory=list)
    """It may hold tickets that have left the line, but never at its top."""


@dataclass(slots=True)
class _Window:
    """The waiting tasks of one job that the queue holds: all of them below the rank `end`."""

    job: Job
    limit: int | None
    end: int = 0
    waiting: dict[int, _Waiting] = field(default_factory=dict)
    ready: set[int] = field(default_factory=set)
    """Those that are neither backing off nor on offer."""
    lined: set[int] = field(init=False)
    """Those of `ready` that are in a line: the lowest, as many as the job's limit allows."""
    placed: int = 0
    beyond: int = 0
    """How many more wait from `end` on."""

    def __post_init__(self) -> None:
        self.lined = self.ready if self.limit is None else set()


def _priorities(job: Job) -> tuple[int, int]:
    return job.cluster_priority, job.priority


class Queue:
    def __init__(self) -> None:
        self._windows: dict[str, _Window] = {}
        self._offered: dict[str, set[int]] = {}
        self._members: dict[Line, _Members] = {}
        self._backing_off: list[tuple[float, Ticket]] = []
        self.awake: set[Line] = set()
        """Lines that may fit somewhere. The others did not, and sleep until something changes."""
        self.wide: set[Line] = set()
        self.narrow: set[Line] = set()
        self.successors: set[Line] = set()
        """They are in neither of those, since no room is ever kept for them."""
        self.reordered = False
        """Set when a ticket leaves a line, or comes to its front."""

    def __len__(self) -> int:
        return len(self._members)

    def lines(self) -> list[Line]:
        return list(self._members)

    def lines_of_kind(self, kind: str) -> list[Line]:
        return [line for line in self._members if line.need.kind == kind]

    def jobs_in(self, line: Line) -> set[str]:
        return {ticket.job for ticket in self._members[line].tickets}

    def move(self, ticket: Ticket, line: Line, now: float) -> None:
        """It stays there until its task changes."""
        window = self._windows[ticket.job]
        self._withhold(window, ticket.rank)
        window.waiting[ticket.rank] = waiting = window.waiting[ticket.rank]._replace(line=line)
        self._admit(window, waiting, now)
        self._keep_limit(window)

    def wake_all(self) -> None:
        self.awake = self.wide | self.narrow | self.successors

    def track(self, job_id: str, job: Job | None, now: float) -> int:
        """Makes the queue hold the job's waiting tasks. Returns how many tasks it had to read."""
        window, dropped = self._windows.get(job_id), 0
        if window and (job is None or _priorities(job) != _priorities(window.job)):
            dropped = len(window.waiting)
            for rank in list(window.waiting):
                self._drop(window, rank)
            del self._windows[job_id]
        if job is None:
            return dropped
        if (window := self._windows.get(job_id)) is None:
            window = self._windows[job_id] = _Window(job, job.spec.most_at_once)
        old, tasks, window.job = window.job.tasks, job.tasks, job
        changed = tasks.changed_ranks(old, below=window.end) if tasks is not old else []
        lines: dict[object, Line] = {}
        for rank in changed:
            self._drop(window, rank)
            self._add(window, tasks[rank], lines, now)
        read = len(changed) + self._widen(window, lines, now)
        window.placed = tasks.count(Stage.PLACED)
        self._keep_limit(window)
        return read

    def _widen(self, window: _Window, lines: dict[object, Line], now: float) -> int:
        job, read = window.job, 0
        window.beyond = 0
        for rank in job.tasks.ranks_in(Stage.WAITING, window.end):
            if job.spec.gang and rank:
                break  # A gang waits as its rank 0.
            if job.spec.is_array and len(window.waiting) >= WINDOW:
                window.beyond = job.tasks.count(Stage.WAITING) - len(window.waiting)
                break
            self._add(window, job.tasks[rank], lines, now)
            window.end, read = rank + 1, read + 1
        return read

    def _add(self, window: _Window, task: Task, lines: dict[object, Line], now: float) -> None:
        job = window.job
        if task.stage is not Stage.WAITING or task.suspended:
            return
        needs = (task.version, task.pinned, task.shunned, task.host_gpus)
        kind = (needs, keeps_its_room(job, task), task.replaces is None)
        if (line := lines.get(kind)) is None:
            line = Line.of(job, task)
            if line in self._members:
                line = self._members[line].line  # The same object compares faster.
            lines[kind] = line
        waiting = _Waiting(Ticket(job.order, task.rank, job.id), line, now + back_off(job, task))
        window.waiting[task.rank] = waiting
        self._admit(window, waiting, now)

    def _drop(self, window: _Window, rank: int) -> None:
        if rank in window.waiting:
            self._withhold(window, rank)
            del window.waiting[rank]

    def remove(self, ticket: Ticket) -> None:
        """Takes a ticket out of its line while it is on offer, and counts it against its limit."""
        self._offered.setdefault(ticket.job, set()).add(ticket.rank)
        window = self._windows[ticket.job]
        self._withhold(window, ticket.rank)
        self._keep_limit(window)

    def restore(self, job: str, rank: int, now: float) -> None:
        """Ends an offer. A task that still waits has its old place, and no second back-off."""
        self._offered[job].remove(rank)
        if not self._offered[job]:
            del self._offered[job]
        if window := self._windows.get(job):
            if waiting := window.waiting.get(rank):
                self._admit(window, waiting, now)
            self._keep_limit(window)

    def admit_due(self, now: float) -> list[str]:
        """Returns the jobs that have tasks whose back-off is over."""
        windows: dict[str, _Window] = {}
        for _ in range(MAX_ADMITTED_AT_ONCE):
            if self.next_due() > now:
                break
            due, ticket = heapq.heappop(self._backing_off)
            waiting = self._waiting(ticket.job, ticket.rank)
            if waiting is not None and waiting.due == due:
                windows[ticket.job] = self._windows[ticket.job]
                self._admit(windows[ticket.job], waiting, now)
        for window in windows.values():
            self._keep_limit(window)
        return list(windows)

    def next_due(self) -> float:
        return self._backing_off[0][0] if self._backing_off else math.inf

    def due(self, job: str, rank: int) -> float | None:
        waiting = self._waiting(job, rank)
        return waiting.due if waiting else None

    def line_of(self, job: str, rank: int) -> Line | None:
        """None for a task beyond the window, too."""
        waiting = self._waiting(job, rank)
        return waiting.line if waiting else None

    def is_offered(self, job: str, rank: int) -> bool:
        return rank in self._offered.get(job, ())

    def has_offers(self, job: str) -> bool:
        return job in self._offered

    def waiting_in(self, job_id: str) -> int:
        """How many of its tasks could be placed now if there were room. A gang counts as one."""
        window = self._windows.get(job_id)
        return min(len(window.ready) + window.beyond, self._allowance(window)) if window else 0

    def first_of(self, job_id: str) -> Ticket | None:
        """The job's next ticket that is in a line."""
        window = self._windows.get(job_id)
        return window.waiting[min(window.lined)].ticket if window and window.lined else None

    def first(self, line: Line) -> Ticket | None:
        members = self._members.get(line)
        return members.heap[0] if members else None

    def length(self, line: Line) -> int:
        return len(self._members[line].tickets) if line in self._members else 0

    def holds(self, line: Line, ticket: Ticket) -> bool:
        return line in self._members and ticket in self._members[line].tickets

    def _waiting(self, job: str, rank: int) -> _Waiting | None:
        window = self._windows.get(job)
        return window.waiting.get(rank) if window else None

    def _admit(self, window: _Window, waiting: _Waiting, now: float) -> None:
        """For a job with a limit, `_keep_limit` must follow."""
        ticket, _, due = waiting
        if self.is_offered(ticket.job, ticket.rank) or ticket.rank in window.ready:
            return
        if due > now:
            heapq.heappush(self._backing_off, (due, ticket))
            return
        window.ready.add(ticket.rank)
        if window.limit is None:
            self._enter(waiting)

    def _withhold(self, window: _Window, rank: int) -> None:
        if rank in window.lined:
            window.lined.remove(rank)
            self._leave(window.waiting[rank])
        window.ready.discard(rank)

    def _allowance(self, window: _Window) -> int:
        """How many more of the job's tasks may be offered."""
        if window.limit is None:
            return MAX_ARRAY_TASKS
        # An offer whose task waits no more has been applied, or never will be.
        offered = len(window.waiting.keys() & self._offered.get(window.job.id, ()))
        return max(window.limit - window.placed - offered, 0)

    def _keep_limit(self, window: _Window) -> None:
        if window.limit is None:
            return
        allowance = self._allowance(window)
        if len(window.lined) == len(window.ready) <= allowance:
            return
        lined = set(sorted(window.ready)[:allowance] if allowance else ())
        for rank in sorted(lined - window.lined):
            self._enter(window.waiting[rank])
        for rank in sorted(window.lined - lined):
            self._leave(window.waiting[rank])
        window.lined = lined

    def _enter(self, waiting: _Waiting) -> None:
        ticket, line, _ = waiting
        if (members := self._members.get(line)) is None:
            members = self._members[line] = _Members(line)
            by_size = self.wide if line.need.wide else self.narrow
            (self.successors if line.is_successor else by_size).add(line)
        members.tickets.add(ticket)
        heapq.heappush(members.heap, ticket)
        if members.heap[0] == ticket:
            self.awake.add(line)
            self.reordered = True

    def _leave(self, waiting: _Waiting) -> None:
        ticket, line, _ = waiting
        members = self._members.get(line)
        if members is None or ticket not in members.tickets:
            return
        members.tickets.remove(ticket)
        self.reordered = True
        if not members.tickets:
            del self._members[line]
            for lines in (self.awake, self.wide, self.narrow, self.successors):
                lines.discard(line)
            return
        if len(members.heap) > 2 * len(members.tickets):
            members.heap = sorted(members.tickets)
        while members.heap[0] not in members.tickets:
            heapq.heappop(members.heap)
