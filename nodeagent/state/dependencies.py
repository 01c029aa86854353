"""The rules of `after` and `after_any`.

- A job that waits is out of the queue until each job that it names is over: it has ended, and no
  task of it may still be at work. A task's results are saved before its end is reported.
- It is cancelled as soon as a job of its `after` has failed or is being cancelled.
- One entry tells only so many jobs, since applying it holds up the ledger's heartbeats. The rest
  is kept as notices, and the leader proposes `TellDependents` until none is left.
- While a recovery waits for hosts, a job that has failed may yet turn out to run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from nodeagent.errors import Reason, Refusal
from nodeagent.model.dependency import (
    DEPENDENCY_FAILED,
    UNKNOWN_DEPENDENCY,
    Dependency,
    EndNotice,
    JobEnd,
    dependency_words,
    with_ids,
)
from nodeagent.model.jobs import Job
from nodeagent.model.spec import JobSpec
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.views import final_state
from nodeagent.state.waits import straggler

# Replicas agree only if these do, so they can change only with the feature level.
TOLD_IN_PASSING = 10
TOLD_IN_AN_ENTRY = 200
_TASKS_THAT_COST_A_JOB = 20
_PAST_TENSE = {
    JobEnd.FAILED: "failed",
    JobEnd.CANCELLED: "was cancelled",
    JobEnd.LOST: "was lost in the recovery",
}


def find(
    state: ClusterState, words: Iterable[str], looked_up: Mapping[str, Dependency]
) -> dict[str, Dependency]:
    """What each word stands for, with its end if it is over. An id needs no look-up."""
    found = {}
    for word in words:
        given = looked_up.get(word, Dependency(word))
        job = state.jobs.get(given.job)
        # A host's late report of a job that has left the ledger says less than the history.
        if job is not None and not (job.adopted and job.ended and given.end):
            found[word] = Dependency(job.id, job.spec.name, _end_of(state, job, False))
        elif given.end is not None:
            found[word] = given
        else:
            raise Refusal(UNKNOWN_DEPENDENCY, f"There is no job {word!r} for it to wait for.")
    return found


def require_able_to_succeed(state: ClusterState, ids: Iterable[str]) -> None:
    if service := next((state.services[each] for each in ids if each in state.services), None):
        raise Refusal(
            "invalid_job",
            f"after: {Dependency(service.id, service.spec.name).title} is a service, which never "
            "succeeds; after_any waits until it is cancelled.",
        )


def put_new(state: ClusterState, job: Job, found: Mapping[str, Dependency], at: float) -> None:
    """Stores a job that was just submitted, whose spec has the words that `found` explains."""
    if not found:
        state.put_job(job)
        return
    ids = {word: each.job for word, each in found.items() if word != each.job}
    spec, by_id = with_ids(job.spec, ids), {each.job: each for each in found.values()}
    awaited = tuple(other for other in dependency_words(spec) if by_id[other].end is None)
    state.put_job(job := replace(job, spec=spec, awaited=awaited, dependency_ids=ids))
    for other in spec.after:
        end = by_id[other].end
        if end is None:
            end = _end_of(state, state.jobs[other], True)
        if end not in (None, JobEnd.SUCCEEDED):
            _cancel(state, job, EndNotice(replace(by_id[other], end=end), True), at)
            return


def kept_in_update(job: Job, spec: JobSpec) -> JobSpec:
    """What a service waits for is fixed. Once that is over, its file may leave it out."""
    old = job.spec
    if not (old.service and spec.service):
        return spec
    is_new = not ({*spec.after} <= {*old.after} and {*spec.after_any} <= {*old.after_any})
    if is_new or not {*job.awaited} <= {*dependency_words(spec)}:
        raise Refusal(
            "cannot_update",
            f"The after and after_any of the service {spec.name} cannot change, since they hold "
            "only for its first start; cancel it and apply the file again.",
        )
    return replace(spec, after=old.after, after_any=old.after_any)


def judge_all(state: ClusterState) -> None:
    """For the end of a recovery."""
    state.dependents.to_judge |= {each: state.jobs.get(each) for each in state.dependents.awaited()}


def follow_entry(state: ClusterState, at: float) -> None:
    """Call it after each command."""
    if state.dependents.to_judge:
        has_backlog = bool(state.dependents.notices)
        _judge(state)
        tell(state, 0 if has_backlog else TOLD_IN_PASSING, at)


def tell(state: ClusterState, most: int, at: float) -> None:
    dependents = state.dependents
    while dependents.notices and most > 0:
        notice, waiting = dependents.next_notice(most)
        is_met = notice.ended.end is JobEnd.SUCCEEDED or not notice.needs_success
        for job in [state.jobs[each] for each in waiting]:
            if is_met:
                awaited = tuple(other for other in job.awaited if other != notice.ended.job)
                state.put_job(replace(job, awaited=awaited))
            else:
                _cancel(state, job, notice, at)
            _judge(state, notice.origin or notice.ended)
            most -= 1 + (job.spec.task_count + len(job.awaited)) // _TASKS_THAT_COST_A_JOB
            if most <= 0:
                return


def _judge(state: ClusterState, origin: Dependency | None = None) -> None:
    dependents = state.dependents
    for job_id, job in dependents.to_judge.items():
        for needs_success in (True, False):
            if end := (_end_of(state, job, needs_success) if job else JobEnd.LOST):
                ended = Dependency(job_id, job.spec.name if job else None, end)
                dependents.post(EndNotice(ended, needs_success, origin))
    dependents.to_judge.clear()


def _end_of(state: ClusterState, job: Job, needs_success: bool) -> JobEnd | None:
    """None while a job that comes after it must go on waiting."""
    if not job.ended and job.cancelled is None:
        return None
    end = JobEnd(final_state(job).value)
    if state.recovery and (job.adopted or (end is JobEnd.FAILED and state.holds(job))):
        return None
    is_hopeless = needs_success and end is not JobEnd.SUCCEEDED
    return end if is_hopeless or (job.ended and straggler(job) is None) else None


def _cancel(state: ClusterState, job: Job, notice: EndNotice, at: float) -> None:
    def fate(other: Dependency) -> str:
        return _PAST_TENSE[other.end or JobEnd.LOST]

    why = f"job {notice.ended.title}, which had to succeed first, {fate(notice.ended)}"
    if notice.origin is not None:
        why += f" because job {notice.origin.title} {fate(notice.origin)}"
    state.put_job(lifecycle.cancel(job, Reason(DEPENDENCY_FAILED, why), at))
    title, owner = Dependency(job.id, job.spec.name).title, job.owner.name
    text = f"Job {title} of {owner} was cancelled: {why}"
    state.event_log.note(DEPENDENCY_FAILED, text, job=job.id, owner=owner)
