"""What a pool makes of a host: its work, its faults, and what it will have once it is on."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.hosts import Facts, Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import Gpu, Phase, Resources
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.model.task import Attempt, Stage, Task
from nodeagent.pools.records import Fleet, Machine, Pool, Power, Shape
from nodeagent.schedule.placement import pick_gpus
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.fit import Need, Presence, Room, could_ever_run

SPARE_NAMES = 100
BEYOND_REACH = f"only the first {SPARE_NAMES} unused names of a node type are started at a time"
_ANY_MEMORY = 2**62
_ANY_LEVEL = 2**31


def runs_everywhere(spec: JobSpec) -> bool:
    """It runs wherever a host is on, so it neither starts a host nor keeps one on."""
    return spec.service and spec.placement is Placement.EVERY_NODE


def every_node_services(
    state: ClusterState, before: Job | None = None
) -> list[tuple[JobSpec, Need]]:
    """Those that start on a host that is switched on, whatever for."""
    return [
        (job.spec, Need.of(job.spec))
        for job in sorted(state.services.values(), key=lambda job: job.order)
        if runs_everywhere(job.spec) and job.cancelled is None
        if (before is None or job.order < before.order) and not state.holding_of(job.id).on_demand
    ]


def work_on(state: ClusterState, host: Host) -> int:
    """The tasks that stopping it would harm."""
    tasks = 0
    for key, attempt in state.live_on(host.id).items():
        spec = state.jobs[key.job].spec_of(attempt.version)
        expendable = runs_everywhere(spec) and (spec.replaces_lost or not host.silent)
        if not (attempt.abandoned or expendable):
            tasks += 1
    return tasks


def awaited_folders(state: ClusterState) -> dict[str, str]:
    """The hosts from which a waiting task will fetch its working folder, each with such a job."""
    jobs: dict[str, str] = {}
    for job in state.unfinished.values():
        if job.started_at is None or runs_everywhere(job.spec):
            continue
        for task in job.tasks.unsettled():
            if task.open and (task.stage is Stage.WAITING or _is_starting(task)):
                written = (each for each in reversed(task.attempts) if _left_a_folder(each))
                if latest := next(written, None):
                    jobs.setdefault(latest.host, job.id)
    return jobs


def _left_a_folder(attempt: Attempt) -> bool:
    written = attempt.report.results
    return written is not None and (written.files > 0 or written.container is None)


def _is_starting(task: Task) -> bool:
    return task.attempts[-1].report.phase is Phase.STARTING


def host_fault(host: Host) -> Reason | None:
    """What keeps a whole kind of work off it."""
    resources = host.facts.resources
    docker = resources.docker_fault
    return resources.gpu_fault or (docker if docker and docker.code != "no_docker" else None)


def fault_of(host: Host) -> Reason | None:
    return host_fault(host) or next((g.fault for g in host.facts.resources.gpus if g.fault), None)


def within_reach(fleet: Fleet, state: ClusterState) -> Fleet:
    """With only the first of a node type's unused names, which are all alike and may be many."""
    present, pools = {host.name for host in state.hosts.values()}, dict(fleet.pools)
    for key, pool in fleet.pools.items():
        if pool.spec.in_cloud and len(pool.machines) > SPARE_NAMES:
            off = (it for it in pool.machines.values() if it.power is Power.OFF)
            unused = (it.name for it in off if it.name not in present and it.facts is None)
            beyond = set(itertools.islice(unused, SPARE_NAMES, None))
            machines = {name: it for name, it in pool.machines.items() if name not in beyond}
            pools[key] = replace(pool, machines=machines)
    return replace(fleet, pools=pools)


def expected_hosts(fleet: Fleet, state: ClusterState) -> Iterator[Host]:
    """Each host of each pool, as it will be when it has just been started."""
    known = {host.name: host for host in state.members() if fault_of(host) is None}
    for pool in fleet.pools.values():
        seen = {
            name: facts
            for name, machine in pool.machines.items()
            if (facts := known[name].facts if name in known else machine.facts)
            and not machine.outdated
        }
        sibling = max(seen.values(), key=lambda facts: len(facts.resources.gpus), default=None)
        for name, machine in pool.machines.items():
            if pool.spec.in_cloud and not (name in known and name in seen):
                expected = _next_instance(pool, name, sibling or _unseen(pool, machine, None))
            else:
                expected = seen.get(name) or _unseen(pool, machine, sibling)
            yield Host(expected, machine.since, gpu_drains=state.gpu_drains_of(name))


def _next_instance(pool: Pool, name: str, like: Facts) -> Facts:
    """All of one type are alike, and have somewhat less memory than the cloud says."""
    priority = int(pool.spec.leads)
    return Facts("", name, "", 0, "", priority, like.labels, like.resources, level=_ANY_LEVEL)


def _unseen(pool: Pool, machine: Machine, sibling: Facts | None) -> Facts:
    """What the shape leaves out is taken from another of its hosts, or else thought enough."""
    shape = pool.spec.shape
    like = sibling.resources if sibling else Resources(math.inf, _ANY_MEMORY)
    gpus = _gpus(shape, like.gpus[0] if like.gpus else Gpu("", "GPU"))
    resources = Resources(shape.cpus or like.cpus, shape.memory or like.memory, gpus)
    return Facts(
        id="",
        name=machine.name,
        ip=machine.ip,
        port=0,
        head_priority=sibling.head_priority if sibling else 1,
        labels=shape.labels,
        resources=replace(resources, docker_fault=like.docker_fault),
        level=_ANY_LEVEL,
    )


def _gpus(shape: Shape, like: Gpu) -> tuple[Gpu, ...]:
    memory = shape.gpu_memory >> 20 if shape.gpu_memory else like.memory_mib
    return tuple(Gpu(str(n), shape.gpu_model or like.model, memory) for n in range(shape.gpus))


def first_room(host: Host, services: list[tuple[JobSpec, Need]]) -> Room:
    """What work can use of a host that has just been started."""
    room, running = Room.of(host, Presence(True), ()), []
    for spec, need in services:
        if could_ever_run(need, host):
            every = tuple(gpu.uuid for gpu in room.gpus)
            running.append((spec, every if spec.all_gpus else pick_gpus(need, room)))
            room = Room.of(host, Presence(True), running)
    return room


def short_of_shape(host: Host, shape: Shape) -> list[str]:
    """Memory gets some slack, since the kernel keeps part of it."""
    has, lacks = host.facts.resources, []
    if len(has.gpus) < shape.gpus and has.gpu_fault is None:
        lacks.append(f"{len(has.gpus)} of {shape.gpus} GPUs")
    if has.cpus < (shape.cpus or 0):
        lacks.append(f"{has.cpus:g} of {shape.cpus:g} CPUs")
    if shape.memory and has.memory < 0.9 * shape.memory:
        lacks.append(f"{has.memory / 2**30:.0f} of {shape.memory / 2**30:.0f} GiB of memory")
    labels = host.facts.labels
    return lacks + [f"no label {k}={v}" for k, v in shape.labels.items() if labels.get(k) != v]
