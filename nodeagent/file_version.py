"""Reading a file that its owner may be writing, and telling whether one version of it was read."""

import os
import zlib
from typing import IO

_CHUNK_BYTES = 2**20


class VersionReader:
    """Reads as much as the file held at `before`."""

    def __init__(self, file: IO[bytes], before: os.stat_result) -> None:
        self._file, self._before = file, before
        self._left, self._checksum = before.st_size, 0

    def read(self, size: int = _CHUNK_BYTES, /) -> bytes:
        data = self._file.read(min(size, self._left))
        self._left -= len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def has_grown(self) -> bool:
        return os.fstat(self._file.fileno()).st_size > self._before.st_size

    def was_rewritten(self) -> bool:
        """Once all is read. A file that has only grown, as a log does, was read as it stood."""
        after = os.fstat(self._file.fileno())
        if self._left or after.st_size <= self._before.st_size:
            return self._left > 0 or after.st_mtime_ns != self._before.st_mtime_ns
        # Only its content tells a log from a checkpoint that was saved again, and is larger.
        self._file.seek(0)
        again = VersionReader(self._file, self._before)
        while again.read():
            pass
        return again._checksum != self._checksum
