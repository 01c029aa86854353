"""A job for people and scripts to read. Variables appear by name, never with their values."""

import shlex

from nodeagent.model.launch import HealthCheck, Launch, Mount, PublishedPort
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.values import format_duration, format_size
from nodeagent.wording import count


def public_keys(spec: JobSpec) -> dict[str, object]:
    """The job-file keys that differ from their defaults. Sizes are bytes and times seconds."""
    defaults = _keys(JobSpec(Launch(health=spec.launch.health and HealthCheck())))
    return {key: value for key, value in _keys(spec).items() if value != defaults[key]}


def _keys(spec: JobSpec) -> dict[str, object]:
    launch, health = spec.launch, spec.launch.health or HealthCheck()
    return {
        "name": spec.name,
        "command": list(launch.command),
        "image": launch.image,
        "gpus": "all" if spec.all_gpus else spec.gpus,
        "gpu_model": spec.gpu_model,
        "gpu_memory": spec.gpu_memory,
        "cpus": launch.cpus,
        "memory": launch.memory,
        "nodes": spec.nodes,
        "same": spec.same,
        "node": spec.node,
        "hosts": list(spec.hosts),
        "labels": dict(spec.labels),
        "array": spec.array,
        "replicas": spec.replicas,
        "env": sorted(launch.env),
        "volumes": [_mount(mount) for mount in launch.mounts],
        "devices": [f"{item.source}:{item.target}:{item.permissions}" for item in launch.devices],
        "ports": [_port(port) for port in launch.ports],
        "ulimits": [f"{limit.name}={limit.soft}:{limit.hard}" for limit in launch.ulimits],
        "shm_size": launch.shm_size,
        "ipc": launch.ipc,
        "network": launch.network,
        "user": launch.user,
        "workdir": launch.workdir,
        "entrypoint": launch.entrypoint,
        "privileged": launch.privileged,
        "pull": launch.pull.value,
        "stop_grace": launch.stop_grace,
        "stop_signal": launch.stop_signal,
        "upload": launch.upload,
        "retries": spec.retries,
        "timeout": launch.timeout,
        "priority": spec.priority,
        "service": spec.service,
        "update": "at-once" if spec.update_at_once else "rolling",
        "placement": spec.placement.value,
        "on_lost": spec.on_lost and spec.on_lost.value,
        "lost_after": spec.lost_after,
        "health_cmd": list(health.command),
        "health_port": health.port,
        "health_path": health.path,
        "health_interval": health.interval,
        "health_timeout": health.timeout,
        "health_failures": health.failures,
        "health_start_period": health.start_period,
    }


def _mount(mount: Mount) -> str:
    return f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}"


def _port(port: PublishedPort) -> str:
    address = f"[{port.host_address}]" if ":" in port.host_address else port.host_address
    protocol = "" if port.protocol == "tcp" else f"/{port.protocol}"
    return f"{address and address + ':'}{port.host_port}:{port.container_port}{protocol}"


def describe(spec: JobSpec) -> list[str]:
    launch = spec.launch
    title = " ".join(filter(None, ["Service" if spec.service else "Job", spec.name]))
    rows = {
        title: _shape(spec),
        "Command": _command(launch.command) or "the image's own",
        "Runs": f"in a container from {launch.image}" if launch.image else "as a plain process",
        "Each task needs": ", ".join(_needs(spec)),
        "Hosts": ", ".join(_hosts(spec)),
        "Working folder": launch.workdir,
        "Environment": ", ".join(sorted(launch.env)),
        "Volumes": ", ".join(map(_mount, launch.mounts)),
        "Ports": ", ".join(map(_port, launch.ports)),
        "Health check": launch.health and _health(launch.health),
        "Time limit": launch.timeout and format_duration(launch.timeout),
        "On failure": _on_failure(spec),
        "On an update": "all tasks are replaced at once" if spec.update_at_once else "",
        "If its host is lost": _on_lost(spec),
    }
    return [f"{heading}: {text}" for heading, text in rows.items() if text]


def _command(words: tuple[str, ...]) -> str:
    """On one line, and with no control character for a terminal to act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in shlex.join(words))


def _shape(spec: JobSpec) -> str:
    if spec.gang:
        return f"a gang of {count(spec.task_count, 'task')}, each on a host of its own"
    if spec.placement is Placement.EVERY_NODE and spec.hosts:
        return "one task on each listed host"
    if spec.placement is not Placement.ANY:
        return f"one task on {'the head' if spec.placement is Placement.HEAD else 'every node'}"
    if spec.array > 1:
        return f"an array of {spec.array} tasks"
    return f"{spec.replicas} replicas" if spec.replicas > 1 else "one task"


def _needs(spec: JobSpec) -> list[str]:
    needs = ["every healthy GPU of its host"] if spec.all_gpus else []
    if spec.gpus:
        least = f" of at least {format_size(spec.gpu_memory)}" if spec.gpu_memory else ""
        needs.append(count(spec.gpus, f"{spec.gpu_model or ''} GPU".strip()) + least)
    if spec.launch.cpus:
        needs.append(count(spec.launch.cpus, "CPU"))
    if spec.launch.memory:
        needs.append(f"{format_size(spec.launch.memory)} of memory")
    return needs


def _hosts(spec: JobSpec) -> list[str]:
    named = [spec.node] if spec.node else list(spec.hosts)
    same = [f"all with the same {spec.same}"] if spec.same else []
    return named + [f"{name}={value}" for name, value in spec.labels.items()] + same


def _health(check: HealthCheck) -> str:
    probe = f"GET {check.path} on" if check.path else "connect to"
    action = _command(check.command) or f"{probe} port {check.port}"
    return f"{action}, every {format_duration(check.interval)}"


def _on_failure(spec: JobSpec) -> str:
    if spec.service:
        return "restarts"
    return f"starts again, up to {count(spec.retries, 'time')}" if spec.retries else ""


def _on_lost(spec: JobSpec) -> str:
    if spec.placement is not Placement.ANY:
        return ""
    if spec.pauses:
        return f"is paused there, and starts elsewhere after {format_duration(spec.patience)}"
    if spec.may_overlap:
        return f"starts elsewhere after {format_duration(spec.patience)}"
    return "waits for the host to return"
