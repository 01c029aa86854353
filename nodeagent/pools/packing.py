"""Trying out all waiting work on the hosts, to learn which of them it needs.

- Work goes to the first host that it fits, by the scheduler's own rules or, for Ray, by Ray's.
- Hosts that are up come first, then those that are starting. Another is taken only for work that
  none of those has room for, and only within its pool's maximum and the cloud's.
- Of the cloud's, each node type's minimum is kept for it, unless its launches fail.
- A Ray worker that does not run yet takes its room, and its share of a cap, with its first work.
- A gang or a placement group takes all the hosts that it needs, or none.
- Larger work goes first, since smaller work can fill what it leaves.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from nodeagent.pools.plan_input import (
    ALL_WORKERS,
    Bundle,
    HostPhase,
    JobWant,
    PlanHost,
    PlanInput,
    PlanWorker,
    Quota,
    RayWant,
)
from nodeagent.pools.records import RayOffer
from nodeagent.pools.turns import backoff_left, may_resume
from nodeagent.schedule import placement
from nodeagent.state.feasibility import by_label
from nodeagent.state.fit import Need, Room, obstacle

_ROUNDING = 1e-6
_Fits = Callable[["Slot"], bool]


@dataclass(frozen=True, slots=True)
class Slot:
    node: PlanHost
    room: Room
    workers: dict[str, PlanWorker]

    def offer(self, want: RayWant) -> RayOffer:
        worker = self.workers[want.cluster]
        return worker.total if want.of_total else worker.free


@dataclass(frozen=True, slots=True)
class PlannedFit:
    """What the plan has for one want."""

    placed: tuple[tuple[str, ...], ...]
    """The hosts of each task, gang or group that has found room."""
    left: int
    """Those that have not."""
    full: tuple[str, ...] = ()
    """The pools that have a host for the rest, but are at their maximum."""
    capped: bool = False
    """It is the maximum of all the cloud's workers that one of them is at."""


class Packing:
    def __init__(self, inputs: PlanInput, without: Collection[str] = ()) -> None:
        nodes = sorted((node for node in inputs.nodes if node.name not in without), key=_cost)
        self._slots = {n.name: Slot(n, n.room, n.workers) for n in nodes}
        self._ranks = sorted({each.rank for n in nodes for each in n.workers.values()})
        self._unused = [node.name for node in nodes if _is_usable(node)]
        self._headroom = inputs.maximums()
        self._headroom.subtract(limit for n in nodes if n.counted for limit in n.limits)
        self._keep_places(inputs.quotas)
        self._allowance = dict(inputs.gpu_allowance)
        self._full: set[str] = set()
        self.used: dict[str, str] = {}
        """The hosts that are needed, each with what for."""
        self.unfilled = 0
        self.jobs = [(want, self._place_jobs(want)) for want in sorted(inputs.jobs, key=_job_order)]
        self.ray = [(want, self._place_ray(want)) for want in sorted(inputs.ray, key=_ray_order)]
        minimums = [
            Quota(frozenset(spec.hosts), spec.least, f"its minimum is {spec.least}")
            for spec in inputs.pools.values()
        ]
        for quota in (*inputs.quotas, *minimums):
            self._fill(quota)

    @property
    def shortfall(self) -> int:
        return self.unfilled + sum(fit.left for _, fit in (*self.jobs, *self.ray))

    def _keep_places(self, quotas: Iterable[Quota]) -> None:
        for quota in quotas:
            nodes = [self._slots[name].node for name in quota.hosts & self._slots.keys()]
            limits = {node.limits for node in nodes}
            if len(limits) == 1 and ALL_WORKERS in nodes[0].limits and not nodes[0].setback:
                kept = _kept_for(nodes[0])
                more = quota.least - sum(node.counted for node in nodes) - self._headroom[kept]
                self._headroom[kept] += max(more, 0)
                self._headroom[ALL_WORKERS] -= max(more, 0)

    def _take_place(self, node: PlanHost) -> bool:
        limits = node.limits
        if ALL_WORKERS in limits and self._headroom[_kept_for(node)] > 0:
            limits = (limits[0], _kept_for(node))
        if reached := [limit for limit in limits if self._headroom[limit] <= 0]:
            self._full.update((limits[0], reached[0]))
            return False
        self._headroom.subtract(limits)
        return True

    def _find(self, fits: _Fits, cause: str) -> Slot | None:
        for name in self.used:
            if fits(self._slots[name]):
                return self._slots[name]
        for name in self._unused:
            if name not in self.used and fits(slot := self._slots[name]):
                if not (slot.node.counted or self._take_place(slot.node)):
                    continue
                self.used[name] = cause
                return slot
        return None

    def _together(self, attempt: Callable[[], tuple[str, ...] | None]) -> tuple[str, ...] | None:
        """Leaves no trace of an attempt that fails."""
        before = dict(self._slots), dict(self.used), self._headroom.copy(), dict(self._allowance)
        if (names := attempt()) is None:
            self._slots, self.used, self._headroom, self._allowance = before
        return names

    def _repeat(self, count: int, place: Callable[[], tuple[str, ...] | None]) -> PlannedFit:
        self._full.clear()
        placed: list[tuple[str, ...]] = []
        while len(placed) < count and (names := place()):
            placed.append(names)
        left = count - len(placed)
        full = self._full if left else set()
        pools = tuple(sorted(full - {ALL_WORKERS}))
        return PlannedFit(tuple(placed), left, pools, capped=ALL_WORKERS in full)

    # Jobs.

    def _place_jobs(self, want: JobWant) -> PlannedFit:
        need, count = want.need, want.count
        if need.gpus and want.owner in self._allowance:
            count = min(count, max(self._allowance[want.owner], 0) // need.total_gpus)
        barred: set[str] = set()
        place = self._place_gang if need.nodes > 1 else self._place_task
        fit = self._repeat(count, lambda: place(need, barred))
        if want.owner in self._allowance:
            self._allowance[want.owner] -= len(fit.placed) * need.total_gpus
        if not fit.placed:
            for name in want.reserved & self._slots.keys():
                self._take(self._slots[name], need)
        return fit

    def _place_task(self, need: Need, barred: set[str]) -> tuple[str, ...] | None:
        """Adds to `barred` the hosts that have no room, so that each is tried once."""

        def fits(slot: Slot) -> bool:
            if slot.node.name not in barred and obstacle(need, slot.room) is None:
                return True
            barred.add(slot.node.name)
            return False

        if (slot := self._find(fits, "jobs wait for it")) is None:
            return None
        self._take(slot, need)
        return (slot.node.name,)

    def _place_gang(self, need: Need, barred: set[str]) -> tuple[str, ...] | None:
        usable = (self._slots[name].room for name in self._unused)
        fitting = [room for room in usable if obstacle(need, room) is None]
        groups = [{room.host.name for room in rooms} for rooms in by_label(need, fitting)]

        def to_start(group: set[str]) -> tuple[int, int, int]:
            nodes = [self._slots[name].node for name in group]
            sound = sum(not _failed_to_start(node) for node in nodes)
            on = sum(node.name in self.used or node.counted for node in nodes)
            return (max(need.nodes - sound, 0), max(need.nodes - on, 0), len(group))

        def within(group: set[str]) -> tuple[str, ...] | None:
            outside, names = self._slots.keys() - group, list[str]()
            while len(names) < need.nodes:
                if (found := self._place_task(need, outside)) is None:
                    return None
                names += found
                outside.update(found)
            return tuple(names)

        for group in sorted((each for each in groups if len(each) >= need.nodes), key=to_start):
            if names := self._together(partial(within, group)):
                return names
        return None

    def _take(self, slot: Slot, need: Need) -> None:
        room = replace(placement.less(slot.room, need), tasks=slot.room.tasks + 1)
        self._slots[slot.node.name] = replace(slot, room=room)

    # Ray.

    def _place_ray(self, want: RayWant) -> PlannedFit:
        several, names = len(want.bundles) > 1, list[str]()

        def fits(bundle: Bundle, slot: Slot) -> bool:
            shared = several and want.apart and slot.node.name in names
            return not shared and _holds(slot.offer(want), bundle)

        def find(bundle: Bundle) -> Slot | None:
            # Whatever came before the host of the last one had no room for the same.
            if names and not several and fits(bundle, last := self._slots[names[-1]]):
                return last
            return self._find_worker(want.cluster, partial(fits, bundle), "Ray waits for it")

        def place() -> tuple[str, ...] | None:
            if several:
                names.clear()
            for bundle in bundles:
                if (slot := find(bundle)) is None:
                    return None
                worker, left = slot.workers[want.cluster], _less(slot.offer(want), bundle)
                worker = (
                    replace(worker, total=left) if want.of_total else replace(worker, free=left)
                )
                workers = slot.workers | {want.cluster: worker}
                self._slots[slot.node.name] = replace(slot, workers=workers)
                names.append(slot.node.name)
            return tuple(names[-len(bundles) :])

        bundles = sorted(want.bundles, key=lambda bundle: _ray_size([bundle]))
        return self._repeat(want.count, partial(self._together, place) if several else place)

    def _find_worker(self, cluster: str, fits: _Fits, cause: str) -> Slot | None:
        def serves(rank: int, slot: Slot) -> bool:
            worker = slot.workers.get(cluster)
            if worker is None or worker.rank != rank or not fits(slot):
                return False
            capped = worker.gpus > max(self._allowance.get(worker.owner, worker.gpus), 0)
            return not (capped or (worker.need and obstacle(worker.need, slot.room)))

        found = (self._find(partial(serves, rank), cause) for rank in self._ranks)
        if (slot := next(filter(None, found), None)) is None:
            return None
        worker = slot.workers[cluster]
        if worker.owner in self._allowance:
            self._allowance[worker.owner] -= worker.gpus
        room = placement.less(slot.room, worker.need) if worker.need else slot.room
        workers = slot.workers | {cluster: replace(worker, need=None, gpus=0)}
        slot = self._slots[slot.node.name] = Slot(slot.node, room, workers)
        return slot

    # Minimums.

    def _fill(self, quota: Quota) -> None:
        counted, cluster = set[str](), quota.cluster

        def fits(slot: Slot) -> bool:
            node = slot.node
            fresh = node.name in quota.hosts and node.name not in counted
            return fresh and node.phase is not HostPhase.FAULTY

        # Hosts that stay on whatever happens count first, so that no other is kept for nothing.
        for name in self._unused:
            node = self._slots[name].node
            staying = node.work or node.keep_reason or node.pool is None
            runs = cluster is None or (cluster in node.workers and not node.workers[cluster].rank)
            if staying and runs and node.phase is HostPhase.READY and fits(self._slots[name]):
                counted.add(name)
                if len(counted) <= quota.least:
                    self.used.setdefault(name, quota.cause)
        find = self._find if cluster is None else partial(self._find_worker, cluster)
        while len(counted) < quota.least and (slot := find(fits, quota.cause)):
            counted.add(slot.node.name)
        self.unfilled += max(quota.least - len(counted), 0)


def _kept_for(node: PlanHost) -> str:
    """No pool has such a name."""
    return f"kept for {node.limits[0]}"


def _is_usable(node: PlanHost) -> bool:
    if node.retired:
        return False
    return node.counted or (node.pool is not None and node.phase != HostPhase.HELD)


def _failed_to_start(node: PlanHost) -> bool:
    return _failures(node) > 0 and not node.up


def _failures(node: PlanHost) -> int:
    own = node.machine.failures if node.machine else 0
    return own + (node.setback.failures if node.setback else 0)


def _cost(node: PlanHost) -> tuple[object, ...]:
    """Lower is taken sooner, and equals in the order of the pool's file."""
    room, machine = node.room, node.machine
    if node.in_service or machine is None:
        idle = node.pool is not None and not (node.work or node.keep_reason)
        return (0, idle, not node.voter, len(room.gpus), node.idle_for)
    has, in_cloud = room.host.facts.resources, node.pool is not None and node.pool.in_cloud
    size = (len(has.gpus), has.cpus, has.memory if in_cloud else 0)
    if node.phase is HostPhase.STARTING:
        return (1, size)
    if may_resume(node):
        return (2, size)
    delay = (backoff_left(node) > 0, node.phase is not HostPhase.OFF, _failures(node))
    # The one that has been off longest has certainly finished shutting down. A cloud says when
    # one has, and there the first names are taken again, so that stopped instances do not pile up.
    return (3, delay, size, 0.0 if in_cloud else machine.since)


def _job_order(want: JobWant) -> tuple[object, ...]:
    need = want.need
    return (not want.reserved, -want.priority, need.node is None, [-n for n in need.size])


def _ray_order(want: RayWant) -> tuple[object, ...]:
    return (want.of_total, _ray_size(want.bundles))


def _ray_size(bundles: Iterable[Bundle]) -> list[float]:
    total = sum((Counter(bundle.resources) for bundle in bundles), Counter[str]())
    return [-total[name] for name in ("GPU", "CPU", "memory")]


def _holds(offer: RayOffer, bundle: Bundle) -> bool:
    enough = all(offer.resources.get(k, 0) + _ROUNDING >= n for k, n in bundle.resources.items())
    return enough and all(rule.allows(offer.labels) for rule in bundle.rules)


def _less(offer: RayOffer, bundle: Bundle) -> RayOffer:
    left = {name: n - bundle.resources.get(name, 0) for name, n in offer.resources.items()}
    return RayOffer(left, offer.labels)
