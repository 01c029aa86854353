"""Room that is kept for one waiting task, and who else may use it.

- A task may use it if its time limit ends before the room is wanted. That is `backfill.py`.
- It also may if it is ahead in the order, counting all that its owner has been given since the
  reservation was made. That never falls, so the overtaking ends.
- A task with fewer GPUs would undo the wait. So it must have been waiting by then, and what its
  owner held then counts too.
- A service's successor never may, since the old copy can stop first instead.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from nodeagent.model.launch import AttemptKey
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.reserved_hosts import ReservedHosts
from nodeagent.schedule.shares import Shares

STUCK_AFTER = 2 * 3600.0


@dataclass(frozen=True, slots=True)
class Reservation:
    line: Line
    ticket: Ticket
    hosts: ReservedHosts
    turn: int
    since: float
    submissions: int
    """How many jobs had been submitted when it was made."""
    held: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner held then."""
    given: Counter[str] = field(default_factory=Counter, compare=False)
    """The GPUs that each owner has been given since."""
    blockers: dict[AttemptKey, str] = field(default_factory=dict, compare=False)
    """The tasks for which it has left a host, each with its node."""
    retreats: int = 0
    """How often it has left."""

    @property
    def nodes(self) -> frozenset[str]:
        return self.hosts.nodes

    @property
    def stuck_at(self) -> float:
        """By then it has stood for long, and no time limit says how much longer it will."""
        is_open_ended = self.hosts.due == math.inf and not self.line.preemptible
        return self.since + STUCK_AFTER if is_open_ended else math.inf

    @property
    def retreat_at(self) -> float:
        """It stands twice as long each time, so in the end it outlasts any stream of tasks."""
        if self.hosts.due < math.inf:
            return math.inf
        return self.since + math.ldexp(STUCK_AFTER, self.retreats)

    def is_stuck(self, wall: float) -> bool:
        return wall >= self.stuck_at

    def lets_in(self, line: Line, ticket: Ticket, shares: Shares) -> bool:
        """Whether the task may use the room, for however long."""
        holder = self.line
        if line.preemptible and not holder.preemptible:
            return True
        if line.is_successor and line.preemptible == holder.preemptible:
            return False
        if line.priority != holder.priority:
            return line.priority > holder.priority
        if line.owner == holder.owner:
            return (-line.own_priority, ticket) <= (-holder.own_priority, self.ticket)
        owner, past = line.owner, 0.0 if line.preemptible else shares.past(line.owner)
        if line.need.total_gpus >= holder.need.total_gpus:
            share = max(shares.of(owner, line.preemptible), past + self.given[owner])
        elif ticket.order <= self.submissions:
            share = past + self.held[owner] + self.given[owner]
        else:
            return False
        return (share, ticket) < (shares.of(holder.owner, line.preemptible), self.ticket)
