"""The holder's side of `run -it`, where the session's command is the task's own.

The task starts only once a holder has its terminal or pipes, so no output is lost.
"""

import asyncio
import contextlib
import os
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec import session_marks
from nodeagent.exec.docker.attach_session import AttachedContainer
from nodeagent.exec.docker.exec_session import EngineAddress, ExecApi
from nodeagent.exec.holder.wire import SessionRequest
from nodeagent.exec.keeper import attachment, records
from nodeagent.exec.process_session import connect_to_keeper, open_process_session
from nodeagent.exec.session import Session

_LOOK_EVERY_SECONDS = 0.01


async def open_task_session(request: SessionRequest, engine: EngineAddress) -> Session:
    """Returns once the command has started. Raises Refusal if it never will."""
    try:
        if request.container:
            return await _attach_to_container(request, ExecApi(engine, request.host))
        return await _attach_to_process(request)
    except (OSError, records.Damaged):
        raise _not_started(request) from None


def _not_started(request: SessionRequest) -> Refusal:
    return Refusal("not_started", f"The task on {request.host} did not start for this session.")


def _has_ended(folder: str) -> bool:
    return not os.path.exists(folder) or records.read_slot(f"{folder}/result") is not None


async def _attach_to_process(request: SessionRequest) -> Session:
    link = connect_to_keeper(Path(request.folder), request.host, attachment.SOCKET)
    terminal = (request.rows, request.columns) if request.rows else None
    session = open_process_session(link, (), terminal, request.stdin, {}, request.host)
    status = records.KeeperStatus()
    while status.started_at is None:
        await asyncio.sleep(_LOOK_EVERY_SECONDS)
        has_ended = _has_ended(request.folder)
        if data := records.read_slot(f"{request.folder}/status"):
            status.load(data)
        if status.started_at is None and (has_ended or status.ended_at is not None):
            await session.close()
            raise _not_started(request)
    return session


async def _attach_to_container(request: SessionRequest, api: ExecApi) -> Session:
    folder = Path(request.folder)
    session_marks.claim(folder)
    session: AttachedContainer | None = None
    while True:
        has_ended, found = _has_ended(request.folder), None
        # The agent makes it anew if the engine refuses its limits.
        with contextlib.suppress(Refusal):
            found = await api.call("GET", f"/containers/{request.container}/json")
        has_run = found is not None and found["State"]["Status"] != "created"
        if session is not None and (has_run or (folder / session_marks.RAN).exists()):
            await session.resize(request.rows, request.columns)
            return session
        if has_ended or has_run:
            raise _not_started(request)
        if found is not None and (session is None or session.id != found["Id"]):
            if session is not None:
                await session.detach()
            session = await AttachedContainer.open(api, found["Id"], bool(request.rows))
            if not (request.stdin or request.rows):
                await session.close_input()
            (folder / session_marks.attached(session.id)).touch()
        await asyncio.sleep(_LOOK_EVERY_SECONDS)
