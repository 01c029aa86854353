"""What the pools mean for a task that waits."""

from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.pools.hosts import (
    BEYOND_REACH,
    every_node_services,
    expected_hosts,
    first_room,
    within_reach,
)
from nodeagent.pools.plan import ScalePlan
from nodeagent.pools.plan_input import HostPhase
from nodeagent.pools.records import Fleet
from nodeagent.pools.views import MachineView, account_for, pool_views
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import describe, never_fits
from nodeagent.state.fit import Need, Obstacle, Presence, Room, could_ever_run, obstacle
from nodeagent.wording import listed

AMENDED = ("no_host_can_run", "no_room")
_TAKEN = (Obstacle.GPUS_TAKEN, Obstacle.CPUS_TAKEN, Obstacle.MEMORY_TAKEN, Obstacle.PORT_TAKEN)
_MAX_REMEMBERED = 4096


class Forecast:
    def __init__(self, fleet: Fleet, state: ClusterState, plan: ScalePlan | Reason) -> None:
        self._fleet, self._state, self._plan = fleet, state, plan
        self._hosts_version = state.hosts_version
        self.views = pool_views(fleet, state, plan)
        self._machines = {each.name: each for view in self.views for each in view.machines}
        services, known = every_node_services(state), {host.name for host in state.members()}
        self._reach = within_reach(fleet, state)
        expected = expected_hosts(self._reach, state)
        self._off = [first_room(host, services) for host in expected if host.name not in known]
        self._all = [*(Room.of(host, Presence(), ()) for host in state.members()), *self._off]
        self._fits = {w.need: fit for w, fit in plan.jobs} if isinstance(plan, ScalePlan) else {}
        self._known: dict[tuple[Need, Reason], Reason] = {}

    def rests_on(self, fleet: Fleet, plan: ScalePlan | Reason) -> bool:
        same_hosts = self._hosts_version == self._state.hosts_version
        return same_hosts and fleet is self._fleet and plan is self._plan

    def amend(self, need: Need, reason: Reason) -> Reason:
        """`reason` is the scheduler's, which knows only the hosts that are in the cluster now."""
        if reason.code not in AMENDED or need.head or not self.views:
            return reason
        if (need, reason) not in self._known:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[need, reason] = self._amended(need, reason)
        return self._known[need, reason]

    def _amended(self, need: Need, reason: Reason) -> Reason:
        if never := never_fits(need, self._all):
            if (more := self._beyond_reach(need)) and not never_fits(need, [*self._all, *more]):
                return Reason("pool_at_max", f"{describe(need)}: {BEYOND_REACH}")
            return never
        fit = self._fits.get(need)
        names = dict.fromkeys(name for hosts in fit.placed for name in hosts) if fit else {}
        awaited = [m for name in names if (m := self._machines.get(name)) and _is_awaited(m)]
        full = ""
        if fit and fit.capped and self._fleet.cloud:
            full = f"more hosts would exceed max_workers ({self._fleet.cloud.max_workers})"
        elif fit and fit.full:
            pools = (self._fleet.pools.get(name) for name in fit.full)
            limits = (f"{pool.spec.name} ({pool.spec.most})" for pool in pools if pool)
            full = f"more hosts would exceed max in the pool {listed(limits)}"
        if awaited:
            failed = [m for m in self._machines.values() if self._could_have(need, m)]
            told = account_for({m.name: m for m in (*failed, *awaited)}.values(), full)
            return Reason("awaiting_hosts", f"{describe(need)}: {told}")
        if full:
            return Reason("pool_at_max", f"{_busy(need, reason)}; {full}")
        if fit is None and any(obstacle(need, room) is None for room in self._off):
            why = self._plan.message if isinstance(self._plan, Reason) else "a pool may start one"
            return Reason("awaiting_hosts", f"{_busy(need, reason)}; {why}")
        able = [room for room in self._off if could_ever_run(need, room.host)]
        if able and all(obstacle(need, room) in _TAKEN for room in able):
            why = "every-node services would leave too little of the hosts that are off"
            return Reason("no_room", f"{_busy(need, reason)}; {why}")
        if need.nodes > 1 and self._beyond_reach(need):
            return Reason("no_room", f"{_busy(need, reason)}; {BEYOND_REACH}")
        return Reason("no_room", _busy(need, reason))

    def _beyond_reach(self, need: Need) -> list[Room]:
        """As many as it could use of the names that the plan leaves out."""
        rooms: list[Room] = []
        for key, pool in self._fleet.pools.items():
            planned = self._reach.pools[key].machines
            names = [n for n in pool.machines if n not in planned and need.node in (None, n)]
            alike = (room for room in self._off if room.host.name in planned)
            if names and (like := next(alike, None)):
                for name in names[: need.nodes]:
                    host = replace(like.host, facts=replace(like.host.facts, name=name))
                    rooms += [replace(like, host=host)] if could_ever_run(need, host) else []
        return rooms

    def _could_have(self, need: Need, machine: MachineView) -> bool:
        rooms = (room for room in self._off if room.host.name == machine.name)
        return machine.fault is not None and any(obstacle(need, room) is None for room in rooms)


def _is_awaited(machine: MachineView) -> bool:
    return machine.phase not in (HostPhase.READY, HostPhase.FAULTY)


def _busy(need: Need, reason: Reason) -> str:
    if reason.code == "no_room":
        return reason.message
    return f"{describe(need)}: the hosts that are on cannot run it"
