"""The options that reach past a job's owner, and so are kept for admins."""

from collections.abc import Mapping

from nodeagent.jobfile.options import OPTIONS
from nodeagent.model.spec import JobSpec

_RESTRICTED = [option for option in OPTIONS.values() if option.admin]
_GRANTED_LIMITS = {"memlock": -1, "stack": 64 << 20, "nofile": 1 << 20}
"""What NCCL asks for, and what gangs and Docker's containers have long had by default."""


def admin_only(spec: JobSpec) -> list[str]:
    """Each as its key, followed by the value where only some values are restricted."""
    uses: list[str] = []
    for option in _RESTRICTED:
        if callable(option.admin):
            uses += option.admin(spec)
        elif option.is_set(spec):
            uses.append(option.key)
    return uses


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
