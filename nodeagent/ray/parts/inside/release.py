"""`release.py NODE_ID` has Ray end that worker if it is idle, and fails if it is not.

Ray does not count a driver as work, though the driver ends with its worker.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

_ANSWER_WITHIN = 10
# The dashboard and its agents are drivers too, for as long as they live.
_RAYS_OWN = "_ray_internal_"


def _main(node_id: str) -> None:
    scripts = importlib.import_module("ray.scripts.scripts")
    gcs = importlib.import_module("ray._raylet").GcsClient(os.environ["RAY_ADDRESS"])
    for job in _jobs(gcs).values():
        address = job.driver_address
        node = address.node_id if hasattr(address, "node_id") else address.raylet_id
        here = node.hex() == node_id and not job.is_dead
        if here and not job.config.ray_namespace.startswith(_RAYS_OWN):
            sys.exit(f"The driver of job {job.job_id.hex()} runs here.")
    reason = ["--reason=DRAIN_NODE_REASON_IDLE_TERMINATION", "--reason-message=it was idle"]
    scripts.drain_node.main([f"--node-id={node_id}", *reason])


def _jobs(gcs: Any) -> Any:
    try:
        # Otherwise the GCS asks every driver, and waits for those on a lost host.
        return gcs.get_all_job_info(
            skip_submission_job_info_field=True,
            skip_is_running_tasks_field=True,
            timeout=_ANSWER_WITHIN,
        )
    except TypeError:
        return gcs.get_all_job_info(timeout=_ANSWER_WITHIN)


if __name__ == "__main__":
    _main(sys.argv[1])
