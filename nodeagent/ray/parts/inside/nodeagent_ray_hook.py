"""Called by every `ray start` through RAY_START_HOOK, wherever a user's script has put it.

It asks nodeagent whether and how to start, and then runs the command again with those flags,
because a hook cannot change a worker's address or the head's port in any other way.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import click

_EXCHANGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def start(ray_params: object, head: bool) -> None:
    context = click.get_current_context()
    del os.environ["RAY_START_HOOK"]
    own_id = uuid.uuid4().hex
    _note(kind="asked", id=own_id)
    answer = _answer_to(own_id)
    flags = dict(context.params)
    if answer["running"]:
        print("Ray already runs here, so this `ray start` does nothing.")
    else:
        assert context.command.callback is not None
        changed = _changed(flags, answer)
        logs = os.path.join(changed["temp_dir"], "session_latest", "logs")
        # Only `ray[default]` brings that module, a dashboard, and agents that use their ports.
        if is_full := bool(find_spec("aiohttp_cors")):
            _fix_agent_ports(changed, answer["agent_ports"])
        if answer.get("former_node"):
            _sign_off(answer["former_node"], changed["address"])
        if answer["flags"].get("redis_password"):
            _keep_out_of_arguments(answer["flags"]["redis_password"])
        try:
            with _amending_ray(changed, answer, own_id):
                context.invoke(context.command.callback, **changed)
        except BaseException as error:
            _note(kind="failed", id=own_id, error=str(error)[:300] or type(error).__name__)
            raise
        _share_event_folders(logs)
        dashboard = flags["include_dashboard"] is not False and is_full
        context_of_ray = {"python": sys.executable, "cwd": os.getcwd(), "env": {**os.environ}}
        forwarded = ("port", "dashboard_host", "dashboard_port", "ray_client_server_port")
        asked = {name: flags[name] for name in (*forwarded, "block")}
        _note(
            kind="started", id=own_id, dashboard=dashboard, flags=asked, logs=logs, **context_of_ray
        )
    sys.stdout.flush()
    while flags["block"]:
        time.sleep(3600)
    context.exit(0)


def _changed(flags: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    os.environ.update({**answer["defaults"], **os.environ, **answer["env"]})
    # `/opt/venv/bin/ray start` activates nothing, yet a plain job's `python` must have Ray.
    programs, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if programs not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([programs, path])
    resources = {**_variable("RAY_OVERRIDE_RESOURCES"), **answer["resources"]}
    asked = resources.get("GPU", flags["num_gpus"])
    # No more GPUs than nodeagent holds for it, or they could be given out twice.
    resources["GPU"] = answer["gpus"] if asked is None else min(int(asked), answer["gpus"])
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps(resources)
    if answer["labels"]:
        labels = {**_variable("RAY_OVERRIDE_LABELS"), **answer["labels"]}
        os.environ["RAY_OVERRIDE_LABELS"] = json.dumps(labels)
    parent = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    temp_dir = (flags["temp_dir"] or os.path.join(parent, "ray")).rstrip("/")
    ours = {**answer["flags"], "num_gpus": resources["GPU"], "block": False}
    ours["temp_dir"] = temp_dir + answer["temp_suffix"]
    # Ray's releases differ in which flags they have.
    return {name: ours.get(name, value) for name, value in flags.items()}


def _fix_agent_ports(flags: dict[str, Any], ports: dict[str, int]) -> None:
    """So that the raylet waits for none. Ray never tells it the one that its agent listens on."""
    for name, port in ports.items():
        if name in flags and not flags[name] and not _is_for_workers(port, flags):
            flags[name] = port
    services: Any = importlib.import_module("ray._private.services")
    start_process, listen = services.start_ray_process, "dashboard_agent_listen_port"

    def start_with_it(command: list[str], process_type: str, *more: Any, **named: Any) -> Any:
        if process_type == "raylet":
            # An older raylet has no such flag, and does not wait.
            command = [*command, f"--undefok={listen}", f"--{listen}={flags[listen] or 0}"]
        return start_process(command, process_type, *more, **named)

    services.start_ray_process = start_with_it


def _is_for_workers(port: int, flags: dict[str, Any]) -> bool:
    """Ray refuses to start if another of its ports is among those."""
    if flags["worker_port_list"]:
        return str(port) in flags["worker_port_list"].replace(" ", "").split(",")
    return bool(0 < flags["min_worker_port"] <= port <= (flags["max_worker_port"] or 65535))


@contextlib.contextmanager
def _amending_ray(flags: dict[str, Any], answer: dict[str, Any], own_id: str) -> Iterator[None]:
    """Has `sitecustomize.py` amend the processes that Ray starts, where they need it."""
    own_node: Any = importlib.import_module("nodeagent_own_node")
    is_old, is_head = own_node.ray_picks_by_address(), flags["head"]
    if is_head:
        os.environ["NODEAGENT_RAY_HEAD_START"] = own_id
        os.environ.setdefault("RAY_JOB_ALLOW_DRIVER_ON_WORKER_NODES", "1")
    if is_old:
        os.environ["NODEAGENT_RAY_TEMP_DIR"] = flags["temp_dir"]
    if is_head or is_old:
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [_EXCHANGE, os.getenv("PYTHONPATH") or _EXCHANGE]
        )
    if is_old and not is_head:
        own_node.amend(importlib.import_module("ray._private.node"))
        # Ray would warn that it ignores the flag.
        flags["temp_dir"] = None
    yield
    if is_old and not is_head:
        try:
            own_node.leave_directions(
                flags["address"], flags["node_ip_address"], answer["dashboard"]
            )
        except Exception as error:  # noqa: BLE001 - none of this is Ray's public API
            print(f"Drivers that are started by hand may not find this worker: {error!r}")


def _share_event_folders(logs: str) -> None:
    """Ray opens its log folder to all users' drivers, but leaves these to whoever comes first.

    If that is root's driver, every worker process on the host then aborts.
    """
    for name in ("events", "export_events"):
        with contextlib.suppress(OSError):
            os.makedirs(folder := os.path.join(logs, name), exist_ok=True)
            os.chmod(folder, 0o1777)


def _keep_out_of_arguments(password: str) -> None:
    """Ray puts Redis's password in its processes' arguments, which every user can read.

    Only the GCS uses it, and its flags library also reads a flag from a variable.
    """
    services: Any = importlib.import_module("ray._private.services")
    start_process = services.start_ray_process

    def start_without_it(command: list[str], process_type: str, *more: Any, **named: Any) -> Any:
        flag = f"--redis_password={password}"
        if flag in command and process_type == "gcs_server":
            command = ["--fromenv=redis_password" if word == flag else word for word in command]
            variables = named.get("env_updates") or {}
            named["env_updates"] = {**variables, "FLAGS_redis_password": password}
        command = [word.replace(password, "unused") for word in command]
        return start_process(command, process_type, *more, **named)

    services.start_ray_process = start_without_it


def _sign_off(node_id: str, address: str) -> None:
    """Ray would count this host twice, until its health checks gave up on the former raylet."""
    try:
        sign_off = importlib.import_module("nodeagent_sign_off").sign_off
        sign_off(address, bytes.fromhex(node_id), "nodeagent has started a worker in its place")
    except Exception as error:  # noqa: BLE001 - none of this is Ray's public API
        print(f"Ray will notice by itself that this host's former worker has gone: {error!r}")


def _variable(name: str) -> dict[str, Any]:
    return dict(json.loads(os.environ.get(name) or "{}"))


def _note(**note: object) -> None:
    with open(os.path.join(_EXCHANGE, "notes"), "w") as notes:
        notes.write(json.dumps(note) + "\n")


def _answer_to(own_id: str) -> dict[str, Any]:
    while True:
        try:
            with open(os.path.join(_EXCHANGE, f"answer-{own_id}")) as file:
                return dict(json.load(file))
        except FileNotFoundError:
            time.sleep(0.03)
