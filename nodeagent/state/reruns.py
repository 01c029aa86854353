"""A new job like an earlier one.

- It is the earlier one's owner's, also if an admin asks, since that owner wrote what it runs.
- Some of an array's tasks keep their indexes, and still see the first array's size.
- A gang starts together, so it is run again whole.
- It waits for what the earlier one never got, as `rerun_conditions.py` says.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.dependency import Dependency, dependency_words
from nodeagent.model.indexes import ranges_of, ranges_text
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.permissions import owners
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.model.task import Stage
from nodeagent.state.rerun_conditions import with_unmet_conditions
from nodeagent.state.views import final_state
from nodeagent.wording import count, listed

RERUN = owners("run it again")


@dataclass(frozen=True, slots=True)
class Rerun:
    of: str
    owner: Owner
    spec: JobSpec
    warnings: tuple[str, ...] = ()


def rerun_of(
    job: Job, caller: Owner, stages: Sequence[Stage], found: Mapping[str, Job] | None = None
) -> Rerun:
    """With `stages`, only of the tasks that are in those. `found` is for what it waits for."""
    RERUN.require_on(job.id, job.owner.name, caller)
    if job.adopted:
        cause = "was found running with no record, so what it runs is not known"
        raise Refusal("cannot_rerun", f"Job {job.id} {cause}.")
    # No option sets it. Whatever made the job has checked rights of its own, and put secrets in it.
    if job.spec.launch.stop_gently:
        remedy = "start it again with the command that made it"
        raise Refusal("cannot_rerun", f"Job {job.id} belongs to a Ray cluster; {remedy}.")
    if job.spec.launch.session:
        raise Refusal("cannot_rerun", f"Job {job.id} had a session; use `run -it` again.")
    found = found or {}
    spec = with_unmet_conditions(_part_of(job, stages) if stages else job.spec, job, found)
    owner = caller if caller.name == job.owner.name else job.owner
    warnings = (*_warnings(job, caller, stages), *_successors(job, spec, found))
    return Rerun(job.id, owner, spec, warnings)


def _part_of(job: Job, stages: Sequence[Stage]) -> JobSpec:
    spec, ranks = job.spec, list(heapq.merge(*map(job.tasks.ranks_in, stages)))
    if not ranks or (spec.service and not job.ended):
        lacks = f"Job {job.id} has no {' or '.join(stages)} task"
        message = f"{lacks}, and is {final_state(job)}" if job.ended else f"{lacks} so far"
        if Stage.CANCELLED not in stages and job.tasks.count(Stage.CANCELLED):
            message += "; --cancelled runs those that were cancelled"
        raise Refusal("nothing_to_rerun", f"{message}.")
    if len(ranks) == len(job.tasks) or spec.service:
        return spec
    if spec.placement is Placement.EVERY_NODE:
        return replace(spec, hosts=tuple(filter(None, (job.tasks[it].pinned for it in ranks))))
    if spec.is_array:
        total, indexes = spec.array_total or spec.array, ranges_text(ranges_of(ranks))
        return replace(spec, array=len(ranks), indexes=indexes, array_total=total)
    return spec


def _warnings(job: Job, caller: Owner, stages: Sequence[Stage]) -> Iterator[str]:
    if caller.name != job.owner.name:
        yield f"the new job belongs to {job.owner.name}, as job {job.id} does"
    if not job.ended and stages:
        left = job.tasks.count(Stage.WAITING) + job.tasks.count(Stage.PLACED)
        yield f"this leaves out {count(left, 'unfinished task')} of job {job.id}, which goes on"
    elif not job.ended:
        yield f"job {job.id} has not ended, and goes on beside the new one"
    cancelled = job.tasks.count(Stage.CANCELLED)
    if stages and cancelled and Stage.CANCELLED not in stages:
        yield f"this leaves out {count(cancelled, 'cancelled task')}; see --cancelled"
    if job.spec.launch.upload:
        yield f"it runs the upload of job {job.id}, without any edit that was made since"


def _successors(job: Job, spec: JobSpec, found: Mapping[str, Job]) -> Iterator[str]:
    """A name may have gone to a job that is no rerun, so the owner is told which was taken."""
    new = {*dependency_words(spec)} - {*dependency_words(job.spec)}
    titles = {Dependency(it.id, it.spec.name).title for it in found.values() if it.id in new}
    if titles:
        yield f"it comes after {listed(sorted(titles), 10)}, in place of what did not succeed"
