"""What a long history costs three real agents."""

import contextlib
import secrets
import subprocess
import time
from dataclasses import replace

from bench import usage
from bench.figures import LINEAR, Figure, Target
from bench.systems.agents import PACKAGED, WAITING_JOB, Nodeagent
from nodeagent.history.records import HistoryRow
from nodeagent.history.store import HistoryStore
from tests.agents.rig import environment

SIZES = (100_000, 1_000_000)
ARRAYS, ARRAY_TASKS = 50, 1000
AT_A_TIME = 5000
COPIED_WITHIN = 1200.0
TRIMMED_WITHIN = 25.0
_VERBS = ("logs", "wait")
_QUICK = Target(plus=0.5, of_worst=True)


def history(rounds: int) -> list[Figure]:
    """Running a million tasks would take hours, so most are copies of one job that did run.

    They are written into one voter's history, from which the others copy them as they would after
    an absence. Each size ends with arrays that really pass through the ledger.
    """
    memory, disk, times = [], [], []
    with Nodeagent(3) as system:
        endpoint = system.endpoint(system.hosts[0])
        oldest = endpoint.call("/v1/jobs", {"command": ["seq", "20000"]})["id"]
        model = endpoint.call("/v1/jobs", {"command": ["seq", "100"]})["id"]
        system.await_successes(2)
        for smaller, size in zip((0, *SIZES), SIZES, strict=False):
            _add_copies(system, model, size - smaller - ARRAYS * ARRAY_TASKS)
            endpoint = system.endpoint(system.hosts[0])  # The agent has hung up on the idle one.
            for _ in range(ARRAYS):
                array = endpoint.call("/v1/jobs", WAITING_JOB | {"array": ARRAY_TASKS})["id"]
                endpoint.call(f"/v1/jobs/{array}/cancel", {})
            system.patiently(lambda: _all_equal(system), "every voter's copy", COPIED_WITHIN)
            time.sleep(TRIMMED_WITHIN)
            pids = [process.pid for process in system.processes.values()]
            memory.append([max(usage.memory_mib(pid, "Rss") for pid in pids)])
            disk.append([max(usage.disk_mib(agent.state) for agent in system.cluster)])
            times = [[_time(system, verb, oldest) for _ in range(rounds)] for verb in _VERBS]
    title, smaller_title = f"{SIZES[1]:,} finished tasks", f"{SIZES[0]:,}"
    sizes = (("an agent's RSS", memory, Target(1.1)), ("its disk use", disk, LINEAR))
    return [
        *(
            Figure(f"{title}: {what}", "MiB", large, {smaller_title: small}, target, growth=True)
            for what, (small, large), target in sizes
        ),
        *(
            Figure(f"{title}: `{verb}` for the oldest", "s", each, {}, _QUICK, growth=True)
            for verb, each in zip(_VERBS, times, strict=True)
        ),
    ]


def _stores(system: Nodeagent) -> list[contextlib.closing[HistoryStore]]:
    paths = (next((agent.state / "history").glob("*.db")) for agent in system.cluster)
    return [contextlib.closing(HistoryStore(path)) for path in paths]


def _add_copies(system: Nodeagent, model: str, count: int) -> None:
    with contextlib.ExitStack() as closing:
        store, *_ = map(closing.enter_context, _stores(system))
        job = system.patiently(lambda: store.get(model), "the job to be stored")
        for start in range(0, count, AT_A_TIME):
            now = time.time()
            ids = (secrets.token_hex(6) for _ in range(min(AT_A_TIME, count - start)))
            store.merge(
                [
                    HistoryRow.of(replace(job, id=each, submitted_at=now, ended_at=now))
                    for each in ids
                ]
            )


def _all_equal(system: Nodeagent) -> bool:
    time.sleep(1)
    with contextlib.ExitStack() as closing:
        first, *others = (closing.enter_context(each).counts() for each in _stores(system))
    return all(counts == first for counts in others)


def _time(system: Nodeagent, verb: str, job: str) -> float:
    socket = system.cluster[-1].socket
    began = time.monotonic()
    command = [PACKAGED, "-m", "nodeagent.nodeagentctl", "--socket", socket, verb, job]
    subprocess.run(command, env=environment(), check=True, capture_output=True)
    return time.monotonic() - began
