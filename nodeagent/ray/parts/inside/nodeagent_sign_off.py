"""Tells the GCS that a raylet is gone. As a program, it does so for the hosts that it is given."""

from __future__ import annotations

import importlib
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_RAYLET_ANSWERS_WITHIN = 1.0
_GCS_ANSWERS_WITHIN = 5.0
_STALE_AFTER = 2.0
"""The head may be paused between a probe and its verdict, and go on when the host is back."""


def sign_off(address: str, node_id: bytes, reason: str) -> None:
    """Ray has no public call for it."""
    request = _messages().UnregisterNodeRequest(node_id=node_id)
    request.node_death_info.reason = request.node_death_info.UNEXPECTED_TERMINATION
    request.node_death_info.reason_message = reason
    _call(address, "UnregisterNode", request)


def _messages() -> Any:
    return importlib.import_module("ray.core.generated.gcs_service_pb2")


def _call(address: str, method: str, request: object) -> Any:
    stubs = importlib.import_module("ray.core.generated.gcs_service_pb2_grpc")
    channel = importlib.import_module("ray._private.gcs_utils").create_gcs_channel(address)
    try:
        call = getattr(stubs.NodeInfoGcsServiceStub(channel), method)
        return call(request, timeout=_GCS_ANSWERS_WITHIN)
    finally:
        channel.close()


def _answers(node: Any) -> bool:
    """The host may be back by now, even with a new raylet."""
    address = (node.node_manager_address, node.node_manager_port)
    try:
        socket.create_connection(address, _RAYLET_ANSWERS_WITHIN).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def _main(ips: list[str]) -> None:
    """Prints `IP gone`, `IP unknown` if Ray never had a node there, or `IP answers`."""
    address = os.environ["RAY_ADDRESS"]
    known = _call(address, "GetAllNodeInfo", _messages().GetAllNodeInfoRequest()).node_info_list

    def settle(ip: str) -> str:
        nodes = [node for node in known if node.node_manager_address == ip]
        alive = [node for node in nodes if node.state == node.ALIVE]
        stale_at = time.monotonic() + len(alive) * _RAYLET_ANSWERS_WITHIN + _STALE_AFTER
        if any(map(_answers, alive)) or time.monotonic() > stale_at:
            return f"{ip} answers"
        for node in alive:
            sign_off(address, node.node_id, "nodeagent has found its host lost")
        return f"{ip} {'gone' if nodes else 'unknown'}"

    with ThreadPoolExecutor(len(ips)) as threads:
        print(*threads.map(settle, ips), sep="\n")


if __name__ == "__main__":
    _main(sys.argv[1:])
