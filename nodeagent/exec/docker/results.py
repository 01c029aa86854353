"""The files in a container itself: into it before a retry starts, and out at the end."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.codec import Codec
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.accounts import Account
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.docker import resume, written
from nodeagent.exec.docker.changes import find
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.labels import ContainerState
from nodeagent.exec.docker.layout import ContainerLayout
from nodeagent.exec.handover import Source
from nodeagent.exec.index import WorkFolder
from nodeagent.exec.transfer import Batch
from nodeagent.exec.work import WorkFolders
from nodeagent.files import write_durably
from nodeagent.model.reports import SAVING_RESULTS, Written

ENGINE_PATIENCE_SECONDS = 60.0
"""How long a task's end waits for Docker. It covers a restart, and a boot."""
_HEAD_JOB_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_REMOVE_EARLIER_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Resumed:
    """What a retry's container was given. It is on disk, for an agent that restarts."""

    source: Source | None = None
    note: str = ""


_RESUMED = Codec[Resumed](Resumed)


class ContainerResults:
    def __init__(
        self,
        attempt: LocalAttempt,
        engine: Engine,
        inspect: Callable[[], Awaitable[ContainerState | None]],
        account: Callable[[], Awaitable[Account]],
    ) -> None:
        self._attempt, self._assignment = attempt, attempt.assignment
        self._engine, self._inspect, self._account = engine, inspect, account
        self._resumed = Resumed()
        self._copied = self._failed = False
        self.saved = False
        """The container is known to hold nothing that would be missed."""

    @property
    def continues(self) -> bool:
        """A head job's start must not wait for the host that has just been lost."""
        retry = self._assignment.key.number > 1 and self._assignment.epoch is None
        return retry and not (self._assignment.launch.upload or self._assignment.service)

    async def recall(self) -> None:
        attempt = self._attempt
        if self.continues:
            stored = await attempt.context.disk(attempt.folder.read, "resumed", _RESUMED)
            self._resumed = stored or Resumed()
            attempt.keep_note(self._resumed.note)

    async def resume(self, anew: Callable[[], Awaitable[ContainerState]]) -> ContainerState:
        """A container with the task's earlier files. `anew` replaces it with an empty one."""
        attempt, state, used = self._attempt, await anew(), False
        layout = ContainerLayout.of(await self._engine.container(state.id))
        if layout.is_mounted(layout.top):
            return state

        async def copy(batches: AsyncGenerator[Batch, None]) -> None:
            nonlocal state, used
            if used:
                state = await anew()
            used = True
            message = f"{attempt.host} is copying the task's earlier files into its container."
            attempt.waiting(Reason("fetching_results", message))
            await resume.put_back(self._engine, state.id, batches)

        account = await self._account()
        handover = attempt.handover((account.uid, account.gid))
        source = await handover.copy_with(copy)
        if used and source is None:
            state = await anew()
        self._resumed = Resumed(source, handover.note)
        path = attempt.folder.path / "resumed"
        await attempt.context.disk.finish(write_durably, path, _RESUMED.encode(self._resumed))
        attempt.waiting(None)
        attempt.note_left_behind(handover.note)
        return state

    async def save(self, work: WorkFolders) -> None:
        # A service has no results, and would leave a copy of its caches at each restart.
        if self._assignment.service:
            return
        attempt = self._attempt
        try:
            await self._copy_out_with_retries(work)
            self.saved = True
        except (EngineDown, EngineError, OSError, Refusal) as error:
            self._failed = True
            name, cause = written.kept_name(self._assignment), str(error) or "it took too long"
            line = (
                f"nodeagent: not all that the task wrote could be copied out ({cause}), so any of "
                f"it stays in the container {name} on {attempt.host}."
            )
            with contextlib.suppress(OSError):
                await attempt.context.disk(attempt.folder.append_to_log, line)

    def reported(self, on_host: Written | None) -> Written | None:
        """After a failed copy, an earlier attempt's folder must not pass for this one's."""
        if not self._failed:
            return on_host
        is_own = self._copied or self._assignment.launch.upload
        own = on_host if on_host and is_own else Written()
        return replace(own, container=written.kept_name(self._assignment))

    async def remove_earlier(self) -> None:
        """If this fails the old copy stays, as an earlier attempt's results."""
        # Docker syncs no file, so a power cut may have emptied those that it was given.
        whole = self.saved and self._copied and not self._attempt.rebooted
        if whole and (source := self._resumed.source):
            with contextlib.suppress(OSError, Refusal):
                async with asyncio.timeout(_REMOVE_EARLIER_SECONDS):
                    user = source.folder.uid, source.folder.gid
                    await self._attempt.handover(user).release(source)

    async def _copy_out_with_retries(self, work: WorkFolders) -> None:
        attempt, give_up_at = self._attempt, math.inf
        upload = self._assignment.launch.upload
        if await attempt.context.disk(attempt.folder.has, "copied"):
            self._copied = True
            return None
        if not upload and await work.named(attempt.name):
            self._copied = True
            raise OSError("the agent restarted before it knew that the copy was whole")
        while True:
            try:
                # A head job's successor is waiting for the upload's folder.
                limit = _HEAD_JOB_SECONDS if upload and self._assignment.epoch else None
                async with asyncio.timeout(limit):
                    return await self._copy_out(work)
            except EngineDown:
                give_up_at = min(give_up_at, clock.now() + ENGINE_PATIENCE_SECONDS)
                urgent = self._assignment.epoch is not None or attempt.stop_order
                if urgent or clock.now() >= give_up_at:
                    raise
            message = f"has ended, and its files wait for Docker on {attempt.host} to come back"
            attempt.say(Reason(SAVING_RESULTS, message))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _copy_out(self, work: WorkFolders) -> None:
        name, key, owner = self._attempt.name, self._assignment.key, self._assignment.owner
        if self._engine.fault:
            raise EngineDown("Docker is down")
        # A head job's end must not wait for an engine that is frozen.
        async with asyncio.timeout(_HEAD_JOB_SECONDS if self._assignment.epoch else None):
            state = await self._inspect()
        if state and (changes := await find(self._engine, state.id)):
            account = await self._account()
            uid = None if owner.admin else account.uid
            batches = written.batches(self._engine, state.id, changes, key, uid)
            if (folder := await work.latest(key)) and folder.key == key:
                whole = await work.add_to(folder, batches)
            else:
                folder = WorkFolder(name, key, owner, account.uid, account.gid)
                _, whole = await work.receive(folder, batches)
            self._copied = True
            if not whole:
                raise OSError(f"some of its files are not {owner.name}'s")
            # Only an agent that restarts needs this, and the disk may just have filled.
            with contextlib.suppress(OSError):
                marker = self._attempt.folder.path / "copied"
                await self._attempt.context.disk.finish(write_durably, marker, b"")
