"""The files in an attempt's folder through which the agent and the holder of `run -it` speak.

Either may outlast the other.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from nodeagent.exec.keeper import records

RAN = "ran"
"""The task did start, though its container may have been removed before the holder looked."""
_LOCK, _HUNG_UP = "attached", "hung-up"


def attached(container: str) -> str:
    """The holder has the streams of the container with this id, so it may start."""
    return f"{_LOCK}-{container}"


def claim(folder: Path) -> None:
    """For a container's holder, until its process ends. Raises OSError if another has."""
    fcntl.flock(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)


def holder_has_gone(folder: Path) -> bool:
    """For a container. False if that cannot be told."""
    with contextlib.suppress(OSError), open(folder / _LOCK, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def note_hang_up(folder: Path, deserted: bool) -> None:
    """Before the holder ends a command that still runs. `deserted` if no client came back."""
    with contextlib.suppress(OSError):
        records.replace_file(str(folder / _HUNG_UP), b"deserted" if deserted else b"closed")


def was_deserted(folder: Path) -> bool:
    """Raises OSError if there was no hang-up."""
    return (folder / _HUNG_UP).read_bytes() == b"deserted"
