"""Reaching a Unix socket whose path may be longer than the kernel takes."""

import contextlib
import os
import sys
from collections.abc import Iterator

_LONGEST_PATH = 107 if sys.platform == "linux" else 103


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    if len(os.fsencode(path)) <= _LONGEST_PATH:
        yield path
        return
    with _other_name(os.path.dirname(path)) as folder:
        yield f"{folder}/{os.path.basename(path)}"


@contextlib.contextmanager
def _other_name(folder: str) -> Iterator[str]:
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)
    else:
        import tempfile

        # macOS's own TMPDIR would take half of the room.
        with tempfile.TemporaryDirectory(dir="/tmp") as private:
            os.symlink(os.path.abspath(folder), link := f"{private}/d")
            yield link
