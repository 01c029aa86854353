"""Use and waits, from the trace and from what its tasks noted. No scheduler's word counts.

Times are seconds from the start of the trace. A task is a single job, a whole gang, or one task of
a sweep. The measures end when the last ordinary task starts, so every wait is a whole one.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean

from bench.sharing.trace import GPUS, Submission

Span = tuple[float, float]
# A task that is this late with the note of its end was killed, or its host stood still.
_OVERDUE = 30.0


class Unsound(Exception):
    """The trace was not played as it is written, so its figures would mean nothing."""


class Exit(enum.StrEnum):
    NOT_YET = "running"
    DONE = "done"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Run:
    """One process, on one host."""

    job: str
    task: int
    user: str
    host: str
    gpus: tuple[str, ...]
    start: float
    end: float
    """When the notes were read, if it still ran."""
    exit: Exit


@dataclass(frozen=True)
class Measures:
    in_use: float
    """The percentage of GPU time, while work waits. Preemptible work always does."""
    in_stopped_runs: float
    """The part of that percentage which went to runs that were then preempted."""
    mean_wait: float
    """Over ordinary tasks."""
    mean_wait_of_jobs: float
    """A sweep counts once, with the mean of its tasks."""
    worst_wait: float
    mean_wait_by_owner: dict[str, float]
    mean_wait_by_kind: dict[str, float]
    last_start: float
    handovers: list[float]
    """For each task that preempted, the seconds from its last victim's exit to its start."""
    victims: int
    needless_victims: int
    """Their GPUs did not go to an ordinary task that was waiting."""


def measure(trace: list[Submission], runs: list[Run]) -> Measures:
    check(trace, runs)
    jobs, began = {job.name: job for job in trace}, starts(trace, runs)
    waits = [(jobs[name], at - jobs[name].at) for (name, _), at in began.items()]
    last = max(began.values())
    spans = [(jobs[name].at, at) for (name, _), at in began.items()]
    spans += [(job.at, last) for job in trace if job.preemptible]
    victims = [run for run in runs if run.exit is Exit.STOPPED and run.end <= last]
    preemptors = _preemptors(trace, runs)
    last_exits = {task: run.end for run, task in sorted(preemptors.items(), key=_by_end)}
    return Measures(
        in_use=share_in_use(runs, spans),
        in_stopped_runs=share_in_use(victims, spans),
        mean_wait=mean(wait for _, wait in waits),
        mean_wait_of_jobs=mean(_means((job.name, wait) for job, wait in waits).values()),
        worst_wait=max(wait for _, wait in waits),
        mean_wait_by_owner=_means((job.owner, wait) for job, wait in waits),
        mean_wait_by_kind=_means((job.kind, wait) for job, wait in waits),
        last_start=last,
        handovers=[began[task] - at for task, at in last_exits.items()],
        victims=len(victims),
        needless_victims=sum(run not in preemptors for run in victims),
    )


def starts(trace: list[Submission], runs: list[Run]) -> dict[tuple[str, int], float]:
    """Of the ordinary tasks that have started. A gang has once it runs on all its hosts."""
    hosts = {job.name: job.hosts for job in trace if not job.preemptible}
    return {
        (name, task): max(run.start for run in parts)
        for (name, task), parts in _by_task(runs).items()
        if name in hosts and len(parts) >= hosts[name]
    }


def not_started(trace: list[Submission], runs: list[Run]) -> list[str]:
    began = starts(trace, runs)
    return [
        f"{job.name}[{task}]"
        for job in trace
        for task in range(len(job.seconds))
        if not job.preemptible and (job.name, task) not in began
    ]


def share_in_use(runs: list[Run], spans: list[Span]) -> float:
    """The percentage of the cluster's GPU time, during spans that may overlap."""
    apart = _merged(spans)
    used = sum(
        len(run.gpus) * max(min(run.end, end) - max(run.start, start), 0)
        for run in runs
        for start, end in apart
    )
    whole = GPUS * sum(end - start for start, end in apart)
    return 100 * used / whole if whole else float("nan")


def check(trace: list[Submission], runs: list[Run]) -> None:
    if missing := not_started(trace, runs):
        raise Unsound(f"These tasks never started: {', '.join(missing)}.")
    jobs = {job.name: job for job in trace}
    for run in runs:
        job = jobs[run.job]
        beyond = run.end - run.start - job.seconds[run.task]
        if run.user != job.owner:
            raise Unsound(f"A task of {job.owner} ran as another user: {run}")
        if len(set(run.gpus)) != job.gpus:
            raise Unsound(f"A task that asked for {job.gpus} GPUs got another number: {run}")
        if run.exit is Exit.STOPPED and not job.preemptible:
            raise Unsound(f"An ordinary task was stopped: {run}")
        if beyond > _OVERDUE or (run.exit is Exit.DONE and beyond < -0.1):
            raise Unsound(f"A task did not run for its {job.seconds[run.task]} s: {run}")
    for (name, task), parts in _by_task(runs).items():
        hosts = {run.host for run in parts}
        if not jobs[name].preemptible and not len(parts) == len(hosts) == jobs[name].hosts:
            raise Unsound(f"{name}[{task}] did not run once on each of its hosts: {parts}")
    for earlier, later in _successions(runs):
        if later.start < earlier.end:
            raise Unsound(f"A GPU was given twice: {earlier} and {later}")


def _preemptors(trace: list[Submission], runs: list[Run]) -> dict[Run, tuple[str, int]]:
    """For each victim, the ordinary task that was waiting and then got its GPU."""
    arrivals = {job.name: job.at for job in trace if not job.preemptible}
    return {
        earlier: (later.job, later.task)
        for earlier, later in _successions(runs)
        if earlier.exit is Exit.STOPPED
        and later.job in arrivals
        and arrivals[later.job] <= earlier.end
    }


def _successions(runs: list[Run]) -> list[tuple[Run, Run]]:
    """Each run with the next on the same GPU."""
    tenants = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.start, run.end)):
        for gpu in run.gpus:
            tenants[run.host, gpu].append(run)
    return [pair for in_turn in tenants.values() for pair in itertools.pairwise(in_turn)]


def _by_end(item: tuple[Run, object]) -> float:
    return item[0].end


def _by_task(runs: list[Run]) -> dict[tuple[str, int], list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[run.job, run.task].append(run)
    return parts


def _means(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for key, value in values:
        groups[key].append(value)
    return {key: mean(groups[key]) for key in sorted(groups)}


def _merged(spans: list[Span]) -> list[Span]:
    apart: list[Span] = []
    for start, end in sorted(spans):
        if apart and start <= apart[-1][1]:
            apart[-1] = (apart[-1][0], max(apart[-1][1], end))
        else:
            apart.append((start, end))
    return apart
