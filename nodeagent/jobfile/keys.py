"""The one table of keys behind `run` flags, job files and the body of POST /v1/jobs."""

import dataclasses
import enum
import posixpath
import re
import signal
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nodeagent import values
from nodeagent.codec import Codec
from nodeagent.jobfile import container, inherit, pairs
from nodeagent.jobfile.command import command, is_script
from nodeagent.jobfile.conflicts import conflicts
from nodeagent.jobfile.hosts import host_list
from nodeagent.jobfile.problems import MAX_PROBLEMS, InvalidJob, KeyProblem, problems_in
from nodeagent.model.launch import HealthCheck, Launch, Pull
from nodeagent.model.spec import MAX_TASKS, JobSpec, OnLost, Placement
from nodeagent.textfile import nearest, shown, shown_key
from nodeagent.values import BadValue

__all__ = [
    "ALIASES", "KEYS", "MAX_SPEC_BYTES", "InvalidJob", "KeyProblem", "is_unset", "submitted_spec",
    "to_spec",
]  # fmt: skip

MAX_SPEC_BYTES = 256 * 1024
MAX_NAME_LENGTH = 128
MIN_MEMORY = 6 << 20
"""Docker refuses a lower limit."""

_SPEC = Codec[JobSpec](JobSpec)


def _member(choices: type[enum.StrEnum], value: object) -> enum.StrEnum:
    return choices(values.choice(value, list(choices)))


def _between(least: int, most: int) -> Callable[[object], int]:
    return partial(values.integer, least=least, most=most)


def _gpus(value: object) -> int | str:
    return "all" if values.text(value).strip().lower() == "all" else values.integer(value, 0, 1024)


def _name(value: object) -> str:
    return values.phrase(value, MAX_NAME_LENGTH)


def _entrypoint(value: object) -> str:
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise BadValue("is one program; its arguments go in command")
        value = value[0]
    # As in Docker, an empty entrypoint clears the image's own.
    return "" if value == "" else values.line(value)


def _workdir(value: object) -> str:
    path = posixpath.normpath(values.line(value))
    if path.partition("/")[0] in ("..", "~"):
        raise BadValue(f"{shown(path)} must be absolute, or a folder inside the upload")
    return path


def _signal(value: object) -> str:
    typed = values.line(value, 20)
    for each in signal.Signals:
        catchable = each < 32 and each not in (signal.SIGKILL, signal.SIGSTOP)
        if catchable and typed.upper() in (each.name, each.name[3:], str(each.value)):
            return each.name
    raise BadValue(
        f"must be a signal that a program can catch, such as SIGUSR1, not {shown(typed)}"
    )


def _digest(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("[0-9a-fA-F]{64}", value):
        raise BadValue("must be the SHA-256 of an uploaded archive; nodeagentctl uploads a folder")
    return value.lower()


def _env_file(value: object) -> None:
    raise BadValue("is read by nodeagentctl, not by the agent; send the variables in env")


def _url_path(value: object) -> str:
    path = values.line(value, 1024)
    if not re.fullmatch("/[!-~]*", path):
        raise BadValue(f"must be the path of a URL, such as /health, not {shown(path)}")
    return path


KEYS: Mapping[str, Callable[[object], object]] = {
    "kind": partial(values.choice, choices=("job", "service")),
    "name": _name,
    "command": command,
    "image": container.image,
    "gpus": _gpus,
    "gpu_model": _name,
    "gpu_memory": partial(values.size, least=1 << 20),
    "cpus": partial(values.number, least=0.01, most=65536),
    "memory": partial(values.size, least=MIN_MEMORY),
    "nodes": _between(1, MAX_TASKS),
    "same": pairs.label_name,
    "node": _name,
    "hosts": host_list,
    "labels": pairs.labels,
    "array": _between(1, MAX_TASKS),
    "replicas": _between(1, MAX_TASKS),
    "env": pairs.environment,
    "env_file": _env_file,
    "volumes": container.mounts,
    "devices": container.devices,
    "ports": container.ports,
    "ulimits": container.ulimits,
    "shm_size": values.size,
    "ipc": container.ipc,
    "network": container.network,
    "user": container.user,
    "workdir": _workdir,
    "entrypoint": _entrypoint,
    "privileged": values.switch,
    "pull": partial(_member, Pull),
    "stop_grace": values.duration,
    "stop_signal": _signal,
    "upload": _digest,
    "retries": _between(0, 1000),
    "timeout": partial(values.duration, least=0.001),
    "priority": _between(-1_000_000, 1_000_000),
    "service": values.switch,
    "update": partial(values.choice, choices=("rolling", "at-once")),
    "placement": partial(_member, Placement),
    "on_lost": partial(_member, OnLost),
    "lost_after": values.duration,
    "health_cmd": command,
    "health_port": _between(1, 65535),
    "health_path": _url_path,
    "health_interval": partial(values.duration, least=0.05),
    "health_timeout": partial(values.duration, least=0.05),
    "health_failures": _between(1, 1000),
    "health_start_period": values.duration,
}
ALIASES = {
    "label": "labels",
    "volume": "volumes",
    "device": "devices",
    "publish": "ports",
    "ulimit": "ulimits",
}
"""The names of repeatable flags."""

# What other tools call the same thing, where likeness of spelling would point elsewhere.
_ELSEWHERE = {
    **dict.fromkeys(("args", "cmd", "run", "script"), "command"),
    **dict.fromkeys(("environment", "envs"), "env"),
    **dict.fromkeys(("cwd", "working_dir"), "workdir"),
    **dict.fromkeys(("mem", "ram"), "memory"),
    **dict.fromkeys(("host", "hostname"), "node"),
    "accelerators": "gpus",
    "healthcheck": "health_cmd",
    "mounts": "volumes",
    "restart": "service",
}
_FIELDS = {"volumes": "mounts", "health_cmd": "health_command"}


def submitted_spec(body: Mapping[str, object]) -> JobSpec:
    """`to_spec` for the API, where a process may come with what it inherits."""
    if not isinstance(body, Mapping) or inherit.KEY not in body:
        return to_spec(body)
    spec = to_spec({key: value for key, value in body.items() if key != inherit.KEY})
    try:
        if spec.launch.image:
            raise BadValue("applies only to a process")
        launch = dataclasses.replace(spec.launch, inherited=inherit.read(body[inherit.KEY]))
    except BadValue as error:
        raise InvalidJob([KeyProblem(inherit.KEY, error.message)]) from None
    return _within_limit(dataclasses.replace(spec, launch=launch))


def to_spec(document: Mapping[str, object]) -> JobSpec:
    """Raises InvalidJob, with every problem that the document has."""
    if not isinstance(document, Mapping):
        raise InvalidJob([KeyProblem("", 'a job is a map of keys, such as {"command": ["true"]}')])
    job: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    unreadable: set[str] = set()
    problems: list[KeyProblem] = []
    for typed, value in document.items():
        key = ALIASES.get(typed, typed)
        if len(problems) >= MAX_PROBLEMS:
            raise InvalidJob(problems)
        if key not in KEYS:
            meant = _ELSEWHERE.get(typed) or nearest(str(typed), KEYS, 0.5)
            unreadable.add(meant or "")
            problems.append(_unknown(str(typed), meant))
        elif is_unset(value):
            continue
        elif typed_as.setdefault(key, typed) != typed:
            problems.append(KeyProblem(typed, f"is another name for {typed_as[key]}; use only one"))
        else:
            try:
                job[key] = KEYS[key](value)
            except BadValue as error:
                unreadable.add(key)
                problems += problems_in(typed, error)
    problems += _settle_kind(job, unreadable)
    problems += [
        KeyProblem(typed_as.get(key, key), cause)
        for key, cause in conflicts(job, unreadable)
        if key not in unreadable
    ]
    if problems:
        raise InvalidJob(problems)
    for key, flag in (("command", "script"), ("health_cmd", "health_script")):
        if key in job:
            job[flag] = is_script(document[key])
    return _within_limit(_assemble(job))


def is_unset(value: object) -> bool:
    """Null, or the empty list that a repeatable flag gives when it is not used."""
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _unknown(typed: str, meant: str | None) -> KeyProblem:
    key = typed if re.fullmatch(r"[\w.-]{1,60}", typed) else shown_key(typed)
    if re.fullmatch("[A-Z][A-Z0-9_]*", typed) and typed.lower() not in KEYS:
        return KeyProblem(key, "unknown key; if it is a variable, indent it under env")
    meant = meant or nearest(typed, KEYS)
    return KeyProblem(key, f"unknown key; the nearest valid one is {meant}")


def _settle_kind(job: dict[str, Any], unreadable: set[str]) -> list[KeyProblem]:
    if "kind" in unreadable:
        unreadable.add("service")
    if job.pop("kind", None) == "service" and not job.setdefault("service", True):
        return [KeyProblem("service", "is false, but kind is service")]
    return []


def _assemble(job: dict[str, Any]) -> JobSpec:
    fields = {_FIELDS.get(key, key): value for key, value in job.items()}
    fields["update_at_once"] = fields.pop("update", None) == "at-once"
    if fields.get("gpus") == "all":
        fields |= {"gpus": 0, "all_gpus": True}
    if fields.get("nodes", 1) == 1:
        fields.pop("same", None)
        # A gang of one gets torchrun's variables too, unless the job has another shape.
        several = fields.get("array", 1) > 1 or fields.get("replicas", 1) > 1
        if several or fields.get("placement", Placement.ANY) is not Placement.ANY:
            fields.pop("nodes", None)

    def take(record: Any, prefix: str = "") -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(record))
        return {name: fields.pop(prefix + name) for name in names if prefix + name in fields}

    health = take(HealthCheck, "health_")
    launch = Launch(**take(Launch), health=HealthCheck(**health) if health else None)
    return JobSpec(launch, **fields)


def _within_limit(spec: JobSpec) -> JobSpec:
    size = len(_SPEC.encode(spec))
    if size > MAX_SPEC_BYTES:
        excess = f"the job takes {-(-size // 1024)} KiB, and the limit is {MAX_SPEC_BYTES // 1024}"
        advice = "put large data in an upload or a volume"
        if spec.launch.inherited:
            advice += ", or leave your shell's variables out with --no-inherit"
        raise InvalidJob([KeyProblem("", f"{excess} KiB; {advice}")])
    return spec
