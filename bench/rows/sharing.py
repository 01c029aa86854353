"""How full five owners keep 32 GPUs, and how long they wait, under nodeagent and Slurm.

Four clusters play the same trace side by side, each in a network of its own.
"""

import contextlib
import functools
import itertools
import json
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict

from bench.figures import Figure, Target
from bench.results import ROOT
from bench.sharing import trace as traces
from bench.sharing.lab import Lab
from bench.sharing.measures import Measures, measure
from bench.sharing.trace import Submission
from bench.systems.sharing_agents import SharingAgents
from bench.systems.sharing_slurm import SharingSlurm

RESULTS = ROOT / "build/sharing"
OURS, FILLED, SLURM, TUNED = "nodeagent", "nodeagent with preemptible work", "Slurm", "tuned Slurm"
CLUSTERS: dict[str, Callable[[], Lab]] = {
    SLURM: functools.partial(SharingSlurm, tuned=False),
    TUNED: functools.partial(SharingSlurm, tuned=True),
    FILLED: SharingAgents,
    OURS: SharingAgents,
}
# Otherwise all four would want the CPUs at the very same moments.
_SECONDS_APART = 3.0


def sharing(rounds: int, seconds: float = traces.SECONDS) -> list[Figure]:
    trace = [job for job in traces.draw() if job.at <= seconds]
    return figures([run_round(trace) for _ in range(rounds)])


def figures(rounds: list[dict[str, Measures]]) -> list[Figure]:
    def figure(
        title: str, field: str, ours: str, *peers: str, target: Target | None = None
    ) -> Figure:
        samples = {name: [getattr(each[name], field) for each in rounds] for name in (ours, *peers)}
        unit = "%" if field == "in_use" else "s"
        return Figure(title, unit, samples.pop(ours), samples, target, more_is_better=unit == "%")

    in_use, mean, added = (
        "GPU time in use while work waits",
        "A task's mean wait",
        "With preemptible work",
    )
    # With no preemption there is nothing to show, and the target is not met.
    handovers = [seconds for each in rounds for seconds in each[FILLED].handovers] or [float("inf")]
    return [
        figure(in_use, "in_use", OURS, SLURM, target=Target(1)),
        figure(f"{in_use}, beside tuned Slurm", "in_use", OURS, TUNED, target=Target(1)),
        figure(mean, "mean_wait", OURS, SLURM, target=Target(0.8)),
        figure(f"{mean}, beside tuned Slurm", "mean_wait", OURS, TUNED, target=Target(0.8)),
        figure("A job's mean wait", "mean_wait_of_jobs", OURS, TUNED, SLURM),
        figure("The worst wait", "worst_wait", OURS, TUNED, SLURM),
        figure(f"{added}: GPU time in use", "in_use", FILLED, target=Target(plus=95)),
        figure(f"{added}: an ordinary task's mean wait", "mean_wait", FILLED),
        figure(f"{added}: the worst ordinary wait", "worst_wait", FILLED),
        Figure(
            "Victim exits → preemptor runs", "s", handovers, target=Target(plus=1, of_worst=True)
        ),
    ]


def run_round(trace: list[Submission]) -> dict[str, Measures]:
    shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True)
    _save("trace.json", list(map(asdict, trace)))
    with contextlib.ExitStack() as undo:
        labs = {}
        for name, make in CLUSTERS.items():
            labs[name] = undo.enter_context(make())
            undo.callback(_keep_logs, name, labs[name])
            _say(f"{name} is up")
        threads, ended = undo.enter_context(ThreadPoolExecutor(len(labs))), threading.Event()
        undo.callback(ended.set)
        zeros = itertools.count(time.time() + 1, _SECONDS_APART)
        plays = {
            threads.submit(_play, name, lab, trace, next(zeros), ended): name
            for name, lab in labs.items()
        }
        return {plays[play]: play.result() for play in as_completed(plays)}


def _play(
    name: str, lab: Lab, trace: list[Submission], zero: float, ended: threading.Event
) -> Measures:
    if name == FILLED:
        trace = traces.with_preemptible(trace)
    runs = lab.play(trace, zero, ended)
    _save(f"{_folder(name)}/runs.json", list(map(asdict, runs)))
    measures = measure(trace, runs)
    for program, output in lab.evidence(runs).items():
        (RESULTS / _folder(name) / f"{program}.txt").write_text(output)
    _save(f"{_folder(name)}/measures.json", asdict(measures))
    _say(f"{name} started its last task after {measures.last_start:.0f} s")
    return measures


def _save(path: str, content: object) -> None:
    (RESULTS / path).parent.mkdir(exist_ok=True)
    (RESULTS / path).write_text(json.dumps(content, indent=1))


def _keep_logs(name: str, lab: Lab) -> None:
    (kept := RESULTS / _folder(name)).mkdir(exist_ok=True)
    for host in lab.hosts:
        for log in host.folder.glob("*.log"):
            shutil.copy(log, kept / f"{host.name}-{log.name}")


def _folder(name: str) -> str:
    return name.lower().replace(" ", "-")


def _say(line: str) -> None:
    sys.stderr.write(f"sharing: {line}\n")  # In one piece, since threads call this.
