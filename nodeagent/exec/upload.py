"""Unpacking an upload.

Nothing lands outside the folder: names with `..` or a leading `/` are refused, symbolic links are
made only after everything else, and until the end only the agent can enter it.
"""

import contextlib
import errno
import gzip
import os
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from nodeagent.errors import Refusal
from nodeagent.exec.tree import remove_tree

UNPACKED_BYTES = 4 * 1024**3
UNPACKED_ENTRIES = 200_000
HEADER_BYTES = 256 * 1024**2
MAX_DEPTH = 256
_MAX_PAX_FIELDS = 64
_CHUNK_BYTES = 256 * 1024
FAULTS_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class _Unfit(Exception):
    """What is wrong with the archive."""


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        # tarfile reads an extended header whole, however long it claims to be.
        if size is None or not 0 <= size <= 4 * _CHUNK_BYTES:
            raise _Unfit("it has an oversized header")
        return super().read(size)


def measure(archive: Path, host: str, abort: threading.Event) -> tuple[int, int]:
    """Blocks. The bytes and the number of files that unpacking makes."""
    with _refusing(archive, host):
        return _Unpacker(Path(), (0, 0), abort).measure(archive)


def unpack(
    archive: Path | None, draft: Path, user: tuple[int, int], host: str, abort: threading.Event
) -> None:
    """Blocks. Makes the folder `draft`, whole or not at all. A full disk raises OSError."""
    try:
        with _refusing(archive, host):
            draft.mkdir(mode=0o700)
            if archive is not None:
                _Unpacker(draft, user, abort).unpack(archive)
            _give(draft, user)
    except (Refusal, OSError):
        remove_tree(draft)
        raise


@contextlib.contextmanager
def _refusing(archive: Path | None, host: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tarfile meets damage with any error, even IndexError.
        if isinstance(error, OSError) and error.errno in FAULTS_OF_THE_DISK:
            raise
        what = "The upload could not be unpacked" if archive else "The job's folder cannot be made"
        code = "bad_upload" if archive else "no_workdir"
        raise Refusal(code, f"{what} on {host}: {str(error)[:500]}.") from error


def _give(path: Path, user: tuple[int, int]) -> None:
    if not os.geteuid():
        os.chown(path, *user, follow_symlinks=False)


def _mode(member: tarfile.TarInfo, usual: int) -> int:
    """What only its owner could read stays that way."""
    return usual if member.mode & 0o077 else usual & 0o700


class _Unpacker:
    def __init__(self, top: Path, user: tuple[int, int], abort: threading.Event) -> None:
        self._top = top
        self._user = user
        self._abort = abort
        self._folders = {top}
        self._bytes = 0
        self._entries = 0

    def measure(self, archive: Path) -> tuple[int, int]:
        folders = {os.path.dirname(member.name) for _, member in self._members(archive)}
        return self._bytes, self._entries + len(folders)

    def unpack(self, archive: Path) -> None:
        links = []
        for tar, member in self._members(archive):
            path = self._place(member.name)
            self._make_folder(path if member.isdir() else path.parent)
            if member.isdir() and path != self._top:
                path.chmod(_mode(member, 0o755))
            elif member.issym():
                links.append((path, member.linkname))
            elif member.islnk():
                os.link(self._place(member.linkname), path)
            elif member.isreg():
                self._copy(tar, member, path)
            elif not member.isdir():
                raise _Unfit(f"{member.name[:200]} is not a file, a folder or a link")
        # Every link's parent is a real folder by now, so none can lead through another link.
        for path, target in links:
            path.symlink_to(target)
            _give(path, self._user)

    def _members(self, archive: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        header_bytes = 0
        with _BoundedGzip(archive) as plain, tarfile.open(fileobj=plain, mode="r:") as tar:
            for member in tar:
                self._count(member.size)
                # tarfile keeps every header in memory, and long ones compress to almost nothing.
                header_bytes += member.offset_data - member.offset
                if header_bytes > HEADER_BYTES or len(member.pax_headers) > _MAX_PAX_FIELDS:
                    raise _Unfit("it has oversized headers")
                yield tar, member

    def _count(self, size: int) -> None:
        self._bytes += max(size, 0)
        self._entries += 1
        if self._bytes > UNPACKED_BYTES:
            raise _Unfit(f"it holds more than {UNPACKED_BYTES // 1024**2} MiB")
        if self._entries > UNPACKED_ENTRIES:
            raise _Unfit(f"it holds more than {UNPACKED_ENTRIES} files")
        self._check_abort()

    def _check_abort(self) -> None:
        if self._abort.is_set():
            raise _Unfit("the job was stopped")

    def _place(self, name: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise _Unfit(f"{name[:200]} lies outside its folder")
        if len(path.parts) > MAX_DEPTH:
            raise _Unfit(f"{name[:200]} is nested more than {MAX_DEPTH} levels deep")
        return self._top / path

    def _make_folder(self, path: Path) -> None:
        if path not in self._folders:
            if path.parent not in self._folders:
                self._count(0)
                self._make_folder(path.parent)
            path.mkdir()
            path.chmod(0o755)
            _give(path, self._user)
            self._folders.add(path)

    def _copy(self, tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
        source = tar.extractfile(member)
        assert source is not None
        with open(path, "wb") as file:
            while chunk := source.read(_CHUNK_BYTES):
                self._check_abort()
                file.write(chunk)
        path.chmod(_mode(member, 0o755 if member.mode & 0o100 else 0o644))
        if 0 < member.mtime < 2**33:
            os.utime(path, (member.mtime, member.mtime))
        _give(path, self._user)
