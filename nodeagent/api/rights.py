"""What a caller who is no admin may ask for, and may see."""

from collections.abc import Collection

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.ulimits import hard_limits
from nodeagent.daemon.seat import Seat
from nodeagent.daemon.status import Status, status_of
from nodeagent.errors import Refusal
from nodeagent.jobfile.privilege import admin_only, exceeded_limits
from nodeagent.model.spec import JobSpec
from nodeagent.wording import listed


async def require_rights(request: web.Request, spec: JobSpec) -> None:
    if options := admin_only(spec):
        requests.require_admin(request, f"run a job with {listed(f'`{o}`' for o in options)}")
    if not spec.launch.ulimits or requests.caller(request).admin:
        return
    if exceeded := exceeded_limits(spec, hard_limits(request)):
        most = listed(f"`{name}` above {limit}" for name, limit in exceeded.items())
        raise Refusal(
            "forbidden",
            f"Only an admin may set the ulimit {most}; ask for less, or have your own hard limit "
            "raised in /etc/security/limits.conf on this host.",
        )


def require_ray_user(request: web.Request, users: Collection[str], deed: str) -> None:
    caller = requests.caller(request)
    if not (caller.admin or caller.name in users):
        raise Refusal(
            "forbidden",
            f"Only admins and the users that the cluster.yaml names may {deed}; ask an admin to "
            f"add `nodeagent: {{users: [{caller.name}]}}` to it and apply it again.",
        )


async def status_for(request: web.Request, seat: Seat) -> Status:
    return await status_of(seat, for_admin=requests.caller(request).admin)
