"""Ray Train, Tune and Serve, from a power cut of the head's host while they have work on it."""

import contextlib
import time
from collections.abc import Iterator

from bench.figures import Figure, Target
from bench.systems.base import Missing
from tests.agents.rig import Cluster
from tests.system.ray import libraries
from tests.system.ray.rig import VENV, Lab, start_commands
from tests.system.testbed import Network
from tests.system.testbed.sshd import Server

WITHIN = Target(plus=30)
SERVE_WATCHED_FOR = 45.0
"""Only then does a driver ask whether Serve has mended itself, since that takes CPU from it."""


def train(rounds: int) -> list[Figure]:
    times = [_resume("train.py") for _ in range(rounds)]
    return [Figure("Head's host lost → Ray Train's next step", "s", times, target=WITHIN)]


def tune(rounds: int) -> list[Figure]:
    times = [_resume("tune.py") for _ in range(rounds)]
    return [Figure("Head's host lost → its Tune trial runs again", "s", times, target=WITHIN)]


def serve(rounds: int) -> list[Figure]:
    runs = [_call_throughout() for _ in range(rounds)]
    return [
        Figure(
            "Head's host lost: Serve requests that fail on other hosts",
            "",
            [len(callers.failed) for callers in runs],
            target=Target(of_worst=True),
        ),
        Figure(
            "Head's host lost: the slowest of those requests",
            "s",
            [max(each.seconds for each in callers.requests) for callers in runs],
        ),
    ]


@contextlib.contextmanager
def _three_hosts() -> Iterator[tuple[Lab, Server, Server, Server]]:
    """With the head's, its standby, and one for drivers."""
    if not libraries.has_libraries():
        raise Missing(f"Ray's libraries are not in {VENV}; `make bench` installs them.")
    with Network() as network:
        lab = Lab(network, Cluster(network.folder))
        first, second = lab.add_servers(2)
        (last,) = lab.add_servers(1, head_priority=0)
        lab.join()
        lab.apply(**start_commands(head=""))
        head = lab[lab.await_ready()["head"]]
        yield lab, head, second if head is first else first, last


def _cut_power(server: Server) -> float:
    server.host.cut()
    cut_at = time.time()
    server.host.power_cut()
    return cut_at


def _resume(program: str) -> float:
    with _three_hosts() as (lab, head, standby, last):
        training = libraries.Training(lab, program, last, [head, standby])
        training.await_checkpoints()
        cut_at = _cut_power(head)
        step = training.await_new_process(cut_at)
    assert step["epoch"] > 0, "it did not go on from a checkpoint"
    return float(step["at"] - cut_at)


def _call_throughout() -> libraries.Callers:
    with _three_hosts() as (lab, head, standby, last):
        libraries.start_serve(lab, last, [head, standby])
        with libraries.Callers([standby, last], libraries.SERVE_PORT) as callers:
            time.sleep(5)
            _cut_power(head)
            time.sleep(SERVE_WATCHED_FOR)
            libraries.await_replicas(lab, last, 2, without=head)
    print(f"ray-serve: {len(callers.requests)} requests", *callers.failed[:5], sep="\n")
    return callers
