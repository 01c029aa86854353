"""Backfill never delays the reservation that it fills. It is watched while nothing goes wrong.

The scheduler is asked only what it has promised, and to whom it has given room. Then:

- The time that is due never moves later.
- By then the processes on the reserved hosts leave room for the holder, but for preemptible ones.
- The holder's hosts are told to start it by then, or once those have had their grace.

Only a task that has a right to be in the way renews the promise, until it is known to have begun:
one that was there first, or that may be ahead of the holder whatever the owners' shares are.
"""

import math
from dataclasses import dataclass, field

from nodeagent.model.reports import Phase
from tests.sim.timeline import Violation

SLACK = 0.15
"""For messages, and for a time limit that is counted on another clock."""


@dataclass(eq=False)
class _Promise:
    scheduler: object
    job: object
    ticket: object
    submissions: int
    due: float = math.inf
    """In true time."""
    nodes: frozenset = frozenset()
    rightful: set = field(default_factory=set)
    seen: set = field(default_factory=set)
    backfills: int = 0
    """Later tasks on hosts of which the holder needs every GPU."""
    victims_grace: float = 0.0


class Reservations:
    def __init__(self, world):
        self._world, self._timeline = world, world.timeline
        self.watching = False
        self._standing = None
        self._open = []
        """Those whose holders have yet to be started."""

    def ordered(self, key):
        for promise in [
            it for it in self._open if (it.job.id, it.ticket.rank) == (key.job, key.rank)
        ]:
            self._open.remove(promise)
            if promise.due < math.inf:
                self._world.tally["reservations kept"] += 1
                self._world.tally["reservations kept after backfill"] += bool(promise.backfills)
                self._world.tally["backfills"] += promise.backfills

    def stepped(self, agent):
        if (leader := agent.node.leader) is None:
            return
        scheduler = leader.dispatch.scheduler
        if not self.watching:
            self._standing, self._open = None, []
            return
        held, promise = scheduler.reservation, self._standing
        if held is not None and held.line.preemptible:
            held = None
        if promise is not None:
            self._note_tenants(promise)
            if held is None or held.ticket != promise.ticket:
                promise = self._standing = None
        if held is not None:
            self._judge(promise or self._begin(scheduler, held.ticket), held, agent.host.clock)

    def _begin(self, scheduler, ticket):
        state = scheduler.state
        self._standing = _Promise(scheduler, state.jobs[ticket.job], ticket, state.submissions)
        self._standing.seen.update(key for _, key in _tenants(scheduler))
        self._open.append(self._standing)
        return self._standing

    def _note_tenants(self, promise):
        """On all hosts, since within one step the reservation may move, and be overtaken there."""
        for host, key in _tenants(promise.scheduler):
            spec, is_reserved = self._world.users.jobs[key.job].spec, host.id in promise.nodes
            if spec.preemptible:
                promise.victims_grace = max(promise.victims_grace, spec.launch.stop_grace)
            is_holder = key.job == promise.job.id and (spec.gang or key.rank == promise.ticket.rank)
            if spec.preemptible or is_holder or key in promise.seen:
                continue
            promise.seen.add(key)
            if self._may_overtake(promise, key):
                promise.rightful.add(key)
                promise.due = math.inf
            elif is_reserved and len(host.facts.resources.gpus) == promise.job.spec.gpus:
                promise.backfills += 1

    def _may_overtake(self, promise, key):
        """In a rush no one has a priority."""
        job, holder = promise.scheduler.state.jobs[key.job], promise.job
        if job.owner == holder.owner:
            return (job.order, key.rank) < (holder.order, promise.ticket.rank)
        return job.order <= promise.submissions or _gpus(job.spec) >= _gpus(holder.spec)

    def _judge(self, promise, held, clock):
        now, rooms = self._timeline.now, promise.scheduler.rooms
        for node in held.nodes - promise.nodes:
            promise.rightful.update(tenant.key for tenant in rooms.staying(node))
        promise.nodes = held.nodes
        self._note_tenants(promise)
        due, starting = now + held.hosts.due - clock.wall(), self._starting(promise)
        if not starting.isdisjoint(promise.rightful):
            promise.due = math.inf
        elif due > promise.due + SLACK:
            late = f"{due - promise.due:.2f} s later than it was"
            raise Violation("due time", f"the reservation of {promise.job.id} is due {late}")
        elif max(due, now) < promise.due - 1e-3 and not starting:
            # A task that is starting has until the time that was due when it was let in.
            promise.due = due = max(due, now)
            self._timeline.at(due + SLACK, self._check_room, promise, due)

    def _starting(self, promise):
        scheduler = promise.scheduler
        return {
            tenant.key
            for node in promise.nodes
            for tenant in scheduler.rooms.staying(node)
            if (attempt := scheduler.state.live_on(node).get(tenant.key)) is None
            or attempt.report.phase is Phase.STARTING
        }

    def _check_room(self, promise, due):
        if promise.due != due or promise not in self._open:
            return
        jobs, need = self._world.users.jobs, promise.job.spec.gpus
        for host in (self._world.host_of[node] for node in sorted(promise.nodes)):
            here = [run for run in self._world.promises.running if run.host is host]
            staying = [run for run in here if not jobs[run.key.job].spec.preemptible]
            if len(host.gpus) - sum(len(run.assignment.gpus) for run in staying) < need:
                raise Violation("room left", f"{promise.job.id} is due, and {staying} still run")
        self._timeline.after(promise.victims_grace + SLACK, self._check_start, promise, due)

    def _check_start(self, promise, due):
        if promise.due == due and promise in self._open:
            raise Violation("holder starts", f"{promise.job.id} was due at {due:.2f} s, and waits")


def _tenants(scheduler):
    hosts = scheduler.state.members()
    return [(host, tenant.key) for host in hosts for tenant in scheduler.rooms.tenants(host.id)]


def _gpus(spec):
    return spec.gpus * (spec.nodes or 1)
