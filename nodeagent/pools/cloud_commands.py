"""The commands that give a cluster its cloud, and that record what the cloud has said.

- Each node type is a pool. A name that the file no longer has stays until its instance has ended.
- What the cloud has said of a name counts only for the turn in which it was asked.
"""

from dataclasses import dataclass, replace

from nodeagent.cloud.records import KINDS, CloudNodeType, CloudSpec, InstanceShape
from nodeagent.errors import Refusal
from nodeagent.model.permissions import admins
from nodeagent.pools.commands import (
    FLEET,
    OUTDATED,
    Switch,
    in_turn,
    new_machine,
    put_machine,
    put_pool,
    require_room,
    set_back,
)
from nodeagent.pools.records import Fault, Fleet, Machine, Pool, PoolSpec, Power, Shape
from nodeagent.state import moves
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.host_commands import Forget

START_TIMEOUT = 1800.0
"""A large GPU instance boots for minutes, and its first boot's scripts may hold apt for longer."""
STOP_TIMEOUT = 600.0
LOST_AFTER = 180.0
"""Long enough for a reboot. An instance that the cloud has ended is not waited for."""
NO_CLOUD = "This cluster has no cloud; `nodeagentctl up FILE` gives it one."


@dataclass(frozen=True, slots=True)
class SetCloud(Command):
    PERMISSION = admins("give the cluster a cloud")
    LEVEL = 2
    spec: CloudSpec
    """With no `launch_secret`, the key pair that the ledger has is kept."""
    shapes: dict[str, InstanceShape]
    idle_timeout: float

    def apply(self, state: ClusterState, at: float) -> Outcome:
        before, names = FLEET.of(state), [n for it in self.spec.node_types for n in it.hosts]
        if self.spec.kind not in KINDS or not names or len({*names}) < len(names):
            raise Refusal(
                "bad_request", "A cloud needs a known kind, and hosts that differ in name."
            )
        spec = self._with_keys(before.cloud)
        made = self._pools(state, before, at)
        others = {name: pool for name, pool in before.pools.items() if not pool.spec.in_cloud}
        if taken := made.keys() & others.keys():
            remedy = "remove that pool, or rename the node type"
            raise Refusal("pool_exists", f"There is already a pool named {min(taken)}; {remedy}.")
        require_room([*others.values(), *made.values()])
        FLEET.put(state, replace(before, pools=others | made, cloud=spec, launching=True))
        if state.submissions:  # A host that is taken on may have run any of them.
            for host in state.members():
                if spec.type_of(host.name) and not before.gives_up_results(host.name):
                    moves.mark(state, host.id)
        old_specs = {name: pool.spec for name, pool in before.pools.items() if pool.spec.in_cloud}
        same = old_specs == {name: pool.spec for name, pool in made.items()}
        if same and before.cloud == spec and before.launching:
            return Outcome("unchanged")
        action = "created" if before.cloud is None else "updated"
        state.event_log.note("pool_applied", f"The pools of {spec.cluster} were {action}")
        return Outcome(action)

    def _with_keys(self, old: CloudSpec | None) -> CloudSpec:
        spec = self.spec
        if old is not None and (old.kind, old.cluster) != (spec.kind, spec.cluster):
            raise Refusal(
                "other_cloud",
                f"These hosts are the {old.kind} cluster {old.cluster}, so they cannot be the "
                f"{spec.kind} cluster {spec.cluster} too; `nodeagentctl up` gives that its own.",
            )
        if spec.launch_secret:
            return spec
        if old is None:
            raise Refusal("bad_request", "The cluster has no key to log in to its instances with.")
        return replace(spec, launch_key=old.launch_key, launch_secret=old.launch_secret)

    def _pools(self, state: ClusterState, before: Fleet, at: float) -> dict[str, Pool]:
        pools: dict[str, Pool] = {}
        for node_type in (each for each in self.spec.node_types if each.hosts):
            spec = self._pool_spec(node_type)
            machines = {name: self._machine(state, before, name, at) for name in spec.hosts}
            if pools.setdefault(spec.name, Pool(spec, machines)).spec is not spec:
                raise Refusal("pool_exists", f"Two node types would both be the pool {spec.name}.")
        for old, machine in before.machines():
            gone = old.spec.in_cloud and self.spec.type_of(machine.name) is None
            if gone and (machine.power is not Power.OFF or state.host_named(machine.name)):
                emptied = Pool(replace(old.spec, hosts=(), least=0, most=0), {})
                pool = pools.setdefault(old.spec.name, emptied)
                pool.machines[machine.name] = replace(machine, outdated=True)
        return pools

    def _pool_spec(self, node_type: CloudNodeType) -> PoolSpec:
        """It is named as its hosts are. `min_workers` is Ray's to hold, and so ends with Ray."""
        shape, names = self.shapes.get(node_type.name, InstanceShape("")), len(node_type.hosts)
        most = names if node_type.leads else min(names, self.spec.max_workers)
        return PoolSpec(
            node_type.hosts[0].rpartition("-")[0] or node_type.name,
            node_type.hosts,
            start=(),
            stop=(),
            least=most if node_type.leads else 0,
            most=most,
            shape=Shape(shape.cpus, shape.memory, shape.gpus, shape.gpu_model, shape.gpu_memory),
            idle_timeout=self.idle_timeout,
            start_timeout=START_TIMEOUT,
            stop_timeout=STOP_TIMEOUT,
            lost_after=LOST_AFTER,
            node_type=node_type.name,
            instance_shape=shape,
            leads=node_type.leads,
        )

    def _machine(self, state: ClusterState, before: Fleet, name: str, at: float) -> Machine:
        pool = before.pool_of(name)
        if pool is None or before.cloud is None or not pool.spec.in_cloud:
            return new_machine(state, name, at)
        machine = replace(pool.machines[name], fault=None, failures=0)
        if machine.power is Power.STARTING and machine.run and machine.run.failure:
            machine = replace(machine, run=None)
        was, now = before.cloud.type_of(name), self.spec.type_of(name)
        if was and now and was.node_config == now.node_config and machine.power is not Power.OFF:
            return machine
        return replace(machine, facts=None, ray=None, outdated=machine.power is not Power.OFF)


@dataclass(frozen=True, slots=True)
class StopLaunching(Command):
    """Until the next SetCloud. Instances are still checked, and ended when they are idle."""

    PERMISSION = admins("stop the cloud's launches")
    LEVEL = 2

    def apply(self, state: ClusterState, at: float) -> None:
        fleet = FLEET.of(state)
        if fleet.cloud is None:
            raise Refusal("no_cloud", NO_CLOUD)
        if fleet.launching:
            FLEET.put(state, replace(fleet, launching=False))
            state.event_log.note("pool_applied", f"Launches for {fleet.cloud.cluster} were stopped")


@dataclass(frozen=True, slots=True)
class SetInstance(Command):
    """Says which instance serves a name. Only that one is ever joined."""

    PERMISSION = Switch.PERMISSION
    LEVEL = 2
    host: str
    turn: int
    instance: str
    replaces: str = ""

    def apply(self, state: ClusterState, at: float) -> None:
        name, machine = in_turn(state, self.host, self.turn)
        if machine.instance != self.replaces or machine.power is Power.OFF:
            raise Refusal("outdated", OUTDATED)
        put_machine(state, name, replace(machine, instance=self.instance))
        pool = FLEET.of(state).pools[name]
        if pool.setback and not pool.setback.wasted and pool.setback.precedes(machine):
            put_pool(state, replace(pool, setback=None))


@dataclass(frozen=True, slots=True)
class InstanceEnded(Command):
    """The cloud says so. Nothing runs there, so the host is forgotten whatever it had."""

    PERMISSION = Switch.PERMISSION
    LEVEL = 2
    host: str
    turn: int
    instance: str
    why: str = ""
    fault: Fault | None = None

    def apply(self, state: ClusterState, at: float) -> None:
        name, machine = in_turn(state, self.host, self.turn)
        host = state.host_named(self.host)
        if machine.instance != self.instance or (host and not (host.silent or host.left)):
            raise Refusal("outdated", OUTDATED)
        if host is not None:
            Forget(host.id).change(state, host, at)
        if self.why:
            text = f"The pool {name} has lost {self.host}: {self.why}"
            state.event_log.note("instance_lost", text, self.host)
        else:
            state.event_log.note("pool_off", f"The pool {name} has stopped {self.host}", self.host)
        pool = FLEET.of(state).pools[name]
        if self.fault is not None:
            pool = set_back(state, pool, machine, self.fault, at)
        machines = dict(pool.machines)
        facts, ray = (None, None) if machine.outdated else (machine.facts, machine.ray)
        machines[self.host] = Machine(self.host, Power.OFF, at, self.turn + 1, facts=facts, ray=ray)
        if self.host not in pool.spec.hosts:
            del machines[self.host]
        put_pool(state, replace(pool, machines=machines))


@dataclass(frozen=True, slots=True)
class EndStray(Command):
    """An instance that serves no name is ended only once this is committed."""

    PERMISSION = Switch.PERMISSION
    LEVEL = 2
    host: str
    turn: int | None
    """None for a name that no pool of the cloud has."""
    instance: str
    why: str

    def apply(self, state: ClusterState, at: float) -> None:
        pool = FLEET.of(state).pool_of(self.host)
        machine = pool.machines[self.host] if pool and pool.spec.in_cloud else None
        serves = machine is not None and machine.instance == self.instance
        if serves or state.recovery or self.turn != (machine.turn if machine else None):
            raise Refusal("outdated", OUTDATED)
        text = f"The instance {self.instance} is ended, since {self.why}"
        state.event_log.note("instance_stray", text, self.host)
        if pool and machine and machine.power is Power.OFF and not state.host_named(self.host):
            # So that the name is not started until the cloud says that the instance has ended.
            stopping = replace(machine, power=Power.STOPPING, since=at, turn=machine.turn + 1)
            put_machine(state, pool.spec.name, replace(stopping, instance=self.instance))


@dataclass(frozen=True, slots=True)
class ClearSetback(Command):
    """The last failure has mended itself, or is too long ago to say anything of the next launch."""

    PERMISSION = Switch.PERMISSION
    LEVEL = 2
    pool: str
    failures: int

    def apply(self, state: ClusterState, at: float) -> None:
        pool = FLEET.of(state).pools.get(self.pool)
        if pool is None or pool.setback is None or pool.setback.failures != self.failures:
            raise Refusal("outdated", OUTDATED)
        put_pool(state, replace(pool, setback=None))
