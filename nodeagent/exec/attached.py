"""The agent's side of `run -it`: a task that waits for its client, and ends with its session."""

import asyncio
import contextlib
from dataclasses import replace

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.exec import endings, session_marks
from nodeagent.exec.endings import Termination
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import ATTACH_WITHIN_SECONDS
from nodeagent.model.reports import AWAITING_CLIENT, Ending

_LOOK_EVERY_SECONDS = 0.02
_WATCH_EVERY_SECONDS = 1.0


def awaiting_client(host: str) -> Reason:
    limit = f"{ATTACH_WITHIN_SECONDS:g} s"
    return Reason(AWAITING_CLIENT, f"{host} waits for `run` to attach, for {limit} at most.")


async def await_holder(folder: AttemptFolder, container: str, disk: Threads, host: str) -> None:
    give_up_at = clock.now() + ATTACH_WITHIN_SECONDS
    while not await disk(folder.has, session_marks.attached(container)):
        if clock.now() > give_up_at:
            reason = endings.not_attached(host)
            raise Refusal(reason.code, reason.message)
        await asyncio.sleep(_LOOK_EVERY_SECONDS)


async def await_holders_end(folder: AttemptFolder, disk: Threads) -> None:
    """A holder that is killed, or cannot reach Docker, leaves its container running."""
    while not await disk(session_marks.holder_has_gone, folder.path):
        await asyncio.sleep(_WATCH_EVERY_SECONDS)


def note_end(outcome: Termination, folder: AttemptFolder, host: str) -> Termination:
    """Blocks. Adds the reason of a command that was hung up on, which seems to have just ended."""
    if outcome.ending is not Ending.NOT_STARTED:
        with contextlib.suppress(OSError):
            (folder.path / session_marks.RAN).touch()
    is_own_end = outcome.ending is Ending.EXITED and outcome.reason is None
    if is_own_end or (outcome.reason and outcome.reason.code == "session_ended"):
        with contextlib.suppress(OSError):
            deserted = session_marks.was_deserted(folder.path)
            return replace(outcome, reason=endings.session_ended(host, deserted))
    return outcome
