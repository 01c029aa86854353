"""Which containers are this agent's, and the state of each.

Its labels say whose a container is and hold its assignment, less the environment, so it can be
adopted with no record on disk.
"""

import base64
import contextlib
import json
import signal
from dataclasses import dataclass, replace
from typing import Any

import structlog

from nodeagent.codec import Codec
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError, parse_time
from nodeagent.exec.folder import name_of
from nodeagent.exec.host import HostSettings
from nodeagent.model.launch import Assignment, AttemptKey

BY_FORCE = {"force": "1", "v": "1"}
"""The query that removes a container even if it runs, with its anonymous volumes."""
_AGENT = "nodeagent.agent"
_ASSIGNMENT = "nodeagent.assignment"
_CODEC = Codec[Assignment](Assignment)

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ContainerState:
    id: str
    ours: bool
    running: bool
    started_at: float | None
    """None if it has never run."""
    finished_at: float | None
    exit_code: int
    out_of_memory: bool
    stop_signal: int
    ip: str = ""
    """In a network of its own."""


def container_name(key: AttemptKey, host: HostSettings) -> str:
    return f"nodeagent-{name_of(key)}-{host.identity}"


def labels(assignment: Assignment, host: HostSettings) -> dict[str, str]:
    public = replace(assignment, env={}, launch=replace(assignment.launch, env={}))
    return {
        _AGENT: host.identity,
        _ASSIGNMENT: base64.b64encode(_CODEC.encode(public)).decode(),
        "nodeagent.node": host.name,
        "nodeagent.job": assignment.key.job,
        "nodeagent.attempt": str(assignment.key),
    }


async def _labelled(engine: Engine, host: HostSettings) -> list[Any]:
    query = {"all": "1", "filters": json.dumps({"label": [f"{_AGENT}={host.identity}"]})}
    return list(await engine.call("GET", "/containers/json", query) or ())


async def names_starting(prefix: str, engine: Engine, host: HostSettings) -> list[str]:
    """Of the containers that this agent has made."""
    names = (name[1:] for it in await _labelled(engine, host) for name in it.get("Names") or ())
    return sorted(name for name in names if name.startswith(prefix))


async def list_own_containers(engine: Engine, host: HostSettings) -> list[tuple[str, Assignment]]:
    found = []
    for entry in await _labelled(engine, host):
        try:
            assignment = _CODEC.decode(base64.b64decode(entry["Labels"][_ASSIGNMENT]))
        except (KeyError, ValueError):
            continue
        # `docker commit` copies labels into an image, and so into other people's containers.
        if f"/{container_name(assignment.key, host)}" in (entry.get("Names") or ()):
            found.append((entry["Id"], assignment))
    return found


async def inspect(engine: Engine, name: str, host: HostSettings) -> ContainerState | None:
    if (entry := await engine.find(f"/containers/{name}/json")) is None:
        return None
    state = entry["State"]
    networks = ((entry.get("NetworkSettings") or {}).get("Networks") or {}).values()
    ips = (it.get("IPAddress") or it.get("GlobalIPv6Address") for it in networks)
    return ContainerState(
        entry["Id"],
        (entry["Config"].get("Labels") or {}).get(_AGENT) == host.identity,
        state["Running"],
        parse_time(state["StartedAt"]),
        parse_time(state["FinishedAt"]),
        state["ExitCode"],
        state["OOMKilled"],
        _signal_number(entry["Config"].get("StopSignal") or "SIGTERM"),
        next(filter(None, ips), ""),
    )


def _signal_number(text: str) -> int:
    """Docker takes the job's or the image's stop signal as a number or a name."""
    name = text.upper().removeprefix("SIG")
    return int(name if name.isdecimal() else getattr(signal, f"SIG{name}", signal.SIGTERM))


async def remove_container(engine: Engine, container: str) -> None:
    """If the engine is down, that is done when it is back."""
    try:
        with contextlib.suppress(EngineDown):
            await engine.call("DELETE", f"/containers/{container}", BY_FORCE)
    except EngineError as error:
        if error.status not in (404, 409):
            log.warning("container_not_removed", container=container[:12], error=error.message)
