"""Sizes that one machine cannot run for real: the production rules, on the simulator's time."""

import functools
import random
import time
from collections.abc import Callable
from statistics import mean
from typing import Any
from unittest import mock

from bench.figures import FLAT, LINEAR, Figure
from nodeagent.cluster.messages import ENVELOPE, Envelope
from nodeagent.gossip.messages import MESSAGES
from nodeagent.model.spec import JobSpec
from tests.schedule import harness
from tests.sim import progress
from tests.sim.executor import program
from tests.sim.scenario import Scenario
from tests.sim.world import World

ROUND_SECONDS = 3
JOBS = 20


def simulated(rounds: int) -> list[Figure]:
    (few_sent, few_cost), (sent, cost) = _cluster(100, rounds), _cluster(1000, rounds)
    title = "1,000 simulated hosts"
    return [
        Figure(f"{title}: a non-voter sends", "B/s", sent, {"100": few_sent}, FLAT, growth=True),
        Figure(
            f"{title}: the leader's CPU for a job",
            "ms",
            cost,
            {"100": few_cost},
            LINEAR,
            growth=True,
        ),
    ]


def _cluster(size: int, rounds: int) -> tuple[list[float], list[float]]:
    world = World(Scenario.quiet(*[1] * size), random.Random(0))
    world.silences.stepped = lambda agent: None  # This judge looks at every host in each step.
    progress.wait(world, lambda: progress.unsettled(world) or _strangers(world))
    world.timeline.run(ROUND_SECONDS)
    sent = [_bytes_each_second(world) for _ in range(rounds)]
    return sent, [_leader_milliseconds(world) for _ in range(rounds)]


def _strangers(world: World) -> str | None:
    known = (len(host.agent.membership.members) == len(world.hosts) for host in world.hosts)
    return None if all(known) else "some hosts have not heard of all"


def _bytes_each_second(world: World) -> float:
    """The mean over non-voters, of messages alone: no headers, and no sealing."""
    voters, carry = world.history.roster.voters, world.network.carry
    sent = {host: 0 for host in world.hosts if host.disk.node not in voters}

    def count(sender: Any, receiver: Any, deliver: Any, *arguments: Any) -> None:
        if sender in sent:
            message = arguments[-1]
            encoded = (
                ENVELOPE.encode(message) if type(message) is Envelope else MESSAGES.encode(message)
            )
            sent[sender] += len(encoded)
        carry(sender, receiver, deliver, *arguments)

    with mock.patch.object(world.network, "carry", count):
        world.timeline.run(ROUND_SECONDS)
    return mean(sent.values()) / ROUND_SECONDS


def _leader_milliseconds(world: World) -> float:
    """Its steps' CPU time in a round with some jobs, idle work included, for each job."""
    node = next(host.agent.node for host in world.hosts if host.agent.node.leader)
    step, spent = node.step, []

    def timed(now: float) -> Any:
        began = time.process_time()
        result = step(now)
        spent.append(time.process_time() - began)
        return result

    with mock.patch.object(node, "step", timed):
        jobs = [world.users.submit(JobSpec(program(0.02))) for _ in range(JOBS)]
        world.timeline.run(ROUND_SECONDS)  # The model pulls some images for 2 s.
    assert all(world.promises.runs[job.id] for job in jobs), "a job did not run"
    return 1000 * sum(spent) / JOBS


def scheduler(rounds: int) -> list[Figure]:
    """The scheduler alone, with every GPU taken and jobs that wait for four."""
    sizes = ((100, 1000), (100, 10_000), (1000, 1000))
    clusters = [_full_cluster(*size) for size in sizes]

    def place_next(cluster: harness.Cluster) -> Callable[[], None]:
        return functools.partial(cluster.end_attempt, cluster.live()[0])

    def begin_afresh(cluster: harness.Cluster) -> Callable[[], None]:
        cluster.elect()
        return functools.partial(cluster.settle)

    figures = []
    for title, prepare in (
        ("the pass after a task ends", place_next),
        ("a new leader's first pass", begin_afresh),
    ):
        # The sizes take turns, so that a change in the machine's speed strikes all alike.
        turns = [[_milliseconds(prepare(cluster)) for cluster in clusters] for _ in range(rounds)]
        base, queued, hosts = map(list, zip(*turns, strict=True))
        figures += [
            Figure(f"10,000 queued: {title}", "ms", queued, {"1,000": base}, LINEAR, growth=True),
            Figure(
                f"1,000 simulated hosts: {title}",
                "ms",
                hosts,
                {"100": base},
                LINEAR,
                growth=True,
            ),
        ]
    return figures


def _full_cluster(hosts: int, queued: int) -> harness.Cluster:
    cluster = harness.Cluster(hosts)
    for _ in range(2 * hosts + queued):
        cluster.commit(cluster.submission(gpus=4))
    cluster.settle()
    return cluster


def _milliseconds(action: Callable[[], None]) -> float:
    began = time.process_time()
    action()
    return 1000 * (time.process_time() - began)
