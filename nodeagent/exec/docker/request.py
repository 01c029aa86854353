"""The request that creates an attempt's container, and the engine's refusals in plain words."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from nodeagent.errors import Reason
from nodeagent.exec import endings
from nodeagent.exec.accounts import Account
from nodeagent.exec.docker import hostname, limits
from nodeagent.exec.docker.given import GIVEN_LABEL, label_of
from nodeagent.exec.docker.image_files import File
from nodeagent.exec.docker.labels import labels
from nodeagent.exec.docker.output import LOG_CONFIG
from nodeagent.exec.docker.task import ContainerTask
from nodeagent.exec.endings import Termination
from nodeagent.exec.host import count_cpus
from nodeagent.model.launch import Assignment, Device, Launch, Mount
from nodeagent.model.reports import Ending

WORKSPACE = "/workspace"
NVIDIA_EXTRAS = (
    "NVIDIA_IMEX_CHANNELS",
    "NVIDIA_NVSWITCH",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "NVIDIA_MIG_MONITOR_DEVICES",
)
"""For each, NVIDIA's runtime adds devices that reach beyond the task's own GPUs."""
DOCKERS_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/sbin/docker-init")
"""It mounts these in each container."""
_INFINIBAND = Path("/dev/infiniband")
_INIT_FAILURE = re.compile(rb"\[FATAL tini \(\d+\)\] exec (.*) failed: (.*)\n?")


def default_environment(launch: Launch, account: Account) -> dict[str, str]:
    # Without this Docker's init signals only the command itself, which is often just a shell.
    env = {"TINI_KILL_PROCESS_GROUP": "1"}
    if launch.user is None:
        env |= {"USER": account.name, "LOGNAME": account.name}
    return env


async def create_request(
    task: ContainerTask,
    launch: Launch,
    account: Account,
    env: dict[str, str],
    mounts: dict[Mount, Mount],
    ulimits: limits.Ulimits,
    given: Iterable[File],
    gpu_nodes: list[str],
    shm_size: int,
) -> dict[str, Any]:
    """`launch` has the paths and the image that were checked, and its own `ulimits` win.

    `mounts` has each as it was asked for, and as Docker gets it. `given` becomes the owner's.
    """
    assignment, context = replace(task.assignment, launch=launch), task.context
    gpus = ",".join(assignment.gpus)
    # CUDA images say `all`, which an engine whose default runtime is NVIDIA's obeys.
    env = env | {"NVIDIA_VISIBLE_DEVICES": gpus or "void"}
    if launch.privileged:
        # It has every device node, whatever it asked for.
        env["CUDA_VISIBLE_DEVICES"] = gpus
    admin = assignment.owner.admin
    # A bare name takes away the image's value.
    unset = [] if admin else [name for name in NVIDIA_EXTRAS if name not in env]
    request: dict[str, Any] = {
        "Image": launch.image,
        "Env": [*(f"{name}={value}" for name, value in env.items()), *unset],
        "User": launch.user or f"{account.uid}:{account.gid}",
        "WorkingDir": working_folder(launch),
        "Labels": labels(assignment, context.host) | {GIVEN_LABEL: label_of(given)},
        "StopTimeout": round(launch.stop_grace),
        "ExposedPorts": {f"{port.container_port}/{port.protocol}": {} for port in launch.ports},
        "HostConfig": {
            "Init": True,
            "LogConfig": LOG_CONFIG,
            "GroupAdd": [] if launch.user else [str(group) for group in account.groups],
            "Privileged": launch.privileged,
            # Else `userns-remap` would bar the host's network, and give files to no user.
            "UsernsMode": "host",
            "ExtraHosts": await hostname.extra_hosts() if launch.network_mode == "host" else [],
            "IpcMode": launch.ipc or "",
            "ShmSize": shm_size,
            # Else a setuid program or a file's capabilities would make its user root.
            **({} if admin else {"SecurityOpt": ["no-new-privileges"], "CapDrop": ["ALL"]}),
            **_network(launch),
            **_storage(assignment, context.host.mounts, mounts),
            **_devices(assignment, gpu_nodes),
            **_limits(launch, ulimits),
        },
    }
    if launch.command:
        request["Cmd"] = list(launch.command)
    if session := launch.session:
        request |= {"Tty": bool(session.rows), "OpenStdin": True, "StdinOnce": True}
        size = [session.rows, session.columns]
        request["HostConfig"] |= {"LogConfig": {"Type": "none"}, "ConsoleSize": size}
    if launch.stop_signal:
        request["StopSignal"] = launch.stop_signal
    if launch.entrypoint is not None:
        request["Entrypoint"] = [launch.entrypoint]
    return request


def working_folder(launch: Launch) -> str:
    folder = PurePosixPath(launch.workdir or "")
    if launch.upload:
        return WORKSPACE if folder.is_absolute() else str(WORKSPACE / folder)
    return str("/" / folder) if launch.workdir else ""


def _network(launch: Launch) -> dict[str, Any]:
    bindings: dict[str, list[dict[str, str]]] = {}
    for port in launch.ports:
        binding = {"HostIp": port.host_address, "HostPort": str(port.host_port)}
        bindings.setdefault(f"{port.container_port}/{port.protocol}", []).append(binding)
    return {"NetworkMode": launch.network_mode, "PortBindings": bindings}


def mounts_by_target(launch: Launch, defaults: tuple[Mount, ...]) -> dict[str, Mount]:
    """Without the upload, which takes the place of any at WORKSPACE."""
    by_target = {os.path.normpath(mount.target): mount for mount in (*defaults, *launch.mounts)}
    if launch.upload:
        by_target.pop(WORKSPACE, None)
    return by_target


def all_mounts(launch: Launch, defaults: tuple[Mount, ...], work: Path | None) -> list[Mount]:
    upload = [Mount(str(work), WORKSPACE)] if work and launch.upload else []
    return [*mounts_by_target(launch, defaults).values(), *upload]


def _storage(
    assignment: Assignment, defaults: tuple[Mount, ...], given: dict[Mount, Mount]
) -> dict[str, Any]:
    """Docker makes a missing source of `Binds` as root, and refuses one of `Mounts`."""
    binds, mounts = [], []
    for asked, mount in given.items():
        asked_by_admin = assignment.owner.admin and asked in assignment.launch.mounts
        trusted = asked_by_admin or asked in defaults
        # If a link of ours is lost with the state folder, Docker can still copy the results out.
        may_be_made = trusted or mount.source != asked.source or not mount.source.startswith("/")
        if may_be_made and ":" not in mount.source:
            binds.append(f"{mount.source}:{mount.target}:{'ro' if mount.read_only else 'rw'}")
        else:
            paths = {"Source": mount.source, "Target": mount.target}
            mounts.append({"Type": "bind", **paths, "ReadOnly": mount.read_only})
    return {"Binds": binds, "Mounts": mounts}


def _devices(assignment: Assignment, gpu_nodes: list[str]) -> dict[str, Any]:
    paths = list(gpu_nodes)
    if assignment.gang or assignment.gpus:
        # Each keeps its owner and mode, so those that manage the fabric stay root's.
        paths += (str(path) for path in sorted(_INFINIBAND.glob("*")) if path.is_char_device())
    devices = [*(Device(path, path) for path in paths), *assignment.launch.devices]
    request = {"Driver": "nvidia", "DeviceIDs": list(assignment.gpus), "Capabilities": [["gpu"]]}
    return {
        "DeviceRequests": [request] if assignment.gpus else [],
        "Devices": [
            {
                "PathOnHost": device.source,
                "PathInContainer": device.target,
                "CgroupPermissions": device.permissions,
            }
            for device in {device.target: device for device in devices}.values()
        ],
    }


def _limits(launch: Launch, defaults: limits.Ulimits) -> dict[str, Any]:
    ulimits = (*defaults, *launch.ulimits)
    return {
        "NanoCpus": round(min(max(launch.cpus, 0.01), count_cpus()) * 1e9) if launch.cpus else 0,
        "Memory": launch.memory or 0,
        "MemorySwap": launch.memory or 0,
        "Ulimits": [
            {"Name": limit.name, "Soft": limit.soft, "Hard": limit.hard}
            for limit in {limit.name: limit for limit in ulimits}.values()
        ],
    }


def refused(message: str, launch: Launch, host: str) -> Termination:
    """Why the engine would not create or start the container."""
    lower = message.lower()
    if "could not select device driver" in lower or "failed to discover gpu vendor" in lower:
        reason = Reason(
            "no_nvidia_runtime",
            f"Docker on {host} cannot give a container GPUs; install nvidia-container-toolkit "
            "there and restart Docker.",
        )
    elif "port is already allocated" in lower or "address already in use" in lower:
        named = [str(port.host_port) for port in launch.ports]
        taken = [port for port in named if re.search(rf":{port}\b", message)] or named
        reason = Reason("port_in_use", f"Port {' or '.join(taken)} is already in use on {host}.")
    elif "no command specified" in lower:
        reason = Reason(
            "no_command", f"The image {launch.image} on {host} has no command; give one."
        )
    else:
        detail = re.sub(r"^.*(runc create failed|OCI runtime create failed): ", "", message)
        detail = " ".join(detail.removesuffix(": unknown").split()).rstrip(".")
        reason = Reason(
            "start_failed", f"Docker on {host} could not start the container: {detail}."
        )
    return Termination(Ending.NOT_STARTED, reason)


def command_failure(code: int, output: bytes, launch: Launch, host: str) -> Termination | None:
    """Docker's init starts in any case, so only its words tell that the command did not."""
    found = _INIT_FAILURE.fullmatch(output)
    if not found or not code:
        return None
    program, detail = (part.decode(errors="replace") for part in found.groups())
    place = f"in the image {launch.image} on {host}"
    return endings.cannot_run(program, detail, 127 if code == 127 else 126, place)
