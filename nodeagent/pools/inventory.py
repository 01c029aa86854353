"""The leader's picture of hosts and waiting work, from which the pools are planned.

Its clocks start afresh with each leader, so a change of leader can only lengthen a wait.
"""

import heapq
from collections.abc import Hashable
from dataclasses import replace

from nodeagent.cluster.term import Term
from nodeagent.model.hosts import Host
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import (
    awaited_folders,
    every_node_services,
    expected_hosts,
    first_room,
    runs_everywhere,
    within_reach,
    work_on,
)
from nodeagent.pools.plan_input import HostPhase, JobWant, PlanHost, PlanInput, phase_of
from nodeagent.schedule.lines import Line
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Room
from nodeagent.state.job_commands import Place
from nodeagent.wording import count

MAX_WANTS = 1000
"""Kinds of waiting task. Those further back in the queue are planned for when their turn comes."""
_ON = (HostPhase.READY, HostPhase.FAULTY, HostPhase.HELD)


class Inventory:
    def __init__(self, term: Term, scheduler: Scheduler) -> None:
        self._term, self._state, self._scheduler = term, term.state, scheduler
        self._clocks: dict[tuple[str, str], tuple[Hashable, float]] = {}
        self._placed: set[str] = set()

    def placed(self, place: Place) -> None:
        """A short task may come and go between two looks."""
        job = self._state.jobs.get(place.allocations[0].key.job)
        if job is not None and FLEET.of(self._state).pools and not runs_everywhere(job.spec):
            self._placed.update(allocation.node for allocation in place.allocations)

    def inputs(self, now: float) -> PlanInput:
        state, rooms = self._state, self._scheduler.rooms
        fleet = within_reach(FLEET.of(state), state)
        hosts = {host.name: host for host in state.hosts.values()}
        expected = {host.name: host for host in expected_hosts(fleet, state)}
        self._clocks = {key: each for key, each in self._clocks.items() if key[0] in expected}
        nodes, folders, services = [], awaited_folders(state), every_node_services(state)
        for pool, machine in fleet.machines():
            name, host = machine.name, hosts.pop(machine.name, None)
            if host is not None and not host.left and phase_of(machine, host) in _ON:
                room = self._room(host)
            else:
                room = first_room(expected[name], services)
            node = self._node(name, host, room)
            busy = now if node.work or (host and host.id in self._placed) else None
            nodes.append(
                replace(
                    node,
                    pool=pool.spec,
                    machine=machine,
                    age=self._lasted(name, "turn", machine.turn, now),
                    steady_for=self._lasted(name, "up", node.up, now),
                    idle_for=self._lasted(name, "idle", (busy, node.up), now),
                    idle_timeout=pool.spec.idle_timeout,
                    setback=pool.setback,
                    setback_age=self._lasted(name, "setback", pool.setback, now),
                    has_folder_of=None if fleet.gives_up_results(name) else folders.get(name),
                    has_results=host is not None and state.awaits_move(host),
                )
            )
        nodes += [self._node(n, h, self._room(h)) for n, h in hosts.items() if not h.left]
        self._placed.clear()
        wants = self._wants()
        owners = {want.owner for want in wants} | {s.owner.name for s in state.services.values()}
        caps = {owner: state.gpu_cap(owner) for owner in owners}
        left = {o: cap - rooms.gpus_held_by(o) for o, cap in caps.items() if cap is not None}
        return PlanInput(
            tuple(nodes),
            wants,
            gpu_allowance=left,
            max_workers=fleet.cloud.max_workers if fleet.cloud else 0,
            launching=fleet.launching,
            most_voters=state.most_voters(),
        )

    def _lasted(self, name: str, clock: str, value: Hashable, now: float) -> float:
        """For how long this clock has been given this value."""
        before, since = self._clocks.get((name, clock), (value, now))
        if before != value:
            since = now
        self._clocks[name, clock] = (value, since)
        return now - since

    def _room(self, host: Host) -> Room:
        """A host that misses a beat or turns down an offer must not cause a launch."""
        room = self._scheduler.rooms.of(host.id)
        return replace(room, presence=replace(room.presence, answers=not host.silent))

    def _node(self, name: str, host: Host | None, room: Room) -> PlanHost:
        if host is None:
            return PlanHost(name, None, room)
        term, tasks, keep_reason = self._term, work_on(self._state, host), None
        if host.id == term.state.lease.node:
            keep_reason = "is the head"
        elif self._state.recovery is not None:
            keep_reason = "may have work that the recovery has yet to find"
        elif not (host.silent or host.draining or tasks) and self._is_stopping_a_service(host):
            # A drain would make it wait to hand over its work, perhaps to a head that is gone.
            keep_reason = "is stopping a service"
        verb = "may still run" if host.silent else "runs"
        work = f"{verb} {count(tasks, 'task')}" if tasks else None
        live, voter = len(self._state.live_on(host.id)), host.id in term.raft.log.roster.voters
        return PlanHost(
            name, host, room, tasks=live, work=work, keep_reason=keep_reason, voter=voter
        )

    def _is_stopping_a_service(self, host: Host) -> bool:
        return any(attempt.stop for attempt in self._state.live_on(host.id).values())

    def _wants(self) -> tuple[JobWant, ...]:
        queue, held = self._scheduler.queue, {it.line: it for it in self._scheduler.reservations}
        hosts = self._state.hosts

        def is_demand(line: Line) -> bool:
            ticket = queue.first(line)
            job = self._state.jobs.get(ticket.job) if ticket else None
            if job is None or line.preemptible:
                return False  # Preemptible work takes what is idle, and has no host switched on.
            return not (line.need.head or line.is_successor or runs_everywhere(job.spec))

        def want(line: Line) -> JobWant:
            kept = held[line].nodes if line in held else frozenset[str]()
            reserved = frozenset(hosts[host_id].name for host_id in kept if host_id in hosts)
            return JobWant(line.need, queue.length(line), line.owner, line.priority, reserved)

        lines = filter(is_demand, queue.lines())
        first = heapq.nsmallest(MAX_WANTS, lines, key=lambda it: (-it.priority, queue.first(it)))
        return tuple(map(want, first))
