"""Packs a folder for upload. The same content always gives the same tar archive."""

import gzip
import hashlib
import heapq
import os
import stat
import tarfile
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, BinaryIO

from nodeagent.errors import Refusal
from nodeagent.file_version import VersionReader
from nodeagent.jobfile.selection import FoundFile, Selection
from nodeagent.model.launch import MAX_UPLOAD_BYTES
from nodeagent.wording import count, listed

MAX_UPLOAD_ENTRIES = 100_000

_MTIME = 946_684_800
"""The year 2000. Not zero, because zip, and so building a wheel, refuses dates before 1980."""
_ADVICE = (
    "List what the job does not need in .gitignore, with `git rm --cached` if it is tracked, "
    "or put it on a volume or behind a link to shared storage"
)


@dataclass(frozen=True, slots=True)
class Packed:
    digest: str
    """SHA-256, in hex."""
    size: int
    files: int
    """Files and symbolic links."""
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{count(self.files, 'file')} ({self.size / 2**20:.1f} MiB)"


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    header: tarfile.TarInfo
    path: Path


class _TooLarge(Exception):
    pass


class _HashingWriter:
    """Hashes and counts what passes through, up to the limit."""

    def __init__(self, into: BinaryIO) -> None:
        self._into = into
        self.hash = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes) -> int:
        self.size += len(data)
        if self.size > MAX_UPLOAD_BYTES:
            raise _TooLarge
        self.hash.update(data)
        self._into.write(data)
        return len(data)

    def flush(self) -> None:
        self._into.flush()


def pack(folder: Path, into: BinaryIO) -> Packed:
    """Writes a .tar.gz of what git would add. Raises Refusal."""
    root = Path(os.path.realpath(folder))
    try:
        members, warnings = _select(root)
        kept = {root, *(each.path for each in members)}
        for each in members:
            if each.header.issym() and each.path.is_symlink():
                each.header.linkname = _link_target(each.path, each.header.linkname, root, kept)
    except OSError as error:
        raise _unreadable(error, str(folder)) from error
    if all(each.header.isdir() for each in members):
        cause = f"{folder} has no files that .gitignore lets through"
        raise Refusal("upload_empty", "; ".join((cause, *warnings)))
    return replace(write(members, into, str(folder), _ADVICE), warnings=tuple(warnings))


def _select(root: Path) -> tuple[list[ArchiveMember], list[str]]:
    """Python environments come along only where they cannot take the upload over a limit."""
    selection, members = Selection(root, with_environments=False), []
    for each in _members(root, selection.walk()):
        members.append(each)
        if len(members) > MAX_UPLOAD_ENTRIES:
            excess = f"{root} holds more than {MAX_UPLOAD_ENTRIES} files and folders"
            raise Refusal("upload_too_large", f"{excess}, many in {each.path.parent}. {_ADVICE}")
    if not selection.environments:
        return members, selection.warnings
    if whole := _if_small(_members(root, Selection(root, with_environments=True).walk())):
        own = {each.path for each in members}
        scripts = {folder / "bin" for folder in selection.environments}
        for each in whole:
            activates = each.path.parent in scripts and each.path.stem == "activate"
            if activates and each.path not in own:
                _link_to_original(each)
        return whole, selection.warnings
    names = listed(sorted(str(each.relative_to(root)) for each in selection.environments))
    excess = f"more than {MAX_UPLOAD_BYTES >> 20} MiB or {MAX_UPLOAD_ENTRIES} files"
    warning = f"the upload leaves out {names}: with its Python environments it would hold {excess}"
    return members, [*selection.warnings, warning]


def _members(root: Path, found: Iterable[FoundFile]) -> Iterator[ArchiveMember]:
    return filter(None, (member(str(path.relative_to(root)), path, it) for path, it in found))


def _if_small(members: Iterable[ArchiveMember]) -> list[ArchiveMember] | None:
    taken, size = [], 0
    for each in members:
        taken.append(each)
        size += each.header.size + tarfile.BLOCKSIZE
        if size > MAX_UPLOAD_BYTES or len(taken) > MAX_UPLOAD_ENTRIES:
            return None
    return taken


def _link_target(link: Path, target: str, root: Path, uploaded: Container[Path]) -> str:
    """A link into the upload leads to the job's copy, and any other to the same place as here."""
    steps, depth = Path(target).parts, len(link.parent.relative_to(root).parts)
    climbs = steps.count("..")
    if not os.path.isabs(target) and climbs <= depth and ".." not in steps[climbs:]:
        return target
    # The last step is not resolved: it may be a link that somebody points elsewhere later.
    path = link.parent / target
    place = Path(os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name)))
    if place.is_relative_to(root) and (place in uploaded or not os.path.lexists(place)):
        return os.path.relpath(place, link.parent)
    return target if os.path.isabs(target) else str(place)


def _link_to_original(script: ArchiveMember) -> None:
    """`activate` holds its venv's full path. Where that is missing, a copy of the script would
    succeed and leave another Python on PATH, while a link fails."""
    script.header.type, script.header.size = tarfile.SYMTYPE, 0
    script.header.linkname = str(script.path)


def write(members: list[ArchiveMember], into: BinaryIO, what: str, advice: str) -> Packed:
    """`what` and `advice` are for the Refusal that it may raise."""
    ordered = sorted(members, key=lambda each: os.fsencode(each.header.name).split(b"/"))
    writer = _HashingWriter(into)
    try:
        _write(ordered, writer)
    except _TooLarge:
        files = (each for each in ordered if each.header.isfile())
        largest = ", ".join(
            f"{each.path} ({each.header.size / 2**20:.1f} MiB)".removeprefix(f"{what}/")
            for each in heapq.nlargest(5, files, lambda each: each.header.size)
        )
        excess = f"{what} packs to more than {MAX_UPLOAD_BYTES >> 20} MiB"
        message = f"{excess}. Largest files: {largest}. {advice}"
        raise Refusal("upload_too_large", message) from None
    except OSError as error:
        raise _unreadable(error, what) from error
    kept = sum(not each.header.isdir() for each in members)
    return Packed(writer.hash.hexdigest(), writer.size, kept)


def _unreadable(error: OSError, what: str) -> Refusal:
    return Refusal("upload_unreadable", f"cannot pack {error.filename or what}: {error.strerror}")


def compressing(into: IO[bytes] | _HashingWriter) -> gzip.GzipFile:
    """With one build of zlib, the same input gives the same bytes."""
    return gzip.GzipFile("", "wb", 6, into, mtime=0)


def _write(members: list[ArchiveMember], writer: _HashingWriter) -> None:
    with (
        compressing(writer) as zipped,
        tarfile.TarFile(None, "w", zipped, tarfile.GNU_FORMAT) as archive,
    ):
        for each in members:
            if each.header.isfile():
                _add_file(archive, each)
            else:
                archive.addfile(each.header)


def _add_file(archive: tarfile.TarFile, each: ArchiveMember) -> None:
    """As it is now, since an editor may have saved it after it was listed."""
    changed = OSError(0, "it changed while it was being packed; try again", each.path)
    # Opening a pipe would wait for its writer.
    with open(each.path, "rb", opener=lambda it, flags: os.open(it, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise changed
        each.header.size, version = status.st_size, VersionReader(file, status)
        try:
            archive.addfile(each.header, version)
        except OSError as error:
            if error.errno is None:  # It has ended early.
                raise changed from None
            raise
        if version.was_rewritten():
            raise changed


def member(name: str, path: Path, status: os.stat_result) -> ArchiveMember | None:
    """None for a socket, a pipe or a device."""
    header = tarfile.TarInfo(name)
    header.mtime = _MTIME
    header.mode = 0o755
    if stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        header.type = tarfile.SYMTYPE
        header.linkname = os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        header.size = status.st_size
        header.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    else:
        return None
    return ArchiveMember(header, path)
