"""`run -it`: this terminal joined to the command of a new job, which ends with the session.

The host ends the job when the session does, and needs no word from here. Cancelling is only for a
job that has no session: one that still waits, or that the cluster would start again.
"""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.follow import WaitTimedOut, changes
from nodeagent.client.records import JobInfo
from nodeagent.ctl.follow import Narrator, exit_with_outcome
from nodeagent.ctl.screen import remark
from nodeagent.ctl.session import SessionEnd, attach_session
from nodeagent.errors import Refusal
from nodeagent.model.launch import ATTACH_WITHIN_SECONDS, TaskSession
from nodeagent.model.reports import AWAITING_CLIENT

_END_WITHIN = 60.0
"""Results may take longer to collect, and without quorum no end is recorded."""
_RETRY_AFTER = 0.2


def attend_session(client: AgentConnection, job: JobInfo, session: TaskSession) -> NoReturn:
    """Exits with the job's code."""
    narrator, end = Narrator(job), None
    while end is None:
        with _cancelled_if_left(client, job.id):
            job = _await_turn(client, job, narrator)
            if job.ended:
                exit_with_outcome(client, job, as_json=False)
            end = _attach(client, job, session)
            if end is None:
                time.sleep(_RETRY_AFTER)
                job = _latest(client, job.id)
            elif not end.started:
                sys.exit(end.code)
    if end.by_command:
        with contextlib.suppress(WaitTimedOut):
            exit_with_outcome(client, _await_end(client, job), as_json=False)
        remark(f"The command has ended, and job {job.id} has yet to.")
    sys.exit(end.code)


def _await_turn(client: AgentConnection, job: JobInfo, narrator: Narrator) -> JobInfo:
    for latest in changes(client, job, remark):
        reasons = (task.reason for task in latest.tasks)
        if latest.ended or any(it and it.code == AWAITING_CLIENT for it in reasons):
            break
        if latest.state == "running":
            raise Refusal("attached", f"Another client has attached to job {job.id}.")
        narrator.tell(latest)
    return latest


def _attach(client: AgentConnection, job: JobInfo, session: TaskSession) -> SessionEnd | None:
    """None if the command did not start. The job says why, or goes to another host."""
    target = route("jobs", job.id, "attach", attempt=job.tasks[0].attempt)
    try:
        return asyncio.run(attach_session(client, target, session.stdin, bool(session.rows)))
    except Refusal as refusal:
        if refusal.code != "not_started":
            raise
        return None


def _await_end(client: AgentConnection, attached: JobInfo) -> JobInfo:
    for job in changes(client, attached, remark, _END_WITHIN):
        task = job.tasks[0]
        if not job.ended and (task.attempt > attached.tasks[0].attempt or task.state == "pending"):
            # As after a drain, which starts any other job again elsewhere.
            _cancel(client, job.id)
            why = _why_stopped(client, job.id)
            raise Refusal("stopped", f"Job {job.id} has lost its place, and is cancelled{why}.")
    return job


def _why_stopped(client: AgentConnection, job: str) -> str:
    story = JobInfo.from_json(client.get(route("jobs", job, story=1))).story
    attempts = (attempt for task in (story.tasks if story else ()) for attempt in task.attempts)
    end = next((each.end for each in attempts if each.started_at), None)
    return f": {end.message.rstrip('.')}" if end else ""


def _latest(client: AgentConnection, job: str) -> JobInfo:
    return JobInfo.from_json(client.patiently(lambda: client.get(route("jobs", job)), remark))


@contextlib.contextmanager
def _cancelled_if_left(client: AgentConnection, job: str) -> Iterator[None]:
    def leave(number: int, _frame: object) -> NoReturn:
        # A closed window sends two: the shell's, and the kernel's once the shell has gone.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, leave)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # The window may have been closed.
            if sentence := _cancel(client, job):
                remark(f"\n{sentence}" if os.isatty(2) else sentence)
        raise


def _cancel(client: AgentConnection, job: str) -> str | None:
    try:
        answer = client.post(route("jobs", job, "cancel"))
    except Refusal as refusal:
        return (
            f"Job {job} could not be cancelled: {refusal.message} If it has not started, it gives "
            f"up its place {ATTACH_WITHIN_SECONDS:g} s after it gets one."
        )
    return None if answer.get("action") == "unchanged" else f"Cancelled job {job}."
