"""Cancelling some of an array's tasks, or all of an owner's jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nodeagent.errors import Reason, Refusal
from nodeagent.model.indexes import ranges_of, ranges_text
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import owners
from nodeagent.model.spec import IndexRange, Placement
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.job_commands import Cancel
from nodeagent.state.task_views import ranks_among

TASKS_IN_A_STEP = 400
RANGES_IN_A_STEP = 1000


@dataclass(frozen=True, slots=True)
class CancelTasks(Command):
    PERMISSION = owners("cancel its tasks")
    LEVEL = 2
    job: str
    by: Owner
    tasks: tuple[IndexRange, ...]
    """Each must have one of the job's tasks in it."""

    def apply(self, state: ClusterState, at: float) -> Outcome:
        job = state.jobs.get(self.job)
        if job is None:
            raise Refusal("no_such_job", f"There is no job {self.job}.")
        self.PERMISSION.require_on(job.id, job.owner.name, self.by)
        if not _has_independent_tasks(job):
            whole = f"`nodeagentctl cancel {job.id}` stops all of it"
            raise Refusal("not_an_array", f"Job {job.id} is not an array; {whole}.")
        _require_tasks(job.id, job.tasks.ranks, self.tasks)
        reason = Reason("cancelled", f"cancelled by {self.by.name}")
        state.put_job(changed := lifecycle.cancel_tasks(job, self.tasks, reason, at))
        return Outcome("unchanged" if changed is job else "done", job.id)


def _has_independent_tasks(job: Job) -> bool:
    """A plain job is an array of one, since that is what `--array 1` makes."""
    spec = job.spec
    if spec.service or spec.gang or spec.placement is Placement.EVERY_NODE:
        return False
    return spec.is_array or len(job.tasks) == 1


def _require_tasks(job: str, ranks: Sequence[int], ranges: Sequence[IndexRange]) -> None:
    for each in ranges:
        if next(ranks_among(ranks, [each]), None) is None:
            message = f"Job {job} has no task {ranges_text([each])}; none was cancelled."
            raise Refusal("no_such_task", message)


def in_steps(
    job: str, ranks: Sequence[int], ranges: Sequence[IndexRange]
) -> list[tuple[IndexRange, ...]]:
    """A long list, checked whole and cut up for several entries. It takes too long for the loop.

    The highest come first, so that none starts in the room that another has left.
    """
    _require_tasks(job, ranks, ranges)
    joined = ranges_of(list(ranks_among(ranks, ranges)))
    starts = reversed(range(0, len(joined), RANGES_IN_A_STEP))
    return [joined[start : start + RANGES_IN_A_STEP] for start in starts]


@dataclass(frozen=True, slots=True)
class CancelOwn(Command):
    """It passes over any job that is not the caller's own, or has ended."""

    PERMISSION = Cancel.PERMISSION
    LEVEL = 2
    by: Owner
    jobs: tuple[str, ...]

    def apply(self, state: ClusterState, at: float) -> None:
        for job_id in self.jobs:
            if (job := state.unfinished.get(job_id)) and job.owner.name == self.by.name:
                Cancel(job_id, self.by).apply(state, at)


@dataclass(frozen=True, slots=True)
class OwnWork:
    """A part of what an owner has unfinished."""

    jobs: tuple[str, ...] = ()
    """As many as one entry may cancel."""
    services: tuple[str, ...] = ()
    """By name, or else by id."""
    wholes: tuple[str, ...] = ()
    """What their other services are part of."""


def own_work(state: ClusterState, owner: str) -> Iterator[OwnWork]:
    """The newest jobs come first and those on hosts last, so that one's end starts no other."""

    def is_own(job: Job) -> bool:
        # An adopted job is root's only because its owner is not known.
        return job.owner.name == owner and job.cancelled is None and not job.adopted

    services, wholes = [], set()
    for job in filter(is_own, state.services.values()):
        if controller := state.controller_of(job.id):
            wholes.add(controller.whole_of(job.id) or "")
        else:
            services.append(job.spec.name or job.id)
    placed = {key.job for node in state.hosts for key in state.live_on(node)}
    jobs = [job for job in state.unfinished.values() if is_own(job) and not job.spec.service]
    yield OwnWork((), tuple(services), tuple(sorted(wholes)))
    jobs.sort(key=lambda job: (job.id in placed, -job.order))
    step, tasks = list[str](), 0
    for job in jobs:
        step.append(job.id)
        if (tasks := tasks + len(job.tasks)) >= TASKS_IN_A_STEP:
            yield OwnWork(tuple(step))
            step, tasks = [], 0
    if step:
        yield OwnWork(tuple(step))
