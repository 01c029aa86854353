"""The pools' record in the ledger, and the commands that change it.

- A switch counts only for the turn that it was decided in, so two leaders cannot both launch.
- What makes a stop safe is checked again here, and from then on the host is draining, so that no
  work can land on it.
- A host that is off is forgotten. It is then no silent host, and joins again like any other.
"""

import itertools
from dataclasses import dataclass, replace

from nodeagent.codec import Extension
from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.permissions import admins
from nodeagent.pools.hosts import fault_of, host_fault, work_on
from nodeagent.pools.records import (
    MAX_HOSTS,
    MAX_POOLS,
    NOTHING_LAUNCHED,
    PLAIN_REFUSALS,
    RETIRING,
    Fault,
    Fleet,
    LaunchSetback,
    Machine,
    Pool,
    PoolSpec,
    Power,
    RayOffer,
    RayTerms,
    Run,
)
from nodeagent.state import moves
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.host_commands import Drain, Forget, Resume
from nodeagent.state.replica import SnapshotState

FLEET = Extension(SnapshotState, "fleet", Fleet, Fleet())
OUTDATED = "The host has changed since that was decided."
_VERBS = {
    Power.STARTING: "starts",
    Power.ON: "takes on",
    Power.DRAINING: "drains",
    Power.STOPPING: "stops",
    Power.OFF: "has stopped",
}


@dataclass(frozen=True, slots=True)
class SetPool(Command):
    PERMISSION = admins("apply a pool")
    spec: PoolSpec

    def apply(self, state: ClusterState, at: float) -> Outcome:
        spec, pools = self.spec, FLEET.of(state).pools
        old = pools.get(spec.name)
        _refuse_cloud(old, "change its cluster.yaml, and run `nodeagentctl up` again")
        known = dict(old.machines) if old else {}
        machines = {}
        for name in spec.hosts:
            machine = known.pop(name, None) or new_machine(state, name, at)
            if old and old.spec.shape != spec.shape:
                machine = replace(machine, facts=None, ray=None)
            run = None if machine.power is Power.OFF else machine.run
            machines[name] = replace(machine, run=run, fault=None, failures=0)
        require_room([*(pool for pool in pools.values() if pool is not old), Pool(spec, machines)])
        for machine in known.values():
            _let_go(state, machine, at)
        put_pool(state, Pool(spec, machines))
        for host in filter(None, map(state.host_named, spec.hosts)):
            moves.mark(state, host.id)  # It may have run anything before.
        if old is not None and old.spec == spec:
            return Outcome("unchanged")
        action = "created" if old is None else "updated"
        state.event_log.note("pool_applied", f"The pool {spec.name} was {action}")
        return Outcome(action)

    def level(self) -> int:
        return 1 if self.spec.keeps_disk else 2


@dataclass(frozen=True, slots=True)
class DropPool(Command):
    PERMISSION = admins("remove a pool")
    name: str

    def apply(self, state: ClusterState, at: float) -> None:
        fleet = FLEET.of(state)
        pools = dict(fleet.pools)
        if self.name not in pools:
            message = f"There is no pool named {self.name!r}; `nodeagentctl status` lists them."
            raise Refusal("no_such_pool", message)
        remedy = "take that out of the cluster.yaml and run `nodeagentctl up`, or run `down`"
        _refuse_cloud(pools[self.name], remedy)
        for machine in pools.pop(self.name).machines.values():
            _let_go(state, machine, at)
        FLEET.put(state, replace(fleet, pools=pools))
        state.event_log.note("pool_removed", f"The pool {self.name} was removed")


@dataclass(frozen=True, slots=True)
class SetRayTerms(Command):
    PERMISSION = admins("start or change a Ray cluster")
    terms: RayTerms

    def apply(self, state: ClusterState, at: float) -> None:
        # The file may now give its workers other resources.
        for pool, machine in list(FLEET.of(state).machines()):
            if machine.ray is not None:
                put_machine(state, pool.spec.name, replace(machine, ray=None))
        FLEET.put(state, replace(FLEET.of(state), ray=self.terms))


@dataclass(frozen=True, slots=True)
class Switch(Command):
    """Begins a machine's next turn. Its command runs only once this is committed."""

    PERMISSION = admins("switch a pool's host")
    host: str
    turn: int
    to: Power
    why: str
    fault: Fault | None = None
    ray: RayOffer | None = None

    def apply(self, state: ClusterState, at: float) -> None:
        pool, machine = in_turn(state, self.host, self.turn)
        spec = FLEET.of(state).pools[pool].spec
        if spec.in_cloud and self.to is Power.STARTING and not FLEET.of(state).launching:
            raise Refusal("outdated", OUTDATED)
        if (host := state.host_named(self.host)) is not None:
            if not self._is_safe(state, machine, host, retired=self.host not in spec.hosts):
                raise Refusal("outdated", OUTDATED)
            if self.to is Power.OFF:
                Forget(host.id).change(state, host, at)
            elif self.to in RETIRING:
                Drain(host.id).change(state, host, at)
            elif machine.power in RETIRING:
                Resume(host.id).change(state, host, at)
        switched = self._switched(machine, host, at)
        if spec.in_cloud and machine.power is Power.STARTING:
            switched = self._after_launch(state, pool, machine, switched, host)
        put_machine(state, pool, switched)
        text = f"The pool {pool} {_VERBS[self.to]} {self.host}"
        why = f": {self.why}" if self.why else ""
        state.event_log.note(f"pool_{self.to}", text + why, self.host)

    def _is_safe(self, state: ClusterState, machine: Machine, host: Host, retired: bool) -> bool:
        if self.to is Power.ON:
            return True
        if host.draining and machine.power not in RETIRING:
            return False
        if self.to is Power.STARTING or (self.to is Power.OFF and not host.silent):
            return host.silent
        if self.to is Power.STOPPING and machine.power is Power.ON and not host.silent:
            return False
        if self.to is Power.STOPPING and state.awaits_move(host):
            return False
        in_doubt = state.recovery is not None
        # A name that is gone from its file takes no more work, and its jobs run to their end.
        harmed = work_on(state, host) and not (retired and self.to is Power.DRAINING)
        return not (in_doubt or host.id == state.lease.node or harmed)

    def _after_launch(
        self, state: ClusterState, name: str, machine: Machine, switched: Machine, host: Host | None
    ) -> Machine:
        """What fails one instance of a type would fail the next, so the pool bears it."""
        pool, at = FLEET.of(state).pools[name], switched.since
        if self.to is Power.STOPPING:
            if not machine.instance and machine.run and machine.run.code in PLAIN_REFUSALS:
                switched = replace(switched, run=NOTHING_LAUNCHED)
            if self.fault is not None and host is None:
                put_pool(state, set_back(state, pool, machine, self.fault, at))
            return replace(
                switched, instance=machine.instance if host else "", fault=None, failures=0
            )
        if host is not None and not host.silent:
            if fault := host_fault(host):
                put_pool(state, set_back(state, pool, machine, Fault(fault), at))
            elif pool.setback and (not pool.setback.refused or pool.setback.precedes(machine)):
                put_pool(state, replace(pool, setback=None))
        return switched

    def _switched(self, machine: Machine, host: Host | None, at: float) -> Machine:
        well = host is not None and not host.silent and fault_of(host) is None
        came_up = self.to is Power.ON and machine.power not in RETIRING and well
        stop_failed = machine.fault is not None and machine.fault.reason.code == "stop_failed"
        if self.fault is not None:
            machine = replace(machine, fault=self.fault, failures=machine.failures + 1)
        elif came_up or (self.to is Power.OFF and stop_failed):
            machine = replace(machine, fault=None, failures=0)
        if host is not None:
            facts = host.facts if well else machine.facts
            drains = host.gpu_drains if self.to is Power.OFF else ()
            machine = replace(machine, ip=host.facts.ip, facts=facts, gpu_drains=drains)
        ray = self.ray or machine.ray
        run = machine.run if self.to is Power.OFF and machine.run and machine.run.failure else None
        return replace(machine, power=self.to, since=at, turn=machine.turn + 1, run=run, ray=ray)


@dataclass(frozen=True, slots=True)
class Ran(Command):
    """How the start or stop command of a turn has ended."""

    PERMISSION = Switch.PERMISSION
    host: str
    turn: int
    run: Run

    def apply(self, state: ClusterState, at: float) -> None:
        pool, machine = in_turn(state, self.host, self.turn)
        put_machine(state, pool, replace(machine, run=self.run))


def new_machine(state: ClusterState, name: str, at: float) -> Machine:
    power = Power.ON if state.host_named(name) else Power.OFF
    # The clock keeps turns apart from those of an earlier pool with this host.
    return Machine(name, power, at, int(at * 1000))


def require_room(pools: list[Pool]) -> None:
    for first, second in itertools.combinations(pools, 2):
        if taken := first.machines.keys() & second.machines.keys():
            message = f"{min(taken)} is in the pool {first.spec.name}, and can be in only one."
            raise Refusal("host_in_pool", message)
    if len(pools) > MAX_POOLS or sum(len(pool.machines) for pool in pools) > MAX_HOSTS:
        limits = f"{MAX_POOLS} pools, with {MAX_HOSTS} hosts in all"
        raise Refusal("too_large", f"A cluster may have at most {limits}.")


def _refuse_cloud(pool: Pool | None, remedy: str) -> None:
    if pool is not None and pool.spec.in_cloud:
        message = f"The pool {pool.spec.name} is a node type of the cloud; {remedy}."
        raise Refusal("cloud_pool", message)


def set_back(state: ClusterState, pool: Pool, machine: Machine, fault: Fault, at: float) -> Pool:
    """The pool, once the machine's launch has failed. What is news goes in the event log."""
    old, reason = pool.setback, fault.reason
    if old is not None and not old.precedes(machine):
        return pool
    if old is None or old.fault.reason != reason:
        text = f"The pool {pool.spec.name} cannot add a host: {reason.message}"
        state.event_log.note("launch_failed", text, cause=reason.code)
    failures, refused = old.failures + 1 if old else 1, not machine.instance
    wasted = (old.wasted if old else 0) + (0 if refused else 1)
    return replace(pool, setback=LaunchSetback(fault, at, failures, refused, wasted))


def in_turn(state: ClusterState, host: str, turn: int) -> tuple[str, Machine]:
    """The machine, and its pool's name."""
    pool = FLEET.of(state).pool_of(host)
    if pool is None or pool.machines[host].turn != turn:
        raise Refusal("outdated", OUTDATED)
    return pool.spec.name, pool.machines[host]


def _let_go(state: ClusterState, machine: Machine, at: float) -> None:
    """One whose stop command has begun stays drained, since it may go at any moment."""
    if machine.power is Power.DRAINING and (host := state.host_named(machine.name)):
        Resume(host.id).change(state, host, at)


def put_machine(state: ClusterState, pool_name: str, machine: Machine) -> None:
    pool = FLEET.of(state).pools[pool_name]
    put_pool(state, replace(pool, machines=pool.machines | {machine.name: machine}))


def put_pool(state: ClusterState, pool: Pool) -> None:
    """A node type that is gone from its file goes with its last host."""
    fleet = FLEET.of(state)
    pools = fleet.pools | {pool.spec.name: pool}
    if pool.spec.in_cloud and not pool.machines:
        del pools[pool.spec.name]
    FLEET.put(state, replace(fleet, pools=pools))
