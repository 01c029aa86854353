"""What follows when a host reports a fault of its hardware.

- The fault is an event, and is told to the attempts that are on that hardware.
- If work cannot go on there, a task with retries left is stopped, and starts again using none.
- A crash is often heard of before the fault that caused it. Its retry is then given back.
- A host that cannot probe its GPUs knows of some faults at most, so it ends none.
- A fault that stands when the ledger reaches level 2 is told, and stops nothing.
- A service that has all of a host's GPUs is only told, since it has work on the sound ones too.
"""

from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import FATAL_GPU_FAULTS, Resources
from nodeagent.model.task import Attempt, Task
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

NOTICED_WITHIN = 90.0
"""From a crash to the fault's report. nvidia-smi may take a minute over a sick GPU."""
_UNPROBED = "gpu_probe_pending"
_HARMLESS_TO_TASKS = (_UNPROBED, "driver_mismatch")
_ALL_GPUS = ""


def follow_faults(state: ClusterState, before: Resources, host: Host, at: float) -> None:
    after = host.facts.resources
    _note_gpu_events(state, host)
    _note_network_events(state, before, host)
    _tell_all(state, host, may_stop=True)
    known = {uuid for uuid, code in host.noted_faults.items() if code in FATAL_GPU_FAULTS}
    broken = {
        gpu.uuid: on_host(gpu.fault, host)
        for gpu in after.gpus
        if gpu.fault and gpu.fault.code in FATAL_GPU_FAULTS and gpu.uuid not in known
    }
    for job in list(state.unfinished.values()) if broken else ():
        if job.started_at is not None and not job.spec.service:
            state.put_job(_give_retries_back(job, host, broken, at))


def tell_standing_faults(state: ClusterState) -> None:
    for host in sorted(state.members(), key=lambda host: host.id):
        _note_gpu_events(state, host)
        _tell_all(state, host, may_stop=False)


def on_host(fault: Reason, host: Host) -> Reason:
    if host.name in fault.message:
        return fault
    return Reason(fault.code, f"{host.name}: {fault.message}")


def _code(fault: Reason | None) -> str | None:
    return fault.code if fault else None


def _gravity(code: str | None) -> int:
    return (code is not None) + (code in FATAL_GPU_FAULTS) + (code == "gpu_lost")


def _note_gpu_events(state: ClusterState, host: Host) -> None:
    after, note, name = host.facts.resources, state.event_log.note, host.name
    old, is_probed = host.noted_faults, after.gpu_fault is None
    new = {
        gpu.uuid: gpu.fault
        for gpu in after.gpus
        if gpu.fault
        and gpu.fault.code != old.get(gpu.uuid)
        and (is_probed or _gravity(gpu.fault.code) > _gravity(old.get(gpu.uuid)))
    }
    if after.gpu_fault and after.gpu_fault.code not in (_UNPROBED, old.get(_ALL_GPUS)):
        new[_ALL_GPUS] = after.gpu_fault
    for fault in dict.fromkeys(new.values()):
        note("gpu_fault", on_host(fault, host).message, name, cause=fault.code)
    noted = old | {uuid: fault.code for uuid, fault in new.items()}
    if is_probed:
        well = [gpu for gpu in after.gpus if gpu.healthy and any(map(gpu.is_named, old))]
        if mended := [host.index_of(gpu) or gpu.uuid for gpu in well]:
            note("gpu_back", f"{name} has no fault any more on GPU {listed(mended, 8)}", name)
        elif _ALL_GPUS in old:
            note("gpu_back", f"The GPU driver on {name} works again", name)
        over = {_ALL_GPUS, *(each for gpu in well for each in (gpu.uuid, *gpu.aliases))}
        noted = {uuid: code for uuid, code in noted.items() if uuid not in over}
    if noted != old:
        state.put_host(replace(host, noted_faults=noted))


def _note_network_events(state: ClusterState, before: Resources, host: Host) -> None:
    after, note, name = host.facts.resources, state.event_log.note, host.name
    if after.network_fault and not before.network_fault:
        fault = on_host(after.network_fault, host)
        note("network_fault", fault.message, name, cause=fault.code)
    elif before.network_fault and not after.network_fault:
        note("network_back", f"{name} has no network fault any more", name)


def _fault_under(job: Job, attempt: Attempt, resources: Resources) -> Reason | None:
    if not attempt.report.gpus:
        return None
    faults = [gpu.fault for gpu in resources.gpus if gpu.fault and gpu.uuid in attempt.report.gpus]
    if resources.gpu_fault and resources.gpu_fault.code not in _HARMLESS_TO_TASKS:
        faults.append(resources.gpu_fault)
    if resources.network_fault and job.spec.gang and len(job.tasks) > 1:
        faults.append(resources.network_fault)
    return max(faults, key=lambda fault: fault.code in FATAL_GPU_FAULTS, default=None)


def _tell_all(state: ClusterState, host: Host, may_stop: bool) -> None:
    for key, attempt in sorted(state.live_on(host.id).items()):
        job = state.jobs[key.job]
        state.put_job(_tell(job, job.attempt(key) or attempt, host, may_stop))


def _tell(job: Job, attempt: Attempt, host: Host, may_stop: bool) -> Job:
    found = _fault_under(job, attempt, host.facts.resources)
    fault = found and on_host(found, host)
    told, blindness = _code(attempt.fault), _code(host.facts.resources.gpu_fault)
    may_know_less = blindness == _UNPROBED or (blindness and told in FATAL_GPU_FAULTS)
    if may_know_less and _gravity(_code(fault)) <= _gravity(told):
        return job
    # Once it is being stopped, its fault is part of why.
    is_settled = attempt.stop is not None and attempt.fault is not None
    if fault == attempt.fault or is_settled or attempt.abandoned:
        return job
    task = job.tasks[attempt.key.rank].with_attempt(replace(attempt, fault=fault))
    job, spec = job.with_task(task), job.spec_of(attempt.version)
    is_fatal = fault is not None and fault.code in FATAL_GPU_FAULTS and not spec.all_gpus
    may_stop = may_stop and attempt.stop is None
    if fault and is_fatal and may_stop and lifecycle.is_spared_a_retry(spec, task):
        return lifecycle.evict(job, task.rank, fault)
    return job


def _give_retries_back(job: Job, host: Host, broken: dict[str, Reason], at: float) -> Job:
    for rank in [task.rank for task in job.tasks.unsettled() if task.failures or job.spec.gang]:
        task = job.tasks[rank]
        # A gang's task has no verdict until the others have stopped.
        attempt = task.current
        if attempt and lifecycle.has_failed(attempt) and (fault := _first_of(broken, attempt)):
            task = task.with_attempt(replace(attempt, fault=fault))
            job = job.with_task(task)
        attempt = _last_over(task)
        if attempt is None or attempt.node != host.id or not (task.open and task.failures):
            continue
        fault = _first_of(broken, attempt)
        if fault is None or at - (attempt.report.ended_at or 0.0) > NOTICED_WITHIN:
            continue
        job = job.with_task(task.with_attempt(replace(attempt, fault=attempt.fault or fault)))
        together = job.tasks if job.spec.gang else [job.tasks[rank]]
        ends = [end for each in together if (end := _last_over(each))]
        was_charged = (
            attempt.fault is None
            and any(map(lifecycle.has_failed, ends))
            and not any(end.fault for end in ends if end.key != attempt.key)
        )
        if was_charged and lifecycle.may_lose_more(job.spec, task):
            for each in together:
                each = replace(each, failures=each.failures - 1, losses=each.losses + 1)
                job = job.with_task(each)
    return job


def _first_of(broken: dict[str, Reason], attempt: Attempt) -> Reason | None:
    return next((broken[gpu] for gpu in attempt.report.gpus if gpu in broken), None)


def _last_over(task: Task) -> Attempt | None:
    """The last attempt that has had its verdict."""
    over = task.attempts[:-1] if task.current else task.attempts
    return over[-1] if over else None
