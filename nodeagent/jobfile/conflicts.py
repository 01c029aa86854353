"""Keys that make sense one by one, but not together.

An option may declare a conflict of its own. The rules here tie several together.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nodeagent.jobfile.options import OPTIONS
from nodeagent.model.spec import Placement
from nodeagent.wording import count

_DECLARED = {key: option.conflict for key, option in OPTIONS.items() if option.conflict}
_SHAPE = {"nodes", "array", "replicas", "update", "same", "placement"}
_HEALTH = {key for key in OPTIONS if key.startswith("health_")}
_HEALTH_TUNING = ("health_interval", "health_timeout", "health_failures", "health_start_period")


def conflicts(job: Mapping[str, Any], unreadable: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields a key and a cause.

    An unreadable key counts as given, so that one slip makes one complaint.
    """
    given = {key for key, value in job.items() if value is not False} | set(unreadable)
    yield from _program(job, given)
    if given & _SHAPE:
        yield from _shape(job, given)
    if "hosts" in job:
        yield from _hosts(job, given)
    if "exclude" in job:
        yield from _exclude(job)
    if job.get("gpus") == "all":
        yield from _all_gpus(job, given, unreadable)
    if given & _HEALTH:
        yield from _health(given)


def _program(job: Mapping[str, Any], given: set[str]) -> Iterator[tuple[str, str]]:
    if not given & {"command", "image"}:
        yield "command", "a job needs a command, an image or both"
    for key, conflict in _DECLARED.items():
        if key in given and key in job and (cause := conflict(job, given)):
            yield key, cause
    if "workdir" in job:
        absolute = job["workdir"].startswith("/")
        if not absolute and "upload" not in given:
            yield "workdir", "must be an absolute path, unless it is a folder inside an upload"
        if absolute and "upload" in given and "image" not in given:
            yield "workdir", "must be a folder inside the upload, which is where a process runs"
    network = job.get("network", "bridge")
    if "ports" in given and (network in ("host", "none") or network.startswith("container:")):
        yield "ports", f"cannot be published on the network {network}; leave one of them out"
    for key in ("gpu_model", "gpu_memory"):
        if key in given and ("gpus" not in given or job.get("gpus") == 0):
            yield key, "needs gpus, to say how many"


def _shape(job: Mapping[str, Any], given: set[str]) -> Iterator[tuple[str, str]]:
    many = [key for key in ("nodes", "array", "replicas") if job.get(key, 1) != 1]
    for key in many[1:]:
        yield key, f"cannot go with {many[0]}: a job is a gang, an array or a replicated service"
    if "replicas" in many and "service" not in given:
        yield "replicas", "is for a service; add service, or use array for tasks that finish"
    if "update" in given and "service" not in given:
        yield "update", "is for a service, since no other job can be updated; add service"
    if (update := job.get("update", "at-once")) != "at-once" and "nodes" in many:
        yield "update", f"cannot be {update} for a gang, which is replaced as a whole"
    elif update == "start-first" and "nodes" in job:
        yield "update", "cannot be start-first with nodes, since a gang is replaced as a whole"
    if "array" in many and job.get("service"):
        yield "array", "is for tasks that finish; a service has replicas"
    if "same" in given and "nodes" not in given:
        yield "same", "keeps a gang's hosts together, so it needs nodes"
    placement = job.get("placement", Placement.ANY)
    if placement is not Placement.ANY:
        for key in many:
            yield key, f"cannot go with placement {placement}, which sets the number of tasks"
        if update == "start-first":
            yield "update", f"cannot be start-first with placement {placement}: a host has one copy"
    if placement is Placement.HEAD and "node" in given:
        yield "node", "cannot go with placement head, which follows the head from host to host"
    if "nodes" in many:
        if "node" in given:
            yield (
                "node",
                "names one host, but a gang needs several; choose them with hosts or labels",
            )
        if "ports" in given:
            yield "ports", "cannot be published by a gang, which uses the host's network"
        if job.get("network", "host") != "host":
            yield "network", "must be host for a gang, so that its tasks can reach each other"


def _hosts(job: Mapping[str, Any], given: set[str]) -> Iterator[tuple[str, str]]:
    if "node" in given:
        yield "hosts", "cannot go with node, which already names the one host; keep one of them"
    if len(job["hosts"]) < job.get("nodes", 1):
        yield (
            "hosts",
            f"lists {count(len(job['hosts']), 'host')}, but the gang needs {job['nodes']}",
        )


def _exclude(job: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if job.get("node") in job["exclude"]:
        yield "exclude", f"has {job['node']}, which node asks for; keep one of them"
    hosts, needed = job.get("hosts", ()), job.get("nodes", 1)
    left = [host for host in hosts if host not in job["exclude"]]
    if hosts and not left:
        yield "exclude", "has every host that hosts allows, so the job could run nowhere"
    elif len(left) < needed <= len(hosts):
        yield "exclude", f"leaves {len(left)} of those in hosts, but the gang needs {needed}"


def _all_gpus(
    job: Mapping[str, Any], given: set[str], unreadable: Collection[str]
) -> Iterator[tuple[str, str]]:
    everywhere = job.get("placement") is Placement.EVERY_NODE or "placement" in unreadable
    if not (everywhere and "service" in given):
        yield "gpus", "all is only for a service with placement every-node; else give a number"
    for key in ("gpu_model", "gpu_memory"):
        if key in given:
            yield key, "cannot go with gpus all, which takes GPUs of every kind"


def _health(given: set[str]) -> Iterator[tuple[str, str]]:
    keys = sorted(given & _HEALTH)
    if "service" not in given:
        yield keys[0], "health checks are for a service; add service"
    if {"health_cmd", "health_port"} <= given:
        yield "health_port", "cannot go with health_cmd; a service has one check"
    if "health_path" in given and "health_port" not in given:
        yield "health_path", "needs health_port"
    elif not given & {"health_cmd", "health_port"}:
        for key in _HEALTH_TUNING:
            if key in given:
                yield key, "needs health_cmd or health_port"
