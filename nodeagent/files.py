"""Replacing a file so that a crash leaves either the old content or the new."""

import contextlib
import os
import sys
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_umask_turn = threading.Lock()


def write_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Blocks until `data` is on disk, so callers on the event loop run it in a thread."""
    with replacing(path, mode) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """What is written takes the file's place only if the block ends well."""
    draft = path.with_name(f".{path.name}.new")
    # A draft that is already there would keep its own mode and owner.
    draft.unlink(missing_ok=True)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    os.replace(draft, path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with open_descriptor(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def open_descriptor(path: Path | bytes, flags: int, parent: int | None = None) -> Iterator[int]:
    """For folders and for O_PATH, which `open` does not take."""
    descriptor = os.open(path, flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def current_umask() -> int:
    """os.umask can read it only by changing it, under the feet of other threads."""
    with contextlib.suppress(OSError, IndexError):  # macOS has no such file, and WSL 1 no line.
        if sys.platform == "linux":
            status = Path("/proc/self/status").read_bytes()
            return int(status.partition(b"\nUmask:")[2].split()[0], 8)
    with _umask_turn:
        os.umask(umask := os.umask(0o077))
    return umask


def folded(name: str) -> str:
    """The same for names that macOS takes for one, by their case or their form of accents."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
