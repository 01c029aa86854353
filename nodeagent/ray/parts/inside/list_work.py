"""Prints a line of JSON with the jobs and actors that are running in Ray."""

from __future__ import annotations

import importlib
import json
from typing import Any

_MOST = 5000
_RAYS_OWN = "_ray_internal_"
_JOB_ACTOR = f"{_RAYS_OWN}job_actor_"


def _main() -> None:
    ray: Any = importlib.import_module("ray")
    # Ray leaves such a namespace out of its own list of jobs.
    ray.init(namespace=f"{_RAYS_OWN}nodeagent", log_to_driver=False, logging_level="ERROR")
    heads = {it["NodeID"] for it in ray.nodes() if "node:__internal_head__" in it["Resources"]}
    work, submitted = [], set()
    for actor in ray._private.state.actors().values():
        name, place = actor["Name"], actor["Address"]
        on_head = place["NodeID"] in heads
        entry = {"ip": place["IPAddress"], "on_head": on_head}
        if actor["State"] != "ALIVE":
            continue
        if name.startswith(_JOB_ACTOR):
            submitted.add(name[len(_JOB_ACTOR) :])
            work.append({**entry, "what": f"Ray job {name[len(_JOB_ACTOR) :]}", "has_tasks": True})
        # Serve starts its controller and its proxies again.
        elif not name.startswith((_RAYS_OWN, "SERVE_CONTROLLER", "SERVE_PROXY")):
            named = f" named {name}" if name else ""
            work.append({**entry, "what": f"the actor {actor['ActorClassName']}{named}"})
    for job in ray._private.worker.global_worker.gcs_client.get_all_job_info().values():
        listed = job.config.metadata.get("job_submission_id") in submitted
        if not (job.is_dead or listed or job.config.ray_namespace.startswith(_RAYS_OWN)):
            client = "ray.util.client.server" in job.entrypoint
            command = " ".join(job.entrypoint.split())[:100]
            what = "a Ray Client session" if client else f"the driver `{command}`"
            ip = job.driver_address.ip_address
            work.append({"what": what, "ip": ip, "on_head": client, "has_tasks": True})
    work.sort(key=lambda each: not each.get("has_tasks"))
    print(json.dumps(work[:_MOST]), flush=True)


if __name__ == "__main__":
    _main()
