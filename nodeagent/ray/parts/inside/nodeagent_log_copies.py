"""Copies of the ends of plain jobs' logs, kept in the GCS and so in every replica of its Redis.

A copy is some blocks and an entry that says how far they go. The entry is written last and read
before each write, so a replica that missed the latest writes is filled up again.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any

BLOCK_BYTES, KEPT_BLOCKS = 32 * 1024, 32
MOST_BYTES, MOST_JOBS = 64 * 1024 * 1024, 1000
_SPACE, _ENTRIES = b"nodeagent", b"log-entry/"


class LogCopies:
    """Its methods block."""

    def __init__(self, gcs: Any) -> None:
        self._gcs = gcs

    def update(self, job: str, path: str, complete: bool) -> None:
        copied, size = self._entry(job)["size"], os.path.getsize(path)
        # The job may have emptied its own log.
        copied, stale = copied if copied <= size else 0, _blocks(copied)
        with open(path, "rb") as log:
            for number in _blocks(size):
                if (number + 1) * BLOCK_BYTES > copied:
                    log.seek(number * BLOCK_BYTES)
                    self._put(
                        _block_key(job, number), log.read(min(BLOCK_BYTES, size - log.tell()))
                    )
        entry = {"size": size, "complete": complete, "at": time.time()}
        self._put(_ENTRIES + job.encode(), json.dumps(entry).encode())
        for number in set(stale) - set(_blocks(size)):
            self._gcs.internal_kv_del(_block_key(job, number), False, _SPACE)

    def read(self, job: str, position: int) -> tuple[int, bytes, bool]:
        """What it has from `position` on: where that begins, and whether it is the job's last."""
        entry, kept = self._entry(job), b""
        start = size = entry["size"]
        for number in reversed(_blocks(size) if size > position else ()):
            block = self._gcs.internal_kv_get(_block_key(job, number), _SPACE)
            if block is None or start <= position:
                break
            start, kept = number * BLOCK_BYTES, block + kept
        return max(start, position), kept[max(0, position - start) :], entry["complete"]

    def remove(self, job: str) -> None:
        self._gcs.internal_kv_del(_blocks_of(job), True, _SPACE)
        self._gcs.internal_kv_del(_ENTRIES + job.encode(), False, _SPACE)

    def trim(self) -> None:
        """Removes those that were written longest ago, down to the bounds."""
        jobs = [
            key[len(_ENTRIES) :].decode() for key in self._gcs.internal_kv_keys(_ENTRIES, _SPACE)
        ]
        entries, total = {job: self._entry(job) for job in jobs}, 0
        for count, job in enumerate(sorted(jobs, key=lambda job: -entries[job]["at"]), 1):
            total += min(entries[job]["size"], KEPT_BLOCKS * BLOCK_BYTES)
            if total > MOST_BYTES or count > MOST_JOBS:
                self.remove(job)

    def _entry(self, job: str) -> dict[str, Any]:
        stored = self._gcs.internal_kv_get(_ENTRIES + job.encode(), _SPACE)
        return dict(json.loads(stored)) if stored else {"size": 0, "complete": False, "at": 0}

    def _put(self, key: bytes, value: bytes) -> None:
        self._gcs.internal_kv_put(key, value, True, _SPACE)


def _blocks(size: int) -> range:
    end = (size + BLOCK_BYTES - 1) // BLOCK_BYTES
    return range(max(0, end - KEPT_BLOCKS), end)


def _blocks_of(job: str) -> bytes:
    return f"log-block/{job.encode().hex()}/".encode()


def _block_key(job: str, number: int) -> bytes:
    return _blocks_of(job) + str(number).encode()
