"""The frames of a copy that goes on after it was cut. The files are read from their start again."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from aiohttp import web

from nodeagent import frames
from nodeagent.api import requests
from nodeagent.api.streaming import Parts, frame
from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.blocks import BLOCK_HASH_BYTES, BLOCK_SIZES, SMALLEST_KEPT, block_hash
from nodeagent.exec.transfer import BATCH_BYTES, Batch, Data, FileEntry, TreeRecord

_BATCH: Codec[Batch] = Codec(Batch)


@dataclass(frozen=True, slots=True)
class HeldBlocks:
    size: int
    hashes: frozenset[bytes]


async def held_blocks(request: web.Request) -> HeldBlocks:
    size, data = requests.number(request.query, "block"), await requests.raw_body(request)
    if size is None or size not in BLOCK_SIZES:
        raise Refusal("bad_request", f"block: must be one of {', '.join(map(str, BLOCK_SIZES))}.")
    if len(data) % BLOCK_HASH_BYTES:
        raise Refusal("bad_request", f"The body must be hashes of {BLOCK_HASH_BYTES} bytes each.")
    starts = range(0, len(data), BLOCK_HASH_BYTES)
    return HeldBlocks(size, frozenset(data[at : at + BLOCK_HASH_BYTES] for at in starts))


def batch_frame(batch: Batch) -> bytes:
    return frame(frames.STDOUT, _BATCH.encode(batch))


async def frames_without(held: HeldBlocks, batches: AsyncIterator[Batch]) -> Parts:
    entry, offset, unsent = FileEntry((), 0), 0, bytearray()
    async for batch in batches:
        plain: list[TreeRecord] = []
        for piece in batch.pieces:
            if isinstance(piece, FileEntry):
                entry, offset = piece, 0
            if not isinstance(piece, Data) or entry.size < SMALLEST_KEPT:
                plain.append(piece)
                continue
            unsent += piece.data
            while len(unsent) >= (size := min(held.size, entry.size - offset)) > 0:
                if plain:
                    yield batch_frame(Batch(tuple(plain), batch.total))
                    plain = []
                block = bytes(unsent[:size])
                del unsent[:size]
                if await asyncio.to_thread(block_hash, entry.path, offset, block) in held.hashes:
                    yield frame(frames.KEPT, offset=size)
                else:
                    for part in _frames_of(block):
                        yield part
                offset += size
        if plain:
            yield batch_frame(Batch(tuple(plain), batch.total))


def _frames_of(block: bytes) -> Iterator[bytes]:
    for start in range(0, len(block), BATCH_BYTES):
        yield batch_frame(Batch((Data(block[start : start + BATCH_BYTES]),)))
