"""Attempts that a host has and the ledger has not, because it was recovered or founded anew.

- An attempt of an unknown job makes a record with a blank spec.
- A later attempt of a known task takes the place of the one on record, if the task waits or the
  recovery still awaits that host. Otherwise the task has gone on without it: its number is passed
  over, and so it is stopped like any attempt that was given up.
- One rank of a gang shows that every rank had such an attempt. The others are on no host until
  theirs reports, and are lost if none does.
"""

from bisect import bisect_left
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey, Launch, Owner
from nodeagent.model.reports import AttemptReport, Phase
from nodeagent.model.spec import MAX_ARRAY_INDEX, MAX_TASKS, JobSpec
from nodeagent.model.task import NOWHERE, Attempt, Stage, Task
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState

_OVERTAKEN = Reason(lifecycle.HOST_LOST, "a later attempt was found")


def may_adopt(state: ClusterState, key: AttemptKey) -> bool:
    job = state.jobs.get(key.job)
    if not _may_have(job, key.rank, state.level):
        return False
    if job is None or not job.has_placed(key):
        return True
    attempt = job.attempt(key)
    return attempt is not None and attempt.node == NOWHERE and attempt.live


def _may_have(job: Job | None, rank: int, level: int) -> bool:
    if job is None or job.adopted:
        return 0 <= rank <= (MAX_ARRAY_INDEX if level >= 2 else MAX_TASKS - 1)
    if job.spec.gang or job.spec.indexes or job.tasks.large:
        return job.tasks.has(rank)
    return 0 <= rank < MAX_TASKS


def adopt(state: ClusterState, host: Host, report: AttemptReport, at: float) -> None:
    key = report.key
    job = state.jobs.get(key.job)
    if job is None:
        state.submissions += 1
        spec = JobSpec(Launch(), name="adopted", gpus=len(report.gpus))
        job = Job(key.job, Owner("root", 0, 0, True), spec, state.submissions, at, adopted=True)
    if not job.tasks.has(key.rank):
        known = bisect_left(job.tasks.ranks, key.rank)
        ranks = range(known, key.rank + 1) if key.rank < MAX_TASKS else [key.rank]
        unseen = [Task(rank, at, Stage.SUCCEEDED, retired=True) for rank in ranks]
        job = replace(job, tasks=job.tasks.with_missing(unseen))
    task = job.tasks[key.rank]
    seen = AttemptReport(key, Phase.STARTING, report.gpus)
    attempt = Attempt(host.id, host.name, seen, at, task.version)
    if job.adopted and not task.attempts:
        job = replace(job, ended_at=None, cancelled=None)
        job = job.with_task(Task(key.rank, at, Stage.PLACED, (attempt,)))
    elif (expected := job.attempt(key)) is not None:
        attempt = replace(attempt, stop=expected.stop, abandoned=expected.abandoned)
        job = job.with_task(task.with_attempt(attempt))
    elif _is_wanted(job, task, host, job.adopted or state.awaits(host.id)):
        job = replace(job, ended_at=None, culprit=None, awaited=())
        for each in job.tasks if job.spec.gang else [task]:
            job = _overtake(job, attempt if each is task else _unreported(attempt, each.rank), at)
    else:
        for each in job.tasks if job.spec.gang else [task]:
            job = job.with_task(replace(each, passed_over=key.number))
    state.put_job(job)


def _is_wanted(job: Job, task: Task, host: Host, awaited: bool) -> bool:
    if job.cancelled or task.cancelled or task.retired or task.pinned not in (None, host.name):
        return False
    if awaited:
        return task.open or task.stage is Stage.FAILED
    return task.stage is Stage.WAITING and not job.spec.gang


def _unreported(sibling: Attempt, rank: int) -> Attempt:
    report = AttemptReport(replace(sibling.key, rank=rank), Phase.STARTING)
    return replace(sibling, node=NOWHERE, host="an unknown host", report=report)


def _overtake(job: Job, attempt: Attempt, at: float) -> Job:
    task = job.tasks[attempt.key.rank]
    if (old := task.current) is not None and old.live:
        task = task.with_attempt(replace(old, stop=old.stop or _OVERTAKEN, abandoned=True))
    return lifecycle.place(job.with_task(task), attempt, at)
