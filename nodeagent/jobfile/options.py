"""Every job option, declared once: its key, flag, help, parser, place in the spec and permission.

A new option is a field in `model/`, with `metadata=since(LEVEL)`, and an entry in `_DECLARED`.
"""

import enum
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Any

from nodeagent import values
from nodeagent.exec.docker.sources import exposes_docker
from nodeagent.jobfile import arrays, container, pairs
from nodeagent.jobfile.command import SHELL, command
from nodeagent.jobfile.declaration import Option
from nodeagent.jobfile.earlier_jobs import job_words
from nodeagent.jobfile.hosts import host_list
from nodeagent.model.indexes import array_text
from nodeagent.model.launch import HealthCheck, Launch, Pull
from nodeagent.model.spec import MAX_TASKS, JobSpec, OnLost, Placement
from nodeagent.model.stalls import SHORTEST_STALL_TIMEOUT
from nodeagent.textfile import shown
from nodeagent.values import BadValue, format_duration

MAX_NAME_LENGTH = 128
MIN_MEMORY = 6 << 20
"""Docker refuses a lower limit."""
HEAD_STOP_GRACE = 20.0
"""A move of the head waits for head jobs, and Ray has no head meanwhile."""
PREEMPTIBLE_STOP_GRACE = 300.0
"""Someone else's job waits for that long."""
FIRST_UNPRIVILEGED_PORT = 1024

_LINUX_SIGNALS = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS
"""
"""From 1. A job may be read on macOS, which has other names and numbers."""
_UPDATES: dict[str, dict[str, object]] = {
    "rolling": {},
    "start-first": {"start_first": True},
    "stop-first": {"start_first": False},
    "at-once": {"update_at_once": True},
}
_UPDATE_TEXTS = {
    "start-first": "each new copy starts before the old one stops, if there is room",
    "stop-first": "each old copy stops before the new one starts",
    "at-once": "all tasks are replaced at once",
}

_url_path = values.matching("/[!-~]*", "the path of a URL, such as /health", 1024)
_name = partial(values.phrase, longest=MAX_NAME_LENGTH)


def _member(choices: type[enum.StrEnum], value: object) -> enum.StrEnum:
    return choices(values.choice(value, list(choices)))


def _between(least: int, most: int) -> Callable[[object], int]:
    return partial(values.integer, least=least, most=most)


def _gpus(value: object) -> int | str:
    return "all" if values.text(value).strip().lower() == "all" else values.integer(value, 0, 1024)


def _command(value: object) -> dict[str, object]:
    words = command(value)
    given_to_shell = isinstance(value, str) and words == (*SHELL, value.strip())
    return {"command": words, "script": given_to_shell}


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
    for number, name in enumerate(_LINUX_SIGNALS.split(), 1):
        if name not in ("KILL", "STOP") and typed.upper() in (f"SIG{name}", name, str(number)):
            return f"SIG{name}"
    raise BadValue(
        f"must be a signal that a program can catch, such as SIGUSR1, not {shown(typed)}"
    )


def _stall_timeout(value: object) -> float:
    # YAML reads a bare `off` as false.
    if value is False or values.text(value).strip().lower() == "off":
        return 0.0
    try:
        return values.duration(value, least=SHORTEST_STALL_TIMEOUT)
    except BadValue as error:
        raise BadValue(f"{error}; or write off") from None


def _update_of(spec: JobSpec) -> str:
    if spec.start_first is not None:
        return "start-first" if spec.start_first else "stop-first"
    return "at-once" if spec.update_at_once else "rolling"


def _digest(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("[0-9a-fA-F]{64}", value):
        raise BadValue("must be the SHA-256 of an uploaded archive; nodeagentctl uploads a folder")
    return value.lower()


def _env_file(value: object) -> None:
    raise BadValue("is read by nodeagentctl, not by the agent; send the variables in env")


def _needs_image(job: Mapping[str, object], given: Set[str]) -> str | None:
    cause = "applies only to a container; add image, or leave this out"
    return None if "image" in given else cause


def _slow_head_stop(spec: JobSpec) -> Iterator[str]:
    if spec.placement is Placement.HEAD and spec.launch.stop_grace > HEAD_STOP_GRACE:
        yield f"placement head and stop_grace above {format_duration(HEAD_STOP_GRACE)}"


def _slow_to_give_way(spec: JobSpec) -> Iterator[str]:
    if spec.preemptible and spec.launch.stop_grace > PREEMPTIBLE_STOP_GRACE:
        yield f"preemptible and stop_grace above {format_duration(PREEMPTIBLE_STOP_GRACE)}"


def _not_with_the_head(job: Mapping[str, object], given: Set[str]) -> str | None:
    cause = "cannot go with placement head, which is for what must always run"
    return cause if job.get("placement") is Placement.HEAD else None


def _docker_socket(spec: JobSpec) -> list[str]:
    return [f"volume {each.source}" for each in spec.launch.mounts if exposes_docker(each.source)]


def _shared_ipc(spec: JobSpec) -> Iterator[str]:
    if (mode := spec.launch.ipc) and (mode == "host" or mode.startswith("container:")):
        yield f"ipc {mode}"


def _shared_network(spec: JobSpec) -> Iterator[str]:
    if (network := spec.launch.network) and network.startswith("container:"):
        yield f"network {network}"


def _privileged_ports(spec: JobSpec) -> list[str]:
    return [f"expose {it}" for it in spec.launch.expose if it.port < FIRST_UNPRIVILEGED_PORT]


def _cannot_expose(job: Mapping[str, Any], given: Set[str]) -> str | None:
    if "service" not in given:
        return "is for a service; add service, or reach a job's port with `nodeagentctl forward`"
    network = job.get("network", "bridge" if "ports" in given else "host")
    if network == "none" or network.startswith("container:"):
        return f"cannot reach a task on the network {network}; leave one of them out"
    exposed = {each.port for each in job["expose"]}
    if clash := exposed & {it.host_port for it in job.get("ports", ()) if it.protocol == "tcp"}:
        return f"port {min(clash)} is also in ports; leave it out there, since expose needs none"
    if network != "host":
        return None
    if clash := exposed & {each.task_port for each in job["expose"]}:
        port = min(clash)
        return (
            f"port {port} is taken on every host once it is exposed, so the task cannot listen on "
            f"it too; give them different numbers, such as {port % 65535 + 1}:{port}"
        )
    if job.get("health_port") in exposed:
        return f"port {job['health_port']} leads only to ready copies, so health_port needs another"
    return None


# In the order of `run --help`.
_DECLARED = (
    Option("kind", None, partial(values.choice, choices=("job", "service"))),
    Option("command", Launch, _command, store=dict),
    Option("name", JobSpec, _name, "NAME", "A name to refer to the job by."),
    Option("image", Launch, container.image,
           "IMAGE", "Run in a container from this image. Without it, a plain process."),
    Option("gpus", JobSpec, _gpus,
           "N|all", "GPUs for each task. all is for an every-node service.",
           store=lambda gpus: {"all_gpus": True} if gpus == "all" else {"gpus": gpus},
           show=lambda spec: "all" if spec.all_gpus else spec.gpus),
    Option("gpu_model", JobSpec, _name,
           "WORDS", "Only GPUs whose model has these words, such as A100."),
    Option("gpu_memory", JobSpec, partial(values.size, least=1 << 20),
           "SIZE", "Only GPUs with at least this much memory."),
    Option("cpus", Launch, partial(values.number, least=0.01, most=65536),
           "N", "CPUs for each task."),
    Option("memory", Launch, partial(values.size, least=MIN_MEMORY),
           "SIZE", "Memory for each task, such as 8G."),
    Option("node", JobSpec, _name, "NAME", "Run on this node."),
    Option("hosts", JobSpec, host_list,
           "HOST,...", "Only these hosts, by node name or IP address.", repeatable=True),
    Option("exclude", JobSpec, host_list,
           "HOST,...", "Not these hosts, by node name or IP address.", repeatable=True),
    Option("labels", JobSpec, pairs.labels,
           "KEY=VALUE", "Only hosts with this label.", flag="label", repeatable=True),
    Option("nodes", JobSpec, _between(1, MAX_TASKS),
           "N", "A gang: one task on each of N hosts, started together."),
    Option("same", JobSpec, pairs.label_name,
           "LABEL", "Keep a gang within one value of this label."),
    Option("array", JobSpec, arrays.array,
           "N|LIST[%MOST]", "Independent tasks, told apart by NODEAGENT_TASK: N from 0, or those "
           "of a list such as 3,7,20-29. %4 runs four at a time.",
           store=lambda array: array if isinstance(array, dict) else {"array": array},
           show=lambda spec: array_text(spec) if spec.indexes or spec.array_limit else spec.array),
    Option("env", Launch, pairs.environment,
           "NAME[=VALUE]", "Set a variable, or pass on your own.", short="-e", repeatable=True,
           show=lambda launch: sorted(launch.env), heading="Environment"),
    Option("env_file", None, _env_file, "FILE", "Read variables from a file.", repeatable=True),
    Option("upload", Launch, _digest,
           "DIR", "Send this folder along, less what git ignores, and run in it."),
    Option("workdir", Launch, _workdir,
           "DIR", "The working folder, in place of the current one.", short="-w",
           heading="Working folder"),
    Option("retries", JobSpec, _between(0, 1000),
           "N", "Start again after a failure, up to N times."),
    Option("timeout", Launch, partial(values.duration, least=0.001),
           "TIME", "Stop an attempt after this long, such as 1h30m.",
           heading="Time limit", text=format_duration),
    Option("stall_timeout", JobSpec, _stall_timeout,
           "TIME|off", "With retries left, start again after this long with no sign of work.",
           heading="Stall timeout", text=lambda it: format_duration(it) if it else "off"),
    Option("stop_grace", Launch, values.duration,
           "TIME", "The time between the stop signal and SIGKILL.", admin=_slow_head_stop),
    Option("stop_signal", Launch, _signal,
           "NAME", "The signal that asks it to stop, in place of SIGTERM."),
    Option("priority", JobSpec, _between(-1_000_000, 1_000_000),
           "N", "Higher goes first among your jobs, or for an admin among all. The default is 0."),
    Option("after", JobSpec, partial(job_words, longest=MAX_NAME_LENGTH),
           "JOB", "Wait until this job has succeeded.", repeatable=True,
           heading="After the success of"),
    Option("after_any", JobSpec, partial(job_words, longest=MAX_NAME_LENGTH),
           "JOB", "Wait until this job has ended, in any way.", repeatable=True,
           heading="After the end of"),
    Option("preemptible", JobSpec, values.switch,
           None, "Use idle GPUs, even beyond your cap, and give way to any other job.",
           heading="Preemptible", text=lambda _: "it gives way to any other job",
           conflict=_not_with_the_head, admin=_slow_to_give_way),
    Option("service", JobSpec, values.switch, None, "Restart it whenever it ends."),
    Option("replicas", JobSpec, _between(1, MAX_TASKS), "N", "Copies of a service."),
    Option("update", JobSpec, partial(values.choice, choices=tuple(_UPDATES)),
           "|".join(_UPDATES), "How an update replaces a service's copies.",
           store=lambda update: dict(_UPDATES[update]), show=_update_of,
           heading="On an update", text=_UPDATE_TEXTS.__getitem__),
    Option("expose", Launch, container.exposed_ports,
           "PORT:TASK_PORT", "For a service: PORT on every host leads to a ready copy's TASK_PORT.",
           repeatable=True, heading="Exposed on every host",
           conflict=_cannot_expose, admin=_privileged_ports),
    Option("placement", JobSpec, partial(_member, Placement),
           "any|every-node|head", "Where it runs."),
    Option("on_lost", JobSpec, partial(_member, OnLost),
           "wait|replace", "What to do when its host goes silent."),
    Option("lost_after", JobSpec, values.duration,
           "TIME", "How long a host may be silent before that."),
    Option("health_cmd", HealthCheck, _command,
           "COMMAND", "A service's health check: a command beside it.",
           store=dict, show=lambda check: list(check.command)),
    Option("health_port", HealthCheck, _between(1, 65535),
           "PORT", "A service's health check: a port that must answer."),
    Option("health_path", HealthCheck, _url_path, "PATH", "With --health-port, a path to GET."),
    Option("health_interval", HealthCheck, partial(values.duration, least=0.05),
           "TIME", "The time between health checks."),
    Option("health_timeout", HealthCheck, partial(values.duration, least=0.05),
           "TIME", "The time that one health check may take."),
    Option("health_failures", HealthCheck, _between(1, 1000),
           "N", "Restart after this many failed checks in a row."),
    Option("health_start_period", HealthCheck, values.duration,
           "TIME", "The time that a service gets to first pass its check."),
    Option("volumes", Launch, container.mounts,
           "SOURCE:TARGET[:ro]", "Mount a folder or a Docker volume.",
           flag="volume", short="-v", repeatable=True,
           store=lambda mounts: {"mounts": mounts},
           show=lambda launch: list(map(str, launch.mounts)),
           heading="Volumes", conflict=_needs_image, admin=_docker_socket),
    Option("ports", Launch, container.ports,
           "HOST:CONTAINER", "Publish a port.", flag="publish", short="-p", repeatable=True,
           heading="Ports", conflict=_needs_image),
    Option("devices", Launch, container.devices,
           "DEVICE", "Pass a device into the container.", flag="device", repeatable=True,
           conflict=_needs_image, admin=True),
    Option("ulimits", Launch, container.ulimits,
           "NAME=SOFT[:HARD]", "Set a resource limit.", flag="ulimit", repeatable=True),
    Option("shm_size", Launch, values.size, "SIZE", "The size of /dev/shm.", conflict=_needs_image),
    Option("ipc", Launch, container.ipc,
           "MODE", "Docker's IPC mode.", conflict=_needs_image, admin=_shared_ipc),
    Option("network", Launch, container.network,
           "NAME", "Docker's network. The default is the host's.",
           conflict=_needs_image, admin=_shared_network),
    Option("user", Launch, container.user,
           "USER[:GROUP]", "Run as this user, not as yourself.", admin=True),
    Option("entrypoint", Launch, _entrypoint,
           "PROGRAM", "Replace the image's entry point.", conflict=_needs_image),
    Option("pull", Launch, partial(_member, Pull),
           "missing|always|never", "When to pull the image.", conflict=_needs_image),
    Option("privileged", Launch, values.switch,
           None, "Run a privileged container.", conflict=_needs_image, admin=True),
)  # fmt: skip
OPTIONS = {option.key: option for option in _DECLARED}
