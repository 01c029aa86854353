"""Who has sent each of this host's uploads, and a summary of what it holds.

A digest is no secret: whoever guesses a folder's content can work it out. So it gives a right only
to those on its record. A record that is lost costs its users one more upload.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.codec import Codec, Malformed
from nodeagent.daemon.upload_folder import refusing_disk_faults
from nodeagent.exec.threads import Threads
from nodeagent.files import write_durably
from nodeagent.jobfile.outline import ContentSummary

_THREADS = Threads("upload records", 1)


@dataclass(frozen=True, slots=True)
class UploadRecord:
    senders: dict[str, float] = field(default_factory=dict)
    """When each of them last turned to it from another upload."""
    summary: ContentSummary | None = None


_RECORD: Codec[UploadRecord] = Codec(UploadRecord)


class UploadRecords:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[str, UploadRecord] | None = None
        self._latest: dict[str, str] = {}
        self._changing = asyncio.Lock()

    async def all(self) -> Mapping[str, UploadRecord]:
        return await self._loaded()

    async def of(self, digest: str) -> UploadRecord:
        return (await self._loaded()).get(digest, UploadRecord())

    async def note(self, digest: str, sender: str, summary: ContentSummary | None = None) -> None:
        """Adds to the record. `sender` may be blank."""
        async with self._changing:
            old = await self.of(digest)
            is_news = sender and (sender not in old.senders or self._latest.get(sender) != digest)
            senders = old.senders | {sender: time.time()} if is_news else old.senders
            if (new := UploadRecord(senders, old.summary or summary)) != old:
                with refusing_disk_faults("record the upload", self._path):
                    await _THREADS(self._write, digest, new)
                (await self._loaded())[digest] = new
            self._latest[sender] = digest

    async def forget(self, digests: Collection[str]) -> None:
        async with self._changing:
            for digest in digests:
                with refusing_disk_faults("clean up uploads", self._path):
                    await _THREADS((self._path / digest).unlink, True)
                (await self._loaded()).pop(digest, None)

    async def _loaded(self) -> dict[str, UploadRecord]:
        if self._records is None:
            with refusing_disk_faults("read the uploads' records", self._path):
                found = await _THREADS(self._read)
            if self._records is None:
                self._records = found
        return self._records

    # These block.

    def _read(self) -> dict[str, UploadRecord]:
        found = {}
        for path in self._path.iterdir() if self._path.exists() else ():
            found[path.name] = UploadRecord()
            with contextlib.suppress(Malformed, FileNotFoundError):
                found[path.name] = _RECORD.decode(path.read_bytes())
        return found

    def _write(self, digest: str, record: UploadRecord) -> None:
        self._path.mkdir(0o700, exist_ok=True)
        write_durably(self._path / digest, _RECORD.encode(record))
