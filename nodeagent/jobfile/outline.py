"""A hash tree over an upload's tar archive, by which two sides find what they have in common.

- Its leaves are the archive's headers, and its files' content in blocks. So an edit, a new file or
  a new name changes only the leaves that it touches.
- Where a group of nodes ends depends on their hashes and not on their positions, so such a change
  reaches only one path of nodes above it.
- It is made of the archive before compression, which differs from one build of zlib to the next.

Both sides must cut alike to find anything in common, but no result depends on that.
"""

import contextlib
import hashlib
import heapq
import itertools
import tarfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

HASH_BYTES = 16
MAX_HASHES_ASKED = 16_384
SAMPLE_SIZE = 32
MAX_TAR_BYTES = 4 * 2**30 + 512 * 2**20
"""What may be unpacked, with its headers and padding."""
MAX_LEAVES = 1_000_000
_BLOCK_BYTES = 16 * 1024
_USUAL_CHILDREN, _MOST_CHILDREN = 32, 128
_SIZE_FIELD = slice(124, 135)

Read = Callable[[int], bytes]


class OversizedTar(ValueError):
    """No host would unpack it."""


@dataclass(frozen=True, slots=True)
class ContentSummary:
    content: str
    """The SHA-256 of the tar archive, in hex."""
    sample: tuple[str, ...] = ()
    """Some leaves' hashes. The more bytes two archives share, the more of these they do."""


@dataclass(slots=True)
class TreeLevel:
    """Nodes that cover the archive from end to end. They are packed, as there may be a million."""

    hashes: bytearray = field(default_factory=bytearray)
    starts: "array[int]" = field(default_factory=lambda: array("Q", [0]))
    """Each node's offset, and then the archive's size."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def add(self, kind: bytes, data: bytes | bytearray, end: int) -> None:
        self.hashes += hashlib.sha256(kind + data).digest()[:HASH_BYTES]
        self.starts.append(end)

    def hash_of(self, node: int) -> bytes:
        return bytes(self.hashes[node * HASH_BYTES : (node + 1) * HASH_BYTES])

    def size_of(self, node: int) -> int:
        return self.starts[node + 1] - self.starts[node]


class Outline:
    def __init__(self, read: Read) -> None:
        """Reads the tar archive to its end. Raises OversizedTar, and whatever `read` does."""
        leaves, content, self.size = TreeLevel(), hashlib.sha256(), 0
        for piece in _pieces(read):
            self.size += len(piece)
            if self.size > MAX_TAR_BYTES or len(leaves) >= MAX_LEAVES:
                raise OversizedTar
            content.update(piece)
            leaves.add(b"leaf", piece, self.size)
        self.summary = ContentSummary(content.hexdigest(), _sample(leaves))
        self.levels = [leaves]
        """The top comes first, and the leaves last."""
        while len(self.levels[0]) > _USUAL_CHILDREN:
            self.levels.insert(0, _parents(self.levels[0]))

    def offsets_of(self, hashes: Iterable[bytes]) -> list[int | None]:
        """Where the bytes with each hash begin, if the archive has them."""
        found: dict[bytes, int | None] = dict.fromkeys(hashes := list(hashes))
        for level in self.levels:
            for node in range(len(level)):
                if (name := level.hash_of(node)) in found:
                    found[name] = level.starts[node]
        return [found[name] for name in hashes]


def _pieces(read: Read) -> Iterator[bytes]:
    while header := read(tarfile.BLOCKSIZE):
        yield header
        left = 0
        with contextlib.suppress(ValueError):  # The zeros at the end, or what is no tar archive.
            left = int(header[_SIZE_FIELD], 8)
        left += -left % tarfile.BLOCKSIZE
        while left > 0 and (block := read(min(left, _BLOCK_BYTES))):
            left -= len(block)
            yield block


def _parents(children: TreeLevel) -> TreeLevel:
    parents, first = TreeLevel(), 0
    for end in range(1, len(children) + 1):
        ends_group = children.hashes[end * HASH_BYTES - 1] % _USUAL_CHILDREN == 0
        count = end - first
        if (ends_group and count > 1) or count == _MOST_CHILDREN or end == len(children):
            hashes = children.hashes[first * HASH_BYTES : end * HASH_BYTES]
            parents.add(b"node", hashes, children.starts[end])
            first = end
    return parents


def _sample(leaves: TreeLevel) -> tuple[str, ...]:
    """MinHash, weighted by size. It goes a slice at a time, to bound its memory."""
    names = ((leaves.hash_of(node)[:6], leaves.size_of(node)) for node in range(len(leaves)))
    ranked = ((int.from_bytes(name) / size, name) for name, size in names)
    least: list[tuple[float, bytes]] = []
    while more := set(itertools.islice(ranked, 4096)):
        least = heapq.nsmallest(SAMPLE_SIZE, more.union(least))
    return tuple(name.hex() for _, name in least)
