"""From demand and hosts to the next switches, as one pure function.

- The hosts that waiting work and the minimums need are started, as far as the maximum allows.
  Hosts that are stopping count against it, since they still draw power. Lost ones do not.
- A host that nothing needs is drained after its idle time. It goes sooner when the pool is over its
  maximum, or when its place would let work run on another host.
- A host that has the working folder of a waiting task is not stopped for being idle.
- Never stopped: a host with work or another reason to stay on, and a voter.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodeagent.pools.commands import Switch
from nodeagent.pools.hosts import fault_of
from nodeagent.pools.packing import Packing, PlannedFit
from nodeagent.pools.plan_input import HostPhase, JobWant, PlanHost, PlanInput, RayWant
from nodeagent.pools.records import Fault, PoolSpec, Power
from nodeagent.pools.turns import backoff_left, end_of_turn, may_resume, switch, why_unstoppable
from nodeagent.values import format_duration
from nodeagent.wording import count

FEWEST_VOTERS = 3
"""Once a cluster has this many, it never goes below by itself."""


@dataclass(frozen=True, slots=True)
class ScalePlan:
    switches: list[Switch] = field(default_factory=list)
    wanted: set[str] = field(default_factory=set)
    notes: dict[str, str] = field(default_factory=dict)
    """Why a host is on and not wanted, or wanted and not started."""
    jobs: list[tuple[JobWant, PlannedFit]] = field(default_factory=list)
    ray: list[tuple[RayWant, PlannedFit]] = field(default_factory=list)
    ray_unknown: str | None = None


def plan(inputs: PlanInput) -> ScalePlan:
    packing = _pack(inputs)
    result = ScalePlan(jobs=packing.jobs, ray=packing.ray, ray_unknown=inputs.ray_unknown)
    undecided = []
    for node in inputs.nodes:
        if node.pool is None:
            continue
        if node.name in packing.used or (node.work and node.in_service):
            result.wanted.add(node.name)
        if node.name in packing.used and may_resume(node):
            result.switches.append(switch(node, Power.ON, packing.used[node.name]))
        elif (ending := end_of_turn(node)) is not None:
            result.switches.append(ending)
        else:
            undecided.append(node)
            if node.machine and node.machine.power is Power.DRAINING:
                tasks = f"{count(node.tasks, 'task')} to end"
                result.notes[node.name] = f"waits for {'its vote to move' if node.voter else tasks}"
    result.switches.extend(_starts(inputs, undecided, packing.used, result.notes))
    result.switches.extend(_drains(inputs, undecided, packing.used, result.notes))
    return result


def _pack(inputs: PlanInput) -> Packing:
    packing = Packing(inputs)
    if not packing.shortfall:
        return packing
    spare = {
        node.name
        for node in inputs.nodes
        if node.pool and node.in_service and node.name not in packing.used
        if not (node.work or node.keep_reason or node.voter)
        and node.idle_for >= node.pool.lost_after
    }
    swapped = Packing(inputs, spare) if spare else packing
    return swapped if swapped.shortfall < packing.shortfall else packing


def _pool(node: PlanHost) -> PoolSpec:
    assert node.pool is not None
    return node.pool


def _seconds(seconds: float) -> str:
    """Rounded up, and to whole minutes once it is long."""
    step = 60 if seconds > 120 else 1
    return format_duration(math.ceil(seconds / step) * step)


def _starts(
    inputs: PlanInput, nodes: list[PlanHost], used: dict[str, str], notes: dict[str, str]
) -> Iterator[Switch]:
    with_power = (n for n in inputs.nodes if n.counted or n.phase is HostPhase.STOPPING)
    powered = Counter(n.pool.name for n in with_power if n.pool)
    for node in nodes:
        pool, lost = _pool(node), node.phase is HostPhase.LOST
        if lost:
            cause = why_unstoppable(node)
            wait = f"is stopped in {_seconds(max(pool.lost_after - node.steady_for, 1))}"
            notes[node.name] = f"is left on, since it {cause}" if cause else wait
        # A lost host that must not be stopped can still be told to start.
        startable = node.phase is HostPhase.OFF or (lost and node.steady_for >= pool.lost_after)
        if node.name not in used or not startable:
            continue
        if backoff := backoff_left(node):
            notes[node.name] = f"is tried again in {_seconds(backoff)}"
        elif powered[pool.name] >= pool.most:
            notes[node.name] = f"starts when another has stopped, since max is {pool.most}"
        else:
            powered[pool.name] += 1
            yield switch(node, Power.STARTING, used[node.name])


def _drains(
    inputs: PlanInput, nodes: list[PlanHost], used: dict[str, str], notes: dict[str, str]
) -> Iterator[Switch]:
    excess = Counter({name: -spec.most for name, spec in inputs.pools.items()})
    excess.update(n.pool.name for n in inputs.nodes if n.pool and (n.counted or n.name in used))
    could_vote = sum(node.up and node.phase is not HostPhase.STOPPING for node in inputs.nodes)
    fewest = FEWEST_VOTERS if sum(node.voter for node in inputs.nodes) > 1 else 1
    unwanted = [n for n in nodes if n.in_service and n.name not in used and not n.work]
    unwanted.sort(
        key=lambda n: (bool(n.has_folder_of), n.phase is HostPhase.READY, n.voter, -n.idle_for)
    )
    for node in unwanted:
        assert node.host is not None and node.machine is not None
        pool, crowded = _pool(node), excess[_pool(node).name] > 0
        wait = 0.0 if crowded else node.idle_timeout - node.idle_for
        if node.machine.fault and node.machine.fault.reason.code == "stop_failed":
            wait = max(wait, backoff_left(node))
        if node.keep_reason:
            notes[node.name] = f"stays on, since it {node.keep_reason}"
        elif node.has_folder_of and not crowded:
            notes[node.name] = f"stays on, since job {node.has_folder_of} has its folder there"
        elif could_vote <= fewest:
            notes[node.name] = "stays on, since the cluster needs its vote"
        elif wait > 0:
            notes[node.name] = f"is idle, and stops in {_seconds(wait)}"
        else:
            excess[pool.name] -= 1
            could_vote -= 1
            why = f"max is {pool.most}" if crowded else f"it was idle for {_seconds(node.idle_for)}"
            if node.has_raylet:
                notes[node.name] = "stops once Ray agrees to end its worker"
            fault = fault_of(node.host)
            yield switch(node, Power.DRAINING, why, Fault(fault) if fault else None)
