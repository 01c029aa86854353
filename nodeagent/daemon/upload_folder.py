"""This host's copies of uploads, named by their SHA-256, and the bounds on the room that they take.

- None is written that would leave the disk less than its reserve.
- New uploads take at most a quarter of the disk, though there is always room for one of the largest
  size. One user's take at most half of that room.
- A file's time is that of its last use.
- A spare is one that no job needs, kept for a `rerun` or as the base of a delta. It counts against
  no one, and gives way to whatever else wants the room, the largest first. A job's use makes it an
  ordinary copy again, within the same bounds as a new upload.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from nodeagent.errors import Refusal
from nodeagent.exec.space import Space
from nodeagent.exec.threads import Threads
from nodeagent.files import sync_folder
from nodeagent.model.launch import MAX_UPLOAD_BYTES
from nodeagent.sizes import rounded

MAX_STORED_BYTES = 20 * 2**30
CHUNK_BYTES = 256 * 1024
MAX_SPARES = 2000
RESERVES_BESIDE_SPARES = 3
"""How much of the disk must be free, so that spares are gone before its host turns work away."""
_DRAFT, _SPARE = "draft-", "spare-"
_THREADS = Threads("uploads", 4)


@dataclass(frozen=True, slots=True)
class UploadCopy:
    size: int
    used_at: float


@dataclass(frozen=True, slots=True)
class Sender:
    """Who sends an upload that no job has yet. A blank name has no share of its own."""

    name: str
    digests: frozenset[str]
    """Their others."""


@dataclass(eq=False, slots=True)
class _Draft:
    sender: str
    file: IO[bytes]
    room: int
    """For all uploads."""
    size: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)


class UploadFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._drafts: set[_Draft] = set()
        self._allocating = threading.Lock()
        self.short_of_room = False
        self.steps = 0
        """It grows while uploads are written or read, and so not while the disk hangs."""

    def path_of(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise Refusal("no_upload", "That is not the digest of an upload.")
        return self._path / digest

    async def copies(self) -> dict[str, UploadCopy]:
        """Drafts too, under their own names, but no spares."""
        with self.refusing("list the uploads"):
            return await _THREADS(self._list)

    async def digests(self) -> set[str]:
        """Of the copies and the spares."""
        with self.refusing("list the uploads"):
            names = await _THREADS(self._names)
        return {name.removeprefix(_SPARE) for name in names if not is_draft(name)}

    async def use(self, digest: str, sender: Sender | None = None) -> bool:
        """Whether it is here. `sender` is as for `store`."""
        path = self.path_of(digest)
        with self.refusing("reach the upload"):
            if sender and (size := await _THREADS(_size_of_spare, path)) is not None:
                room = _room_on(await _THREADS(Space.of, self._path))
                self._require_room(size, sender, await _THREADS(self._list), room)
            return await _THREADS(_use, path)

    async def read(self, digest: str) -> AsyncGenerator[bytes, None]:
        offset, path = 0, self.path_of(digest)
        with self.refusing("read the upload"):
            try:
                while data := await _THREADS(_read, path, offset):
                    offset += len(data)
                    yield data
            except FileNotFoundError:
                raise Refusal("no_upload", "That upload is not here.") from None

    async def is_unused_since(self, digest: str, when: float) -> bool:
        """False for a spare, and for what is not here."""
        with self.refusing("reach the upload"), contextlib.suppress(FileNotFoundError):
            return (await _THREADS(self.path_of(digest).stat)).st_mtime < when
        return False

    async def is_intact(self, digest: str) -> bool:
        checksum = hashlib.sha256()
        with contextlib.suppress(Refusal):
            async with contextlib.aclosing(self.read(digest)) as chunks:
                async for data in chunks:
                    await _THREADS(checksum.update, data)
                    self.steps += 1
        return checksum.hexdigest() == digest

    async def drop(self, name: str, unused_since: float, keep_spare: bool = False) -> bool:
        with self.refusing("clean up uploads"):
            return await _THREADS(_drop, self._path / name, unused_since, keep_spare)

    async def trim_spares(self, unused_since: float) -> None:
        with self.refusing("clean up uploads"):
            await _THREADS(self._trim_spares, unused_since)

    async def store(
        self, chunks: AsyncIterator[bytes], sender: Sender | None, is_assembled: bool = False
    ) -> str:
        """With no `sender` it is a job's, which was admitted, and only the reserve bounds it.

        One that `is_assembled` is its sender's only such draft, and its delta has been counted.
        """
        with self.refusing("store the upload"):
            async with self._drafted(chunks, None if is_assembled else sender) as draft:
                name = draft.digest.hexdigest()
                if sender:
                    copies = await _THREADS(self._list)
                    # Were another's copy let off, a refusal would tell who has which content.
                    if name not in copies or name not in sender.digests:
                        self._require_room(draft.size, sender, copies, draft.room)
                await _THREADS(self._commit, draft.file, self._path / name)
        return name

    async def store_spare(self, chunks: AsyncIterator[bytes], digest: str) -> bool:
        """Whether they were that upload."""
        with self.refusing("store the upload"):
            async with self._drafted(chunks, None) as draft:
                if is_right := draft.digest.hexdigest() == digest:
                    await _THREADS(self._commit, draft.file, _spare_of(self.path_of(digest)))
        return is_right

    @contextlib.asynccontextmanager
    async def received(
        self, chunks: AsyncIterator[bytes], sender: Sender
    ) -> AsyncIterator[IO[bytes]]:
        """A file that is not kept, within the bounds on a draft."""
        with self.refusing("store the upload"):
            async with self._drafted(chunks, sender) as draft:
                await _THREADS(draft.file.seek, 0)
                yield draft.file

    @contextlib.asynccontextmanager
    async def _drafted(
        self, chunks: AsyncIterator[bytes], sender: Sender | None
    ) -> AsyncIterator[_Draft]:
        draft = _Draft(sender.name if sender else "", *await _THREADS(self._begin))
        self._drafts.add(draft)
        try:
            async for chunk in chunks:
                draft.size += len(chunk)
                if draft.size > MAX_UPLOAD_BYTES:
                    limit = MAX_UPLOAD_BYTES >> 20
                    raise Refusal("too_large", f"An upload may be at most {limit} MiB.")
                if sender:
                    self._require_share_of_drafts(draft)
                await _THREADS(self._write, draft.file, chunk, draft.digest)
                self.steps += 1
            yield draft
        finally:
            self._drafts.remove(draft)
            _THREADS.start(_discard, draft.file)

    def _require_share_of_drafts(self, draft: _Draft) -> None:
        own = sum(each.size for each in self._drafts if each.sender == draft.sender)
        if own > max(draft.room // 2, draft.size):
            raise Refusal("too_busy", "Too many uploads are being sent at once; try again.")

    def _require_room(
        self, added: int, sender: Sender, copies: Mapping[str, UploadCopy], room: int
    ) -> None:
        sizes = {name: copy.size for name, copy in copies.items() if not is_draft(name)}
        own = sum(size for name, size in sizes.items() if name in sender.digests)
        if own and own + added > room // 2:
            raise Refusal(
                "queue_full",
                f"The uploads of {sender.name} take {own >> 20} MiB, and one user may have "
                f"{room >> 21} MiB. Each counts until an hour after its jobs have ended.",
            )
        if sum(sizes.values()) + added > room:
            self.short_of_room = True
            raise OSError(0, f"uploads may take {room >> 20} MiB there")

    def refusing(self, action: str) -> contextlib.AbstractContextManager[None]:
        return refusing_disk_faults(action, self._path)

    # These block.

    def open(self, digest: str) -> IO[bytes]:
        """A spare too, which stays one."""
        for path in (self.path_of(digest), _spare_of(self.path_of(digest))):
            with contextlib.suppress(FileNotFoundError):
                return path.open("rb")
        raise Refusal("no_upload", "That upload is not here.")

    def scratch(self, size: int) -> IO[bytes]:
        """A file with no name, if that many bytes leave the disk as much as spares must."""
        with self._allocating, contextlib.ExitStack() as stack:
            disk = Space.of(self._path)
            if size > min(_room_on(disk), disk.free - RESERVES_BESIDE_SPARES * disk.reserve):
                raise Refusal("no_room", "This host has no room to apply a delta; send it all.")
            file = stack.enter_context(tempfile.TemporaryFile(dir=self._path))
            if size:  # It is taken at once, so that the next caller finds it gone.
                os.posix_fallocate(file.fileno(), 0, size)
            stack.pop_all()
            return file

    def _names(self) -> list[str]:
        return os.listdir(self._path) if self._path.exists() else []

    def _list(self, spares: bool = False) -> dict[str, UploadCopy]:
        found = {}
        for name in self._names():
            if name.startswith(_SPARE) == spares:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(self._path / name)
                    found[name] = UploadCopy(status.st_size, status.st_mtime)
        return found

    def _trim_spares(self, unused_since: float = 0.0) -> None:
        if not (spares := self._list(spares=True)):
            return
        newest = sorted(spares, key=lambda name: -spares[name].used_at)[:MAX_SPARES]
        recent = {name for name in newest if spares[name].used_at >= unused_since}
        disk, taken = Space.of(self._path), sum(copy.size for copy in spares.values())
        left = min(
            _room_on(disk) - sum(copy.size for copy in self._list().values()),
            disk.free + taken - RESERVES_BESIDE_SPARES * disk.reserve,
        )
        for name in sorted(spares, key=lambda name: spares[name].size):
            if name in recent and spares[name].size <= left:
                left -= spares[name].size
            else:
                (self._path / name).unlink(missing_ok=True)

    def _begin(self) -> tuple[IO[bytes], int]:
        """A draft, and the room for all uploads."""
        self._path.mkdir(0o700, exist_ok=True)
        room = _room_on(Space.of(self._path))
        return tempfile.NamedTemporaryFile(dir=self._path, prefix=_DRAFT, delete=False), room

    def _write(self, file: IO[bytes], chunk: bytes, digest: "hashlib._Hash") -> None:
        disk = Space.of(self._path)
        if disk.free - len(chunk) < disk.reserve:
            self._trim_spares()
            disk = Space.of(self._path)
        if disk.free - len(chunk) < disk.reserve:
            self.short_of_room = True
            raise OSError(0, f"that disk must keep {rounded(disk.reserve)} free")
        digest.update(chunk)
        file.write(chunk)

    def _commit(self, file: IO[bytes], path: Path) -> None:
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
        _spare_of(path).unlink(missing_ok=True)
        sync_folder(self._path)


@contextlib.contextmanager
def refusing_disk_faults(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        message = f"Cannot {action} in {folder} ({error.strerror or error})."
        raise Refusal("disk_fault", message) from None


def is_draft(name: str) -> bool:
    return name.startswith(_DRAFT)


def _room_on(disk: Space) -> int:
    return min(max(disk.total // 4, MAX_UPLOAD_BYTES), MAX_STORED_BYTES)


def _spare_of(path: Path) -> Path:
    return path.with_name(_SPARE + path.name)


def _size_of_spare(path: Path) -> int | None:
    try:
        return _spare_of(path).stat().st_size
    except FileNotFoundError:
        return None


def _drop(path: Path, unused_since: float, keep_spare: bool) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_mtime >= unused_since:
            return False
        if keep_spare:
            path.replace(_spare_of(path))
        else:
            path.unlink()
    return True


def _use(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        _spare_of(path).replace(path)
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def _read(path: Path, offset: int) -> bytes:
    with (path if path.exists() else _spare_of(path)).open("rb", buffering=0) as file:
        return os.pread(file.fileno(), CHUNK_BYTES, offset)


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.unlink(file.name)
    with contextlib.suppress(OSError):
        file.close()
