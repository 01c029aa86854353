"""Waiting tasks, in lines of equal need, so that a pass looks at lines and not at tasks."""

import heapq
import math
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import NamedTuple

from nodeagent.model.jobs import Job, Stage, Task
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.state.lifecycle import back_off
from nodeagent.state.services import is_being_updated

MAX_ADMITTED_AT_ONCE = 1000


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


def _changed_ranks(old: tuple[Task, ...], new: tuple[Task, ...]) -> list[int]:
    """Tasks are immutable, so one that has changed is another object."""
    # Each change to an array of thousands comes here, so the loop is left to itertools.
    replaced = compress(count(), map(is_not, old, new))
    added, removed = range(len(old), len(new)), range(len(new), len(old))
    return [*replaced, *added, *removed]


class Queue:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Task, ...]] = {}
        self._priorities: dict[str, tuple[int, int]] = {}
        self._waiting: dict[tuple[str, int], _Waiting] = {}
        self._offered: set[tuple[str, int]] = set()
        self._members: dict[Line, _Members] = {}
        self._backing_off: list[tuple[float, Ticket]] = []
        self.awake: set[Line] = set()
        """Lines that may fit somewhere. The others did not, and sleep until something changes."""
        self.wide: set[Line] = set()
        self.narrow: set[Line] = set()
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
        waiting = self._waiting[ticket.job, ticket.rank]
        self._leave(waiting)
        self._waiting[ticket.job, ticket.rank] = waiting = waiting._replace(line=line)
        self._enter(waiting, now)

    def wake_all(self) -> None:
        self.awake = self.wide | self.narrow

    def track(self, job_id: str, job: Job | None, now: float) -> int:
        """Makes the queue hold the job's waiting tasks. Returns how many tasks had changed."""
        old, new = self._seen.pop(job_id, ()), job.tasks if job else ()
        if job and job.spec.gang:
            new = new[:1]  # A gang waits as its rank 0.
        if new:
            self._seen[job_id] = new
        ranks = _changed_ranks(old, new)
        priorities = (job.cluster_priority, job.priority) if job else None
        if self._priorities.pop(job_id, priorities) != priorities:
            ranks = list(range(max(len(old), len(new))))
        if priorities:
            self._priorities[job_id] = priorities
        lines: dict[object, Line] = {}
        for rank in ranks:
            if waiting := self._waiting.pop((job_id, rank), None):
                self._leave(waiting)
            if job is None or rank >= len(new) or (task := new[rank]).stage is not Stage.WAITING:
                continue
            if task.suspended:
                continue
            kind = (task.version, task.pinned, task.shunned, task.host_gpus, is_being_updated(task))
            if (line := lines.get(kind)) is None:
                line = Line.of(job, task)
                if line in self._members:
                    line = self._members[line].line  # The same object compares faster.
                lines[kind] = line
            waiting = _Waiting(Ticket(job.order, rank, job_id), line, now + back_off(job, task))
            self._waiting[job_id, rank] = waiting
            self._enter(waiting, now)
        return len(ranks)

    def remove(self, ticket: Ticket) -> None:
        """Takes a ticket out of its line while it is on offer."""
        self._offered.add((ticket.job, ticket.rank))
        self._leave(self._waiting[ticket.job, ticket.rank])

    def restore(self, job: str, rank: int, now: float) -> None:
        """Ends an offer. A task that still waits has its old place, and no second back-off."""
        self._offered.remove((job, rank))
        if waiting := self._waiting.get((job, rank)):
            self._enter(waiting, now)

    def admit_due(self, now: float) -> None:
        for _ in range(MAX_ADMITTED_AT_ONCE):
            if self.next_due() > now:
                return
            due, ticket = heapq.heappop(self._backing_off)
            waiting = self._waiting.get((ticket.job, ticket.rank))
            if waiting is not None and waiting.due == due:
                self._enter(waiting, now)

    def next_due(self) -> float:
        return self._backing_off[0][0] if self._backing_off else math.inf

    def due(self, job: str, rank: int) -> float | None:
        waiting = self._waiting.get((job, rank))
        return waiting.due if waiting else None

    def line_of(self, job: str, rank: int) -> Line | None:
        waiting = self._waiting.get((job, rank))
        return waiting.line if waiting else None

    def is_offered(self, job: str, rank: int) -> bool:
        return (job, rank) in self._offered

    def first(self, line: Line) -> Ticket | None:
        members = self._members.get(line)
        return members.heap[0] if members else None

    def length(self, line: Line) -> int:
        return len(self._members[line].tickets) if line in self._members else 0

    def holds(self, line: Line, ticket: Ticket) -> bool:
        return line in self._members and ticket in self._members[line].tickets

    def _enter(self, waiting: _Waiting, now: float) -> None:
        ticket, line, due = waiting
        if (ticket.job, ticket.rank) in self._offered:
            return
        if due > now:
            heapq.heappush(self._backing_off, (due, ticket))
            return
        if (members := self._members.get(line)) is None:
            members = self._members[line] = _Members(line)
            (self.wide if line.need.wide else self.narrow).add(line)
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
            for lines in (self.awake, self.wide, self.narrow):
                lines.discard(line)
            return
        if len(members.heap) > 2 * len(members.tickets):
            members.heap = sorted(members.tickets)
        while members.heap[0] not in members.tickets:
            heapq.heappop(members.heap)
