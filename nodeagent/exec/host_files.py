"""On a host whose disk goes with it, what a task writes in the host's folders joins its results.

- The folders are recorded before the task starts, and the copy is made before its end is reported.
- The files themselves stay where they are.
- A failure is in the attempt's result, which needs no room on the disk, and keeps the host on.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from nodeagent.codec import Codec
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.accounts import Account, rights_of
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.changed_files import ChangedFiles, FileChoice, Names
from nodeagent.exec.index import WorkFolder
from nodeagent.exec.left_out import download_folders
from nodeagent.exec.lookups import run_child
from nodeagent.exec.threads import Threads
from nodeagent.exec.tree import shown
from nodeagent.exec.work import WorkFolders
from nodeagent.files import write_durably
from nodeagent.model.reports import FILES_NOT_SAVED, SAVING_RESULTS
from nodeagent.sizes import rounded
from nodeagent.wording import listed

_RECORD = "host-folders"


@dataclass(frozen=True, slots=True)
class HostFolders:
    places: dict[bytes, Names]
    """For each real path, where its files go among the results."""
    choice: FileChoice
    uid: int
    gid: int


_FOLDERS = Codec[HostFolders](HostFolders)


def _real_path(path: str, account: Account) -> bytes:
    """Blocks."""
    command = ["/bin/sh", "-c", 'exec realpath -mz -- "$0"', path]
    code, output = run_child(path, command, rights_of(account) | {"env": {}})
    return os.fsencode(os.path.normpath(path)) if code else output.removesuffix(b"\0")


class HostFiles:
    def __init__(self, attempt: LocalAttempt) -> None:
        self._attempt, self._context = attempt, attempt.context
        self._aside = f"host-{attempt.name}".encode()
        """Among the results, for a task that has others."""

    async def watch_workdir(self, workdir: str, account: Account, env: Mapping[str, str]) -> None:
        attempt = self._attempt
        is_own = PurePosixPath(workdir).is_relative_to(attempt.folder.work)
        if is_own or not attempt.assignment.disk_goes:
            return
        has_folder = await self._context.disk(attempt.folder.has, "manifest")
        # What an admin's task writes with sudo is root's.
        with_root = attempt.assignment.owner.admin and attempt.launch.user is None
        uids = (account.uid, 0) if with_root else (account.uid,)
        caches = tuple(download_folders(env, PurePosixPath(env["HOME"])))
        await self._watch({workdir: workdir if has_folder else None}, account, uids, caches)

    async def watch_volumes(self, targets: Mapping[str, str], account: Account) -> None:
        """`targets` has where the container sees each of the host's paths."""
        uids = () if self._attempt.assignment.owner.admin else (account.uid,)
        await self._watch(targets, account, uids, ())

    async def _watch(
        self,
        seen_at: Mapping[str, str | None],
        account: Account,
        uids: tuple[int, ...],
        caches: tuple[str, ...],
    ) -> None:
        attempt, context, places = self._attempt, self._context, dict[bytes, Names]()
        if await context.disk(attempt.folder.has, _RECORD):
            return
        for path, seen in seen_at.items():
            if "\0" in path:
                continue
            real = await context.lookups.patiently(attempt.waiting, _real_path, path, account)
            names = os.fsencode(os.path.normpath(f"/{seen}")).split(b"/")
            places[real] = (self._aside, *filter(None, names)) if seen else ()
        without = (os.path.normpath(it) for it in (*caches, str(context.host.state_dir)))
        groups = (account.gid, *account.groups)
        choice = FileChoice(uids, groups, tuple(map(os.fsencode, without)))
        record = _FOLDERS.encode(HostFolders(places, choice, account.uid, account.gid))
        await context.disk.finish(write_durably, attempt.folder.path / _RECORD, record)

    async def save(self, work: WorkFolders) -> Reason | None:
        """Says why, if anything is left that would go with the disk. That names no file."""
        attempt, disk = self._attempt, self._context.disk
        if not attempt.assignment.disk_goes:
            return None
        where = "the host's folders"
        try:
            if not (folders := await disk(attempt.folder.read, _RECORD, _FOLDERS)):
                return None
            where = listed(shown((path,)) for path in folders.places)
            cause = await self._copy(folders, work)
        except OSError as error:
            cause = error.strerror or str(error)
        except Refusal as refusal:
            cause = refusal.message.rstrip(".")
        if cause is None:
            return None
        await self._note(
            f"not all that the task wrote in {where} could be saved ({cause}). {attempt.host} "
            f"stays on for it until `nodeagentctl rm {attempt.assignment.key.job}`."
        )
        return Reason(FILES_NOT_SAVED, cause[:200])

    async def _copy(self, folders: HostFolders, work: WorkFolders) -> str | None:
        attempt, context, key = self._attempt, self._context, self._attempt.assignment.key
        own = folder if (folder := await work.latest(key)) and folder.key == key else None
        if own:
            # The copy is put in place in one step, so an earlier agent's is whole.
            copy = context.store.work / own.name / os.fsdecode(self._aside)
            if () in folders.places.values() or await context.disk(os.path.lexists, copy):
                return None
        began = await context.disk((attempt.folder.path / _RECORD).stat)
        changed = ChangedFiles(folders.choice, began.st_mtime_ns)

        def refuse(_: Reason) -> None:
            raise Refusal("no_room", f"no room for a copy of {rounded(changed.size)}")

        with contextlib.closing(Threads("exec-host-files", 1)) as thread:
            for path, place in folders.places.items():
                await thread.finish(changed.find, path, place, abort=changed.abort)
            if not changed.files:
                return changed.failure
            message = (
                f"has ended, and {attempt.host} is saving {rounded(changed.size)} of its files"
            )
            attempt.say(Reason(SAVING_RESULTS, message))
            new = WorkFolder(attempt.name, key, attempt.assignment.owner, folders.uid, folders.gid)
            async with work.space.room(changed.size, changed.files, "A copy", refuse):
                await work.write(
                    own or new,
                    lambda writer: thread.finish(changed.copy, writer, abort=changed.abort),
                    is_new=own is None,
                )
        if changed.rewritten:
            names = listed(map(shown, changed.rewritten), 3)
            await self._note(f"not saved with this task, since something else rewrote it: {names}.")
        return changed.failure

    async def _note(self, line: str) -> None:
        with contextlib.suppress(OSError):
            await self._context.disk(self._attempt.folder.append_to_log, f"nodeagent: {line}")
