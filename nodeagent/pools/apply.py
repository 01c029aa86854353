"""Applying a committed change to the pools. Every replica runs this.

- A switch counts only for the turn that it was decided in, so two leaders cannot both launch.
- What makes a stop safe is checked again here, and from then on the host is draining, so that no
  work can land on it.
- A host that is off is forgotten. It is then no silent host, and joins again like any other.
"""

from collections.abc import Callable
from dataclasses import replace

from nodeagent.errors import Reason, Refusal
from nodeagent.model.hosts import Host
from nodeagent.pools.commands import DropPool, PoolCommand, Ran, SetPool, SetRayTerms, Switch
from nodeagent.pools.hosts import fault_of, work_on
from nodeagent.pools.records import Fleet, Machine, Pool, PoolSpec, Power
from nodeagent.state.apply import apply
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.commands import Drain, Forget, Outcome, Resume

MAX_POOLS = 32
MAX_HOSTS = 1000
_OUTDATED = Outcome(refusal=Reason("outdated", "The host has changed since that was decided."))
_RETIRING = (Power.DRAINING, Power.STOPPING)
_VERBS = {
    Power.STARTING: "starts",
    Power.ON: "takes on",
    Power.DRAINING: "drains",
    Power.STOPPING: "stops",
    Power.OFF: "has stopped",
}


class PoolState:
    def __init__(
        self, fleet: Fleet, state: ClusterState, note: Callable[[str, str, str | None], None]
    ) -> None:
        """`note` takes an event's code, text and host."""
        self.fleet, self._state, self._note = fleet, state, note

    def apply(self, command: PoolCommand, head: str | None, at: float) -> Outcome:
        try:
            match command:
                case SetPool():
                    return self._set(command.spec, at)
                case DropPool():
                    return self._drop(command.name, at)
                case SetRayTerms():
                    return self._set_ray(command)
                case Switch() | Ran():
                    return self._take_turn(command, head, at)
        except Refusal as refusal:
            return Outcome(refusal=refusal.reason)

    def registered(self, host: Host, at: float) -> None:
        """One that turns up while its stop command runs must get no work."""
        if self.fleet.is_retiring(host.name) and not host.draining:
            apply(self._state, Drain(host.id), at)

    def _set(self, spec: PoolSpec, at: float) -> Outcome:
        others = [pool for pool in self.fleet.pools.values() if pool.spec.name != spec.name]
        for other in others:
            for name in sorted(other.machines.keys() & spec.hosts):
                message = f"{name} is in the pool {other.spec.name}, and can be in only one."
                raise Refusal("host_in_pool", message)
        hosts = len(spec.hosts) + sum(len(other.machines) for other in others)
        if len(others) >= MAX_POOLS or hosts > MAX_HOSTS:
            limits = f"{MAX_POOLS} pools, with {MAX_HOSTS} hosts in all"
            raise Refusal("too_large", f"A cluster may have at most {limits}.")
        old = self.fleet.pools.get(spec.name)
        known = dict(old.machines) if old else {}
        machines = {}
        for name in spec.hosts:
            power = Power.ON if self._state.host_named(name) else Power.OFF
            # The clock keeps turns apart from those of an earlier pool with this host.
            machine = known.pop(name, None) or Machine(name, power, at, int(at * 1000))
            if old and old.spec.shape != spec.shape:
                machine = replace(machine, facts=None, ray=None)
            run = None if machine.power is Power.OFF else machine.run
            machines[name] = replace(machine, run=run, fault=None, failures=0)
        for machine in known.values():
            self._let_go(machine, at)
        self._put(Pool(spec, machines))
        action = "created" if old is None else "unchanged" if old.spec == spec else "updated"
        if action != "unchanged":
            self._note("pool_applied", f"The pool {spec.name} was {action}", None)
        return Outcome(action)

    def _drop(self, name: str, at: float) -> Outcome:
        pools = dict(self.fleet.pools)
        if name not in pools:
            message = f"There is no pool named {name!r}; `nodeagentctl status` lists them."
            raise Refusal("no_such_pool", message)
        for machine in pools.pop(name).machines.values():
            self._let_go(machine, at)
        self.fleet = replace(self.fleet, pools=pools)
        self._note("pool_removed", f"The pool {name} was removed", None)
        return Outcome()

    def _let_go(self, machine: Machine, at: float) -> None:
        """One whose stop command has begun stays drained, since it may go at any moment."""
        if machine.power is Power.DRAINING and (host := self._state.host_named(machine.name)):
            apply(self._state, Resume(host.id), at)

    def _set_ray(self, command: SetRayTerms) -> Outcome:
        # The file may now give its workers other resources.
        for pool, machine in list(self.fleet.machines()):
            if machine.ray is not None:
                self._put_machine(self.fleet.pools[pool.spec.name], replace(machine, ray=None))
        self.fleet = replace(self.fleet, ray=command.terms)
        return Outcome()

    def _take_turn(self, command: Switch | Ran, head: str | None, at: float) -> Outcome:
        pool = self.fleet.pool_of(command.host)
        if pool is None or (machine := pool.machines[command.host]).turn != command.turn:
            return _OUTDATED
        if isinstance(command, Ran):
            self._put_machine(pool, replace(machine, run=command.run))
            return Outcome()
        host = self._state.host_named(machine.name)
        if host is not None:
            if not self._may(command.to, machine, host, head):
                return _OUTDATED
            self._follow(command.to, machine, host, at)
        self._put_machine(pool, _switched(machine, command, host, at))
        text = f"The pool {pool.spec.name} {_VERBS[command.to]} {machine.name}"
        why = f": {command.why}" if command.why else ""
        self._note(f"pool_{command.to}", text + why, machine.name)
        return Outcome()

    def _may(self, to: Power, machine: Machine, host: Host, head: str | None) -> bool:
        if to is Power.ON:
            return True
        if host.draining and not self.fleet.is_retiring(host.name):
            return False
        if to is Power.STARTING or (to is Power.OFF and not host.silent):
            return host.silent
        if to is Power.STOPPING and machine.power is Power.ON and not host.silent:
            return False
        in_doubt = self._state.recovery is not None
        return not (in_doubt or host.id == head or work_on(self._state, host))

    def _follow(self, to: Power, machine: Machine, host: Host, at: float) -> None:
        if to is Power.OFF:
            apply(self._state, Forget(host.id), at)
        elif to in _RETIRING:
            apply(self._state, Drain(host.id), at)
        elif self.fleet.is_retiring(machine.name):
            apply(self._state, Resume(host.id), at)

    def _put_machine(self, pool: Pool, machine: Machine) -> None:
        self._put(replace(pool, machines=pool.machines | {machine.name: machine}))

    def _put(self, pool: Pool) -> None:
        self.fleet = replace(self.fleet, pools=self.fleet.pools | {pool.spec.name: pool})


def _switched(machine: Machine, switch: Switch, host: Host | None, at: float) -> Machine:
    well = host is not None and not host.silent and fault_of(host) is None
    came_up = switch.to is Power.ON and machine.power not in _RETIRING and well
    stop_failed = machine.fault is not None and machine.fault.reason.code == "stop_failed"
    if switch.fault is not None:
        machine = replace(machine, fault=switch.fault, failures=machine.failures + 1)
    elif came_up or (switch.to is Power.OFF and stop_failed):
        machine = replace(machine, fault=None, failures=0)
    if host is not None:
        machine = replace(machine, ip=host.facts.ip, facts=host.facts if well else machine.facts)
    ray = switch.ray or machine.ray
    run = machine.run if switch.to is Power.OFF and machine.run and machine.run.failure else None
    return replace(machine, power=switch.to, since=at, turn=machine.turn + 1, run=run, ray=ray)
