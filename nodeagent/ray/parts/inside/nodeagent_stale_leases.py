"""Withdraws what a former GCS asked of the raylets for the supervisors of pending jobs.

A raylet keeps such a request, and in the end gives the resources to a worker that no one knows of.
It can be named only by its resources. The one byte of memory that a supervisor asks for sets it
apart from users' tasks.
"""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

_ANSWER_WITHIN = 5


def shape_of(job: Any) -> dict[str, float] | None:
    """None for a job that asks for memory itself."""
    asked = {"CPU": job.entrypoint_num_cpus, "GPU": job.entrypoint_num_gpus, "memory": 1}
    asked.update(job.entrypoint_resources or {})
    return None if job.entrypoint_memory else {name: n for name, n in asked.items() if n}


def withdraw(node: Any, shapes: list[dict[str, float]]) -> None:
    """It blocks."""
    messages = importlib.import_module("ray.core.generated.node_manager_pb2")
    stubs = importlib.import_module("ray.core.generated.node_manager_pb2_grpc")
    home = (
        "ray._private.grpc_utils" if find_spec("ray._private.grpc_utils") else "ray._private.utils"
    )
    address = f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}"
    # The second is an older Ray's name, and the oldest have neither.
    for method in ("CancelLeasesWithResourceShapes", "CancelTasksWithResourceShapes"):
        if make_request := getattr(messages, f"{method}Request", None):
            request = make_request(resource_shapes=[{"resource_shape": it} for it in shapes])
            with importlib.import_module(home).init_grpc_channel(address) as channel:
                call = getattr(stubs.NodeManagerServiceStub(channel), method)
                call(request, timeout=_ANSWER_WITHIN)
