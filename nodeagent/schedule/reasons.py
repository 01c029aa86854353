"""Why a task waits, in a sentence."""

import functools
import math
from collections.abc import Collection, Iterator

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.task import BACKFILL_MISSED, PREEMPTED, Task
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.preemption import Preemption
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.failed_starts import hosts_fault
from nodeagent.state.feasibility import describe, enough, never_fits, tally, unhindered
from nodeagent.state.fit import Obstacle
from nodeagent.state.lifecycle import how_it_ended, succeeded
from nodeagent.values import format_duration
from nodeagent.wording import count, listed

NAMED_HOLDERS = 2
HINT_MARGIN = 60.0
"""For the usual grace, and for the time that it takes to submit again."""


class Explainer:
    """Explains many tasks at one moment, working through the hosts once for each line."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._scheduler, self._now = scheduler, now
        self._known: dict[tuple[Line, tuple[bool, ...]], Reason] = {}

    def waiting(self, job: Job, task: Task) -> Reason:
        if self._scheduler.state.holds(job):
            return self._scheduler.state.why_held()
        queue, rank = self._scheduler.queue, 0 if job.spec.gang else task.rank
        if preemption := self._scheduler.preemptions.pending.get(Ticket(job.order, rank, job.id)):
            return self._preempting(preemption)
        if queue.is_offered(job.id, rank):
            return Reason("being_placed", "offered to a host, which has yet to claim it")
        due = queue.due(job.id, rank)
        if due is not None and due > self._now:
            last = [each.attempts[-1] for each in (job.tasks if job.spec.gang else [task])]
            ends = [how_it_ended(attempt) for attempt in sorted(last, key=succeeded)]
            cause = next((end for end in ends if end.code != "gang_stopped"), ends[0])
            wait = math.ceil(due - self._now)
            return Reason("backing_off", f"starts again in {wait} s, after: {cause.message}")
        # A new leader reads the queue a piece at a time, and may not have come to this job.
        ticket = Ticket(job.order, rank, job.id)
        line = queue.line_of(job.id, rank) or Line.of(job, task)
        key = (line, self._scheduler.chooser.access(line, ticket))
        if key not in self._known:
            self._known[key] = self._blocked(line, ticket)
        reason = self._known[key]
        last = [
            each.attempts[-1] for each in (job.tasks if job.spec.gang else [task]) if each.attempts
        ]
        stops = (attempt.stop for attempt in last if attempt.stop)
        if stop := next((it for it in stops if it.code in (PREEMPTED, BACKFILL_MISSED)), None):
            return Reason(reason.code, f"{reason.message}. It is back in the queue: {stop.message}")
        if task.shunned and (fault := next(filter(None, map(hosts_fault, last)), None)):
            return Reason(reason.code, f"{reason.message}. {fault.message}")
        return reason

    def _preempting(self, preemption: Preemption) -> Reason:
        staying = list(self._scheduler.preemptions.staying(preemption)) or preemption.victims
        jobs, hosts = sorted({it.key.job for _, it in staying}), self._scheduler.state.hosts
        where = listed(sorted({hosts[node].name for node, _ in staying if node in hosts}), 3)
        whom = f"the preemptible {'jobs' if len(jobs) > 1 else 'job'} {listed(jobs, 3)}"
        return Reason("preempting", f"waits for {whom} to leave {where}")

    def _blocked(self, line: Line, ticket: Ticket) -> Reason:
        scheduler, need = self._scheduler, line.need
        if never := never_fits(need, scheduler.rooms):
            return never
        if scheduler.caps.is_over(line):
            return self._capped(line)
        rooms = (r for r in scheduler.rooms if not need.head or r.presence.head_epoch is not None)
        verdicts = [(room, scheduler.chooser.obstacle(line, ticket, room)) for room in rooms]
        if enough(need, unhindered(verdicts)):
            return Reason("queued", "waits for the scheduler to reach it")
        kept = {room.host.id for room, verdict in verdicts if verdict is Obstacle.RESERVED}
        reservations = [held for held in scheduler.reservations if not kept.isdisjoint(held.nodes)]
        reserved_for = listed([held.ticket.job for held in reservations], NAMED_HOLDERS)
        why = f"{describe(need)}: {tally(need, verdicts, reserved_for)}"
        if reservations and not line.preemptible:
            why += self._backfill_hint(line, max(it.hosts.backfill_until for it in reservations))
        if blockers := scheduler.blockers_of(line):
            why += f"; no room is kept for it where {listed(blockers, 3)} may run for long"
        is_resting = any(it in (Obstacle.RESTING, Obstacle.GPUS_RESTING) for _, it in verdicts)
        if need.kind and is_resting and (rest := scheduler.rests.why(need.kind)):
            return Reason("no_room", f"{why}. {rest.message}")
        taken = {room.host.name for room, verdict in verdicts if verdict is Obstacle.GPUS_TAKEN}
        return Reason("no_room", why + self._held(taken, self._controlled) if taken else why)

    def _backfill_hint(self, line: Line, until: float) -> str:
        """In round figures, so that it seldom changes."""
        left = until - self._scheduler.wall_clock() - HINT_MARGIN
        step = next((step for step in (3600.0, 600.0, 60.0) if left >= 2 * step), None)
        if step is None or line.longest_run <= left:
            return ""
        return f"; a job with `--timeout {format_duration(left // step * step)}` may use that room"

    @functools.cached_property
    def _controlled(self) -> list[Job]:
        """The services with GPUs that are part of something larger."""
        state = self._scheduler.state
        holders = (job for job in state.services.values() if job.spec.gpus or job.spec.all_gpus)
        return [job for job in holders if state.controller_of(job.id)]

    def _held(self, hosts: Collection[str] | None, services: list[Job]) -> str:
        """What they are part of, as far as they hold GPUs on those hosts. None stands for any."""
        state, wholes = self._scheduler.state, dict[tuple[str | None, str], list[str]]()
        for job in services:
            holding = (a.host for a in job.live_attempts() if a.report.gpus and a.stop is None)
            where = [host for host in holding if hosts is None or host in hosts]
            if where and (controller := state.controller_of(job.id)):
                key = controller.whole_of(job.id), controller.holding_of(job.id).rule
                wholes.setdefault(key, []).extend(where)
        told = [
            f"; {whole} holds GPUs on {listed(sorted(where), 3)}" + (f" ({rule})" if rule else "")
            for (whole, rule), where in sorted(wholes.items(), key=lambda item: -len(item[1]))
        ]
        return "".join(told[:NAMED_HOLDERS])

    def _capped(self, line: Line) -> Reason:
        owner, needs = line.owner, describe(line.need)
        cap = self._scheduler.state.gpu_cap(owner) or 0
        if line.need.total_gpus > cap:
            why = f"it can never run while {owner} may hold at most {count(cap, 'GPU')}"
            return Reason("larger_than_gpu_cap", f"{needs}: {why}")
        held = self._scheduler.rooms.gpus_held_by(owner)
        why = f"{owner} holds {count(held, 'GPU')} and may hold at most {cap}"
        first = self._scheduler.caps.kept_for(line)
        if first and held + line.need.total_gpus <= cap:
            ticket = self._scheduler.queue.first(first)
            why += f", of which {first.need.total_gpus} are kept for job {ticket and ticket.job}"
        own = [job for job in self._controlled if job.owner.name == owner]
        return Reason("gpu_cap", f"{needs}: {why}{self._held(None, own)}")


def stuck_reservations(scheduler: Scheduler) -> Iterator[tuple[Reason, float]]:
    """Those that keep GPUs idle with no end in sight, each with its time."""
    rooms = scheduler.rooms
    for held in (it for it in scheduler.reservations if it.is_stuck(scheduler.wall_clock())):
        nodes, need = [node for node in sorted(held.nodes) if node in rooms], held.line.need
        idle = sum(min(len(rooms.idle(node).gpus), need.gpus) for node in nodes)
        tenants = (it for node in nodes for it in rooms.timeline(node).in_the_way(need))
        endless = {f"{it.key.job} of {it.owner}" for it in tenants if it.ends_at == math.inf}
        if idle and endless:
            message = (
                f"Job {held.ticket.job} keeps {count(idle, 'GPU')} idle while it waits for "
                f"{listed(sorted(endless), 3)}, with no time limit. `--preemptible` jobs can use "
                "them, and `nodeagentctl hold` frees them."
            )
            yield Reason("reservation_stuck", message), held.since
