"""Starting a service's new copy before the old one stops, for an update or a drain.

- The successor is one more task, under a rank that is not in use. `Task.replaces` names the old
  copy, which is retired in the same step in which the successor is first known to be ready.
- It has a working folder of its own, since the old copy is still writing.
- A successor does not wait for room. If it finds none, the leader has the old copy stop first.
- One that has failed is set aside while its update is halted, and never makes the old copy stop.
  Only a drain, which has to end, stops the old copy then.
"""

from collections.abc import Mapping
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.spec import MAX_TASKS
from nodeagent.model.task import Stage, Task
from nodeagent.state import lifecycle
from nodeagent.state.fit import ports_of

STARTED_FIRST, STOPPED_FIRST = "started_first", "stopped_first"
_CALLED_OFF = Reason("retired", "the copy that it was to replace no longer needs it")
_SET_ASIDE = Reason("update_halted", "waits for `apply` to resume the update")


def of(job: Job) -> list[Task]:
    return [task for task in job.tasks if task.replaces is not None]


def may_start_first(job: Job, old: Task, version: int) -> bool:
    """A copy that is not ready serves nothing, and so leaves no gap."""
    agreed = job.spec_of(old.version).starts_first and job.spec_of(version).starts_first
    return agreed and old.ready and _free_rank(job) < MAX_TASKS


def _free_rank(job: Job) -> int:
    return next((task.rank for task in job.tasks if task.vacant), len(job.tasks))


def add(job: Job, old: Task, version: int, at: float) -> Job:
    rank = _free_rank(job)
    new = (job.tasks.get(rank) or Task(rank, at)).reused(version, at)
    new = replace(new, replaces=old.rank, first_number=new.next_number)
    job = replace(job, tasks=job.tasks.with_missing([new])).with_task(new)
    note = f"Task {rank} starts first, and task {old.rank} serves until that is ready."
    return _noted(job, new, Reason(STARTED_FIRST, note))


def is_for_update(job: Job, new: Task) -> bool:
    """The other kind moves a copy off a draining host."""
    return new.replaces is not None and new.version != job.tasks[new.replaces].version


def _noted(job: Job, new: Task, note: Reason | None) -> Job:
    """That some copy had to stop first is what its owner must hear, whatever the rest did."""
    has_stopped_first = job.update_note is not None and job.update_note.code == STOPPED_FIRST
    is_news = not has_stopped_first or (note is not None and note.code == STOPPED_FIRST)
    return replace(job, update_note=note) if is_news and is_for_update(job, new) else job


def settle(job: Job, hosts: Mapping[str, Host], at: float) -> Job:
    """Decides for each successor whether it takes over, goes on or is called off."""
    for new in of(job):
        assert new.replaces is not None
        old, is_update = job.tasks[new.replaces], is_for_update(job, new)
        is_wanted = not is_update or new.version == job.version
        has_failed = new.stage is Stage.WAITING and (job.halted if is_update else new.failures)
        if not (is_wanted and job.spec_of(new.version).starts_first):
            job = call_off(job, new, hosts, at)
        elif new.ready:
            note = f"Task {new.rank} was ready before task {old.rank} was told to stop."
            job = _take_over(_noted(job, new, Reason(STARTED_FIRST, note)), new, old, at)
        elif has_failed and is_update:
            job = job if new.suspended else job.with_task(replace(new, suspended=_SET_ASIDE))
            job = leave_if_draining(_noted(job, new, None), old.rank, hosts)
        elif has_failed:
            job = call_off(job, new, hosts, at)
        elif old.stage is Stage.WAITING and not (is_update and job.halted):
            job = _take_over(_noted(job, new, None), new, old, at)
    return job


def resumed(job: Job) -> Job:
    """For an update that is applied again. Each successor gets a new try, on every host."""
    for new in of(job):
        if new.suspended:
            job = job.with_task(replace(new, suspended=None, shunned=(), streak=0))
    return job


def _take_over(job: Job, new: Task, old: Task, at: float) -> Job:
    why = Reason("retired", f"stopped because task {new.rank} has taken its place")
    job = job.with_task(lifecycle.retire(old, why, at))
    return job.with_task(replace(new, replaces=None, suspended=None))


def call_off(job: Job, new: Task, hosts: Mapping[str, Host], at: float) -> Job:
    assert new.replaces is not None
    job = _noted(job, new, None).with_task(lifecycle.retire(new, _CALLED_OFF, at))
    return leave_if_draining(job, new.replaces, hosts)


def leave_if_draining(job: Job, rank: int, hosts: Mapping[str, Host]) -> Job:
    attempt = job.tasks[rank].current
    host = hosts.get(attempt.node) if attempt and attempt.stop is None else None
    if host is None or not host.draining:
        return job
    return lifecycle.evict(job, rank, lifecycle.drained(host.name))


def move_off(job: Job, old: Task, at: float) -> Job | None:
    """For a copy whose host is being drained. None if it has to stop at once."""
    spec = job.spec_of(old.version)
    if job.hold or not spec.starts_first:
        return None
    if (new := next((it for it in of(job) if it.replaces == old.rank), None)) is not None:
        return None if new.suspended else job
    if spec.launch.upload and not spec.start_first:
        return None  # A successor could not have its working folder, and its owner is not there.
    return add(job, old, old.version, at) if may_start_first(job, old, old.version) else None


def hosts_to_avoid(job: Job, new: Task) -> frozenset[str]:
    """Where another copy might answer the successor's health check, on a port not declared.

    Declared ports keep copies apart by themselves.
    """
    spec = job.spec_of(new.version)
    if spec.launch.network_mode != "host":
        return frozenset()
    asks_by_command = spec.launch.health is not None and spec.launch.health.port is None
    return frozenset(
        attempt.host
        for attempt in job.live_attempts()
        if asks_by_command or (ports_of(spec) and not ports_of(job.spec_of(attempt.version)))
    )
