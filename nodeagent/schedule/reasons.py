"""Why a task waits, in a sentence."""

import math
from collections import defaultdict
from collections.abc import Iterable

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job, Task
from nodeagent.schedule import placement
from nodeagent.schedule.queue import Line, Ticket
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Need, Obstacle, Room, lasting_obstacle
from nodeagent.state.lifecycle import how_it_ended, succeeded
from nodeagent.wording import count, listed

NAMED_HOSTS = 2
NAMED_ENTRIES = 4
_IRRELEVANT = (Obstacle.OTHER_NODE, Obstacle.UNLISTED, Obstacle.NOT_HEAD, Obstacle.NEVER_HEAD)

Verdicts = list[tuple[Room, Obstacle | None]]


def _size(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{round(size / unit, 2):g} {name}"


def _wants(need: Need) -> list[str]:
    wants = []
    if need.all_gpus:
        wants.append(f"all {need.gpus} GPUs" if need.gpus > 1 else "every GPU")
    elif need.gpus:
        gpus = count(need.gpus, f"{need.gpu_model} GPU" if need.gpu_model else "GPU")
        wants.append(f"{gpus} of {_size(need.gpu_memory)}" if need.gpu_memory else gpus)
    if need.cpus:
        wants.append(count(need.cpus, "CPU"))
    if need.memory:
        wants.append(f"{_size(need.memory)} of memory")
    if ports := sorted({port for port, _ in need.ports}):
        wants.append(f"port {ports[0]}" if len(ports) == 1 else count(len(ports), "port"))
    return wants


def _entries(need: Need) -> str:
    few = len(need.hosts) <= NAMED_ENTRIES
    return listed(sorted(need.hosts)) if few else f"the {len(need.hosts)} listed"


def describe(need: Need) -> str:
    where = "the head" if need.head else need.node or "one host"
    if need.nodes > 1:
        where = f"each of {need.nodes} hosts"
    if need.hosts and not (need.head or need.node):
        where += f" out of {_entries(need)}"
    having = [f"{key}={value}" for key, value in need.labels]
    having += [f"the same {need.same}"] if need.same else []
    where += f" with {listed(having)}" if having else ""
    return f"needs {listed(_wants(need)) or ('Docker' if need.container else 'room')} on {where}"


def _tally(need: Need, verdicts: Verdicts, reserved_for: str | None = None) -> str:
    names: defaultdict[Obstacle | None, list[str]] = defaultdict(list)
    for room, verdict in verdicts:
        if verdict not in _IRRELEVANT:
            names[verdict].append(room.host.name)
    parts: list[str] = []
    # Once a part has said "hosts", a bare number will do in the next.
    counted = bool(names.pop(None, None))
    if counted:
        most = max(map(len, placement.by_label(need, _clear(verdicts))))
        shared = f" with the same {need.same}" if need.same and most > 1 else ""
        parts.append(f"only {count(most, 'host')}{shared} would do")
    for verdict, hosts in sorted(names.items(), key=lambda item: (-len(item[1]), min(item[1]))):
        assert verdict is not None
        if len(hosts) <= NAMED_HOSTS - counted:
            who = listed(sorted(hosts))
        else:
            who, counted = str(len(hosts)) if counted else count(len(hosts), "host"), True
        part = f"{who} {verdict.value[len(hosts) > 1]}"
        if verdict is Obstacle.GPUS_TAKEN and len(_wants(need)) > 1:
            part += " GPUs"
        parts.append(f"{part} for job {reserved_for}" if verdict is Obstacle.RESERVED else part)
    return ", ".join(parts) or _no_candidate(need, verdicts)


def _no_candidate(need: Need, verdicts: Verdicts) -> str:
    unlisted = [room for room, verdict in verdicts if verdict is Obstacle.UNLISTED]
    if need.node and unlisted:
        return f"{need.node} is not among its hosts ({_entries(need)})"
    for room in unlisted:
        if need.head and room.presence.head_epoch is not None:
            return f"the head, {room.host.name}, is not among its hosts ({_entries(need)})"
    if unlisted and len(unlisted) == len(verdicts):
        which = f" ({_entries(need)})" if need.head else ""
        return f"none of its hosts{which} is in the cluster"
    if need.head and need.hosts and verdicts:
        return f"none of its hosts ({_entries(need)}) can be head"
    if need.head:
        return f"{need.node} is not the head" if need.node else "there is no head"
    return f"there is no host named {need.node}" if need.node else "the cluster has no hosts"


def _clear(verdicts: Verdicts) -> list[Room]:
    return [room for room, verdict in verdicts if verdict is None]


def never_fits(need: Need, rooms: Iterable[Room]) -> Reason | None:
    verdicts = [(room, lasting_obstacle(need, room.host)) for room in rooms]
    if placement.enough(need, _clear(verdicts)):
        return None
    return Reason("no_host_can_run", f"{describe(need)}: {_tally(need, verdicts)}")


class Explainer:
    """Explains many tasks at one moment, working through the hosts once for each line."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._scheduler, self._now = scheduler, now
        self._known: dict[tuple[Line, bool], Reason] = {}

    def waiting(self, job: Job, task: Task) -> Reason:
        if self._scheduler.state.holds(job):
            return self._scheduler.state.why_held()
        queue, rank = self._scheduler.queue, 0 if job.spec.gang else task.rank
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
        spec, ticket = job.spec_of(task.version), Ticket(job.order, rank, job.id)
        line = queue.line_of(job.id, rank)
        line = line or Line(spec.priority, job.owner.name, Need.of(spec, task))
        key = (line, self._scheduler.may_use_reserved(line, ticket))
        if key not in self._known:
            self._known[key] = self._blocked(line, ticket)
        return self._known[key]

    def _blocked(self, line: Line, ticket: Ticket) -> Reason:
        scheduler, need = self._scheduler, line.need
        if never := never_fits(need, scheduler.rooms):
            return never
        if scheduler.over_cap(line):
            return self._capped(line)
        rooms = (r for r in scheduler.rooms if not need.head or r.presence.head_epoch is not None)
        verdicts = [(room, scheduler.obstacle(line, ticket, room)) for room in rooms]
        if placement.enough(need, _clear(verdicts)):
            return Reason("queued", "waits for the scheduler to reach it")
        reserved_for = scheduler.reservation.ticket.job if scheduler.reservation else None
        return Reason("no_room", f"{describe(need)}: {_tally(need, verdicts, reserved_for)}")

    def _capped(self, line: Line) -> Reason:
        owner, command = line.owner, describe(line.need)
        cap = self._scheduler.state.gpu_cap(owner) or 0
        if line.need.total_gpus > cap:
            why = f"it can never run while {owner} may hold at most {count(cap, 'GPU')}"
            return Reason("larger_than_gpu_cap", f"{command}: {why}")
        held = self._scheduler.rooms.gpus_held_by(owner)
        why = f"{owner} holds {count(held, 'GPU')} and may hold at most {cap}"
        first = self._scheduler.cap_kept_for(line)
        if first and held + line.need.total_gpus <= cap:
            ticket = self._scheduler.queue.first(first)
            why += f", of which {first.need.total_gpus} are kept for job {ticket and ticket.job}"
        return Reason("gpu_cap", f"{command}: {why}")
