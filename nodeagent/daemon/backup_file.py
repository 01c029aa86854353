"""The backup file. It holds jobs' environments, but not the cluster's key.

After a line that names the format come frames, each with its length: the ledger, as `backups.py`
packs it, then the history page by page. An empty frame and a SHA-256 of them all end it. Format 1
is the packed ledger alone.
"""

import contextlib
import hashlib
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import IO

from nodeagent.codec import Malformed
from nodeagent.daemon import backups
from nodeagent.daemon.backups import Backup
from nodeagent.errors import Refusal
from nodeagent.history.records import ROWS, Rows
from nodeagent.history.store import HistoryStore

TITLE = b"nodeagent backup 2\n"
_LENGTH_BYTES = 4


async def write(
    ledger: list[bytes], history: AsyncGenerator[Rows, None]
) -> AsyncGenerator[bytes, None]:
    """`ledger` is the packed one, in pieces."""
    digest = hashlib.sha256()

    def counted(data: bytes) -> bytes:
        digest.update(data)
        return data

    async with contextlib.aclosing(history):
        # Before anything is sent, so that a history that is out of reach is a plain error.
        page = await anext(history, None)
        yield TITLE + counted(sum(map(len, ledger)).to_bytes(_LENGTH_BYTES))
        for piece in ledger:
            yield counted(piece)
        while page is not None:
            data = ROWS.encode(page)
            yield counted(len(data).to_bytes(_LENGTH_BYTES) + data)
            page = await anext(history, None)
    yield counted(bytes(_LENGTH_BYTES)) + digest.digest()


def read_ledger(file: IO[bytes]) -> Backup:
    """Checks the whole file. Blocks."""
    file.seek(0)
    if file.read(len(TITLE)) != TITLE:
        file.seek(0)
        return backups.unpack(file.read(backups.MAX_BYTES))
    frames = _frames(file)
    ledger = next(frames, b"")
    for _ in frames:
        pass
    return backups.unpack(ledger)


def restore_history(file: IO[bytes], path: Path) -> None:
    """For a file that `read_ledger` has taken. Blocks."""
    file.seek(0)
    if file.read(len(TITLE)) != TITLE:
        return
    frames = _frames(file)
    next(frames)
    with contextlib.closing(HistoryStore(path)) as store:
        for frame in frames:
            try:
                store.merge(ROWS.decode(frame).rows)
            except Malformed:
                raise Refusal("invalid_file", backups.DAMAGED) from None


def _frames(file: IO[bytes]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    while True:
        header = file.read(_LENGTH_BYTES)
        length = int.from_bytes(header)
        if length > backups.MAX_BYTES or len(frame := file.read(length)) < length:
            break
        digest.update(header)
        digest.update(frame)
        if not frame:
            if file.read(digest.digest_size + 1) == digest.digest():
                return
            break
        yield frame
    raise Refusal("invalid_file", backups.DAMAGED)
