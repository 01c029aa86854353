"""Reading what this host's uploads hold, and making a new one from an old one and a delta.

- Nothing here asks who may: `Uploads` has done that.
- A user has one piece of this work under way at a time, so none can take all the threads.
- What is assembled is stored only if it has the SHA-256 that its sender named.
"""

import asyncio
import contextlib
import gzip
import hashlib
import io
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from typing import IO
from weakref import WeakValueDictionary

from nodeagent.daemon.upload_folder import CHUNK_BYTES, Sender, UploadFolder
from nodeagent.errors import Refusal
from nodeagent.exec.threads import Threads
from nodeagent.jobfile.archive import compressing
from nodeagent.jobfile.delta import BadDelta, patched
from nodeagent.jobfile.outline import ContentSummary, Outline, OversizedTar

_OUTLINES_KEPT = 4
_LIKE_NO_OTHER = ContentSummary("")
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error)
_THREADS = Threads("upload assembly", 4)


class Assembler:
    def __init__(self, folder: UploadFolder) -> None:
        self._folder = folder
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._outlines: dict[str, Outline | None] = {}
        """The one that was used last comes last."""

    async def summary(self, digest: str, user: str) -> ContentSummary:
        outline = await self._outline(digest, user)
        return outline.summary if outline else _LIKE_NO_OTHER

    async def _outline(self, digest: str, user: str) -> Outline | None:
        """None for what is no .tar.gz, or is too large to unpack."""
        async with self._turn_of(user):
            if digest in self._outlines:
                found = self._outlines.pop(digest)
            else:
                with self._folder.refusing("read the upload"):
                    found = await _THREADS.finish(self._read_outline, digest)
            self._outlines[digest] = found
            if len(self._outlines) > _OUTLINES_KEPT:
                del self._outlines[next(iter(self._outlines))]
            return found

    async def offsets(self, base: str, hashes: list[bytes], user: str) -> list[int | None]:
        outline = await self._outline_of_base(base, user)
        async with self._turn_of(user):
            return await _THREADS.finish(outline.offsets_of, hashes)

    async def assemble(
        self, base: str, delta: AsyncIterator[bytes], content: str, share: Callable[[], Sender]
    ) -> str:
        """Gives the new upload's digest. `share` is its sender's, as it stands at the time."""
        sender = share()
        size = (await self._outline_of_base(base, sender.name)).size
        # A turn begins only once all has come, or a dead link would hold up the user's next try.
        async with (
            self._folder.received(delta, sender) as file,
            self._turn_of(sender.name),
            contextlib.aclosing(_in_threads(self._packed(base, size, file, content))) as chunks,
        ):
            return await self._folder.store(chunks, share(), is_assembled=True)

    def _turn_of(self, user: str) -> asyncio.Lock:
        return self._turns.setdefault(user, asyncio.Lock())

    async def _outline_of_base(self, base: str, user: str) -> Outline:
        if (outline := await self._outline(base, user)) is None:
            raise Refusal("bad_delta", f"The base {base[:12]} is no .tar.gz that can be unpacked.")
        return outline

    # These block.

    def _read_outline(self, digest: str) -> Outline | None:
        def read(size: int) -> bytes:
            self._folder.steps += 1
            return tar.read(size)

        with self._folder.open(digest) as file, gzip.open(file) as tar:
            try:
                return Outline(read)
            except (*_DAMAGE, OversizedTar):
                return None

    def _packed(
        self, base: str, size: int, delta: IO[bytes], content: str
    ) -> Generator[bytes, None, None]:
        """The new .tar.gz. An empty chunk is a pause, at which the work can be given up."""
        packed, checksum, unreported = io.BytesIO(), hashlib.sha256(), 0
        try:
            # A delta copies in any order, and gzip can only be read forwards.
            with self._folder.scratch(size) as plain, self._folder.open(base) as file:
                with gzip.open(file) as tar:
                    while data := tar.read(CHUNK_BYTES):
                        plain.write(data)
                        yield b""
                with gzip.open(delta) as steps, compressing(packed) as zipped:
                    for data in patched(plain, steps.read):
                        checksum.update(data)
                        unreported += zipped.write(data)
                        if unreported >= CHUNK_BYTES:
                            yield packed.getvalue()
                            unreported = packed.truncate(packed.seek(0))
        except (*_DAMAGE, BadDelta) as error:
            raise Refusal("bad_delta", f"The delta cannot be applied: {error}.") from None
        if checksum.hexdigest() != content:
            raise Refusal("bad_delta", "The delta does not give the content that was named.")
        yield packed.getvalue()


async def _in_threads(chunks: Generator[bytes, None, None]) -> AsyncGenerator[bytes, None]:
    try:
        while (chunk := await _THREADS.finish(lambda: next(chunks, None))) is not None:
            yield chunk
    finally:
        _THREADS.start(chunks.close)
