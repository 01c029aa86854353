"""Two files beside the database, which hold the state of large snapshots in turn.

A snapshot is synced into the file that is not in use, and a small transaction then points to it.
So it can be written while entries are, and into blocks that the ledger already owns.
"""

import contextlib
import errno
import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nodeagent.codec import Malformed
from nodeagent.files import sync_folder
from nodeagent.ledger.room import MIB, allocate, whole_mib

SUFFIXES = ("-snapshot-0", "-snapshot-1")
# On ext4 a sync of the database may wait for other files' unsynced data, so little is left so.
_SYNC_EVERY_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True)
class Extent:
    """The start of one of the files, which may be longer."""

    file: int
    size: int
    crc: int


class SnapshotFiles:
    def __init__(self, database: Path) -> None:
        self._paths = [Path(f"{database}{suffix}") for suffix in SUFFIXES]
        self.in_use: Extent | None = None
        self._files: list[int] = []
        self._folder_synced = self._closed = False
        self._lock = threading.Lock()
        self._prepared: tuple[bytes, Extent] | None = None
        self._in_doubt = False
        """A transaction that failed may yet be on disk, so what it points to must stay."""
        self._capacity = 0
        self.shortfall = 0
        """The bytes that the disk could not give, when room was last asked of it."""

    def read(self, extent: Extent) -> bytes:
        try:
            with self._paths[extent.file].open("rb") as file:
                state = file.read(extent.size)
        except FileNotFoundError:
            raise Malformed("its snapshot is missing") from None
        if (len(state), zlib.crc32(state)) != (extent.size, extent.crc):
            raise Malformed("its snapshot's checksum is wrong")
        self.in_use = extent
        return state

    def prepare(self, state: bytes) -> None:
        """May run in another thread than the rest, so that `replacing` has nothing to write."""
        with self._lock:
            if not self._in_doubt:
                self._write(state)

    @contextlib.contextmanager
    def replacing(self, state: bytes | None) -> Iterator[Extent | None]:
        """Around the transaction that points to the extent, or with None to neither file."""
        with self._lock:
            extent = None if state is None else self._write(state)
            self._in_doubt = True
            yield extent
            self.in_use, self._prepared, self._in_doubt = extent, None, False

    def _write(self, state: bytes) -> Extent:
        if self._prepared is None or self._prepared[0] is not state:
            number = 1 if self.in_use and self.in_use.file == 0 else 0
            self._prepared, file, view = None, self._open()[number], memoryview(state)
            os.posix_fallocate(file, 0, len(state))
            written = 0
            while written < len(state):
                written += os.pwrite(file, view[written : written + _SYNC_EVERY_BYTES], written)
                os.fdatasync(file)
            self._prepared = (state, Extent(number, len(state), zlib.crc32(state)))
        return self._prepared[1]

    def keep_room(self, size: int) -> None:
        """For a snapshot of that size. It does not wait for one that is being written."""
        if size <= self._capacity <= 2 * whole_mib(size):
            self.shortfall = 0
        elif self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):  # A full disk may not even have an inode.
                    self._resize(whole_mib(size))
                self.shortfall = max(size - self._capacity, 0)
            finally:
                self._lock.release()

    def _resize(self, size: int) -> None:
        for file in self._open():
            if os.fstat(file).st_size > 2 * size and self._prepared is None:
                os.ftruncate(file, max(size, self.in_use.size if self.in_use else 0))
            allocate(file, size)
        self._capacity = min(os.fstat(file).st_size for file in self._files)

    def _open(self) -> list[int]:
        if self._closed:
            raise OSError(errno.EBADF, "the ledger is closed")
        while len(self._files) < len(self._paths):
            path = self._paths[len(self._files)]
            self._files.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        if not self._folder_synced:
            sync_folder(self._paths[0].parent)
            self._folder_synced = True
        return self._files

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._files:
                os.close(self._files.pop())
