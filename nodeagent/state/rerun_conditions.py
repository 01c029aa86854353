"""What a rerun waits for.

- What the earlier job had stopped waiting for, the new one does not wait for again.
- The rest is kept. In place of a job that did not succeed comes the later one that its name now
  means to the owner, so steps that are run again in order are chained as before.
- If `after` would still name a job that did not succeed, there is no rerun.

`found` has the job that each id or name means to the owner. It lacks a word that means no job, or
several.
"""

from collections.abc import Mapping
from dataclasses import replace

from nodeagent.errors import Refusal
from nodeagent.model.dependency import DEPENDENCY_FAILED, Dependency, dependency_words
from nodeagent.model.jobs import Job
from nodeagent.model.spec import JobSpec
from nodeagent.state.views import State, final_state


def unmet_ids(job: Job) -> list[str]:
    ids = set(job.awaited)
    # One that had failed before the job was submitted was never awaited.
    if job.cancelled is not None and job.cancelled.code == DEPENDENCY_FAILED:
        ids.update(job.spec.after)
    return [each for each in dependency_words(job.spec) if each in ids]


def names_to_follow(job: Job, found: Mapping[str, Job]) -> list[str]:
    """`found` needs only the jobs of `unmet_ids`."""
    others = (found[each] for each in unmet_ids(job) if each in found)
    names = (_own_name(job, other) for other in others if _has_not_succeeded(other))
    return list(dict.fromkeys(filter(None, names)))


def with_unmet_conditions(spec: JobSpec, job: Job, found: Mapping[str, Job]) -> JobSpec:
    unmet = set(unmet_ids(job))
    after: list[str] = []
    for each in filter(unmet.__contains__, job.spec.after):
        if each not in found:
            raise _refusal(job, f"job {each}, which is no longer in the history")
        other = _able_to_succeed(job, found[each], found)
        if other.id in after:
            raise _refusal(job, f"several jobs named {other.spec.name} that did not succeed")
        after.append(other.id)
    # One that has left the history has ended, which is all that `after_any` asks.
    others = (found[each] for each in job.spec.after_any if each in unmet and each in found)
    after_any = dict.fromkeys((_successor(job, other, found) or other).id for other in others)
    return replace(spec, after=tuple(after), after_any=tuple(after_any))


def _able_to_succeed(job: Job, other: Job, found: Mapping[str, Job]) -> Job:
    latest = _successor(job, other, found) or other
    if not _has_not_succeeded(latest):
        return latest
    if _own_name(job, latest):
        raise Refusal(
            "cannot_rerun",
            f"Job {job.id} must come after {_with_fate(latest)}; first run that again with "
            f"`nodeagentctl rerun {latest.id}`, and then this one.",
        )
    why = "has no name"
    if other.adopted or other.owner.name != job.owner.name:
        why = f"is not {job.owner.name}'s"
    raise _refusal(job, f"{_with_fate(other)} and {why}, so no rerun of it can be found")


def _successor(job: Job, other: Job, found: Mapping[str, Job]) -> Job | None:
    """The job that has taken the place of `other`, if that did not succeed."""
    name = _own_name(job, other)
    if name is None or not _has_not_succeeded(other):
        return None
    if (named := found.get(name)) is None:
        raise _refusal(job, f"{_with_fate(other)}, and several unfinished jobs now have its name")
    is_later = (named.submitted_at, named.order) > (other.submitted_at, other.order)
    # The steps of one pipeline may share a name, and none of them is a rerun of another.
    is_fellow = named.id == job.id or named.id in job.spec.after or named.id in job.spec.after_any
    return named if is_later and not is_fellow else None


def _own_name(job: Job, other: Job) -> str | None:
    return other.spec.name if other.owner.name == job.owner.name and not other.adopted else None


def _has_not_succeeded(job: Job) -> bool:
    """And never will."""
    return (job.ended or job.cancelled is not None) and final_state(job) is not State.SUCCEEDED


def _with_fate(job: Job) -> str:
    fate = "failed" if job.cancelled is None else "was cancelled"
    return f"job {Dependency(job.id, job.spec.name).title}, which {fate}"


def _refusal(job: Job, obstacle: str) -> Refusal:
    remedy = f"submit job {job.id} anew, with the ids of the jobs that it should now come after"
    return Refusal("cannot_rerun", f"Job {job.id} must come after {obstacle}; {remedy}.")
