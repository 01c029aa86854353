"""Keeps an old Ray's worker to its own temp folder, and a driver to the raylet beside it.

Up to 2.53 a worker takes the head's temp folder, and a driver any raylet with its host's address.
The head's host has two, and each is out of reach from the other's container.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from typing import Any

_services: Any = importlib.import_module("ray._private.services")


def ray_picks_by_address() -> bool:
    pick = getattr(_services, "get_node_to_connect_for_driver", None)
    return pick is not None and "gcs_address" in inspect.signature(pick).parameters


def amend(node: Any) -> None:
    make_node, pick = node.Node.__init__, _services.get_node_to_connect_for_driver

    @functools.wraps(make_node)
    def in_own_folder(
        self: Any, ray_params: Any, head: bool = False, *more: Any, **named: Any
    ) -> None:
        if not head and ray_params.temp_dir is None:
            ray_params.temp_dir = os.environ.get("NODEAGENT_RAY_TEMP_DIR")
        make_node(self, ray_params, head, *more, **named)

    @functools.wraps(pick)
    def pick_the_one_here(gcs_address: str, node_ip_address: str) -> Any:
        # Each head and each worker has a pid space of its own.
        seen = list(_services._find_address_from_flag("--node_id"))
        if len(seen) != 1:
            return pick(gcs_address, node_ip_address)
        return _services.get_node(gcs_address, seen[0])

    node.Node.__init__ = in_own_folder
    if hasattr(_services, "get_node") and hasattr(_services, "_find_address_from_flag"):
        _services.get_node_to_connect_for_driver = pick_the_one_here


def leave_directions(gcs_address: str, ip: str, dashboard: str) -> None:
    """For programs that are not amended, such as those that a person starts on the host."""
    gcs = importlib.import_module("ray._raylet").GcsClient(address=gcs_address)
    # `nodeagent_job_agent.py` shows it to Ray's commands.
    gcs.internal_kv_put(b"dashboard", dashboard.encode(), True, b"nodeagent")
    # A driver looks for its host's address in a folder that is named like the head's.
    session = gcs.internal_kv_get(b"session_dir", b"session").decode()
    for folder in (os.path.dirname(session), session):
        importlib.import_module("ray._private.node").try_to_create_directory(folder)
    _services.write_node_ip_address(session, ip)
