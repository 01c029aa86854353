"""Pools as people see them: the numbers, and why they differ."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nodeagent.codec import stored_as
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.pools.hosts import BEYOND_REACH, SPARE_NAMES, host_fault, short_of_shape
from nodeagent.pools.plan import ScalePlan
from nodeagent.pools.plan_input import HostPhase, phase_of
from nodeagent.pools.records import Fault, Fleet, Machine, Pool, Power
from nodeagent.pools.turns import failure_of, unconfirmed_stop
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import count, listed

MAX_CAUSES = 3


@dataclass(frozen=True, slots=True)
class MachineView:
    name: str
    phase: HostPhase = field(metadata=stored_as("standing"))
    since: float
    wanted: bool = False
    note: str = ""
    """A phrase that follows its name."""
    fault: Fault | None = None
    lacks: tuple[str, ...] = ()
    ip: str = ""
    instance: str = ""
    step: str = ""
    """Of a cloud's host that is starting."""


@dataclass(frozen=True, slots=True)
class PoolView:
    name: str
    least: int
    most: int
    wanted: int
    machines: tuple[MachineView, ...]
    reason: Reason | None = None
    since: float = 0.0
    node_type: str | None = None
    fault: Fault | None = None
    """Of a node type's last launch."""

    def having(self, phase: HostPhase) -> list[MachineView]:
        return [machine for machine in self.machines if machine.phase is phase]


def pool_views(
    fleet: Fleet,
    state: ClusterState,
    plan: ScalePlan | Reason,
    steps: Mapping[str, str] | None = None,
) -> tuple[PoolView, ...]:
    """Where there is no plan, `plan` says why."""
    hosts = {host.name: host for host in state.hosts.values()}
    return tuple(_pool(pool, hosts, plan, steps or {}) for pool in fleet.pools.values())


def _pool(
    pool: Pool, hosts: dict[str, Host], plan: ScalePlan | Reason, steps: Mapping[str, str]
) -> PoolView:
    spec, made = pool.spec, plan if isinstance(plan, ScalePlan) else None
    machines = tuple(
        _machine(pool, m, hosts.get(m.name), made, steps.get(m.name))
        for m in pool.machines.values()
    )
    wanted = max(sum(machine.wanted for machine in machines), spec.least)
    reason = plan if isinstance(plan, Reason) else _why(pool, machines, wanted, plan)
    since = max(machine.since for machine in machines)
    fault = pool.setback.fault if pool.setback else None
    return PoolView(
        spec.name, spec.least, spec.most, wanted, machines, reason, since, spec.node_type, fault
    )


def _machine(
    pool: Pool, machine: Machine, host: Host | None, plan: ScalePlan | None, step: str | None
) -> MachineView:
    phase, fault = phase_of(machine, host), machine.fault
    on = phase in (HostPhase.READY, HostPhase.STARTING)
    wanted, doing = machine.name in plan.wanted if plan else on, _doing(phase, machine, host)
    if pool.spec.in_cloud:
        fault = _cloud_fault(pool, machine, wanted and host is None)
        step = (step or _step(machine)) if phase is HostPhase.STARTING else None
        if step and (host is None or host.silent):
            doing = f"is starting ({step})"
        elif phase is HostPhase.STOPPING and host is None and not machine.instance:
            doing = "is being cleaned up"
    elif machine.run is not None and machine.run.failure is not None:
        if machine.power is Power.STARTING:
            fault = failure_of("start", machine.run)
        elif fault is None:
            answers = host is not None and not host.silent
            fault = failure_of("stop", machine.run) if answers else unconfirmed_stop(machine.run)
    notes = [doing, plan.notes.get(machine.name) if plan else None]
    return MachineView(
        name=machine.name,
        phase=phase,
        since=machine.since,
        wanted=wanted,
        note=", and ".join(filter(None, notes)),
        fault=fault,
        lacks=tuple(short_of_shape(host, pool.spec.shape)) if host and not machine.outdated else (),
        ip=host.facts.ip if host else machine.ip,
        instance=machine.instance,
        step=step or "",
    )


def _cloud_fault(pool: Pool, machine: Machine, awaited: bool) -> Fault | None:
    """The pool's stands for every name that it keeps from starting."""
    if machine.power is Power.STOPPING and machine.run and machine.run.failure:
        return failure_of("stop", machine.run)
    under_way = machine.power is Power.STARTING and not (machine.run and machine.run.failure)
    if awaited and pool.setback and (not under_way or pool.setback.precedes(machine)):
        return pool.setback.fault
    return machine.fault


def _step(machine: Machine) -> str:
    if not machine.instance:
        return "launching"
    return "booting" if machine.run is None else "joining"


def _doing(phase: HostPhase, machine: Machine, host: Host | None) -> str | None:
    if phase is HostPhase.STARTING:
        if host is not None and not host.silent and (fault := host_fault(host)):
            return f"has joined, but is not ready ({fault.code})"
        return "is starting" if machine.run is None else "has yet to join"
    if phase is HostPhase.STOPPING:
        return "is draining" if machine.power is Power.DRAINING else "is stopping"
    if phase is HostPhase.HELD:
        return "has left the cluster" if host and host.left else "was drained by an operator"
    if phase is HostPhase.FAULTY and host and (fault := host_fault(host)):
        return f"is up, but at fault ({fault.code})"
    return "is not answering" if phase is HostPhase.LOST else None


def _why(
    pool: Pool, machines: Sequence[MachineView], wanted: int, plan: ScalePlan
) -> Reason | None:
    phases = Counter(machine.phase for machine in machines)
    waiting = (fit for _, fit in (*plan.jobs, *plan.ray) if pool.spec.name in fit.full)
    beyond = sum(fit.left for fit in waiting)
    full = f"max leaves no host for {count(beyond, 'waiting task')}" if beyond else ""
    if (missing := wanted - phases[HostPhase.READY]) > 0:
        others = [machine for machine in machines if machine.phase is not HostPhase.READY]
        sound = [machine for machine in others if machine.fault is None]
        if sum(machine.phase is HostPhase.STARTING for machine in sound) >= missing:
            return Reason("starting", account_for(sound, full))
        told = account_for(others, full) or "hosts are about to start"
        return Reason("failing" if len(sound) < len(others) else "short", told)
    if full:
        return Reason("at_max", full)
    spare = [m for m in machines if not m.wanted and m.phase not in (HostPhase.OFF, HostPhase.HELD)]
    return Reason("surplus", told) if (told := account_for(spare)) else None


def remarks_on_ray(plan: ScalePlan, more_names: bool = False) -> Iterator[Reason]:
    """`more_names`: a node type has some that the plan leaves out."""
    if plan.ray_unknown:
        yield Reason("ray_load_unknown", f"The pools do not follow Ray now: {plan.ray_unknown}.")
    unmet = [(want, fit) for want, fit in plan.ray if fit.left and not fit.full]
    for want, fit in unmet[:MAX_CAUSES]:
        sizes = Counter(
            ", ".join(f"{name}: {number:g}" for name, number in sorted(bundle.resources.items()))
            for bundle in want.bundles
        )
        asked = listed(f"{number * fit.left} of {{{size}}}" for size, number in sizes.items())
        limit = "no host is left to start that has that, and is among Ray's max_workers"
        if more_names and (fit.placed or len(want.bundles) > SPARE_NAMES):
            limit = f"{BEYOND_REACH}, or {limit}"
        who = f"The Ray cluster {want.cluster}" if want.cluster else "Ray"
        yield Reason("ray_waits", f"{who} waits for {asked}, but {limit}.")


def account_for(machines: Collection[MachineView], last: str = "") -> str:
    """Faults come first. What several hosts share is told once."""
    notes = grouped((m.name, m.note) for m in machines if m.note)
    causes = faults_among(machines)[:MAX_CAUSES]
    for note, who in notes:
        causes.append(f"each of {listed(who, 3)} {note}" if len(who) > 1 else f"{who[0]} {note}")
    more = ["and more"] if len(causes) > MAX_CAUSES + 1 else []
    return "; ".join(filter(None, [*causes[: MAX_CAUSES + 1], *more, last]))


def faults_among(machines: Iterable[MachineView]) -> list[str]:
    faults = ((m.name, m.fault.reason.message.rstrip(".")) for m in machines if m.fault)
    return [f"{listed(who, 3)}: {message}" for message, who in grouped(faults)]


def grouped(pairs: Iterable[tuple[str, str]]) -> Iterable[tuple[str, list[str]]]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, text in pairs:
        names[text].append(name)
    return names.items()
