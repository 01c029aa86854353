"""What an image holds at a path.

Docker shows that only through a container, so a probe is made when something is not known yet.
An image's id fixes its content, so the answers are kept.
"""

import asyncio
import contextlib
import functools
import os
import stat
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, TypeVar

from nodeagent.exec.docker.container_files import MAX_BYTES, members, read_entry, reading_archive
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.labels import remove_container
from nodeagent.exec.threads import Threads

T = TypeVar("T")

ROOT, ETC = PurePosixPath("/"), PurePosixPath("/etc")
PASSWD, GROUP = ETC / "passwd", ETC / "group"
_MOST_IMAGES, _MOST_ANSWERS = 32, 1000
# Docker lists a folder only by sending all of it.
_LISTED_ENTRIES, _LISTED_BYTES = 10_000, 256 << 20
# Each of these is written into each container.
_MOST_FOLDERS, _MOST_FILES, _FILE_BYTES = 200, 50, 64 << 10
GO_FOLDER, _GO_STICKY, _GO_SPECIAL = 1 << 31, 1 << 20, 0x0F28_0000
"""Bits of Go's FileMode. The last are those of links, devices, pipes and sockets."""
_CUT_SHORT = "it cut a file of the image short"


@dataclass(frozen=True, slots=True)
class File:
    path: PurePosixPath
    mode: int
    """As st_mode, with no kind unless it is a folder or a plain file."""
    size: int = 0
    mtime: int = 0
    content: bytes = b""
    leads_to: PurePosixPath | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_small_file(self) -> bool:
        return stat.S_ISREG(self.mode) and self.size <= MAX_BYTES


@dataclass(frozen=True, slots=True)
class ImageListing:
    """The folders and small files that lie nearest to a folder's top."""

    files: tuple[File, ...]
    has_all_folders: bool


_locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
"""By engine and image."""


def absolute(path: str) -> PurePosixPath:
    return PurePosixPath(os.path.normpath("/" + path.lstrip("/")))


@functools.lru_cache(maxsize=_MOST_IMAGES)
def _answers_about(socket: str, image: str) -> dict[object, Any]:
    return {}


@contextlib.asynccontextmanager
async def look_into(engine: Engine, image: str, beside: str) -> AsyncIterator["ImageFiles"]:
    """`image` is an id, and `beside` the name of the container for which it is asked about."""
    # An array's tasks would each make a probe and ask the same.
    async with (
        _locks.setdefault((engine.socket, image), asyncio.Lock()),
        contextlib.aclosing(ImageFiles(engine, image, f"{beside}-probe")) as files,
    ):
        yield files


class ImageFiles:
    """Each method raises EngineDown or EngineError."""

    def __init__(self, engine: Engine, image: str, probe: str) -> None:
        self._engine, self._image = engine, image
        self._probe, self._has_probe = probe, False
        self._answers = _answers_about(engine.socket, image)
        if len(self._answers) >= _MOST_ANSWERS:
            self._answers.clear()

    async def aclose(self) -> None:
        if self._has_probe:
            await remove_container(self._engine, self._probe)

    async def resolve(self, path: PurePosixPath) -> PurePosixPath:
        """Where it leads, which may be missing."""
        real = ROOT
        for name in path.parts[1:]:
            found = await self.status(real / name)
            real = found.leads_to if found and found.leads_to else real / name
        return real

    async def status(self, path: PurePosixPath) -> File | None:
        """What leads to `path` must be resolved."""
        for folder in reversed(path.parents[:-1]):
            found = await self._cached(self._status, folder)
            if not (found and found.is_folder):
                return None
        return await self._cached(self._status, path)

    async def read(self, path: PurePosixPath) -> File | None:
        """The small file to which `path` leads."""
        found = await self.status(await self.resolve(path))
        return await self._cached(self._read, found) if found and found.is_small_file else None

    async def listing(self, folder: PurePosixPath) -> ImageListing:
        return await self._cached(self._listing, folder)

    async def _cached(self, ask: Callable[[Any], Awaitable[T]], subject: object) -> T:
        key = ask.__name__, subject
        if key not in self._answers:
            if not self._has_probe:
                await self._make_probe()
            self._answers[key] = await ask(subject)
        answer: T = self._answers[key]
        return answer

    async def _make_probe(self) -> None:
        """It is never started, and has no volume that could hide a file."""
        body = {"Image": self._image, "Cmd": ["none"], "HostConfig": {"NetworkMode": "none"}}
        await remove_container(self._engine, self._probe)
        self._has_probe = True
        await self._engine.call("POST", "/containers/create", {"name": self._probe}, body, None)

    async def _status(self, path: PurePosixPath) -> File | None:
        if (found := await self._engine.path_status(self._probe, str(path))) is None:
            return None
        bits, target = found["mode"], found["linkTarget"]
        mode = (bits & 0o777) | (stat.S_ISVTX if bits & _GO_STICKY else 0)
        if bits & GO_FOLDER:
            mode |= stat.S_IFDIR
        elif not bits & _GO_SPECIAL:
            mode |= stat.S_IFREG
        return File(path, mode, found["size"], leads_to=absolute(target) if target else None)

    async def _read(self, file: File) -> File | None:
        with reading_archive(_CUT_SHORT):
            found = await read_entry(self._engine, self._probe, str(file.path))
        return replace(file, mtime=int(found[0].mtime), content=found[1]) if found else None

    async def _listing(self, folder: PurePosixPath) -> ImageListing:
        with contextlib.closing(Threads("image-files", 1)) as thread:
            return await thread(_list, self._engine, self._probe, folder)


def _list(engine: Engine, probe: str, top: PurePosixPath) -> ImageListing:
    folders, files, whole = list[File](), list[File](), True
    with reading_archive(_CUT_SHORT), contextlib.closing(members(engine, probe, top)) as entries:
        for count, (path, member, tar) in enumerate(entries):
            if count >= _LISTED_ENTRIES or member.offset_data + member.size > _LISTED_BYTES:
                whole = False
                break
            mode, mtime = member.mode & 0o1777, int(member.mtime)
            if member.isdir():
                folders.append(File(path, stat.S_IFDIR | mode, mtime=mtime))
            elif member.isreg() and member.size <= _FILE_BYTES:
                content = file.read() if (file := tar.extractfile(member)) else b""
                files.append(File(path, stat.S_IFREG | mode, member.size, mtime, content))
                if len(files) >= 4 * _MOST_FILES:
                    files = _most_needed(files)
    folders.sort(key=lambda folder: len(folder.path.parts))
    nearest = (*folders[:_MOST_FOLDERS], *_most_needed(files))
    return ImageListing(nearest, whole and len(folders) <= _MOST_FOLDERS)


def _most_needed(files: list[File]) -> list[File]:
    """First those that others cannot even read."""
    return sorted(files, key=lambda file: (file.mode & 0o004, len(file.path.parts)))[:_MOST_FILES]
