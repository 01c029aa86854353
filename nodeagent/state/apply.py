"""Applying a committed command. Every replica runs this, so it reads no clock and draws no number.

A command was made from a state that may have moved on since, so each is checked again here. This is
where a GPU is given to one attempt only, and a task to one host only.
"""

from dataclasses import replace
from typing import assert_never

from nodeagent.errors import Reason, Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import NOWHERE, Attempt, Job, Stage, Task
from nodeagent.model.launch import Owner
from nodeagent.model.reports import TOO_LITTLE_DISK, AttemptReport, Ending, Phase
from nodeagent.model.spec import Placement
from nodeagent.schedule.reasons import never_fits
from nodeagent.state import commands, lifecycle, services
from nodeagent.state.adoption import adopt, may_adopt
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.commands import Command, Outcome
from nodeagent.state.fit import Need, Presence, Room

MAX_UNFINISHED_JOBS = {1: 50_000, 2: 60_000}
"""By feature level. `quotas.py` keeps any one owner from taking them all."""
_UNFIT_HOST = {
    "no_nvidia_runtime": 1, "gpu_lost": 1, "unknown_user": 1, "agent_not_root": 1, "no_room": 2,
    "no_workdir": 2, "no_environment": 2,
}  # fmt: skip
"""Failures to start that another host may not have, each with the feature level that added it."""
_UNFIT_FOR_EVERY_TASK = ("no_workdir", "no_environment")
"""Most hosts may lack a submitter's files, and a sweep must not try each task on each of them."""


def apply(state: ClusterState, command: Command, at: float) -> Outcome:
    try:
        return _dispatch(state, command, at) or Outcome()
    except Refusal as refusal:
        return Outcome(refusal=refusal.reason)


def _dispatch(state: ClusterState, command: Command, at: float) -> Outcome | None:
    match command:
        case commands.Submit():
            return _submit(state, command, at)
        case commands.Cancel():
            return _cancel(state, command, at)
        case commands.Erase():
            _erase(state, command)
        case commands.Place():
            _place(state, command, at)
        case commands.Observe():
            for report in command.reports:
                _observe(state, command.node, report, at)
        case commands.GiveUp() | commands.Evict():
            _stop(state, command, at)
        case commands.Register():
            _register(state, command, at)
        case commands.SetSilent():
            _put_host(state, replace(_host(state, command.node), silent_since=command.since), at)
        case commands.Drain():
            _drain(state, command, at)
        case commands.Resume():
            _put_host(state, replace(_host(state, command.node), draining_since=None), at)
        case commands.Forget():
            _forget(state, _host(state, command.node), at)
        case commands.Leave():
            _leave(state, _host(state, command.node), at)
        case commands.Accounted():
            _stop_awaiting(state, command.node, at)
        case commands.SetGpuCap():
            state.gpu_caps.pop(command.owner, None)
            if command.gpus is not None:
                state.gpu_caps[command.owner] = command.gpus
            state.changed_hosts.update(state.hosts)
        case commands.RaiseLevel():
            state.level = max(state.level, command.to)
            state.changed_hosts.update(state.hosts)
        case _:
            assert_never(command)
    return None


def _put_job(state: ClusterState, job: Job) -> None:
    def host_of(task: Task) -> Host | None:
        if task.current is not None:
            return state.hosts.get(task.current.node)
        return state.host_named(task.pinned) if task.pinned else None

    def is_silent(task: Task) -> bool:
        return task.current is not None and (host := host_of(task)) is not None and host.silent

    def is_parked(task: Task) -> bool:
        host = host_of(task)
        return task.pinned is not None and (host is None or host.silent or host.draining)

    state.put_job(services.roll(job, is_silent, is_parked))


# Jobs.


def _submit(state: ClusterState, submit: commands.Submit, at: float) -> Outcome:
    spec = submit.spec
    if job := state.jobs.get(submit.job):
        require_same(job, submit)
        return Outcome("unchanged", job.id)
    if job := _namesake(state, submit):
        if not submit.by_name:
            raise Refusal(
                "name_in_use",
                f"You already have a service named {spec.name} ({job.id}); "
                "update it with `apply`, or cancel it first.",
            )
        if job.spec == spec and job.halted is None:
            return Outcome("unchanged", job.id)
        updated = services.update(job, spec)
        # Hosts may be listed before they join.
        awaited = not any(host.allowed_by(spec.hosts) for host in state.members())
        need = Need.of(replace(spec, hosts=()) if awaited else spec)
        if any(job.live_attempts()) and (never := _never_fits(state, need)):
            raise Refusal(
                "cannot_update",
                f"No known host could run the new version of {spec.name}, so the old one stays: "
                f"it {never.message}.",
            )
        updated = services.resize(updated, state.members(), at)
        _put_job(state, services.evict_unlisted(updated, state.hosts))
        return Outcome("updated", job.id)
    if len(state.unfinished) >= (most := MAX_UNFINISHED_JOBS[state.level]):
        raise Refusal(
            "queue_full",
            f"The cluster already has {most} unfinished jobs; wait or cancel some.",
        )
    job = Job(submit.job, submit.owner, spec, state.submissions + 1, at)
    job = services.resize(job, state.members(), at)
    if not job.tasks and not spec.service and (never := _never_fits(state, Need.of(spec))):
        message = f"This every-node job would have no task: it {never.message}."
        raise Refusal("no_matching_host", message)
    state.submissions += 1
    state.put_job(job)
    return Outcome("created", job.id)


def require_same(job: Job, submit: commands.Submit) -> None:
    if (job.spec, job.owner.name) != (submit.spec, submit.owner.name):
        raise Refusal("key_reused", f"That Idempotency-Key made job {job.id}, which differs.")


def _namesake(state: ClusterState, submit: commands.Submit) -> Job | None:
    if submit.spec.name is None or not (submit.by_name or submit.spec.service):
        return None
    jobs = (state.unfinished if submit.by_name else state.services).values()
    wanted = (submit.spec.name, submit.owner.name, None)
    found = [job for job in jobs if (job.spec.name, job.owner.name, job.cancelled) == wanted]
    return max(found, key=lambda job: (job.spec.service, job.order), default=None)


def _cancel(state: ClusterState, cancel: commands.Cancel, at: float) -> Outcome:
    job = state.jobs.get(cancel.job)
    if job is None:
        raise Refusal("no_such_job", f"There is no job {cancel.job}.")
    require_owner(job.id, job.owner.name, cancel.by, "cancel it")
    state.put_job(lifecycle.cancel(job, Reason("cancelled", f"cancelled by {cancel.by.name}"), at))
    return Outcome("unchanged" if job.ended else "done", job.id)


def _erase(state: ClusterState, erase: commands.Erase) -> None:
    if job := state.jobs.get(erase.job):
        require_owner(job.id, job.owner.name, erase.by, "remove its results")
        if not job.ended:
            raise Refusal("not_ended", f"Job {job.id} has not ended; cancel it first.")
        state.put_erased(lifecycle.erase(job))
    state.for_history.append(erase)


def require_owner(job: str, owner: str, caller: Owner, deed: str) -> None:
    if not caller.may_touch(owner):
        raise Refusal(
            "forbidden", f"Job {job} belongs to {owner}; only they or an admin can {deed}."
        )


def _place(state: ClusterState, place: commands.Place, at: float) -> None:
    job = state.placeable(place.seats[0].key.job)
    if job is None or not all(_is_open(state, job, seat, place.version) for seat in place.seats):
        return
    for seat in place.seats:
        report = AttemptReport(seat.key, Phase.STARTING, seat.gpus)
        name = state.hosts[seat.node].name
        attempt = Attempt(seat.node, name, report, at, place.version, place.epoch, place.rendezvous)
        if job.spec_of(place.version).pauses and _can_pause(state, state.hosts[seat.node]):
            attempt = replace(attempt, membership=state.hosts_version)
        job = lifecycle.place(job, attempt, at)
    state.put_job(job)


def _can_pause(state: ClusterState, host: Host) -> bool:
    """Of two hosts, neither can tell the other's loss from its own."""
    return min(state.level, host.facts.level) >= 2 and sum(1 for _ in state.members()) >= 3


def _is_open(state: ClusterState, job: Job, seat: commands.Allocation, version: int) -> bool:
    task, host = job.tasks[seat.key.rank], state.hosts.get(seat.node)
    if (task.stage, task.next_number, task.version) != (Stage.WAITING, seat.key.number, version):
        return False
    if host is None or host.left or host.draining or task.pinned not in (None, host.name):
        return False
    spec, resources = job.spec_of(version), host.facts.resources
    if not host.allowed_by(spec.hosts):
        return False
    if spec.all_gpus:
        healthy = {gpu.uuid for gpu in resources.gpus if gpu.healthy}
        if resources.gpu_fault or set(seat.gpus) != healthy:
            return False
    held = (gpu for attempt in state.live_on(seat.node).values() for gpu in attempt.report.gpus)
    return not seat.gpus or set(seat.gpus).isdisjoint(held)


def _observe(state: ClusterState, node: str, report: AttemptReport, at: float) -> None:
    job = state.jobs.get(report.key.job)
    if node in state.hosts and may_adopt(job, report.key):
        adopt(state, state.hosts[node], report, at)
    if report.key in state.live_on(node):
        job = _shun_unfit_host(state, report)
        if state.level >= 2:
            job = lifecycle.void_late_stop(job, report)
        job = lifecycle.observe(job, report, at)
        if job.spec.service and report.phase is Phase.ENDED:
            job = services.note_failure(job, report.key.rank)
        _put_job(state, job)


def _shun_unfit_host(state: ClusterState, report: AttemptReport) -> Job:
    """A host that fails each start at once always has room, and would eat a whole sweep."""
    job = state.jobs[report.key.job]
    task, reason = job.tasks[report.key.rank], report.reason
    attempt = task.current
    if report.ending is not Ending.NOT_STARTED or reason is None:
        return job
    if reason.code not in _UNFIT_HOST or _UNFIT_HOST[reason.code] > state.level:
        return job
    if attempt is None or attempt.key != report.key or attempt.stop is not None:
        return job
    shunning = without_host(state, job, attempt)
    if shunning is None:
        return job
    if reason.code in _UNFIT_FOR_EVERY_TASK:
        tasks = (
            replace(each, shunned=(*each.shunned, attempt.host))
            if each.version == task.version and attempt.host not in each.shunned
            else each
            for each in shunning.tasks
        )
        shunning = replace(shunning, tasks=tuple(tasks))
    return lifecycle.evict(shunning, task.rank, reason)


def without_host(state: ClusterState, job: Job, attempt: Attempt) -> Job | None:
    """The job with this task kept off the attempt's host, unless no other could run it."""
    task = job.tasks[attempt.key.rank]
    task = replace(task, shunned=tuple(dict.fromkeys((*task.shunned, attempt.host))))
    hopeless = _never_fits(state, Need.of(job.spec_of(task.version), task))
    return None if hopeless else job.with_task(task)


def _never_fits(state: ClusterState, need: Need) -> Reason | None:
    return never_fits(need, (Room.of(host, Presence(), ()) for host in state.members()))


def _stop(state: ClusterState, command: commands.GiveUp | commands.Evict, at: float) -> None:
    job = state.jobs.get(command.key.job)
    attempt = job.attempt(command.key) if job else None
    if job is None or attempt is None or not attempt.live or attempt.abandoned:
        return
    if isinstance(command, commands.GiveUp):
        _put_job(state, lifecycle.give_up(job, attempt, command.reason, at))
    else:
        if state.level >= 2 and command.reason.code == TOO_LITTLE_DISK and attempt.stop is None:
            job = without_host(state, job, attempt) or job
        _put_job(state, lifecycle.evict(job, command.key.rank, command.reason))


# Hosts.


def _host(state: ClusterState, node: str) -> Host:
    if node not in state.hosts:
        raise Refusal("no_such_node", "That node is no longer in the cluster.")
    return state.hosts[node]


def _put_host(state: ClusterState, host: Host, at: float) -> None:
    state.put_host(host)
    _follow_hosts(state, at)


def _follow_hosts(state: ClusterState, at: float) -> None:
    for job in list(state.services.values()):
        if job.spec.placement is Placement.EVERY_NODE and job.cancelled is None:
            job = services.resize(job, state.members(), at)
        _put_job(state, services.evict_unlisted(job, state.hosts))


def _register(state: ClusterState, register: commands.Register, at: float) -> None:
    facts = register.facts
    known, namesake = state.hosts.get(facts.id), state.host_named(facts.name)
    if namesake is known:
        namesake = None
    if (known and known.left) or (namesake and namesake.id != register.replaces):
        return
    if known is None:
        known = Host(facts, at, draining_since=namesake.draining_since if namesake else None)
        if state.level >= 2:
            wiped = namesake is not None and not namesake.left
            joined = namesake.joined if namesake and wiped else state.hosts_version + 1
            known = replace(known, joined=joined)
        if (recovery := state.recovery) is not None:
            state.recovery = replace(recovery, awaited=(*recovery.awaited, facts.id))
    state.put_host(replace(known, facts=facts, changed_at=at, silent_since=None))
    if namesake is not None:
        for key, attempt in list(state.live_on(namesake.id).items()):
            if key in register.found:
                job = state.jobs[key.job]
                task = job.tasks[key.rank].with_attempt(replace(attempt, node=facts.id))
                state.put_job(job.with_task(task))
        _lose_all(state, namesake.id, f"{facts.name} was wiped, and no longer has the task", at)
        state.drop_host(namesake.id)
        _stop_awaiting(state, namesake.id, at)
    _follow_hosts(state, at)


def _stop_awaiting(state: ClusterState, node: str, at: float) -> None:
    if (recovery := state.recovery) is None:
        return
    awaited = tuple(other for other in recovery.awaited if other != node)
    state.recovery = replace(recovery, awaited=awaited) if awaited else None
    if not awaited:
        _lose_all(state, NOWHERE, "no host had the task after the recovery", at)
        state.changed_jobs.update(state.unfinished)
        state.changed_hosts.update(state.hosts)


def _lose_all(state: ClusterState, node: str, why: str, at: float) -> None:
    for key in sorted(state.live_on(node)):
        attempt = state.live_on(node)[key]
        lost = Reason(lifecycle.HOST_LOST, why)
        state.put_job(lifecycle.lose(state.jobs[key.job], attempt, lost, at))


def _drain(state: ClusterState, drain: commands.Drain, at: float) -> None:
    host = _host(state, drain.node)
    reason = Reason("drained", f"stopped because {host.name} is draining")
    for key in sorted(state.live_on(host.id)):
        job, attempt = state.jobs[key.job], state.live_on(host.id)[key]
        if (drain.evict or job.spec.service) and not attempt.abandoned:
            state.put_job(lifecycle.evict(job, key.rank, reason))
    _put_host(state, host if host.draining else replace(host, draining_since=at), at)


def _forget(state: ClusterState, host: Host, at: float) -> None:
    _lose_all(state, host.id, f"{host.name} was forgotten while the task was on it", at)
    state.drop_host(host.id)
    _stop_awaiting(state, host.id, at)
    _release_pinned(state, host, at)


def _leave(state: ClusterState, host: Host, at: float) -> None:
    if tasks := len(state.live_on(host.id)):
        raise Refusal(
            "still_busy",
            f"{host.name} still runs {tasks} task{'s' * (tasks > 1)}; "
            f"run `nodeagentctl node drain {host.name}` and let them end first.",
        )
    if not any(other.id != host.id for other in state.members()):
        raise Refusal("last_node", f"{host.name} is the only node; use `nodeagent reset` instead.")
    state.put_host(replace(host, left=True, silent_since=None, draining_since=None))
    _stop_awaiting(state, host.id, at)
    _release_pinned(state, host, at)


def _release_pinned(state: ClusterState, gone: Host, at: float) -> None:
    for job in list(state.unfinished.values()):
        if job.spec.placement is Placement.EVERY_NODE and not job.spec.service:
            for task in job.tasks:
                if task.pinned == gone.name and task.stage is Stage.WAITING:
                    job = job.with_task(replace(task, stage=Stage.FAILED, since=at))
            state.put_job(lifecycle.conclude(job, at))
    _follow_hosts(state, at)
