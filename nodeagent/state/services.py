"""Keeping a job's tasks in step with its spec: copies, one for each host, and rolling updates.

An update replaces one task at a time, and goes on only while every updated task is ready. An
updated task that ends before it was ever ready halts it, and the rest keep their version. With
`update_at_once` it replaces them all together, and nothing halts it. `successors.py` has the rules
for a new copy that starts before the old one stops.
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
from nodeagent.state import lifecycle, successors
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
        if task.retired or task.replaces is not None:
            continue
        if task.pinned in missing:
            missing.remove(task.pinned)
        else:
            tasks[task.rank] = lifecycle.retire(task, _RETIRED, at)
    for task in job.tasks:
        if task.replaces is not None and tasks[task.replaces].retired:
            tasks[task.rank] = lifecycle.retire(task, _RETIRED, at)
    vacant = [task for task in tasks if task.vacant]
    for pinned in missing:
        old = vacant.pop(0) if vacant else Task(len(tasks), at)
        new = replace(old.reused(job.version, at), pinned=pinned)
        if job.spec.starts_first:
            new = replace(new, first_number=new.next_number)
        tasks[old.rank : old.rank + 1] = [new]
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
    # These are the service's and not a version's, so they hold for the old tasks as well.
    versions = {
        n: replace(
            old, hosts=spec.hosts, exclude=spec.exclude, update_at_once=spec.update_at_once,
            start_first=spec.start_first,
        )
        for n, old in {**job.earlier, job.version: job.spec}.items()
    }  # fmt: skip
    if (spec.hosts, spec.exclude) != (job.spec.hosts, job.spec.exclude):
        job = replace(job, tasks=job.tasks.with_open(_requeued))
    # Going back to a version that tasks still run, or changing only the count, restarts none.
    same = (n for n, old in versions.items() if replace(old, replicas=spec.replicas) == spec)
    version = next(same, max(versions) + 1)
    versions.pop(version, None)
    note = job.update_note if version == job.version else None
    job = replace(job, spec=spec, version=version, earlier=versions, halted=None, update_note=note)
    return successors.resumed(job)


def note_failure(job: Job, rank: int) -> Job:
    """Call it when an attempt of this rank has just ended."""
    if job.spec.update_at_once:
        return job
    task = job.tasks[rank]
    attempt = task.attempts[-1]
    is_over = not attempt.live or attempt.stuck is not None
    has_served = attempt.report.ready and task.replaces is None
    failed = is_over and attempt.stop is None and not has_served
    # A host's reboot says nothing about the version.
    failed = failed and attempt.report.ending is not Ending.LOST
    if not (failed and job.earlier and attempt.version == job.version and job.halted is None):
        return job
    return halt(job, lifecycle.how_it_ended(attempt))


def halt(job: Job, cause: Reason) -> Job:
    return replace(job, halted=Reason("update_halted", f"the new version failed: {cause.message}"))


def restart(job: Job, rank: int) -> Job:
    """Stops a copy, which then starts again as the service's present version."""
    # The back-off was earned by another version.
    job = job.with_task(replace(job.tasks[rank], version=job.version, streak=0))
    return lifecycle.evict(job, rank, _UPDATED)


def roll(
    job: Job, is_silent: Callable[[Task], bool], is_parked: Callable[[Task], bool], at: float
) -> Job:
    """Takes an update's next step. A parked task waits for a host that cannot take it now."""
    if not job.earlier or job.cancelled is not None:
        return job
    wanted = [task for task in job.tasks if not task.retired]
    behind = [task for task in wanted if task.version != job.version]
    updated = [task for task in wanted if task.version == job.version]
    steady = job.spec.update_at_once or all(task.ready or is_parked(task) for task in updated)
    paired = {rank for it in wanted if it.replaces is not None for rank in (it.rank, it.replaces)}
    # A replica that has no room would hold the update up for ever. Passing it over is safe only
    # where copies start first, since the leader then looks for room before one that serves stops.
    specs = (job.spec, *(job.spec_of(task.version) for task in behind))
    starts_first = all(spec.starts_first for spec in specs)
    steady = (steady or (starts_first and lacks_only_room(job))) and not paired
    if job.halted is None:
        reachable = [task for task in behind if not (is_silent(task) or task.rank in paired)]
        # A task that serves nothing loses nothing by a restart, so it need not wait its turn.
        idle = [task for task in reachable if task.stage is Stage.WAITING]
        due = idle or sorted(reachable, key=lambda task: task.ready)[: int(steady)]
        for task in behind if job.spec.gang or job.spec.update_at_once else due:
            if not successors.may_start_first(job, task, job.version):
                job = restart(job, task.rank)
            # A copy that is on its way out may hold the room that the next successor needs.
            elif not any(it.retired and it.open and not is_silent(it) for it in job.tasks):
                job = successors.add(job, task, job.version, at)
        if idle and starts_first:  # They may never be placed, and so bring about no next step.
            return roll(job, is_silent, is_parked, at)
    if steady and not behind and all(a.version == job.version for a in job.live_attempts()):
        return replace(job, earlier={}, halted=None)
    return _drop_unused_versions(job)


def lacks_only_room(job: Job) -> bool:
    """Whether it serves, and each updated copy is ready or waits through no doing of the update."""

    def is_surplus(task: Task) -> bool:
        tried = (it for it in task.own_attempts[-1:] if it.version == job.version)
        has_failed = task.streak or not all(attempt.report.ready for attempt in tried)
        return task.stage is Stage.WAITING and not (has_failed or is_being_updated(task))

    copies = [task for task in job.tasks if not task.retired and task.replaces is None]
    updated = (task for task in copies if task.version == job.version)
    return any(it.ready for it in copies) and all(it.ready or is_surplus(it) for it in updated)


def _drop_unused_versions(job: Job) -> Job:
    used = {task.version for task in job.tasks} | {a.version for a in job.live_attempts()}
    # One is always kept, since its presence is what marks an update as under way.
    used.add(max(job.earlier))
    earlier = {version: spec for version, spec in job.earlier.items() if version in used}
    return job if len(earlier) == len(job.earlier) else replace(job, earlier=earlier)


def is_being_updated(task: Task) -> bool:
    has_run = bool(task.attempts) and task.attempts[-1].key.number >= task.first_number
    return has_run and task.attempts[-1].stop == _UPDATED
