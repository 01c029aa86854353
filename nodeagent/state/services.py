"""Keeping a job's tasks in step with its spec: copies, one for each host, and rolling updates.

An update replaces one task at a time, and goes on only while every updated task is ready. An
updated task that ends before it was ever ready halts it, and the rest keep their version. With
`update_at_once` it replaces them all together, and nothing halts it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from nodeagent.errors import Reason, Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import Ending
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.model.task import NOWHERE, Stage, Task
from nodeagent.model.task_table import Tasks
from nodeagent.state import lifecycle
from nodeagent.state.fit import Need, could_ever_run

_UPDATED = Reason("updated", "stopped for an update")
_RETIRED = Reason("retired", "its service no longer wants this copy")


def resize(job: Job, hosts: Iterable[Host], at: float) -> Job:
    """Retires the tasks that the spec no longer calls for, and adds those that are missing."""
    if job.spec.is_array:
        return job if job.tasks else replace(job, tasks=Tasks.of_array(job.spec, at))
    missing: list[str | None]
    hosts = list(hosts)
    if job.spec.placement is Placement.EVERY_NODE:
        need = Need.of(job.spec)
        # A host that merely lost sight of its engine or a GPU keeps the task that it is running.
        by_name = Need(node=need.node, labels=need.labels, hosts=need.hosts, excluded=need.excluded)
        running = {task.pinned for task in job.tasks if task.current and not task.retired}
        missing = [
            host.name
            for host in hosts
            if could_ever_run(by_name if host.name in running else need, host)
        ]
    else:
        missing = [None] * job.spec.task_count
    tasks = list(job.tasks)
    # When there are too many copies, those that serve are the ones to keep.
    for task in sorted(job.tasks, key=lambda task: (not task.ready, task.current is None)):
        if task.retired:
            continue
        if task.pinned in missing:
            missing.remove(task.pinned)
        else:
            tasks[task.rank] = replace(lifecycle.withdraw(task, _RETIRED, at), retired=True)
    vacant = [task for task in tasks if task.retired and not task.open]
    for pinned in missing:
        # A rank is used again with its attempts, so that their numbers go on rising.
        old = vacant.pop(0) if vacant else Task(len(tasks), at)
        new = Task(old.rank, at, attempts=old.attempts, version=job.version, pinned=pinned)
        new = replace(new, past=old.past)
        tasks[old.rank : old.rank + 1] = [replace(new, passed_over=old.passed_over)]
    if any(spec.all_gpus for spec in (job.spec, *job.earlier.values())):
        tasks = _count_gpus(tasks, hosts)
    return job if tasks == list(job.tasks) else replace(job, tasks=Tasks(tasks))


def _count_gpus(tasks: list[Task], hosts: list[Host]) -> list[Task]:
    healthy = {host.name: sum(gpu.healthy for gpu in host.resources.gpus) for host in hosts}

    def counted(task: Task) -> Task:
        gpus = healthy.get(task.pinned or "", 0)
        return task if gpus == task.host_gpus else _requeued(replace(task, host_gpus=gpus))

    return [counted(task) for task in tasks]


def _requeued(task: Task) -> Task:
    """For a task whose need has changed. The queue reads only tasks that are new objects."""
    return replace(task, streak=0) if task.stage is Stage.WAITING else task


def evict_unlisted(job: Job, hosts: Mapping[str, Host]) -> Job:
    """Stops the tasks on hosts that `spec.hosts` and `spec.exclude` no longer allow."""
    allowed, excluded = frozenset(job.spec.hosts), frozenset(job.spec.exclude)
    for task in job.tasks.live() if allowed or excluded else ():
        attempt = task.current
        if (
            attempt
            and attempt.live
            and attempt.node != NOWHERE
            and not (attempt.stop or hosts[attempt.node].allowed_by(allowed, excluded))
        ):
            why = f"stopped because {attempt.host} is no longer among its hosts"
            job = lifecycle.evict(job, task.rank, Reason("host_unlisted", why))
    return job


def update(job: Job, spec: JobSpec) -> Job:
    if not (job.spec.service and spec.service):
        raise Refusal(
            "name_in_use",
            f"Job {job.id} is already named {spec.name} and has other settings; only a service "
            "can be updated, so cancel it or choose another name.",
        )
    if (spec.placement, spec.nodes) != (job.spec.placement, job.spec.nodes):
        raise Refusal(
            "cannot_update",
            f"The placement and nodes of the service {spec.name} cannot change while it runs; "
            "cancel it and apply the file again.",
        )
    # These three are the service's and not a version's, so they hold for the old tasks as well.
    versions = {
        n: replace(old, hosts=spec.hosts, exclude=spec.exclude, update_at_once=spec.update_at_once)
        for n, old in {**job.earlier, job.version: job.spec}.items()
    }
    if (spec.hosts, spec.exclude) != (job.spec.hosts, job.spec.exclude):
        job = replace(job, tasks=job.tasks.with_open(_requeued))
    # Going back to a version that tasks still run, or changing only the count, restarts none.
    same = (n for n, old in versions.items() if replace(old, replicas=spec.replicas) == spec)
    version = next(same, max(versions) + 1)
    versions.pop(version, None)
    return replace(job, spec=spec, version=version, earlier=versions, halted=None)


def note_failure(job: Job, rank: int) -> Job:
    """Call it when an attempt of this rank has just ended."""
    if job.spec.update_at_once:
        return job
    attempt = job.tasks[rank].attempts[-1]
    is_over = not attempt.live or attempt.stuck is not None
    failed = is_over and attempt.stop is None and not attempt.report.ready
    # A host's reboot says nothing about the version.
    failed = failed and attempt.report.ending is not Ending.LOST
    if not (failed and job.earlier and attempt.version == job.version and job.halted is None):
        return job
    cause = lifecycle.how_it_ended(attempt).message
    return replace(job, halted=Reason("update_halted", f"the new version failed: {cause}"))


def roll(job: Job, is_silent: Callable[[Task], bool], is_parked: Callable[[Task], bool]) -> Job:
    """Takes an update's next step. A parked task waits for a host that cannot take it now."""
    if not job.earlier or job.cancelled is not None:
        return job
    wanted = [task for task in job.tasks if not task.retired]
    behind = [task for task in wanted if task.version != job.version]
    updated = [task for task in wanted if task.version == job.version]
    steady = job.spec.update_at_once or all(task.ready or is_parked(task) for task in updated)
    if job.halted is None:
        reachable = [task for task in behind if not is_silent(task)]
        # A task that serves nothing loses nothing by a restart, so it need not wait its turn.
        idle = [task for task in reachable if task.stage is Stage.WAITING]
        due = idle or sorted(reachable, key=lambda task: task.ready)[: int(steady)]
        for task in behind if job.spec.gang or job.spec.update_at_once else due:
            # The back-off was earned by another version.
            job = job.with_task(replace(job.tasks[task.rank], version=job.version, streak=0))
            job = lifecycle.evict(job, task.rank, _UPDATED)
    if steady and not behind and all(a.version == job.version for a in job.live_attempts()):
        return replace(job, earlier={}, halted=None)
    return _drop_unused_versions(job)


def _drop_unused_versions(job: Job) -> Job:
    used = {task.version for task in job.tasks} | {a.version for a in job.live_attempts()}
    # One is always kept, since its presence is what marks an update as under way.
    used.add(max(job.earlier))
    earlier = {version: spec for version, spec in job.earlier.items() if version in used}
    return job if len(earlier) == len(job.earlier) else replace(job, earlier=earlier)


def is_being_updated(task: Task) -> bool:
    return bool(task.attempts) and task.attempts[-1].stop == _UPDATED
