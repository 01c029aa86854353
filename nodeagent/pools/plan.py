"""From demand and hosts to the next switches, as one pure function.

- The hosts that waiting work and the minimums need are started, as far as the maximum allows.
  Hosts that are stopping count against it, since they still draw power. Lost ones do not.
- A host that nothing needs is drained after its idle time. It goes sooner when the pool is over its
  maximum, or when its place would let work run on another host.
- A host that has the working folder of a waiting task is not stopped for being idle.
- Never stopped: a host with work or another reason to stay on, and a voter.
- After a launch has failed, its node type waits, and then tries one name before the others.
- A name that is gone from the cloud's file is drained at once, and stopped when it is empty.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodeagent.pools.cloud_commands import ClearSetback
from nodeagent.pools.commands import Switch
from nodeagent.pools.hosts import fault_of
from nodeagent.pools.packing import Packing, PlannedFit
from nodeagent.pools.plan_input import ALL_WORKERS, HostPhase, JobWant, PlanHost, PlanInput, RayWant
from nodeagent.pools.records import Fault, PoolSpec, Power
from nodeagent.pools.turns import (
    LONGEST_TYPE_BACKOFF,
    backoff_left,
    end_of_turn,
    has_lapsed,
    may_resume,
    switch,
    why_unstoppable,
)
from nodeagent.values import format_duration
from nodeagent.wording import count

FEWEST_VOTERS = 3
"""Once a cluster has this many, it never goes below by itself."""
LAUNCHES_AT_ONCE = 16
"""Of one node type, until the cloud has answered."""
SWAP_IN_CLOUD_AFTER = 30.0
FAULTY_STAYS_FOR = 600.0
"""A cloud's idle worker, at most. That is time enough for a driver that is installed after boot."""


@dataclass(frozen=True, slots=True)
class ScalePlan:
    switches: list[Switch] = field(default_factory=list)
    wanted: set[str] = field(default_factory=set)
    notes: dict[str, str] = field(default_factory=dict)
    """Why a host is on and not wanted, or wanted and not started."""
    jobs: list[tuple[JobWant, PlannedFit]] = field(default_factory=list)
    ray: list[tuple[RayWant, PlannedFit]] = field(default_factory=list)
    ray_unknown: str | None = None
    cleared: list[ClearSetback] = field(default_factory=list)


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
                if node.has_results and not node.tasks:
                    tasks = "its results to be moved"
                result.notes[node.name] = f"waits for {'its vote to move' if node.voter else tasks}"
    result.switches.extend(_starts(inputs, undecided, packing.used, result.notes))
    result.switches.extend(_drains(inputs, undecided, packing.used, result.notes))
    result.cleared.extend(_lapsed_setbacks(inputs, packing.used))
    return result


def _lapsed_setbacks(inputs: PlanInput, used: dict[str, str]) -> list[ClearSetback]:
    def holds_up_next_try(node: PlanHost) -> bool:
        if node.phase is HostPhase.FAULTY:
            return not node.work
        return node.phase is HostPhase.STARTING or (node.name in used and not node.up)

    nodes = [node for node in inputs.nodes if node.setback]
    trying = {_pool(node).name for node in nodes if holds_up_next_try(node)}
    over = (n for n in nodes if _has_got_well(n) or (has_lapsed(n) and _pool(n).name not in trying))
    setbacks = {_pool(node).name: node.setback for node in over if node.setback}
    return [ClearSetback(name, setback.failures) for name, setback in setbacks.items()]


def _has_got_well(node: PlanHost) -> bool:
    """It came on at fault, which was its pool's setback."""
    machine, setback = node.machine, node.setback
    caused = machine and setback and not setback.refused and machine.since == setback.since
    return bool(caused) and node.phase is HostPhase.READY


def _pack(inputs: PlanInput) -> Packing:
    packing = Packing(inputs)
    if not packing.shortfall:
        return packing
    spare = {
        node.name
        for node in inputs.nodes
        if node.pool and node.in_service and node.name not in packing.used
        if not (node.work or node.keep_reason or node.voter)
        and node.idle_for >= (SWAP_IN_CLOUD_AFTER if node.pool.in_cloud else node.pool.lost_after)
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
    powered, most = Counter(limit for n in with_power for limit in n.limits), inputs.maximums()
    launching = Counter(_pool(n).name for n in inputs.nodes if _is_on_trial(n))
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
        reached = [limit for limit in node.limits if powered[limit] >= most[limit]]
        at_once = 1 if node.setback else LAUNCHES_AT_ONCE
        if pool.in_cloud and not inputs.launching:
            notes[node.name] = "is not launched between `down` and the next `up`"
        elif backoff := backoff_left(node):
            sooner = (
                ", or at the next `up`" if pool.in_cloud and backoff > LONGEST_TYPE_BACKOFF else ""
            )
            notes[node.name] = f"is tried again in {_seconds(backoff)}{sooner}"
        elif reached:
            notes[node.name] = f"starts when another has stopped, since {_limit(reached[0], most)}"
        elif pool.in_cloud and launching[pool.name] >= at_once:
            notes[node.name] = "waits to see how another launch goes"
        else:
            powered.update(node.limits)
            launching[pool.name] += 1
            yield switch(node, Power.STARTING, used[node.name])


def _is_on_trial(node: PlanHost) -> bool:
    """Its launch has yet to show that the next would work."""
    machine, setback = node.machine, node.setback
    if machine is None or node.phase is not HostPhase.STARTING:
        return False
    if node.host is not None and not node.up:
        return False  # A silent host that is being joined again.
    return (node.host is None and not machine.instance) or bool(setback and setback.wasted)


def _limit(key: str, maximums: Counter[str]) -> str:
    return f"{'max_workers' if key == ALL_WORKERS else 'max'} is {maximums[key]}"


def _idle_timeout(node: PlanHost) -> float:
    """A cloud's worker that is at fault gets replaced, so such hosts would pile up."""
    if node.phase is HostPhase.FAULTY and ALL_WORKERS in node.limits:
        return min(node.idle_timeout, FAULTY_STAYS_FOR)
    return node.idle_timeout


def _drains(
    inputs: PlanInput, nodes: list[PlanHost], used: dict[str, str], notes: dict[str, str]
) -> Iterator[Switch]:
    most = inputs.maximums()
    excess = Counter(key for n in inputs.nodes if n.counted or n.name in used for key in n.limits)
    excess.subtract(most)
    could_vote = sum(node.up and node.phase is not HostPhase.STOPPING for node in inputs.nodes)
    fewest = FEWEST_VOTERS if sum(node.voter for node in inputs.nodes) > 1 else 1
    fewest = min(fewest, inputs.most_voters)
    unwanted = [n for n in nodes if n.in_service and n.name not in used]
    unwanted = [node for node in unwanted if node.retired or not node.work]
    unwanted.sort(
        key=lambda n: (bool(n.has_folder_of), n.phase is HostPhase.READY, n.voter, -n.idle_for)
    )
    for node in sorted(unwanted, key=lambda node: not node.retired):
        assert node.host is not None and node.machine is not None
        over = (_limit(key, most) for key in node.limits if excess[key] > 0)
        crowded = "it is gone from the file" if node.retired else next(over, None)
        wait = 0.0 if crowded else _idle_timeout(node) - node.idle_for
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
            excess.subtract(node.limits)
            could_vote -= 1
            why = crowded or f"it was idle for {_seconds(node.idle_for)}"
            if node.has_raylet:
                notes[node.name] = "stops once Ray agrees to end its worker"
            fault = fault_of(node.host)
            yield switch(node, Power.DRAINING, why, Fault(fault) if fault else None)
