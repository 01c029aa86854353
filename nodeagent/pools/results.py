"""Getting users' results off the hosts that a pool will switch off.

- They leave a host whose disk goes with it soon after each task, and any other at its drain.
- They go to a host that may be head and that no pool switches off: the first that takes them.
- Whatever keeps a host on for its results is a problem in `status`.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

import structlog

from nodeagent import clock
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview, Problem
from nodeagent.codec import Extension
from nodeagent.daemon.calls import Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.feature import Chore, Feature, FeatureContext, FeatureStatus
from nodeagent.daemon.moves import HELD, TAKE, Held, TakeFrom, UsersOnly
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.net.streams import LinkError
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import work_on
from nodeagent.pools.records import Power
from nodeagent.sizes import rounded
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.moves import Emptied, leaves_results
from nodeagent.values import format_duration
from nodeagent.wording import listed

LOOK_EVERY = 1.0
CHECK_CUSTODIAN_EVERY = 15.0
ANSWERS_WITHIN = 20.0
FIRST_BACKOFF, LONGEST_BACKOFF = 2.0, 60.0
MOVES_AT_ONCE = 4
NOT_MOVED = "results_not_moved"

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Holder:
    node: str
    name: str
    is_source: bool = False
    """Its results are to be moved, sooner or later."""
    is_emptied: bool = False
    mark: int | None = None
    """Set if it is marked, and has no user's task."""
    custodians: tuple[str, ...] = ()
    """The nodes to try, in order."""


@dataclass(frozen=True, slots=True)
class MovePlan:
    only: UsersOnly
    holders: tuple[Holder, ...]


@dataclass(frozen=True, slots=True)
class GetMovePlan(LedgerQuery):
    pass


@dataclass(frozen=True, slots=True)
class Failures:
    by_node: dict[str, str]


MOVE_ALL = Service("moves.all", MovePlan, Failures)
PLAN = Service("moves.plan", GetMovePlan, MovePlan)
_Problems = tuple[Problem, ...]
PROBLEMS = Extension[_Problems](Overview, "move_problems", _Problems, ())
WARNINGS = Extension[_Problems](Overview, "move_warnings", _Problems, ())


def _may_keep(state: ClusterState, host: Host) -> bool:
    """It may be head, and no pool switches it off."""
    if pool := FLEET.of(state).pool_of(host.name):
        names = pool.spec.hosts
        if host.name not in names or pool.spec.least < len(names):
            return False
    return host.facts.head_priority > 0 and host.facts.level >= 2


def plan_moves(state: ClusterState, hosts: Sequence[Host]) -> MovePlan:
    custodians = [
        host
        for host in state.members()
        if _may_keep(state, host) and not (host.silent or state.is_retiring(host.name))
    ]

    def holder(host: Host) -> Holder:
        is_source = state.gives_up_results(host.name) and not _may_keep(state, host)
        busy = any(leaves_results(state, state.jobs[key.job]) for key in state.live_on(host.id))
        unmoved, known = state.moves.unmoved.get(host.id), state.moves.custodians_of(host.name)
        order = sorted(custodians, key=lambda it: (it.name not in known, it.id == state.lease.node))
        mark = unmoved.mark if unmoved and not busy else None
        return Holder(
            host.id,
            host.name,
            is_source,
            state.is_emptied(host),
            mark,
            tuple(it.id for it in order),
        )

    jobs = (*state.services.values(), *state.retired())
    without = tuple(job.id for job in jobs if not leaves_results(state, job))
    return MovePlan(UsersOnly(without), tuple(map(holder, hosts)))


async def look(cluster: Cluster, holder: Holder, only: UsersOnly) -> Held:
    try:
        async with asyncio.timeout(ANSWERS_WITHIN):
            (held,) = await cluster.calls.gather(holder.node, HELD, only)
    except (LinkError, TimeoutError):
        raise Refusal("host_silent", f"{holder.name} does not say what it holds") from None
    return held


async def _move(cluster: Cluster, holder: Holder, only: UsersOnly) -> str | None:
    """Says why, if no custodian took all that is ready."""
    failures = []
    for custodian in holder.custodians:
        try:
            question = TakeFrom(holder.node, holder.name, only)
            (taken,) = await cluster.calls.gather(custodian, TAKE, question)
            failure = taken.failure
        except LinkError:
            failure = f"{cluster.peers.name_of(custodian)} stopped answering"
        except Refusal as refusal:
            failure = refusal.message.rstrip(".")
        if failure is None:
            return None
        failures.append(failure)
    none = "no host that may be head is up, and stays on, to take them"
    return "; ".join(list(dict.fromkeys(failures))[:3]) or none


async def _move_all(cluster: Cluster, plan: MovePlan) -> Failures:
    failures, turns = dict[str, str](), asyncio.Semaphore(MOVES_AT_ONCE)

    async def move(holder: Holder) -> None:
        give_up_at = clock.now() + ANSWERS_WITHIN
        # A task that has just ended is put away within moments, and a reader may finish.
        while True:
            try:
                held = await look(cluster, holder, plan.only)
            except Refusal:
                return
            async with turns:
                if held.shares and (failure := await _move(cluster, holder, plan.only)):
                    failures[holder.node] = failure
                    return
            if holder.mark is None or not (held.shares or held.unfinished):
                return
            if clock.now() > give_up_at:
                return
            await asyncio.sleep(0.2)

    await asyncio.gather(*(move(it) for it in plan.holders if it.is_source and not it.is_emptied))
    return Failures(failures)


@dataclass(slots=True)
class _Progress:
    """Of one source, as this leader knows it."""

    held: Held = field(default_factory=Held)
    failure: str | None = None
    backoff: float = 0.0
    next_move_at: float = 0.0
    next_check_at: float = 0.0
    looking: bool = False


class ResultMover(Feature):
    def __init__(self) -> None:
        self._progress: dict[str, _Progress] = {}

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        async def answer(query: GetMovePlan) -> AsyncGenerator[MovePlan, None]:
            state = query.answerer(context.driver.node).replica.state
            yield plan_moves(state, list(state.members()))

        moving: asyncio.Task[Failures] | None = None

        async def move_all(plan: MovePlan) -> AsyncGenerator[Failures, None]:
            """It goes on if its caller hangs up, and whoever asks meanwhile waits for it."""
            nonlocal moving
            if moving is None or moving.done():
                moving = context.background.spawn(_move_all(context.cluster, plan))
            yield await asyncio.shield(moving)

        context.cluster.calls.serve(PLAN, answer)
        context.cluster.calls.serve(MOVE_ALL, move_all)
        return [lambda: self._run(context)]

    async def _run(self, context: FeatureContext) -> None:
        driver, turns = context.driver, asyncio.Semaphore(MOVES_AT_ONCE)
        while True:
            await driver.pause_until_leading(LOOK_EVERY)
            state = driver.node.replica.state
            due = [host for host in state.members() if _is_due(state, host)]
            self._progress = {it.id: self._progress.get(it.id) or _Progress() for it in due}
            due = [host for host in due if not (host.silent or self._progress[host.id].looking)]
            staying = {it.id for it in due if _may_keep(state, it) and not _drains(state, it)}
            resting = {it for it in staying if clock.now() < self._progress[it].next_check_at}
            if not (due := [host for host in due if host.id not in resting]):
                continue
            plan = plan_moves(state, due)
            for holder in plan.holders:
                progress = self._progress[holder.node]
                progress.looking = True
                context.background.spawn(
                    _check_custodian(context.cluster, holder, plan, progress)
                    if holder.node in staying
                    else _advance(context.cluster, holder, plan, progress, turns)
                )

    def extend(self, overview: Overview, node: Node) -> None:
        state, problems, warnings = node.replica.state, list[Problem](), list[Problem]()
        for host in state.members() if node.leader else ():
            if state.awaits_move(host):
                for keeps_on, problem in _trouble(state, host, self._progress.get(host.id)):
                    (problems if keeps_on else warnings).append(problem)
        PROBLEMS.put(overview, tuple(problems))
        WARNINGS.put(overview, tuple(warnings))

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        return FeatureStatus(problems=PROBLEMS.of(overview), warnings=WARNINGS.of(overview))


def _is_due(state: ClusterState, host: Host) -> bool:
    if host.id not in state.moves.unmoved or not state.gives_up_results(host.name):
        return False
    return _drains(state, host) or not state.keeps_disk(host.name)


def _drains(state: ClusterState, host: Host) -> bool:
    return FLEET.of(state).power_of(host.name) is Power.DRAINING


async def _check_custodian(
    cluster: Cluster, holder: Holder, plan: MovePlan, progress: _Progress
) -> None:
    """One that is known to hold nothing can be replaced if it falls silent."""
    try:
        with contextlib.suppress(Refusal):
            held = await look(cluster, holder, plan.only)
            if held == Held() and holder.mark is not None:
                await cluster.submit(Emptied(holder.node, holder.mark))
    finally:
        progress.next_check_at, progress.looking = clock.now() + CHECK_CUSTODIAN_EVERY, False


async def _advance(
    cluster: Cluster, holder: Holder, plan: MovePlan, progress: _Progress, turns: asyncio.Semaphore
) -> None:
    try:
        progress.held = await look(cluster, holder, plan.only)
        if progress.held.shares and clock.now() >= progress.next_move_at:
            async with turns:
                began = clock.now()
                progress.failure = await _move(cluster, holder, plan.only)
            if progress.failure:
                log.warning("results not moved", host=holder.name, cause=progress.failure)
                progress.backoff = min(2 * progress.backoff or FIRST_BACKOFF, LONGEST_BACKOFF)
                # A long copy that fails at its end must not take all of the network.
                progress.next_move_at = clock.now() + max(progress.backoff, clock.now() - began)
            progress.held = await look(cluster, holder, plan.only)
        if not progress.held.shares:
            progress.failure, progress.backoff, progress.next_move_at = None, 0.0, 0.0
        if progress.held == Held() and holder.mark is not None:
            await cluster.submit(Emptied(holder.node, holder.mark))
    except Refusal as refusal:
        progress.failure = refusal.message.rstrip(".")
    finally:
        progress.looking = False


def _trouble(
    state: ClusterState, host: Host, progress: _Progress | None
) -> Iterator[tuple[bool, Problem]]:
    """Each with whether it keeps the host on."""
    pool, name, now = FLEET.of(state).pool_of(host.name), host.name, time.time()
    assert pool is not None
    machine, shape = pool.machines[name], pool.spec.instance_shape
    kind = f" ({shape.instance_type})" if shape and shape.instance_type else ""
    cost = f"{name}{kind} stays on, and {'is paid for' if shape else 'draws power'}"
    if host.silent_since is not None:
        if now - host.silent_since >= pool.spec.lost_after and not work_on(state, host):
            message = (
                f"{cost}: it is not answering, and may have results that would go with its disk. "
                f"Bring its agent back, or give them up with `nodeagentctl node forget {name}`."
            )
            yield True, Problem(NOT_MOVED, message, host.silent_since, name)
        return
    progress, drains = progress or _Progress(), machine.power is Power.DRAINING
    since = machine.since if drains else None
    if drains and progress.held.containers:
        message = (
            f"{cost}, since {listed(progress.held.containers, 3)} there has a task's files that "
            "could not be copied out. On that host, get them with `docker cp`, and then run "
            "`docker rm`."
        )
        yield True, Problem(NOT_MOVED, message, since, name)
    for each in progress.held.unsaved[:3]:
        effect = f"{cost}, since" if drains else f"{name} may go at any time, and"
        message = (
            f"{effect} what {each.owner}'s job {each.job} wrote in its folders was not all saved: "
            f"{each.why}. The job's log says where. Copy it from that host, as with scp, and then "
            f"run `nodeagentctl rm {each.job}`."
        )
        yield drains, Problem(NOT_MOVED, message, since, name)
    why = progress.failure
    if drains and not work_on(state, host) and now - machine.since >= pool.spec.stop_timeout:
        slow = f"they are still being moved or read after {format_duration(pool.spec.stop_timeout)}"
        why = why or (None if progress.held.containers or progress.held.unsaved else slow)
    if why:
        effect = f"{cost}, since its" if drains else f"{name} may go at any time, and its"
        message = f"{effect} results have not been moved: {why}.{_advice(progress.held)}"
        yield drains, Problem(NOT_MOVED, message, since, name)


def _advice(held: Held) -> str:
    if not held.shares:
        return ""
    shares = listed((f"{rounded(it.size)} of {it.owner}'s" for it in held.shares), 3)
    jobs = f"{'jobs' if len(held.jobs) > 1 else 'job'} {listed(held.jobs, 3)}"
    return (
        f" It holds {shares}, from {jobs}. Get them with `nodeagentctl cp JOB: DEST`, and then "
        "delete them with `nodeagentctl rm JOB`."
    )
