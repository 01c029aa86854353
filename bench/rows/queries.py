"""How soon people get their answers from a cluster with a long queue and a long history."""

import contextlib
import random
import shutil
import subprocess
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

from bench.figures import Figure, Target
from bench.systems.agents import PACKAGED, WAITING_JOB, Nodeagent
from nodeagent.codec import Codec
from nodeagent.history.records import HistoryCursor, HistoryRow
from nodeagent.history.store import HistoryStore
from nodeagent.history.summaries import JobSummary, view_in
from nodeagent.ledger.log import Log
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.task_table import Tasks
from nodeagent.state.job_filter import searched_text
from nodeagent.state.views import JobView
from tests.agents.rig import environment

WAITING, FINISHED, CANCELLED = 50_000, 1_000_000, 5000
ARRAYS, OWNERS, DAYS = 10, 10, 80
IN_A_BATCH, IN_A_WRITE = 500, 20_000
RESTS_FOR = 10.0
_QUICK = Target(plus=0.5)
_TIMED = {
    "`jobs`": "jobs",
    "`jobs --mine`": "jobs --mine",
    "`jobs --owner`, with none waiting": "jobs --owner user3",
    "a search that most jobs match": "jobs --search train.py",
    "a search for the oldest job": "jobs --search first-of-all",
    "a search that none matches": "jobs --search zebra",
    "the same, of two letters": "jobs --search zq",
    "`jobs --queue`": "jobs --queue",
    "`usage`": "usage",
    "`status`": "status",
    "`jobs --mine --json --limit 100`": "jobs --mine --json --limit 100",
}


def queries(rounds: int, waiting: int = WAITING, finished: int = FINISHED) -> list[Figure]:
    """The history has `finished` jobs, and as many tasks again in ten arrays.

    Running them would take hours. So nearly all are made from one job that did run, and are written
    into the voters' histories while the agents are stopped.
    """
    with Nodeagent(3) as system:
        endpoint = system.endpoint(system.hosts[0])
        model = endpoint.call("/v1/jobs", {"command": ["seq", "100"]})["id"]
        system.await_successes(1)
        cancelled = min(CANCELLED, waiting)
        _submit(system, cancelled)
        _time(system, "cancel --mine")
        _fill_histories(system, model, finished - cancelled - 1, finished // ARRAYS)
        _submit(system, waiting)
        time.sleep(RESTS_FOR)
        with _pauses_of_leader(system) as pauses:
            times = {
                what: [_time(system, it) for _ in range(rounds)] for what, it in _TIMED.items()
            }
            whole = _time(system, "jobs --mine --json")
    title = f"{waiting:,} waiting, {finished:,} finished"
    return [
        *(Figure(f"{title}: {it}", "s", times[it], {}, _QUICK, growth=True) for it in times),
        Figure(f"{title}: `jobs --mine --json`, whole", "s", [whole], growth=True),
        Figure(f"{title}: the leader's longest pause", "ms", [1000 * max(pauses)], growth=True),
    ]


def _words(number: int) -> tuple[str, list[str]]:
    """A name and a command, as from sweeps of a thousand jobs."""
    sweep, seed = divmod(number, 1000)
    command = ["python", "train.py", "--config", f"configs/model-{sweep % 37}/finetune.yaml"]
    return f"sweep-{sweep}-seed-{seed}", [*command, f"--lr={sweep % 9 + 1}e-4", f"--seed={seed}"]


def _submit(system: Nodeagent, count: int) -> None:
    endpoint = system.endpoint(system.hosts[0])
    jobs = (WAITING_JOB | {"name": it[0], "command": it[1]} for it in map(_words, range(count)))
    while batch := list(islice(jobs, IN_A_BATCH)):
        endpoint.call("/v1/batches", {"jobs": batch})


def _history_of(state: Path) -> Path:
    return next((state / "history").glob("*.db"))


def _fill_histories(system: Nodeagent, model: str, jobs: int, array_tasks: int) -> None:
    time.sleep(2)  # Each writes what has ended within a second.
    for agent in system.cluster:
        agent.kill()
    first, *others = (_history_of(agent.state) for agent in system.cluster)
    with contextlib.closing(HistoryStore(first)) as store:
        job = store.get(model)
        assert job is not None
        rows = _made_from(job, jobs, array_tasks)
        while some := list(islice(rows, IN_A_WRITE)):
            store.merge(some)
        cursor, versions = store.versions(HistoryCursor())
        while versions:
            cursor, versions = store.versions(cursor)
        for node in Log(system.cluster[0].ledger()).roster.voters:
            store.set_cursor(node, cursor)
    for path in others:
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        shutil.copyfile(first, path)
    for host in system.hosts:
        system.launch(host)
    system.settle()
    assert system.succeeded() > jobs


def _made_from(model: Job, jobs: int, array_tasks: int) -> Iterator[HistoryRow]:
    """A list reads only summaries, so to save minutes the single jobs share the model's record."""
    rng, span, codec = random.Random(1), DAYS * 86400, Codec[JobView](JobView)
    owners = [model.owner, *(Owner(f"user{n}", 2000 + n, 2000 + n) for n in range(1, OWNERS))]
    # In order, since SQLite then only appends to its indexes of them.
    ids = sorted(f"{number:012x}" for number in rng.sample(range(16**12), jobs + ARRAYS))
    row = HistoryRow.of(model, with_logs=True)
    view, state, summary = view_in(row.summary.brief, None), row.state, row.summary
    for number, job_id in enumerate(ids[:jobs]):
        (name, command), owner = _words(number), owners[number // 100 % OWNERS].name
        name = name if number else "first-of-all"
        at = model.submitted_at - span * (1 - number / jobs)
        end = min(at + rng.expovariate(1 / 3600), model.submitted_at)
        own = replace(
            view, id=job_id, name=name, owner=owner, command=tuple(command),
            submitted_at=at, started_at=at, ended_at=end,
        )  # fmt: skip
        text = searched_text(job_id, owner, name, command, state)
        brief = zlib.compress(codec.encode(own), 1)
        listed = JobSummary(summary.order, name, text, brief, summary.tasks)
        yield HistoryRow(
            job_id, owner, name, state, at, end, 1, row.version, False, row.record, listed
        )
    (task,) = model.tasks
    tasks = Tasks.restored(Tasks(replace(task, rank=n) for n in range(array_tasks)).stored())
    array = replace(
        model, owner=owners[3], spec=replace(model.spec, array=array_tasks), tasks=tasks
    )
    for job_id in ids[jobs:]:
        yield HistoryRow.of(replace(array, id=job_id), with_logs=True)


@contextlib.contextmanager
def _pauses_of_leader(system: Nodeagent) -> Iterator[list[float]]:
    """How long it takes, time after time, over a request that asks nothing of the ledger."""
    endpoint, pauses, over = system.endpoint(system.leader()), list[float](), False

    def ask() -> None:
        while not over:
            began = time.monotonic()
            endpoint.call("/v1/token")
            pauses.append(time.monotonic() - began)
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield pauses
        finally:
            over = True
        asking.result()


def _time(system: Nodeagent, words: str) -> float:
    """From a host that does not lead."""
    leader = system.leader()
    socket = next(agent.socket for agent in system.cluster if agent.host is not leader)
    command = [PACKAGED, "-m", "nodeagent.nodeagentctl", "--socket", socket, *words.split()]
    began = time.monotonic()
    subprocess.run(command, env=environment(), check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began
