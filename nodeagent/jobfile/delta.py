"""A tar archive as its difference from another, the base.

A delta is a series of steps. Each has an offset and a length, and either copies that much of the
base, or has the offset NEW and is followed by its bytes.
"""

import bisect
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from typing import IO

from nodeagent.jobfile.outline import (
    MAX_HASHES_ASKED,
    MAX_LEAVES,
    MAX_TAR_BYTES,
    Outline,
    Read,
)

STEP = struct.Struct("!qQ")
NEW = -1
_CHUNK_BYTES = 256 * 1024


class BadDelta(ValueError):
    """What is wrong with it."""


@dataclass(frozen=True, slots=True, order=True)
class SharedRange:
    start: int
    size: int
    start_in_base: int


def shared_ranges(
    outline: Outline, ask: Callable[[list[bytes]], Sequence[int | None]]
) -> list[SharedRange]:
    """Goes down the tree only where it differs. `ask` is `offsets_of` of the base's outline."""
    shared, differing = [], [(0, outline.size)]
    for level in outline.levels:
        nodes = [
            node
            for span in differing
            for node in range(*(bisect.bisect_left(level.starts, edge) for edge in span))
        ]
        differing = []
        for first in range(0, len(nodes), MAX_HASHES_ASKED):
            asked = nodes[first : first + MAX_HASHES_ASKED]
            for node, offset in zip(asked, ask(list(map(level.hash_of, asked))), strict=True):
                if offset is None:
                    differing.append((level.starts[node], level.starts[node + 1]))
                else:
                    shared.append(SharedRange(level.starts[node], level.size_of(node), offset))
    return sorted(shared)


def write_delta(
    tar: BufferedIOBase, size: int, shared: Sequence[SharedRange], into: BufferedIOBase
) -> None:
    position = 0
    for each in (*_joined(shared), SharedRange(size, 0, 0)):
        if each.start > position:
            tar.seek(position)
            into.write(STEP.pack(NEW, each.start - position))
            into.writelines(_exactly(each.start - position, tar.read))
        if each.size:
            into.write(STEP.pack(each.start_in_base, each.size))
        position = each.start + each.size


def patched(base: IO[bytes], read: Read) -> Iterator[bytes]:
    """The tar archive, from the delta that `read` gives. Raises BadDelta."""
    total = steps = 0
    while step := read(STEP.size):
        if len(step) < STEP.size:
            raise BadDelta("it is cut short")
        offset, size = STEP.unpack(step)
        total, steps = total + size, steps + 1
        if total > MAX_TAR_BYTES or steps > MAX_LEAVES:
            raise BadDelta("it makes more than an upload may hold")
        if not size or not NEW <= offset < MAX_TAR_BYTES:
            raise BadDelta("it has an impossible step")
        if offset != NEW:
            base.seek(offset)
        yield from _exactly(size, read if offset == NEW else base.read)


def _joined(shared: Sequence[SharedRange]) -> list[SharedRange]:
    joined: list[SharedRange] = []
    for each in shared:
        last = joined[-1] if joined else None
        if last and each.start - last.start == last.size == each.start_in_base - last.start_in_base:
            joined[-1] = SharedRange(last.start, last.size + each.size, last.start_in_base)
        else:
            joined.append(each)
    return joined


def _exactly(size: int, read: Read) -> Iterator[bytes]:
    while size:
        if not (data := read(min(size, _CHUNK_BYTES))):
            raise BadDelta("a step reaches beyond the end")
        size -= len(data)
        yield data
