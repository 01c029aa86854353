"""What a container wrote outside its volumes, which would go with the container.

It is copied out as the task's results. A container whose files could not be is renamed and left.
"""

import contextlib
import os
import stat
import tarfile
from collections.abc import AsyncGenerator, Generator, Iterator
from pathlib import PurePosixPath

import structlog

from nodeagent.exec.docker.changes import LayerChanges, find
from nodeagent.exec.docker.container_files import members, reading_archive
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.labels import remove_container
from nodeagent.exec.folder import name_of, outside_folder
from nodeagent.exec.threads import Threads
from nodeagent.exec.transfer import BATCH_BYTES, Batch, Caveat, Data, FileEntry, TreeRecord
from nodeagent.model.launch import Assignment, AttemptKey

KEPT_PREFIX = "nodeagent-kept-"
_FOLDER = stat.S_IFDIR | 0o700

log = structlog.get_logger()


async def batches(
    engine: Engine, container: str, changes: LayerChanges, key: AttemptKey, uid: int | None
) -> AsyncGenerator[Batch, None]:
    """Raises EngineDown or EngineError unless it gives them all. `uid` is None for an admin's."""
    pieces = _pieces(engine, container, changes, outside_folder(key), uid)
    with contextlib.closing(Threads("exec-written", 1)) as thread, contextlib.closing(pieces):
        while piece := await thread.finish(_next_of, pieces):
            yield Batch((piece,))


def _next_of(pieces: Iterator[TreeRecord]) -> TreeRecord | None:
    with reading_archive("Docker cut the copy short"):
        return next(pieces, None)


def _pieces(
    engine: Engine, container: str, changes: LayerChanges, outside: bytes, uid: int | None
) -> Generator[TreeRecord, None, None]:
    # Docker reads as root, with the volumes mounted wherever the container's links now lead.
    only_uid = uid if changes.layout.mounts else None
    shifted_root = engine.remapped_root

    def from_root(root: PurePosixPath) -> Iterator[TreeRecord]:
        for path, member, tar in members(engine, container, root):
            if not (place := _place_of(path, member, changes, outside)):
                continue
            # With userns-remap, this is how a retry is given its files.
            open_to_all = member.uid == shifted_root and member.mode & 0o006 == 0o006
            if only_uid not in (None, member.uid) and not open_to_all:
                if not member.isdir() and changes.may_be_the_tasks(path, member.mtime):
                    yield Caveat(f"{path} is another user's", missing=True)
            elif member.islnk():
                # A stream cannot go back to the file's first name, so it is asked for by itself.
                for _, whole, own in members(engine, container, path):
                    if whole.isreg() and whole.uid == member.uid:
                        yield from _content(place, whole, own)
                    break
            else:
                yield from _content(place, member, tar)

    made: set[tuple[bytes, ...]] = {()}
    yield FileEntry((), _FOLDER)
    for root in changes.paths:
        inside = root == changes.layout.top or changes.layout.holds(root)
        for piece in from_root(root) if inside else _unless_only_folders(from_root(root)):
            if isinstance(piece, FileEntry):
                for folder in (piece.path[:depth] for depth in range(len(piece.path))):
                    if folder not in made:
                        made.add(folder)
                        yield FileEntry(folder, stat.S_IFDIR | 0o755)
                if stat.S_ISDIR(piece.mode):
                    made.add(piece.path)
            yield piece


def _place_of(
    path: PurePosixPath, member: tarfile.TarInfo, changes: LayerChanges, outside: bytes
) -> tuple[bytes, ...] | None:
    """Its path among the results, if it is one."""
    layout = changes.layout
    if layout.holds(path):
        return tuple(map(os.fsencode, path.relative_to(layout.top).parts))
    if layout.holds_outside(path) and changes.may_be_the_tasks(path, member.mtime):
        return outside, *map(os.fsencode, path.parts[1:])
    return None


def _unless_only_folders(pieces: Iterator[TreeRecord]) -> Iterator[TreeRecord]:
    folders = []
    for piece in pieces:
        if isinstance(piece, FileEntry) and stat.S_ISDIR(piece.mode):
            folders.append(piece)
        else:
            yield from folders
            yield piece
            yield from pieces


def _content(
    path: tuple[bytes, ...], member: tarfile.TarInfo, tar: tarfile.TarFile
) -> Iterator[TreeRecord]:
    mode, mtime_ns = member.mode & 0o777, int(member.mtime * 10**9)
    if member.isdir():
        yield FileEntry(path, stat.S_IFDIR | mode, mtime_ns)
    elif member.issym():
        yield FileEntry(path, stat.S_IFLNK | mode, mtime_ns, target=os.fsencode(member.linkname))
    elif member.isreg() and (file := tar.extractfile(member)):
        yield FileEntry(path, stat.S_IFREG | mode, mtime_ns, member.size)
        while data := file.read(BATCH_BYTES):
            yield Data(data)


def kept_name(assignment: Assignment) -> str:
    return f"{KEPT_PREFIX}{name_of(assignment.key)}"


async def _may_hold_files(engine: Engine, container: str) -> bool:
    try:
        return await find(engine, container) is not None
    except EngineError:
        return True  # Docker cannot look into one whose volume has gone.


async def remove_unless_written(engine: Engine, container: str, assignment: Assignment) -> None:
    """For an ended container whose files may not have been copied. Renamed, it is ours no more."""
    with contextlib.suppress(EngineDown, EngineError):
        if not assignment.service and await _may_hold_files(engine, container):
            name = kept_name(assignment)
            await engine.call("POST", f"/containers/{container}/rename", {"name": name})
            log.warning("container_kept", name=name, reason="it holds files that the task wrote")
        else:
            await remove_container(engine, container)
