"""A job for people and scripts to read. Variables appear by name, never with their values."""

import shlex

from nodeagent.jobfile.options import OPTIONS
from nodeagent.model.launch import HealthCheck
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.values import format_duration, format_size
from nodeagent.wording import count


def public_keys(spec: JobSpec) -> dict[str, object]:
    """The job-file keys that differ from their defaults. Sizes are bytes and times seconds."""
    return {key: option.shown(spec) for key, option in OPTIONS.items() if option.is_set(spec)}


def describe(spec: JobSpec) -> list[str]:
    launch = spec.launch
    title = " ".join(filter(None, ["Service" if spec.service else "Job", spec.name]))
    options = (option for option in OPTIONS.values() if option.is_set(spec))
    rows = {
        title: _shape(spec),
        "Command": _command(launch.command) or "the image's own",
        "Runs": f"in a container from {launch.image}" if launch.image else "as a plain process",
        "Each task needs": ", ".join(_needs(spec)),
        "Hosts": ", ".join(_hosts(spec)),
        **{it.heading: it.text(it.shown(spec)) for it in options if it.heading},
        "Health check": _health(launch.health) if launch.health else "",
        "On failure": _on_failure(spec),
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
    if spec.is_array:
        indexes = f" ({spec.indexes})" if spec.indexes else ""
        limit = f", at most {spec.array_limit} at once" if spec.array_limit else ""
        return f"an array of {count(spec.array, 'task')}{indexes}{limit}"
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
    labels = [f"{name}={value}" for name, value in spec.labels.items()]
    return named + labels + same + [f"not {host}" for host in spec.exclude]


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
