"""What is changed in a container's own layer before it starts, so that the image suits the owner.

An image is made for its own user, and the container runs as the owner with no capabilities. So the
owner gets lines in /etc/passwd and /etc/group, and the places where that user would write. /etc
stays root's, since the groups of an `exec` come from there.
"""

import asyncio
import contextlib
import io
import os
import re
import stat
import tarfile
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from nodeagent import clock
from nodeagent.exec.accounts import Account
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.image_files import ETC, GROUP, PASSWD, ROOT, File, ImageFiles, absolute
from nodeagent.exec.docker.mount_table import MountTable

_KERNEL_FOLDERS = tuple(map(PurePosixPath, ("/dev", "/proc", "/sys")))
_OPEN_TO_ALL = tuple(map(PurePosixPath, ("/bin", "/sbin", "/usr")))
_WRITTEN_IN_A_HOME = (".cache", ".config", ".local")
_MOUNT_SECONDS = 5.0
_VENV_VERSION = re.compile(rb"^version(?:_info)? *= *(\d+\.\d+)", re.MULTILINE)


class Layer:
    def __init__(self, files: ImageFiles, mounts: MountTable) -> None:
        self.files, self.mounts = files, mounts
        self.given: dict[PurePosixPath, File] = {}
        """These become the owner's."""
        self.root_owned: dict[PurePosixPath, File] = {}
        self.opens_top = False

    @property
    def has_changes(self) -> bool:
        return bool(self.given or self.root_owned or self.opens_top)

    def set_in_etc(self, path: PurePosixPath, content: bytes) -> None:
        if not self.mounts.covers(path):
            self.root_owned[ETC] = File(ETC, stat.S_IFDIR | 0o755)
            self.root_owned[path] = File(path, stat.S_IFREG | 0o644, len(content), content=content)

    def open_top(self) -> None:
        """For new files. It is sticky, so what is there stays."""
        self.opens_top = not self.mounts.covers(ROOT)

    async def give_home(self, home: str) -> None:
        if not await self.give_tree(home):
            for name in _WRITTEN_IN_A_HOME:
                await self.give_tree(f"{home}/{name}", make=False)

    async def give_tree(self, path: str, make: bool = True) -> bool:
        """False if there are more folders in it than can be given."""
        if not (top := await self._give_folder(absolute(path), make)):
            return True
        listing = await self.files.listing(top)
        for file in listing.files:
            # pip turns to the user's own packages only if it cannot write here at all.
            half_open = "site-packages" in file.path.parts and not listing.has_all_folders
            if not half_open or top.name == ".local":
                self._give(file)
        return listing.has_all_folders

    async def give_above_mounts(self) -> None:
        """Docker would make the missing folders there as root."""
        for target in self.mounts.leads_to.values():
            if await self._reach(target.parent):
                await self._give_missing(target.parent)
                for folder in reversed(target.parents[:-1]):
                    if folder.parent in self.given:
                        self._give(await self.files.status(folder))

    async def give_programs(self, search_path: str, program: str) -> None:
        for folder in (absolute(it) for it in search_path.split(":") if it.startswith("/")):
            if not any(map(folder.is_relative_to, _OPEN_TO_ALL)):
                await self._reach(await self.files.resolve(folder))
            if folder.name == "bin":
                await self._give_venv(folder.parent)
        if program.startswith("/"):
            found = await self.files.status(await self.files.resolve(absolute(program)))
            if found and await self._reach(found.path.parent) and not _others_may(0o5, found):
                self._give(await self.files.read(found.path))

    async def unpack(self, engine: Engine, container: str, account: Account) -> None:
        # Such an engine shifts the ids in an archive, so modes stand in for owners.
        remap = engine.remapped_root is not None
        entries = {path: (file, 0, 0) for path, file in self.root_owned.items()}
        for path, file in self.given.items():
            mode = file.mode | (0o700 if file.is_folder else 0o600)
            ids = (0, 0) if remap else (account.uid, account.gid)
            entries[path] = (replace(file, mode=for_all(mode) if remap else mode), *ids)
        # Where all may write, fs.protected_symlinks would bar the links of other owners.
        top_mode, top_gid = (0o1777, 0) if remap else (0o1775, account.gid)
        if self.opens_top:
            entries[ROOT] = File(ROOT, stat.S_IFDIR | top_mode), 0, top_gid
        packed = _archive([entries[path] for path in sorted(entries)])
        entry = await engine.container(container)

        async def body() -> AsyncIterator[bytes]:
            yield packed[: tarfile.BLOCKSIZE]
            if self.opens_top:
                await _change_top(engine, entry, top_mode, -1 if remap else top_gid)
            yield packed[tarfile.BLOCKSIZE :]

        await engine.unpack(container, "/", body())

    async def _give_venv(self, prefix: PurePosixPath) -> None:
        """In a venv, pip has no user's packages to turn to."""
        config = await self.files.read(prefix / "pyvenv.cfg")
        if config and (version := _VENV_VERSION.search(config.content)):
            packages = f"lib/python{version[1].decode()}/site-packages"
            for name in (".", "bin", "etc", "include", "share", "share/man/man1", packages):
                await self._give_folder(prefix / name, make=False)

    async def _give_folder(self, path: PurePosixPath, make: bool) -> PurePosixPath | None:
        """Says where it is, if the image has it."""
        real = await self.files.resolve(path)
        if self.mounts.covers(path) or not self._may_change(real):
            return None
        found = await self.files.status(real)
        if not (found.is_folder if found else make) or not await self._reach(real.parent):
            return None
        await self._give_missing(real)
        self._give(found)
        return real if found else None

    async def _give_missing(self, path: PurePosixPath) -> None:
        for folder in (path, *path.parents)[:-1]:
            if not await self.files.status(folder):
                self._give(File(folder, stat.S_IFDIR | 0o755))

    async def _reach(self, path: PurePosixPath) -> bool:
        """Opens the way to a folder. False if something else is in the way."""
        for folder in reversed((path, *path.parents)[:-1]):
            if found := await self.files.status(folder):
                if not found.is_folder:
                    return False
                if not _others_may(0o5, found):
                    self._give(found)
        return True

    def _give(self, file: File | None) -> None:
        if file and self._may_change(file.path):
            needed = 0o7 if file.is_folder else 0o6
            if not _others_may(needed, file):
                self.given[file.path] = file

    def _may_change(self, path: PurePosixPath) -> bool:
        virtual = any(map(path.is_relative_to, _KERNEL_FOLDERS))
        return not (path in (ROOT, ETC, PASSWD, GROUP) or virtual or self.mounts.covers(path))


def _others_may(permissions: int, file: File) -> bool:
    return file.mode & permissions == permissions


def for_all(mode: int) -> int:
    """Everyone may do what the file's owner may."""
    return mode | (mode & 0o700) >> 3 | (mode & 0o700) >> 6


def _archive(entries: list[tuple[File, int, int]]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for file, uid, gid in entries:
            member = tarfile.TarInfo(str(file.path)[1:] or "/")
            member.mode, member.uid, member.gid = file.mode & 0o1777, uid, gid
            if file.is_folder:
                member.type, member.mtime = tarfile.DIRTYPE, file.mtime or int(time.time())
            else:
                member.size, member.mtime = len(file.content), file.mtime
            tar.addfile(member, io.BytesIO(file.content))
    return packed.getvalue()


def upper_folder(entry: Any) -> str | None:
    """A container's own layer, where overlay2 keeps it and the agent can look."""
    upper = ((entry.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
    return upper if upper and os.access(upper, os.R_OK | os.X_OK) else None


async def _change_top(engine: Engine, entry: Any, mode: int, gid: int) -> None:
    """Changes the container's `/` from the host, since Docker 28 skips an archive's entry for it.

    It is for while Docker waits for an archive. Only then is the containerd store's `/` mounted.
    """
    if os.geteuid():
        return
    if not (top := await asyncio.to_thread(upper_folder, entry)):
        # The probe of its image has left this folder, if the engine has that store.
        mounts = engine.data_folder / "rootfs" / entry["Driver"]
        top, give_up_at = str(mounts / entry["Id"]), clock.now() + _MOUNT_SECONDS
        while not await asyncio.to_thread(os.path.ismount, top):
            if clock.now() > give_up_at or not await asyncio.to_thread(mounts.exists):
                return
            await asyncio.sleep(0.005)
    with contextlib.suppress(OSError):
        await asyncio.to_thread(os.chown, top, -1, gid)
        await asyncio.to_thread(os.chmod, top, mode)
