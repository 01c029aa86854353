"""Whether heavy use makes three voters hold an election. Each raises the ledger's term."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench import usage
from bench.crowd import at_once, clients
from bench.figures import Figure, Target
from bench.systems.agents import WAITING_JOB, Nodeagent
from bench.systems.endpoint import Endpoint
from nodeagent.client.connection import route
from nodeagent.ledger.records import Stored
from nodeagent.ledger.store import Store
from tests.system.testbed import Host

CLIENTS = 64
JOBS = 5000
LARGE_JOBS, LARGE_JOB_BYTES = 400, 100_000
STREAMS, STREAM_SECONDS = 12, 5


def bursts(rounds: int) -> list[Figure]:
    kinds = {
        f"{JOBS:,} submissions by {CLIENTS} clients": _submissions,
        f"snapshots of a {LARGE_JOBS * LARGE_JOB_BYTES // 10**6} MB queue": _snapshots,
        f"{STREAMS} streams of a job's endless output": _streams,
    }
    return [
        Figure(
            f"Elections during {title}",
            "",
            [_elections(burst) for _ in range(rounds)],
            target=Target(of_worst=True),
            growth=True,
        )
        for title, burst in kinds.items()
    ]


def _elections(burst: Callable[[Nodeagent], None]) -> float:
    with Nodeagent(3) as system:
        before = max(_ledger(system, host).ballot.term for host in system.hosts)
        burst(system)
        system.settle()
        for agent in system.cluster:
            agent.freeze()
        return max(_ledger(system, host).ballot.term for host in system.hosts) - before


def _ledger(system: Nodeagent, host: Host) -> Stored:
    """From a copy, so that the agent's own is not touched."""
    with tempfile.TemporaryDirectory() as folder:
        for pattern in ("ledger.db", "ledger.db-wal", "ledger.db-snapshot-*"):
            for path in system.cluster[host.name].state.glob(pattern):
                shutil.copy(path, folder)
        store = Store(Path(folder, "ledger.db"))
        try:
            return store.load()
        finally:
            store.close()


def _submissions(system: Nodeagent) -> None:
    clients(system, system.write, JOBS, count=CLIENTS)


def _snapshots(system: Nodeagent) -> None:
    """A voter is away until the leader has only a snapshot to give it."""
    leader = system.leader()
    absent = next(host for host in system.hosts if host is not leader)
    system.cluster[absent.name].kill()

    def submit(job: object, count: int) -> None:
        def one(endpoint: Endpoint) -> None:
            endpoint.call("/v1/jobs", job)

        clients(system, one, count, through=[leader])

    submit(WAITING_JOB, 2000)
    submit(WAITING_JOB | {"env": {"BALLAST": "x" * LARGE_JOB_BYTES}}, LARGE_JOBS)
    time.sleep(2)
    system.launch(absent)
    state = system.cluster[absent.name].state
    system.patiently(lambda: usage.disk_mib(state) * 2**20 > LARGE_JOBS * LARGE_JOB_BYTES, "it")
    time.sleep(2)
    system.settle()
    assert _ledger(system, absent).snapshot.index, "the voter has no snapshot"


def _streams(system: Nodeagent) -> None:
    """The job is on the leader's host, and is read through every host."""
    agent = system.cluster[system.leader().name]
    job = agent.submit("exec yes", node=agent.name)
    agent.await_state(job, "running")
    until = time.monotonic() + STREAM_SECONDS

    def read(number: int) -> None:
        client = system.cluster[number % 3].client
        with client.open("GET", route("jobs", job, "logs", follow=1)) as stream:
            while time.monotonic() < until:
                assert stream.read(2**16), "a stream ended"

    at_once(read, range(STREAMS))
    agent.client.post(route("jobs", job, "cancel"))
