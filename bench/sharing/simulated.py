"""Plays the trace of the row `sharing` against the scheduler alone, in simulated time.

Tasks start and stop at once. It needs no root, and shows what a change of policy does.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from statistics import mean

from bench.sharing import trace as traces
from bench.sharing.measures import Exit, Measures, Run, measure, not_started
from bench.sharing.trace import GPUS_OF_HOST, HOSTS, Submission
from nodeagent.levels import LEVEL
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Phase
from tests.schedule import harness

_GIVE_UP_AT = 10 * traces.SECONDS


def play(trace: list[Submission]) -> list[Run]:
    """Until every ordinary task has started."""
    cluster = harness.Cluster(HOSTS, gpus=GPUS_OF_HOST, level=LEVEL)
    zero = cluster.now
    coming = list(reversed(trace))
    jobs: dict[str, Submission] = {}
    runs: dict[AttemptKey, Run] = {}

    def act_as_a_host() -> bool:
        now = round(cluster.now - zero, 6)  # Or a job could start a hair before it comes.
        for attempt in cluster.live():
            key = attempt.key
            if key not in runs:
                job = jobs[key.job]
                task = key.rank if job.kind == "sweep" else 0
                where, end = (attempt.host, attempt.report.gpus), now + job.seconds[task]
                runs[key] = Run(job.name, task, job.owner, *where, now, end, Exit.NOT_YET)
                cluster.report(attempt, phase=Phase.RUNNING, ready=True, started_at=cluster.now)
            elif zero + runs[key].end <= cluster.now:
                runs[key] = replace(runs[key], end=now, exit=Exit.DONE)
                cluster.end_attempt(attempt)
            elif attempt.stop is not None:
                runs[key] = replace(runs[key], end=now, exit=Exit.STOPPED)
                cluster.end_attempt(attempt, 143)
            else:
                continue
            return True
        return False

    while (coming or not_started(trace, list(runs.values()))) and cluster.now < zero + _GIVE_UP_AT:
        due = [run.end for run in runs.values() if run.exit is Exit.NOT_YET]
        due.append(coming[-1].at if coming else _GIVE_UP_AT)
        cluster.now = min(zero + min(due), cluster.scheduler.next_deadline(cluster.now))
        cluster.settle()
        if coming and zero + coming[-1].at <= cluster.now:
            job = coming.pop()
            jobs[cluster.submit(job.owner, **_keys(job))] = job
        while act_as_a_host():
            pass
    return list(runs.values())


def _keys(job: Submission) -> dict[str, object]:
    return {
        "gpus": job.gpus,
        "nodes": job.hosts if job.kind == "gang" else None,
        "array": len(job.seconds),
        "timeout": 60.0 * job.limit_minutes,
        "preemptible": job.preemptible,
    }


_COLUMNS: dict[str, Callable[[Measures], float]] = {
    "in use %": lambda it: it.in_use,
    "mean wait": lambda it: it.mean_wait,
    "of jobs": lambda it: it.mean_wait_of_jobs,
    "singles": lambda it: it.mean_wait_by_kind["single"],
    "sweeps": lambda it: it.mean_wait_by_kind["sweep"],
    "gangs": lambda it: it.mean_wait_by_kind["gang"],
    "worst": lambda it: it.worst_wait,
    "last start": lambda it: it.last_start,
}
_PREEMPTION_COLUMNS: dict[str, Callable[[Measures], float]] = {
    "victims": lambda it: it.victims,
    "needless": lambda it: it.needless_victims,
    "handover": lambda it: max(it.handovers, default=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sharing.simulated", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[traces.SEED])
    parser.add_argument("--preemptible", action="store_true", help="add the preemptible work")
    options = parser.parse_args()
    columns = _COLUMNS | (_PREEMPTION_COLUMNS if options.preemptible else {})
    print("seed", *(f"{title:>10}" for title in columns))
    rows = []
    for seed in options.seeds:
        trace = traces.draw(seed)
        if options.preemptible:
            trace = traces.with_preemptible(trace, seed)
        measures = measure(trace, play(trace))
        rows.append([column(measures) for column in columns.values()])
        print(f"{seed:4}", *(f"{value:10.1f}" for value in rows[-1]), flush=True)
    if len(rows) > 1:
        print("mean", *(f"{mean(values):10.1f}" for values in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
