"""Reaching a Unix socket whose path may be longer than the kernel's 107 bytes."""

import contextlib
import os
from collections.abc import Iterator

_LONGEST_PATH = 107


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    if len(os.fsencode(path)) <= _LONGEST_PATH:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
