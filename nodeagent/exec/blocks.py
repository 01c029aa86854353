"""The blocks of files that a cut copy has received, and that need not be sent again.

A block is left out only if the file, as it is read now, has the same bytes at the same place. So a
copy that goes on is never spliced from two versions of a file, whatever their sizes and times.
"""

import hashlib
from collections.abc import Sequence

BLOCK_HASH_BYTES = 16
MAX_BLOCKS = 32_000
BLOCK_SIZES = tuple(2**power for power in range(20, 24))
SMALLEST_KEPT = 64 * 1024
"""A smaller file is sent again."""


def block_hash(path: Sequence[bytes], offset: int, data: bytes) -> bytes:
    checksum = hashlib.sha256(b"%s\0%d\0" % (b"/".join(path), offset))
    checksum.update(data)
    return checksum.digest()[:BLOCK_HASH_BYTES]
