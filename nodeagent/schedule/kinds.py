"""What the attempts of each kind of task have shown so far, as the leader has seen them end."""

import math
from dataclasses import dataclass, field

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Ending, Phase
from nodeagent.model.task import Attempt, Task
from nodeagent.schedule.blame import Blame, Sample, Spot, Streaks
from nodeagent.schedule.likeness import kind_of
from nodeagent.state import culprit, failed_starts, lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import Need

QUICK_FAILURE = 300.0
MAX_KINDS = 1000


@dataclass(slots=True)
class RestPeriod:
    blame: Blame
    seconds: float
    until: float
    failures: int
    """Of its streak, when it last began."""
    closed: bool = True
    reason: Reason | None = None
    """From the ledger, for one that an earlier leader began."""


@dataclass(slots=True)
class TaskKind:
    crashes: Streaks
    starts: Streaks
    owner: str = ""
    need: Need | None = None
    live: dict[AttemptKey, Sample] = field(default_factory=dict)
    rests: dict[tuple[bool, Spot], RestPeriod] = field(default_factory=dict)
    """By whether it is for failed starts, and its place."""
    due: float = 0.0
    """When time alone next changes something."""

    def streaks(self, of_starts: bool) -> Streaks:
        return self.starts if of_starts else self.crashes


class Kinds:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_name: dict[str, TaskKind] = {}
        self._kind_of_job: dict[str, str | None] = {}
        self.failing: set[str] = set()
        """The kinds that have a streak."""
        self.changed: set[str] = set()
        """Those that are to be judged again before the next placement."""

    def name_of(self, job: Job) -> str | None:
        if job.id not in self._kind_of_job:
            if len(self._kind_of_job) > 4 * MAX_KINDS:
                self._kind_of_job.clear()
            self._kind_of_job[job.id] = kind_of(job)
        return self._kind_of_job[job.id]

    def use(self, name: str) -> TaskKind:
        """The kinds are kept in the order of their last use."""
        kind = self.by_name.pop(name, None)
        if kind is None and len(self.by_name) >= MAX_KINDS:
            oldest = next((n for n, each in self.by_name.items() if not each.rests), None)
            if oldest is not None:
                del self.by_name[oldest]
                self.failing.discard(oldest)
        kind = kind or TaskKind(Streaks(False, self._gpus_on), Streaks(True, self._gpus_on))
        self.by_name[name] = kind
        return kind

    def _gpus_on(self, node: str) -> int:
        host = self._state.hosts.get(node)
        return sum(gpu.healthy for gpu in host.resources.gpus) if host else 0

    def note(self, job: Job, task: Task, now: float, placed: float) -> None:
        if not task.attempts or (name := self.name_of(job)) is None:
            return
        kind, attempt = self.use(name), task.attempts[-1]
        if task.current is not None:
            if (sample := kind.live.get(attempt.key)) is None:
                sample = Sample(job.submitted_at, attempt.node, attempt.report.gpus, placed)
                kind.live[attempt.key] = sample
            if sample.began is None and attempt.report.phase is Phase.RUNNING:
                sample.began = now
        elif sample := kind.live.pop(attempt.key, None):
            self._conclude(name, sample, job, attempt, now)
            # Reviews by the clock end with its last task, which may be the only witness.
            if kind.rests or (name in self.failing and not kind.live):
                self.changed.add(name)
        if kind.crashes.at or kind.starts.at:
            kind.owner, kind.need = job.owner.name, Need.of(job.spec)
            self.failing.add(name)

    def _conclude(self, name: str, sample: Sample, job: Job, attempt: Attempt, now: float) -> None:
        kind, report = self.by_name[name], attempt.report
        seconds = max((report.ended_at or 0.0) - (report.started_at or math.inf), 0.0)

        def failed(streaks: Streaks, cause: Reason) -> None:
            cause = Reason(cause.code, f"job {job.id}: {cause.message}")
            streaks.failed(sample, cause, seconds, self._state.event_log.now, now)
            self.changed.add(name)

        if fault := failed_starts.hosts_fault(attempt):
            beside = (each.began for each in kind.live.values() if each.node == sample.node)
            # NVIDIA's hook may refuse one GPU of a host that starts tasks on its others.
            if sample.gpus and fault.code == "start_failed" and any(beside):
                failed(kind.crashes, fault)
            elif fault.code != "gpu_lost":
                failed(kind.starts, fault)
        elif report.started_at is not None or report.ending is Ending.EXITED:
            kind.starts.worked(sample)
            has_crashed = report.ending is Ending.EXITED or culprit.was_cut_short(attempt)
            if lifecycle.succeeded(attempt) or seconds > QUICK_FAILURE:
                kind.crashes.worked(sample)
            elif has_crashed and not (attempt.stop or attempt.fault):
                failed(kind.crashes, lifecycle.how_it_ended(attempt))

    def forget(self, node: str, gpu: str | None) -> None:
        for name in self.failing:
            kind = self.by_name[name]
            for streaks in (kind.crashes, kind.starts):
                for spot in [it for it in streaks.at if it.node == node and gpu in (None, it.gpu)]:
                    del streaks.at[spot]
                    self.changed.add(name)
