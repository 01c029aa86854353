"""What keeps a job out of the queue: a hold, or the jobs before it. Any replica can tell."""

from nodeagent.errors import Reason
from nodeagent.model.dependency import Dependency
from nodeagent.model.jobs import Job
from nodeagent.model.task import Attempt
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

HELD, DEPENDENCY = "held", "dependency"
NAMED_JOBS = 3


def straggler(job: Job) -> Attempt | None:
    """An attempt that may still be at work, though its job has gone on without it.

    Not one that is stuck, which has been killed, nor one that its host had to pause first.
    """
    live = (attempt for attempt in job.live_attempts() if not attempt.stuck)
    return next((it for it in live if job.spec_of(it.version).may_overlap), None)


def why_not_queued(state: ClusterState, job: Job) -> Reason | None:
    if job.ended or job.cancelled is not None:
        return None
    if job.hold is not None:
        sudo = "sudo " if job.hold.by.admin else ""
        remedy = f"`{sudo}nodeagentctl release {job.id}`"
        return Reason(HELD, f"held by {job.hold.by.name}, and starts no task until {remedy}")
    return Reason(DEPENDENCY, _what_it_awaits(state, job)) if job.awaited else None


def _what_it_awaits(state: ClusterState, job: Job) -> str:
    named = job.awaited[:NAMED_JOBS]
    clauses = []
    for must_succeed, verb in ((True, "succeed"), (False, "end")):
        ids = [other for other in named if (other in job.spec.after) is must_succeed]
        if ids:
            titles = listed(_title(state, other) for other in ids)
            clauses.append(f"for {'jobs' if len(ids) > 1 else 'job'} {titles} to {verb}")
    if more := len(job.awaited) - len(named):
        clauses.append(f"for {more} more")
    others = (state.jobs[other] for other in named if other in state.jobs)
    note = next(filter(None, map(_why_not_over, others)), "")
    return f"waits {', and '.join(clauses)}{note}"


def _title(state: ClusterState, job_id: str) -> str:
    job = state.jobs.get(job_id)
    return Dependency(job_id, job.spec.name if job else None).title


def _why_not_over(job: Job) -> str | None:
    if not job.ended:
        return f"; {job.id} is held by {job.hold.by.name}" if job.hold else None
    if attempt := straggler(job):
        return (
            f"; {job.id} has ended, but a task of it may still run on {attempt.host}, until that "
            f"answers or `nodeagentctl node forget {attempt.host}`"
        )
    return None
