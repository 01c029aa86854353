"""A container's volumes. What Docker would make as root on the host is made as the owner first.

That is a missing source, a new named volume, and a mount point or working folder inside another
volume or the upload. For an owner who is no admin:

- A source is a path that the owner can reach. Docker gets it with its links resolved.
- What the owner cannot make is refused.
- A named volume belongs to the user whose job made it.
"""

import contextlib
import json
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from nodeagent.errors import Refusal
from nodeagent.exec.accounts import Account, is_folder
from nodeagent.exec.docker import as_user, request
from nodeagent.exec.docker.as_user import FILE, FOLDER, NOTHING, SHARED_FOLDER
from nodeagent.exec.docker.engine import Engine, EngineError
from nodeagent.exec.docker.image_files import absolute
from nodeagent.exec.docker.ownership import give_tree, make_inside
from nodeagent.exec.docker.sources import exposes_docker
from nodeagent.exec.docker.task import ContainerTask
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.lookups import run_child
from nodeagent.model.launch import Launch, Mount

_OWNER_LABEL = "nodeagent.owner"
_SHARED_LABEL = "nodeagent.shared"
_DEFAULT_LABEL = "nodeagent.default"
"""On a named volume that was made for the host's `volumes` setting."""
_NVIDIA_DEVICES = "/var/run/nvidia-container-devices"
"""NVIDIA's runtime can be set to take a volume below this for a request for a GPU."""


class Volumes:
    def __init__(self, task: ContainerTask, engine: Engine, account: Account) -> None:
        self._context, self._engine = task.context, engine
        self._account, self._admin = account, task.assignment.owner.admin
        self._disk, self._lookups = self._context.disk, self._context.lookups
        self._waiting = task.waiting
        self._agent = replace(account, uid=os.geteuid(), gid=os.getegid())
        self._own: dict[str, Path] = {}
        """The owner's named volumes, and where Docker keeps them."""
        self._shared: list[Path] = []
        """The host's default ones that we made, and that are still empty."""
        self.checked: list[str] = []
        """The resolved sources that the owner, who is no admin, was seen to reach."""
        self.new: set[str] = set()
        """Named volumes that this agent has made, and cannot hand over since it is not root."""

    async def prepare(self, launch: Launch) -> Launch:
        """The launch has the very paths that were checked."""
        mounts = []
        for mount in launch.mounts:
            if mount.source.startswith("/") and self._admin:
                await self._make_for_admin(mount)
            elif mount.source.startswith("/"):
                mount = replace(mount, source=await self._source(mount.source, FOLDER))
                self.checked.append(mount.source)
            elif all(mount.source != each.source for each in self._context.host.mounts):
                await self._claim(mount, launch)
            mounts.append(mount)
        for mount in request.mounts_by_target(launch, self._context.host.mounts).values():
            if mount not in launch.mounts:
                await self._make_default(mount)
        return replace(launch, mounts=tuple(mounts))

    async def is_folder(self, mount: Mount) -> bool:
        """It also waits for a hung path, which in the engine would hold one of the few starts."""
        if not mount.source.startswith("/"):
            return True
        # NFS may shut root out, and the host's own volumes may lie where the owner cannot look.
        for account in dict.fromkeys((self._account, self._agent)):
            if await self._lookups.patiently(self._waiting, is_folder, mount.source, account):
                return True
        return False

    async def check_unmoved(self, make: str = NOTHING) -> None:
        """Docker follows links when it starts a container, which may be long after it was made."""
        for source in self.checked:
            if await self._source(source, make) != source:
                raise self._refusal(source, "it became a link while the task was starting")

    async def make_mount_points(
        self, mounts: list[Mount], folders: list[str], own: AttemptFolder | None
    ) -> None:
        """`mounts` are as Docker gets them, and it would also make `folders`."""
        for mount in mounts:
            asks_for_gpus = str(absolute(mount.target)).startswith(_NVIDIA_DEVICES)
            if asks_for_gpus and not self._admin and mount not in self._context.host.mounts:
                raise self._refusal(f"a volume at {mount.target}", "ask for GPUs with gpus")
        async for outer, inside, make in self._mount_points(mounts, folders):
            path = os.path.join(outer.source, inside)
            if own and outer.source == str(own.work):
                # It is the task's own, and its user need not be the owner.
                with contextlib.suppress(OSError):
                    await self._disk.finish(_make_in_upload, own, inside, make == FOLDER)
            elif outer.source.startswith("/") and (self._account.uid or not self._admin):
                try:
                    await self._real_path(path, make, self._account)
                except OSError as error:
                    if not self._admin and await self._agents_error(path):
                        target = os.path.join(outer.target, inside)
                        cause = f"{target} lies inside it, and {path} cannot be made"
                        raise self._refusal(outer.source, f"{cause} ({_cause(error)})") from None

    async def hand_over(self, mounts: list[Mount], folders: list[str]) -> None:
        """For a container that is made. An empty volume then has the image's files and owners."""
        disk, account = self._context.slow, self._account
        for top in self._shared:
            await disk(os.chmod, top, 0o1777)
        for top in self._own.values():
            await disk(give_tree, top, account.uid, account.gid)
        if self._own:
            async for outer, inside, make in self._mount_points(mounts, folders):
                if volume := self._own.get(outer.source):
                    with contextlib.suppress(OSError):
                        await disk(make_inside, volume, inside, make == FOLDER)

    async def _mount_points(
        self, given: list[Mount], folders: list[str]
    ) -> AsyncIterator[tuple[Mount, str, str]]:
        """What lies in a volume that is not read-only: that volume, the path in it, its kind."""
        mounts = {str(absolute(mount.target)): mount for mount in given}
        points = dict.fromkeys((str(absolute(folder)) for folder in folders), FOLDER)
        points |= dict.fromkeys(request.DOCKERS_FILES, FILE)
        for target in sorted({*points, *mounts}):
            above = (str(folder) for folder in PurePosixPath(target).parents)
            outer = next((mounts[folder] for folder in above if folder in mounts), None)
            if outer and not outer.read_only:
                make = points.get(target, FOLDER)
                if target in mounts:
                    make = FOLDER if await self.is_folder(mounts[target]) else FILE
                yield outer, os.path.relpath(target, outer.target), make

    async def _make_for_admin(self, mount: Mount) -> None:
        """An admin may mount what only Docker can reach."""
        if await self.is_folder(mount):
            return
        try:
            await self._real_path(mount.source, FOLDER, self._account)
        except OSError as error:
            to_write = self._account.uid and not mount.read_only
            if to_write and isinstance(await self._agents_error(mount.source), FileNotFoundError):
                cause = f"it is missing, and that user cannot make it ({_cause(error)})"
                raise self._refusal(mount.source, cause) from None

    async def _make_default(self, mount: Mount) -> None:
        """It is for all users, so a new one is neither root's alone nor the first comer's."""
        if mount.source.startswith("/"):
            if not await self.is_folder(mount):
                with contextlib.suppress(OSError):
                    make = FOLDER if mount.read_only else SHARED_FOLDER
                    await self._real_path(mount.source, make, self._agent)
        elif not mount.read_only:
            volume = await self._named(mount.source, {_DEFAULT_LABEL: ""})
            if _DEFAULT_LABEL in (volume.get("Labels") or {}) and not os.geteuid():
                with contextlib.suppress(OSError):
                    if await self._disk(_is_empty, volume["Mountpoint"]):
                        self._shared.append(Path(volume["Mountpoint"]))

    async def _agents_error(self, path: str) -> OSError | None:
        """Why the agent cannot reach it. The host's volumes may lie where the owner cannot look."""
        try:
            await self._real_path(path, NOTHING, self._agent)
        except OSError as error:
            return error
        return None

    async def _source(self, source: str, make: str) -> str:
        try:
            real = await self._real_path(source, make, self._account)
        except OSError as error:
            cause = f"that user can neither reach it nor make it ({_cause(error)})"
            raise self._refusal(source, cause) from None
        if exposes_docker(real):
            raise self._refusal(source, f"it leads to {real}, which is for admins")
        if real != real.encode(errors="replace").decode():
            raise self._refusal(source, "it leads to a name that is not UTF-8")
        return real

    async def _claim(self, mount: Mount, launch: Launch) -> None:
        account, what = self._account, f"the volume {mount.source}"
        if self._admin and (launch.user or not account.uid):
            return
        volume = await self._named(mount.source, {_OWNER_LABEL: account.name})
        labels, path = volume.get("Labels") or {}, volume["Mountpoint"]
        if labels.get(_OWNER_LABEL) == account.name and not os.geteuid():
            self._own[mount.source] = Path(path)
        if self._admin or _SHARED_LABEL in labels or labels.get(_OWNER_LABEL) == account.name:
            return
        if _OWNER_LABEL in labels:
            raise self._refusal(what, f"it is {labels[_OWNER_LABEL]}'s; choose another name")
        with contextlib.suppress(OSError):
            found = await self._disk(os.stat, path)
            if found.st_uid == account.uid or found.st_gid in account.groups:
                return
        remedy = f"an admin can hand it over with `chown {account.name} {path}`"
        raise self._refusal(what, f"it is someone else's; {remedy}")

    async def _named(self, name: str, labels: dict[str, str]) -> Any:
        """Docker's description of the volume, which gets the labels if it has to be made."""
        body = {"Name": name, "Labels": labels}
        try:
            if volume := await self._engine.find(f"/volumes/{name}"):
                return volume
            await self._engine.call("POST", "/volumes/create", body=body)
            # Another user's job may have made it first.
            volume = await self._engine.call("GET", f"/volumes/{name}")
        except EngineError as error:
            raise self._refusal(f"the volume {name}", error.message.rstrip(".")) from None
        if volume.get("Labels") == labels and os.geteuid():
            self.new.add(name)
        return volume

    async def _real_path(self, path: str, make: str, account: Account) -> str:
        return await self._lookups.patiently(self._waiting, _real_path, path, make, account)

    def _refusal(self, what: str, cause: str) -> Refusal:
        name, host = self._account.name, self._context.host.name
        return Refusal(
            "volume_not_allowed", f"A job of {name} cannot mount {what} on {host}: {cause}."
        )


def _make_in_upload(attempt: AttemptFolder, path: str, is_folder: bool) -> None:
    """It must not be a result, or `cp` would put an empty file over the one mounted there."""
    added = make_inside(attempt.work, path, is_folder)
    if added and (old := attempt.read_manifest()):
        attempt.write_manifest(replace(old, originals=old.originals | added))


def _real_path(path: str, make: str, account: Account) -> str:
    """Blocks, and raises the OSError that the user met."""
    question = json.dumps([path, make, account.uid, account.gid, account.groups]).encode()
    code, output = run_child(path, [sys.executable, "-I", "-S", as_user.__file__], {}, question)
    if code:
        raise ChildProcessError(f"the check ended with {code}")
    if isinstance(answer := json.loads(output), int):
        raise OSError(answer, os.strerror(answer))
    return str(answer)


def _is_empty(path: str) -> bool:
    with os.scandir(path) as entries:
        return not any(entries)


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
