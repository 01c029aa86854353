"""The API's socket, and the one place where a failure becomes an HTTP answer."""

import contextlib
import errno
import grp
import os
import socket
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import structlog
from aiohttp import web

from nodeagent.api.accounts import AccountRoutes
from nodeagent.api.batches import BatchRoutes
from nodeagent.api.cancellations import CancellationRoutes
from nodeagent.api.cluster import ClusterRoutes
from nodeagent.api.dashboard import dashboard_routes
from nodeagent.api.gate import RequestHandler, serving
from nodeagent.api.jobs import JobRoutes
from nodeagent.api.members import MemberRoutes
from nodeagent.api.output import OutputRoutes
from nodeagent.api.policy import PolicyRoutes
from nodeagent.api.ports import PortRoutes
from nodeagent.api.queue import QueueRoutes
from nodeagent.api.recovery import RecoveryRoutes
from nodeagent.api.requests import MAX_BODY_BYTES
from nodeagent.api.reruns import RerunRoutes
from nodeagent.api.results import ResultRoutes
from nodeagent.api.routes import Route
from nodeagent.api.sessions import SessionRoutes
from nodeagent.api.sshd import SshdRoutes
from nodeagent.api.tasks import TaskRoutes
from nodeagent.api.uploads import UploadRoutes
from nodeagent.background import Background
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.errors import Refusal
from nodeagent.socket_path import short_path

MAX_REQUESTS = 1024

_STATUSES = {
    400: (
        "bad_request",
        "bad_path",
        "bad_delta",
        "bad_token",
        "bad_run_options",
        "wrong_key",
        "invalid_job",
        "invalid_file",
        "ambiguous_job",
        "ambiguous_ray_cluster",
        "not_batchable",
    ),
    403: ("forbidden", "timeout_too_long"),
    404: (
        "no_such_job",
        "no_such_node",
        "no_such_gpu",
        "no_such_pool",
        "no_such_task",
        "no_such_attempt",
        "no_such_file",
        "no_results",
        "no_upload",
        "no_ray_cluster",
        "no_cloud",
    ),
    413: ("too_large",),
    429: ("queue_full", "too_busy"),
    503: ("no_quorum", "host_silent", "unreachable", "link_lost", "disk_fault", "move_pending"),
    504: ("outcome_unknown",),
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes}

log = structlog.get_logger()


def _error(status: int, code: str, message: str, **more: str) -> web.Response:
    return web.json_response({"error": {"code": code, "message": message, **more}}, status=status)


@web.middleware
async def errors(request: web.Request, handler: RequestHandler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        status = _STATUS_OF.get(refusal.code, 409)
        return _error(status, refusal.code, refusal.message, **refusal.details)
    except web.HTTPException as error:
        code = error.reason.lower().replace(" ", "_")
        return _error(error.status, code, f"{error.reason}: {request.method} {request.path}.")
    except ConnectionError:
        return _error(400, "bad_request", "The request was cut short.")
    except Exception:
        log.exception("a request failed", route=request.path)
        return _error(500, "internal", "The agent failed on this request; its log has the cause.")


def core_routes(enrolment: Enrolment, background: Background) -> list[Route]:
    return [
        *JobRoutes(enrolment).routes(),
        *UploadRoutes(enrolment).routes(),
        *BatchRoutes(enrolment).routes(),
        *QueueRoutes(enrolment).routes(),
        *PolicyRoutes(enrolment).routes(),
        *ClusterRoutes(enrolment, background).routes(),
        *MemberRoutes(enrolment).routes(),
        *OutputRoutes(enrolment).routes(),
        *RecoveryRoutes(enrolment, background).routes(),
        *ResultRoutes(enrolment).routes(),
        *SessionRoutes(enrolment).routes(),
        *PortRoutes(enrolment).routes(),
        *SshdRoutes(enrolment).routes(),
        *TaskRoutes(enrolment).routes(),
        *RerunRoutes(enrolment).routes(),
        *CancellationRoutes(enrolment).routes(),
        *AccountRoutes(enrolment.settings.name, enrolment.lookups).routes(),
        *dashboard_routes(),
    ]


@contextlib.asynccontextmanager
async def serve(
    enrolment: Enrolment, feature_routes: Iterable[Route], background: Background
) -> AsyncIterator[None]:
    settings = enrolment.settings
    app = web.Application(middlewares=[errors], client_max_size=MAX_BODY_BYTES)
    for route in (*core_routes(enrolment, background), *feature_routes):
        route.add_to(app)
    async with serving(app, _listen(settings.socket, settings.group), MAX_REQUESTS):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                settings.socket.unlink()


def _listen(path: Path, group: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        with short_path(str(path)) as name:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(name) == 0:
                    raise OSError(errno.EADDRINUSE, "another agent answers there")
            if os.path.lexists(path) and not path.is_socket():
                raise OSError(errno.EEXIST, "something that is no socket is there")
            path.unlink(missing_ok=True)
            listener.bind(name)
        # Nobody can connect before listen(), so the mode that the umask gave is never in force.
        path.chmod(0o600)
        try:
            os.chown(path, -1, grp.getgrnam(group).gr_gid)
            path.chmod(0o660)
        except (KeyError, PermissionError) as error:
            cause = "there is no such group" if isinstance(error, KeyError) else "we are not in it"
            log.info("the socket is for this user and root alone", group=group, cause=cause)
    except OSError as error:
        listener.close()
        raise Refusal(
            "bad_socket",
            f"Cannot listen on {path} ({error.strerror}); "
            "give this agent its own --state-dir or socket.",
        ) from None
    return listener
