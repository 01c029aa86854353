"""The agent's side of an edit: it passes the leader's updates to its parts, with their files."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

from nodeagent.daemon.feature import FeatureContext
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.folder import name_of
from nodeagent.exec.progress import read_json, replace_unsynced
from nodeagent.exec.tree import remove_tree
from nodeagent.exec.upload import unpack
from nodeagent.model.launch import Assignment
from nodeagent.ray import legacy
from nodeagent.ray.config import PartConfig
from nodeagent.ray.edits.queries import UPDATE, HostUpdate
from nodeagent.ray.folder import ClusterFolder, RayFolder
from nodeagent.ray.updates import PART_UPDATE, UPDATE_PROGRESS, PartUpdate, UpdateProgress


class UpdateService:
    def __init__(
        self,
        context: FeatureContext,
        folder: RayFolder,
        parts: Callable[[], list[tuple[PartConfig, Assignment]]],
    ) -> None:
        self._context, self._folder, self._parts = context, folder, parts
        self._unpacking: dict[Path, asyncio.Task[Reason | None]] = {}
        context.cluster.calls.serve(UPDATE, self._update)

    async def _update(self, question: HostUpdate) -> AsyncGenerator[UpdateProgress, None]:
        running = {task.key: task for _, task in self._parts()}
        folder = self._folder.cluster(question.tasks[0].update.config.cluster.instance)
        for each in question.tasks:
            task, update = running.get(each.key), each.update
            if task is None:
                yield UpdateProgress(update.digest(), done=update.candidate is not None)
                continue
            try:
                yield await self._pass_on(folder, task, update)
            except (Refusal, OSError) as error:
                failure = Reason("host_error", str(error).rstrip("."))
                yield UpdateProgress(
                    update.digest(), update.candidate is not None, failure.message, failure
                )
        kept = {upload for each in question.tasks for upload in _uploads_of(each.update)}
        for place, unpacking in list(self._unpacking.items()):
            if unpacking.done() and place.parent == folder.uploads and place.name not in kept:
                del self._unpacking[place]
        if all(place.parent != folder.uploads for place in self._unpacking):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(_keep_only, folder.uploads, kept)

    async def _pass_on(
        self, folder: ClusterFolder, task: Assignment, update: PartUpdate
    ) -> UpdateProgress:
        digest, executor = update.digest(), self._context.executor
        if legacy.is_old(task):
            return UpdateProgress(digest)
        for upload in _uploads_of(update) - {task.launch.upload}:
            if not await self._is_unpacked(upload, folder.uploads / upload):
                return UpdateProgress(digest, done=False, step="fetching file_mounts")
        path, progress = (
            folder.update_file(name_of(task.key)),
            executor.progress.latest.get(task.key),
        )
        is_up = progress is not None and progress.ready
        if await asyncio.to_thread(_write_if_new, path, PART_UPDATE.encode(update)) and not is_up:
            await executor.end_back_off(task.key)
        said = await asyncio.to_thread(read_json, path.with_suffix(".progress"), UPDATE_PROGRESS)
        if said is not None and said.update == digest:
            if said.done or is_up or update.candidate is None:
                return said
            return UpdateProgress(
                digest, failure=Reason("trial_ended", "it ended during the trial")
            )
        # A part that is not up has nothing to lose.
        return UpdateProgress(digest, done=update.candidate is not None and not is_up)

    async def _is_unpacked(self, upload: str, place: Path) -> bool:
        """The leader asks again and again, and so need not wait for a slow copy."""
        if place not in self._unpacking:
            if await asyncio.to_thread(place.exists):
                # No job has it while it is tried, and it would be dropped after an hour.
                with contextlib.suppress(Refusal):
                    await self._context.uploads.fetch(upload)
                return True
            self._unpacking[place] = self._context.background.spawn(self._unpack(upload, place))
        if not (await asyncio.wait([self._unpacking[place]], timeout=0.3))[0]:
            return False
        if failure := self._unpacking.pop(place).result():
            raise Refusal(failure.code, failure.message)
        return True

    async def _unpack(self, upload: str, place: Path) -> Reason | None:
        def put_in_place(archive: Path) -> None:
            place.parent.mkdir(0o700, exist_ok=True)
            remove_tree(draft := place.with_suffix(".draft"))
            host, me = self._context.cluster.facts.name, (os.geteuid(), os.getegid())
            unpack(archive, draft, me, host, threading.Event())
            draft.rename(place)

        try:
            await asyncio.to_thread(put_in_place, await self._context.uploads.fetch(upload))
        except (Refusal, OSError) as error:
            return Reason("mount_failed", f"file_mounts cannot be fetched: {error}")
        return None


def _uploads_of(update: PartUpdate) -> set[str]:
    setups = (config.node_setup for config in (update.config, update.candidate) if config)
    return {setup.upload for setup in setups if setup and setup.upload}


def _write_if_new(path: Path, data: bytes) -> bool:
    path.parent.mkdir(0o700, exist_ok=True)
    is_new = not path.exists() or path.read_bytes() != data
    if is_new:
        replace_unsynced(path, data)
    return is_new


def _keep_only(uploads: Path, kept: set[str]) -> None:
    for each in uploads.iterdir():
        if each.name not in kept:
            remove_tree(each)
