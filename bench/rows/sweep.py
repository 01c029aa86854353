"""An array of 100,000 tasks from its submission to the history: the ledger's rules, with no I/O."""

import contextlib
import multiprocessing
import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.figures import Figure, Target
from nodeagent.cluster.lookup import find_attempt
from nodeagent.history.records import HistoryRow, job_in
from nodeagent.model.reports import TAIL_BYTES, AttemptReport, Ending, Phase
from nodeagent.model.spec import MAX_ARRAY_TASKS, MAX_PLACED_OF_AN_ARRAY
from nodeagent.model.task import Attempt
from nodeagent.state.command import Command
from nodeagent.state.job_commands import Cancel, Erase, Observe
from nodeagent.state.replica import SNAPSHOT, SnapshotState
from tests.schedule import harness

FAILS_EVERY = 20
# Half of the time after which followers begin an election.
SHORT_STEP = Target(plus=175, of_worst=True)


class _TimedCluster(harness.Cluster):  # type: ignore[misc]
    """A step is one command, or one scheduling pass."""

    def __init__(self, hosts: int) -> None:
        self.longest = 0.0
        super().__init__(hosts, level=2)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        began = time.process_time()
        yield
        self.longest = max(self.longest, 1000 * (time.process_time() - began))

    def commit(self, command: Command) -> object:
        with self._step():
            return super().commit(command)

    def work(self) -> None:
        with self._step():
            super().work()

    def elect(self) -> None:
        with self._step():
            super().elect()


def large_sweep(rounds: int) -> list[Figure]:
    samples = defaultdict[tuple[str, str], list[float]](list)
    for _ in range(rounds):
        # In this process, what earlier rows have freed would hide the growth in memory.
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            for title, unit, value in fresh.apply(_round):
                samples[title, unit].append(value)
    return [
        Figure(
            f"100,000 tasks: {title}",
            unit,
            values,
            {},
            SHORT_STEP if "step" in title else None,
            growth=True,
        )
        for (title, unit), values in samples.items()
    ]


def _round() -> list[tuple[str, str, float]]:
    return [*_to_its_end(MAX_ARRAY_TASKS), _cancelled()]


def _to_its_end(size: int) -> Iterator[tuple[str, str, float]]:
    cluster, rng = _TimedCluster(8), random.Random(0)
    memory, began = _resident_megabytes(), time.process_time()
    job = cluster.submit(gpus=1, array=size)
    while cluster.live():
        for node in cluster.state.hosts:
            cluster.now += rng.random()
            live = list(cluster.state.live_on(node).values())
            started = [
                replace(it.report, phase=Phase.RUNNING, started_at=cluster.now) for it in live
            ]
            cluster.do(Observe(node, tuple(started)))
            cluster.do(Observe(node, tuple(_ending(it, cluster.now, rng) for it in live)))
            if any(it.key.rank == size // 2 for it in live):
                cluster.elect()
    yield "CPU for each task", "ms", 1000 * (time.process_time() - began) / size
    yield "the memory that they take", "MB", _resident_megabytes() - memory
    began = time.process_time()
    SNAPSHOT.decode(SNAPSHOT.encode(SnapshotState(state=cluster.state.freeze())))
    yield "a snapshot, written and read", "ms", 1000 * (time.process_time() - began)
    row = HistoryRow.of(*cluster.state.for_history)
    yield "their row in the history", "MB", len(row.record) / 1e6
    began = time.process_time()
    assert find_attempt(job_in(row.record), size - FAILS_EVERY, None).report.exit_code == 1
    yield "finding one task in that row", "ms", 1000 * (time.process_time() - began)
    cluster.do(Erase(job, harness.ROOT))
    yield "the leader's longest step", "ms", cluster.longest


def _ending(attempt: Attempt, at: float, rng: random.Random) -> AttemptReport:
    """With a full tail that compresses only by half, as a log of numbers does."""
    return replace(
        attempt.report,
        phase=Phase.ENDED,
        started_at=at,
        ended_at=at + 600 + rng.random(),
        ending=Ending.EXITED,
        exit_code=int(attempt.key.rank % FAILS_EVERY == 0),
        tail=rng.randbytes(TAIL_BYTES // 2).hex().encode(),
        log_size=rng.randrange(TAIL_BYTES, 2**20),
    )


def _cancelled() -> tuple[str, str, float]:
    cluster = _TimedCluster(25)
    job = cluster.submit(array=MAX_ARRAY_TASKS)
    assert len(cluster.live()) == MAX_PLACED_OF_AN_ARRAY
    cluster.longest = 0.0
    cluster.do(Cancel(job, harness.ROOT))
    return f"the step that cancels them while {len(cluster.live()):,} run", "ms", cluster.longest


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
