"""Which of a cluster's workers give their GPUs back, and which return.

- Needed are the worker on `head_ip`, those with work or a driver, and those that Ray's waiting work
  fits on. That is tried on the workers in the order of `Readiness`, and so is `min_workers` filled.
- While some of that work fits on none, workers whose resources are only a guess are needed too.
- A worker that is not needed is released after the idle time, and one that waits is withdrawn.
- Where `up` has launched the hosts, each node type has its own `min_workers` and idle time.
- Both clocks start afresh with each leader, and whenever Ray's load is unknown.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.task import Task
from nodeagent.pools.packing import Packing
from nodeagent.pools.plan_input import PlanHost, PlanInput, PlanWorker
from nodeagent.pools.records import RayOffer
from nodeagent.ray.config import WAITING_FOR_HEAD, Part, RayCluster, config_of
from nodeagent.ray.demand import RayDemand, with_address
from nodeagent.ray.holding import IDLE, idle_timeout
from nodeagent.ray.load import Raylet
from nodeagent.ray.plan import TypeTerms
from nodeagent.ray.record import PartService
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Need, Room, could_ever_run, obstacle
from nodeagent.state.suspension import Suspend, Wake

WITHDRAW_AFTER = 5.0
"""Ray's demand has short gaps, in which a worker must not lose its place in the queue."""
ASK_AGAIN_AFTER = 10.0
"""Beside the idle time, which may be none."""


class Readiness(enum.IntEnum):
    RUNNING = enum.auto()
    COMING = enum.auto()
    FREE = enum.auto()
    """It is suspended, and would be placed at once."""
    QUEUED = enum.auto()
    WOULD_QUEUE = enum.auto()
    """These two are behind jobs, which end, or behind their owner's cap."""
    STUCK = enum.auto()
    WOULD_STICK = enum.auto()
    """These two are behind a service, or a fault of their host."""
    FAILING = enum.auto()
    AWAY = enum.auto()


@dataclass(frozen=True, slots=True)
class IdleCandidate:
    """A worker's task, whether it runs or not."""

    service: PartService
    task: Task
    room: Room
    readiness: Readiness
    raylet: Raylet | None
    has_driver: bool
    awaits_driver: bool

    @property
    def host(self) -> Host:
        return self.room.host

    def suspension(self) -> Suspend:
        return Suspend(self.service.job.id, self.task.rank, self.task.next_number, IDLE)


@dataclass(frozen=True, slots=True)
class IdlePlan:
    commands: list[Wake | Suspend] = field(default_factory=list)
    releases: list[IdleCandidate] = field(default_factory=list)
    """To be suspended if their hosts find them idle, and have stopped them."""


def survey(scheduler: Scheduler, demand: RayDemand) -> list[IdleCandidate]:
    state, found = scheduler.state, []
    hosts = {host.name: host for host in state.members()}
    failing = {
        status.host
        for status in demand.report.of(Part.WORKER)
        if status.failed and not status.ready and status.reason.code != WAITING_FOR_HEAD
    }
    awaited = list(_waiting_drivers(scheduler, demand.cluster))
    for service, task in demand.worker_tasks():
        if (host := hosts.get(task.pinned or "")) is None:
            continue
        running = task.current is not None and task.current.stop is None
        raylet = demand.raylet_on(host) if running else None
        if raylet:
            readiness = Readiness.RUNNING
        elif not host.in_service:
            readiness = Readiness.AWAY
        else:
            readiness = _readiness(scheduler, service.job, task, host)
        if readiness is Readiness.COMING and host.name in failing:
            readiness = Readiness.FAILING
        tenants = (state.jobs[key.job] for key in state.live_on(host.id))
        has_driver = any(_drives(job, demand.cluster) for job in tenants)
        awaits = any(could_ever_run(need, host) for need in awaited)
        room = scheduler.rooms.of(host.id)
        found.append(IdleCandidate(service, task, room, readiness, raylet, has_driver, awaits))
    return found


def _readiness(scheduler: Scheduler, job: Job, task: Task, host: Host) -> Readiness:
    line = scheduler.queue.line_of(job.id, task.rank) or Line.of(job, task)
    ticket, room = Ticket(job.order, task.rank, job.id), scheduler.rooms.of(host.id)
    has_room = task.current is not None or scheduler.queue.is_offered(job.id, task.rank)
    if has_room or not (
        scheduler.caps.is_over(line) or scheduler.chooser.obstacle(line, ticket, room)
    ):
        return Readiness.FREE if task.suspended else Readiness.COMING
    if obstacle(line.need, scheduler.rooms.eventual(host.id)):
        return Readiness.WOULD_STICK if task.suspended else Readiness.STUCK
    return Readiness.WOULD_QUEUE if task.suspended else Readiness.QUEUED


def _drives(job: Job, cluster: RayCluster) -> bool:
    """Anyone can write a job that looks like a driver, but not with the token."""
    config = config_of(job.spec.launch)
    return bool(config and config.part is Part.DRIVER and config.cluster.token == cluster.token)


def _waiting_drivers(scheduler: Scheduler, cluster: RayCluster) -> Iterator[Need]:
    for line in scheduler.queue.lines():
        ticket = scheduler.queue.first(line) if line.need.hosts or line.need.node else None
        if ticket and (job := scheduler.state.jobs.get(ticket.job)) and _drives(job, cluster):
            yield line.need


def needed_for_demand(demand: RayDemand, workers: Sequence[IdleCandidate]) -> set[str]:
    """The hosts' names. It can take a while, and reads nothing that changes."""

    def planned(worker: IdleCandidate) -> PlanHost:
        host, raylet = worker.host, worker.raylet
        if raylet:
            free, total = (RayOffer(each, raylet.labels) for each in (raylet.free, raylet.total))
        else:
            seen = demand.seen.get(host.name)
            offer = seen.offer if seen else demand.guess(host, worker.service)
            free = total = with_address(offer, host)
        # Its agent's silence takes nothing from a worker that Ray hears.
        up, offers = Host(host.facts, 0.0), {"": PlanWorker(free, total, worker.readiness)}
        idle_for = (raylet and raylet.idle_for) or 0.0
        return PlanHost(host.name, up, worker.room, idle_for=idle_for, workers=offers)

    able = [worker for worker in workers if worker.readiness < Readiness.FAILING]
    packing = Packing(PlanInput(tuple(map(planned, able)), ray=tuple(demand.wants(""))))
    unseen = {worker.host.name for worker in able} - demand.seen.keys()
    return set(packing.used) | (unseen if packing.shortfall else set())


class IdlePlanner:
    """One cluster's, for one leader's term."""

    def __init__(self) -> None:
        self._clocks: dict[str, tuple[Readiness, float]] = {}
        """For each host, its readiness and since when nothing has needed it."""

    def refused(self, worker: IdleCandidate, now: float) -> None:
        """It has what the load does not show, such as a driver that was started by hand."""
        self._clocks[worker.host.name] = (worker.readiness, now + ASK_AGAIN_AFTER)

    def plan(
        self, demand: RayDemand, workers: Sequence[IdleCandidate], needed: set[str], now: float
    ) -> IdlePlan:
        by_type: dict[TypeTerms | None, list[IdleCandidate]] = {}
        for worker in workers:
            by_type.setdefault(worker.service.node_type, []).append(worker)
        plans = [self._plan_type(demand, some, needed, now) for some in by_type.values()]
        return IdlePlan(
            [command for each in plans for command in each.commands],
            [worker for each in plans for worker in each.releases],
        )

    def _plan_type(
        self, demand: RayDemand, workers: Sequence[IdleCandidate], needed: set[str], now: float
    ) -> IdlePlan:
        terms, plan = demand.terms_of(workers[0].service), IdlePlan()
        spare = [it for it in workers if terms.is_elastic and it.host.allowed_by(terms.workers)]
        unneeded_for = {it.host.name: self._unneeded_for(it, demand, needed, now) for it in spare}
        wanted = needed | {it.host.name for it in workers if it.has_driver}
        wanted |= {it.host.name for it in workers} - unneeded_for.keys()
        # Where no worker runs, what fails on one host would fail on each that took its place.
        sound = any(it.readiness is Readiness.RUNNING for it in workers)
        counted = [it for it in spare if it.readiness is not Readiness.AWAY]

        def merit(worker: IdleCandidate) -> tuple[object, ...]:
            readiness, name = worker.readiness, worker.host.name
            if readiness is Readiness.FAILING and not sound:
                readiness = Readiness.COMING
            return (readiness, name not in wanted, unneeded_for[name])

        wanted |= {it.host.name for it in sorted(counted, key=merit)[: terms.least]}
        for worker in workers:
            name, task = worker.host.name, worker.task
            if name in wanted and task.suspended:
                plan.commands.append(Wake(worker.service.job.id, task.rank))
            elif name in wanted or task.suspended or unneeded_for[name] <= 0:
                continue
            elif worker.readiness is Readiness.RUNNING:
                if unneeded_for[name] >= idle_timeout(terms) and not worker.host.silent:
                    plan.releases.append(worker)
            elif _is_held_up(worker) and unneeded_for[name] >= WITHDRAW_AFTER:
                plan.commands.append(worker.suspension())
        return plan

    def _unneeded_for(
        self, worker: IdleCandidate, demand: RayDemand, needed: set[str], now: float
    ) -> float:
        name, raylet = worker.host.name, worker.raylet
        before, since = self._clocks.get(name, (None, now))
        in_use = name in needed or worker.has_driver or worker.awaits_driver
        if in_use or demand.load.unknown or before is not worker.readiness:
            since = max(since, now)
        self._clocks[name] = (worker.readiness, since)
        return min(now - since, raylet.idle_for or 0.0) if raylet else now - since


def _is_held_up(worker: IdleCandidate) -> bool:
    held_up = (Readiness.QUEUED, Readiness.STUCK, Readiness.AWAY)
    return worker.readiness in held_up and worker.task.current is None
