"""Holding a job to what its submitter may ask for."""

from aiohttp import web

from nodeagent.api import requests
from nodeagent.api.ulimits import hard_limits
from nodeagent.errors import Refusal
from nodeagent.jobfile.privilege import admin_only, exceeded_limits
from nodeagent.model.permissions import admins
from nodeagent.model.spec import JobSpec
from nodeagent.wording import listed


def require_rights(request: web.Request, spec: JobSpec) -> None:
    if options := admin_only(spec):
        names = listed(f"`{option}`" for option in options)
        admins(f"run a job with {names}").require(requests.caller(request))
    if not spec.launch.ulimits or requests.caller(request).admin:
        return
    if exceeded := exceeded_limits(spec, hard_limits(request)):
        most = listed(f"`{name}` above {limit}" for name, limit in exceeded.items())
        raise Refusal(
            "forbidden",
            f"Only an admin may set the ulimit {most}; ask for less, or have your own hard limit "
            "raised in /etc/security/limits.conf on this host.",
        )
