"""Reads a plain job's log from its file, and from its copy where the file is out of reach.

The text has as many bytes as the file, so that a forwarder can count its way back to where it was.
What is missing is told in a note, which `log_position.py` knows from the log.
"""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import AsyncIterator
from typing import Protocol

LOOK_EVERY = 0.5


class JobLogSource(Protocol):
    host: str

    async def has_ended(self) -> bool: ...

    def file_from(self, position: int) -> AsyncIterator[bytes]:
        """Raises OSError."""

    async def copy_from(self, position: int) -> tuple[int, bytes, bool]: ...


async def read_log(log: JobLogSource, follow: bool) -> AsyncIterator[str]:
    decoder, position = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 0
    lost = f"only on {log.host}, where it cannot be read now"

    def text_of(data: bytes, final: bool = False) -> str:
        return decoder.decode(data, final).encode(errors="replace").decode()

    while True:
        is_last, has_file = not follow or await log.has_ended(), True
        try:
            async for chunk in log.file_from(position):
                position += len(chunk)
                yield text_of(chunk)
        except OSError:
            has_file = False
        # After a power cut, the file may be shorter than its copy.
        if is_last or not has_file:
            start, kept, complete = await log.copy_from(position)
            if start > position and is_last:
                decoder.reset()
                line_end = "\n" if position else ""
                yield f"{line_end}[nodeagent: the log up to byte {start} is {lost}]\n"
                position = start
            if kept and start == position:
                position += len(kept)
                yield text_of(kept)
        if is_last:
            break
        await asyncio.sleep(LOOK_EVERY)
    if rest := text_of(b"", final=True):
        yield rest
    if not (has_file or complete):
        what = "any later output" if position else "this job's log"
        yield f"[nodeagent: {what} is {lost}]\n"
