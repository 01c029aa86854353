"""Disk room that the ledger keeps for itself, so that a full disk does not stop it.

Whoever fills a disk takes at once whatever is freed, so room is never kept to be deleted later.
It lies inside the files that will need it: as free pages in the database, and as allocated length
in its write-ahead log.
"""

import contextlib
import math
import os
import sqlite3
from pathlib import Path

MIB = 2**20
SPARE_BYTES = 4 * MIB
MAX_SPARE_BYTES = 32 * MIB
FOR_NEW_JOBS = MIB
"""Once more than this of its spare room is used, the ledger keeps the rest for ending jobs."""
# A few pages more than the database has, for the log's own headers.
_LOG_OVERHEAD = 1.02
# Enough for the index of a log of 128 MiB.
_LOG_INDEX_BYTES = 256 * 1024
_LOG_HEADER_BYTES = 32


def allocate(file: int, size: int) -> bool:
    """Makes the file at least that long, in blocks of its own. It takes all or nothing."""
    had = os.fstat(file).st_size
    if had < size:
        try:
            os.posix_fallocate(file, had, size - had)
        except OSError:
            os.ftruncate(file, had)
            return False
    return True


def spare_for(snapshot_bytes: int) -> int:
    """A longer queue takes more entries to cancel."""
    return min(SPARE_BYTES + snapshot_bytes // 8, MAX_SPARE_BYTES)


def whole_mib(size: float) -> int:
    return math.ceil(size / MIB) * MIB


class DatabaseRoom:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        self._page_bytes = self._pragma("page_size")
        # Closing any descriptor of a file drops SQLite's locks on it, so these stay open.
        self._files: dict[str, int] = {}
        self._log_bytes = 0
        self._forbid_growth()

    def keep(self, spare: int, incoming: int) -> None:
        """Tops the room up as far as the disk allows, ahead of a write of that many bytes."""
        used, free = self.measure()
        # Dropping the entries that a snapshot covers passes all their pages through the log.
        if (log_bytes := whole_mib((used + spare) * _LOG_OVERHEAD)) != self._log_bytes:
            self._pragma(f"journal_size_limit = {2 * log_bytes}")
            with contextlib.suppress(FileNotFoundError):
                allocate(self._file("-shm"), _LOG_INDEX_BYTES)
            if allocate(self._file("-wal"), log_bytes):
                self._log_bytes = log_bytes
        if free < spare + incoming:
            ahead = min(max(used // 2, MIB // 2), 8 * MIB)
            if not self._grow(spare + incoming + ahead - free) and free < incoming:
                self._grow(incoming - free)

    def measure(self) -> tuple[int, int]:
        """The bytes in use, and those that are free."""
        pages, free = self._pragma("page_count"), self._pragma("freelist_count")
        return (pages - free) * self._page_bytes, free * self._page_bytes

    def _grow(self, more: int) -> bool:
        """A checkpoint cuts the file to its pages, so only pages that were written are kept."""
        pages, added = self._pragma("page_count"), more // self._page_bytes + 8
        if not allocate(self._file(""), (pages + added) * self._page_bytes):
            return False
        padding = (self._pragma("freelist_count") + added - 4) * (self._page_bytes - 4)
        self._pragma(f"max_page_count = {pages + added}")
        try:
            with self._database as database:
                database.execute("INSERT INTO entries VALUES (-1, zeroblob(?), 0)", (padding,))
                database.execute("DELETE FROM entries WHERE position = -1")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            return False
        finally:
            self._forbid_growth()
        return True

    def _forbid_growth(self) -> None:
        """A page with no block could not be checkpointed, and the log would then never empty."""
        self._pragma(f"max_page_count = {self._pragma('page_count')}")

    def _pragma(self, text: str) -> int:
        (value,) = self._database.execute(f"PRAGMA {text}").fetchone()
        return int(value)

    def _file(self, suffix: str) -> int:
        if suffix not in self._files:
            self._files[suffix] = os.open(f"{self._path}{suffix}", os.O_RDWR)
        return self._files[suffix]

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def hold_log(path: Path) -> None:
    """SQLite deletes its log as it closes. A second name keeps the blocks for the next start."""
    with contextlib.suppress(OSError):
        os.link(f"{path}-wal", f"{path}-room")


def reuse_log(path: Path) -> None:
    log, held = Path(f"{path}-wal"), Path(f"{path}-room")
    with contextlib.suppress(OSError):
        if log.exists():
            held.unlink()
            return
        # The database may have changed since, and SQLite takes a log with no header for empty.
        with held.open("r+b", buffering=0) as file:
            file.write(bytes(_LOG_HEADER_BYTES))
            os.fdatasync(file)
        held.rename(log)
