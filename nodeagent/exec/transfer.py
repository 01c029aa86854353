"""A tree of files as a stream of records, and writing such a stream to disk.

A folder comes before what is in it, and a file's entry is followed by exactly its size in data.
"""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from nodeagent.errors import Refusal
from nodeagent.files import open_descriptor

BATCH_BYTES = 256 * 1024


@dataclass(frozen=True, slots=True)
class FileEntry:
    STORED_AS = "Entry"
    path: tuple[bytes, ...]
    """Empty for the file or folder that was asked for."""
    mode: int
    mtime_ns: int = 0
    size: int = 0
    target: bytes = b""
    """Of a symbolic link."""


@dataclass(frozen=True, slots=True)
class Data:
    data: bytes


@dataclass(frozen=True, slots=True)
class Caveat:
    """How the copy differs from the folder."""

    message: str
    missing: bool = False
    """Content was left out."""


TreeRecord = FileEntry | Data | Caveat


@dataclass(frozen=True, slots=True)
class Batch:
    pieces: tuple[TreeRecord, ...]
    total: int | None = None
    """The size of all the files, in the first batch of a copy that has asked for it."""


class TreeWriter:
    """Makes `top`, which must be in a folder that nobody else can enter. Every method blocks.

    It only ever creates, and only inside folders that it made, so no stream can reach outside.
    """

    def __init__(
        self, top: Path, umask: int = 0, user: tuple[int, int] | None = None, sync: bool = False
    ) -> None:
        self._top, self._umask, self._user, self._sync = os.fsencode(top), umask, user, sync
        self._folders: dict[tuple[bytes, ...], FileEntry] = {}
        self._file: tuple[BinaryIO, FileEntry] | None = None
        self._earlier_bytes = 0
        """How much of that file an earlier copy has written."""
        self.caveats: list[Caveat] = []
        self.files = self.size = 0

    def take(self, batch: Batch) -> None:
        for piece in batch.pieces:
            if isinstance(piece, FileEntry):
                self._end_file()
                self._make(piece)
            elif isinstance(piece, Caveat):
                self.caveats.append(piece)
            elif self._file is None:
                raise _damaged()
            elif _is_hole(piece.data) and self._file[0].tell() >= self._earlier_bytes:
                self._file[0].seek(len(piece.data), os.SEEK_CUR)  # A sparse file stays sparse.
            else:
                self._file[0].write(piece.data)

    def continue_in(self, earlier: Path) -> None:
        """Right after a file's entry: moves a file there, of which `keep` may then leave parts."""
        assert self._file is not None
        entry = self._file[1]
        self.close()
        os.replace(earlier, place := self._place(entry))
        self._file = open(place, "r+b"), entry  # noqa: SIM115
        self._earlier_bytes = os.path.getsize(place)

    def keep(self, size: int) -> None:
        if self._file is None or self._file[0].seek(size, os.SEEK_CUR) > self._earlier_bytes:
            raise _damaged()

    def drop_file(self) -> None:
        """Removes the one whose entry came last."""
        assert self._file is not None
        entry = self._file[1]
        self.close()
        os.unlink(self._place(entry))

    def finish(self) -> None:
        self._end_file()
        if not os.path.lexists(self._top):
            raise _damaged()
        for entry in self._folders.values():
            with open_descriptor(self._place(entry), os.O_RDONLY | os.O_DIRECTORY) as descriptor:
                self._complete(descriptor, entry, entry.mode | stat.S_IRWXU)

    def close(self) -> None:
        if self._file is not None:
            (file, _), self._file, self._earlier_bytes = self._file, None, 0
            file.close()

    def _place(self, entry: FileEntry) -> bytes:
        return b"/".join((self._top, *entry.path))

    def _make(self, entry: FileEntry) -> None:
        if entry.path:
            name = entry.path[-1]
            plain = name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name
            if not plain or entry.path[:-1] not in self._folders:
                raise _damaged()
        place = self._place(entry)
        if stat.S_ISDIR(entry.mode):
            os.mkdir(place, 0o700)
            self._folders[entry.path] = entry
            return
        self.files, self.size = self.files + 1, self.size + entry.size
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.target, place)
            if self._user:
                os.chown(place, *self._user, follow_symlinks=False)
        else:
            self._file = open(place, "xb"), entry  # noqa: SIM115

    def _end_file(self) -> None:
        if self._file is None:
            return
        file, entry = self._file
        if file.tell() != entry.size:
            raise _damaged()
        file.truncate()
        self._complete(file.fileno(), entry, entry.mode)
        self.close()

    def _complete(self, descriptor: int, entry: FileEntry, mode: int) -> None:
        if self._user:
            os.chown(descriptor, *self._user)
        os.chmod(descriptor, mode & 0o777 & ~self._umask)
        os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
        if self._sync:
            os.fsync(descriptor)


def _is_hole(data: bytes) -> bool:
    return len(data) >= 4096 and not data.strip(b"\0")


def _damaged() -> Refusal:
    return Refusal("bad_copy", "The files did not arrive whole.")
