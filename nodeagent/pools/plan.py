"""From demand and hosts to the next switches, as one pure function.

- The hosts that waiting work and the minimums need are started, as far as the maximum allows.
  Hosts that are stopping count against it, since they still draw power. Lost ones do not.
- A host that nothing needs is drained after its idle time. It goes sooner when the pool is over its
  maximum, or when its place would let work run on another host.
- A host that has the working folder of a waiting task is not stopped for being idle.
- Never stopped: a host with work or an office, and a voter.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodeagent.pools.commands import Switch
from nodeagent.pools.hosts import fault_of
from nodeagent.pools.packing import Packing, PlannedFit
from nodeagent.pools.plan_input import HostPhase, JobWant, PlanHost, PlanInput, RayWant
from nodeagent.pools.records import Fault, PoolSpec, Power
from nodeagent.pools.turns import end_of_turn, may_resume, rest_left, switch, why_unstoppable
from nodeagent.values import format_duration
from nodeagent.wording import count

FEWEST_VOTERS = 3
"""Once a cluster has this many, it never goes below by itself."""
_UP = (HostPhase.READY, HostPhase.FAULTY)
_POWERED = (*_UP, HostPhase.STARTING, HostPhase.STOPPING)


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
    for site in inputs.sites:
        if site.pool is None:
            continue
        if site.name in packing.used or (site.work and site.standing in _UP):
            result.wanted.add(site.name)
        if site.name in packing.used and may_resume(site):
            result.switches.append(switch(site, Power.ON, packing.used[site.name]))
        elif (ending := end_of_turn(site)) is not None:
            result.switches.append(ending)
        else:
            undecided.append(site)
            if site.machine and site.machine.power is Power.DRAINING:
                awaited = (
                    "its vote to move" if site.voter else f"{count(site.tasks, 'task')} to end"
                )
                result.notes[site.name] = f"waits for {awaited}"
    result.switches.extend(_starts(inputs, undecided, packing.used, result.notes))
    result.switches.extend(_drains(inputs, undecided, packing.used, result.notes))
    return result


def _pack(inputs: PlanInput) -> Packing:
    packing = Packing(inputs)
    if not packing.shortfall:
        return packing
    spare = {
        site.name
        for site in inputs.sites
        if site.pool and site.standing in _UP and site.name not in packing.used
        if not (site.work or site.office or site.voter) and site.idle_for >= site.pool.lost_after
    }
    swapped = Packing(inputs, spare) if spare else packing
    return swapped if swapped.shortfall < packing.shortfall else packing


def _pool(site: PlanHost) -> PoolSpec:
    assert site.pool is not None
    return site.pool


def _seconds(seconds: float) -> str:
    return format_duration(-(-seconds // 60) * 60 if seconds > 120 else -(-seconds // 1))


def _starts(
    inputs: PlanInput, sites: list[PlanHost], used: dict[str, str], notes: dict[str, str]
) -> Iterator[Switch]:
    powered = Counter(s.pool.name for s in inputs.sites if s.pool and s.standing in _POWERED)
    for site in sites:
        pool, lost = _pool(site), site.standing is HostPhase.LOST
        if lost:
            cause = why_unstoppable(site)
            wait = f"is stopped in {_seconds(max(pool.lost_after - site.steady_for, 1))}"
            notes[site.name] = f"is left on, since it {cause}" if cause else wait
        # A lost host that must not be stopped can still be told to start.
        startable = site.standing is HostPhase.OFF or (lost and site.steady_for >= pool.lost_after)
        if site.name not in used or not startable:
            continue
        if rest := rest_left(site):
            notes[site.name] = f"is tried again in {_seconds(rest)}"
        elif powered[pool.name] >= pool.most:
            notes[site.name] = f"starts when another has stopped, since max is {pool.most}"
        else:
            powered[pool.name] += 1
            yield switch(site, Power.STARTING, used[site.name])


def _drains(
    inputs: PlanInput, sites: list[PlanHost], used: dict[str, str], notes: dict[str, str]
) -> Iterator[Switch]:
    counted = (*_UP, HostPhase.STARTING)
    excess = Counter({name: -spec.most for name, spec in inputs.pools.items()})
    excess.update(
        s.pool.name for s in inputs.sites if s.pool and (s.standing in counted or s.name in used)
    )
    could_vote = sum(site.up and site.standing is not HostPhase.STOPPING for site in inputs.sites)
    fewest = FEWEST_VOTERS if sum(site.voter for site in inputs.sites) > 1 else 1
    unwanted = [s for s in sites if s.standing in _UP and s.name not in used and not s.work]
    unwanted.sort(
        key=lambda s: (bool(s.has_folder_of), s.standing is HostPhase.READY, s.voter, -s.idle_for)
    )
    for site in unwanted:
        assert site.host is not None and site.machine is not None
        pool, crowded = _pool(site), excess[_pool(site).name] > 0
        wait = 0.0 if crowded else site.idle_timeout - site.idle_for
        if site.machine.fault and site.machine.fault.reason.code == "stop_failed":
            wait = max(wait, rest_left(site))
        if site.office:
            notes[site.name] = f"stays on, since it {site.office}"
        elif site.has_folder_of and not crowded:
            notes[site.name] = f"stays on, since job {site.has_folder_of} has its folder there"
        elif could_vote <= fewest:
            notes[site.name] = "stays on, since the cluster needs its vote"
        elif wait > 0:
            notes[site.name] = f"is idle, and stops in {_seconds(wait)}"
        else:
            excess[pool.name] -= 1
            could_vote -= 1
            why = f"max is {pool.most}" if crowded else f"it was idle for {_seconds(site.idle_for)}"
            if site.ray_seen is not None:
                notes[site.name] = "stops once Ray agrees to end its worker"
            fault = fault_of(site.host)
            yield switch(site, Power.DRAINING, why, Fault(fault) if fault else None)
