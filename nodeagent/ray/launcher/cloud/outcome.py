"""When `up` has watched the head's launches for long enough, and how they have ended.

- It has ended well once each node type has its minimum in Ray, whatever else is starting.
- The cloud's refusal of a type that is short ends it at once.
- Any other failure of a host counts for one of the minimum, so the others are waited for.
"""

from collections.abc import Mapping, Sequence

from nodeagent.cloud.records import CloudSpec
from nodeagent.ctl.screen import Json
from nodeagent.ray.cli.report import Failure, failures_in
from nodeagent.ray.launcher.cloud.decisions import least_of

IN_SERVICE = ("ready", "faulty")
LAUNCHING = "launching"


def is_refusal(code: str) -> bool:
    return code.startswith("cloud_") or code == "bad_cloud_file"


def hosts_in_pools(status: Json) -> dict[str, Json]:
    pools = (pool for pool in status["pools"] if pool.get("node_type"))
    return {host["name"]: host for pool in pools for host in pool["hosts"]}


class LaunchTally:
    def __init__(self, spec: CloudSpec) -> None:
        self._spec = spec
        self._failed: dict[str, Failure] = {}
        """It is kept, since the head clears a failure when it tries again."""

    def judge(self, status: Json, ray: Json) -> list[Failure] | None:
        """None while there is more to wait for."""
        pooled = hosts_in_pools(status)
        serving = {name for name, host in pooled.items() if host["state"] in IN_SERVICE}
        in_ray = {host["host"]: host for host in ray["hosts"] if host["host"] in serving}
        self._note_faults(pooled, serving)
        failures = [it for name, host in in_ray.items() for it in failures_in(host, name)]
        is_busy = not all(map(_has_settled, in_ray.values())) or _is_editing(ray)
        for node_type in self._spec.node_types:
            short = least_of(node_type) - len(in_ray.keys() & node_type.hosts)
            faults = [self._failed[host] for host in node_type.hosts if host in self._failed]
            if short > 0:
                if any(is_refusal(fault.code) for fault in faults):
                    return list(self._failed.values())
                failures += faults
                is_busy |= len(faults) < short
        return None if is_busy else failures

    def _note_faults(self, pooled: Mapping[str, Json], serving: set[str]) -> None:
        for name, host in pooled.items():
            if name in serving:
                self._failed.pop(name, None)
            elif fault := host["fault"]:
                output = tuple(fault["output"])
                self._failed[name] = Failure(
                    name, LAUNCHING, fault["code"], fault["message"], output
                )


def as_judged(ray: Json, failures: Sequence[Failure], status: Json) -> Json:
    """Without the hosts that are on their way up or down, which are the head's business now."""
    pooled = hosts_in_pools(status)
    hosts = [it for it in ray["hosts"] if pooled.get(it["host"], {}).get("state") in IN_SERVICE]
    return ray | {"hosts": hosts, "ready": not failures and all(it["ready"] for it in hosts)}


def _has_settled(host: Json) -> bool:
    return all(part["ready"] or part["failed"] or part["queued"] for part in host["parts"])


def _is_editing(ray: Json) -> bool:
    return bool(ray["edit"] and (ray["edit"]["state"] == "trying" or ray["edit"]["steps"]))
