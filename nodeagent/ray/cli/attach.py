"""`ray attach`: a job beside a worker, and this terminal joined to a shell through it."""

import asyncio
import contextlib
import os
import signal
import sys

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.follow import changes
from nodeagent.client.handle import JobHandle
from nodeagent.client.records import JobInfo
from nodeagent.ctl import terminal
from nodeagent.ctl.screen import remark
from nodeagent.ctl.session import run_session
from nodeagent.ctl.submit import submit
from nodeagent.errors import Refusal
from nodeagent.ray.attachment import ATTACH, offered

_NOT_FOUND = 127
_PASSING = ("starting", "being_placed", "queued")


def run_shell(client: AgentConnection, cluster: str | None, node: str | None) -> int:
    """Gives the shell's exit code."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    document: dict[str, object] = {"command": list(ATTACH)}
    if node is not None:
        document["node"] = node
    job = submit(client, "ray/drivers", document, None, name=cluster)
    try:
        return _join(client, job.id, _relay_command(client, job))
    except BaseException:
        # Once it has started it would end by itself, but it may be waiting for a place.
        with contextlib.suppress(Refusal):
            client.post(route("jobs", job.id, "cancel"))
        raise


def _relay_command(client: AgentConnection, submitted: JobInfo) -> list[str]:
    told = None
    for job in changes(client, submitted, remark):
        if job.state == "running":
            break
        reason = job.reason
        if reason and not job.ended and reason.code not in (*_PASSING, told):
            remark(f"nodeagent: job {job.id} is {job.state}: {reason.message}")
            told = reason.code
    handle = JobHandle(job.id, client)
    with contextlib.closing(handle.follow()) as lines:
        for line in lines:
            if command := offered(line):
                return command
            remark(line.rstrip("\n"))
    job = handle.info()
    if job.exit_code == _NOT_FOUND:
        # Such an agent has taken ATTACH for a driver's command.
        message = f"The agent on {job.tasks[0].node} is too old for `ray attach`; upgrade it."
        raise Refusal("agent_too_old", message)
    why = f": {job.reason.message.rstrip('.')}" if job.reason else ""
    raise Refusal("no_shell", f"Job {job.id} ended before it gave a shell{why}.")


def _join(client: AgentConnection, job: str, command: list[str]) -> int:
    tty = os.isatty(terminal.STDIN)
    rows, columns = terminal.size() if tty else (None, None)
    term = (os.environ.get("TERM") or "xterm") if tty else None
    target = route(
        *("jobs", job, "exec"),
        command=command, stdin=1, rows=rows, columns=columns, term=term, resumable=1,
    )  # fmt: skip
    client.retrying(lambda: client.get(target), remark)
    return asyncio.run(run_session(client, target, True, tty))
