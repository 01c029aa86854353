"""The options that reach past a job's owner, and so are kept for admins."""

from collections.abc import Mapping

from nodeagent.exec.docker.sources import exposes_docker
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.values import format_duration

HEAD_STOP_GRACE = 20.0
"""A move of the head waits for head jobs, and Ray has no head meanwhile."""
_GRANTED_LIMITS = {"memlock": -1, "stack": 64 << 20, "nofile": 1 << 20}
"""What NCCL asks for, and what gangs and Docker's containers have long had by default."""


def admin_only(spec: JobSpec) -> list[str]:
    """Each as its key, followed by the value where only some values are restricted."""
    launch = spec.launch
    used = {"privileged": launch.privileged, "user": launch.user, "devices": launch.devices}
    options = [key for key, value in used.items() if value]
    if launch.ipc == "host" or (launch.ipc or "").startswith("container:"):
        options.append(f"ipc {launch.ipc}")
    if (launch.network or "").startswith("container:"):
        options.append(f"network {launch.network}")
    options += [f"volume {mount.source}" for mount in launch.mounts if exposes_docker(mount.source)]
    if spec.placement is Placement.HEAD and launch.stop_grace > HEAD_STOP_GRACE:
        options.append(f"placement head and stop_grace above {format_duration(HEAD_STOP_GRACE)}")
    return options


def exceeded_limits(spec: JobSpec, own: Mapping[str, int]) -> dict[str, int]:
    """The most that the owner may have, of each limit that the job sets higher.

    `own` are the owner's hard limits, where -1 is unlimited.
    """
    exceeded = {}
    for limit in spec.launch.ulimits:
        allowed = (own.get(limit.name, 0), _GRANTED_LIMITS.get(limit.name, 0))
        if -1 not in allowed and not 0 <= limit.hard <= max(allowed):
            exceeded[limit.name] = max(allowed)
    return exceeded
