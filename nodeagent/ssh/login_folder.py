"""The folder that all of a user's commands share. Whoever can enter it has that user's logins."""

import contextlib
import fcntl
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from nodeagent.ssh.errors import HostError

# macOS allows a socket 103 bytes. Ours add 19 to this folder, and `ssh` 17 while it makes one.
_USABLE = re.compile(r"/[\w./-]{1,66}", re.ASCII)
_LOOK_EVERY = 0.02


def login_folder() -> Path:
    """Not in XDG_RUNTIME_DIR, which cron lacks and which goes at logout, under a `nohup`."""
    name = f"nodeagent-ssh-{os.geteuid()}"
    places = ["/tmp", os.environ.get("TMPDIR", ""), os.path.expanduser("~/.cache")]
    for path in (os.path.join(place, name) for place in places if place):
        if _USABLE.fullmatch(path) and _make_private(path):
            return Path(path)
    message = f"Cannot make a private folder /tmp/{name}; set TMPDIR to a short path of your own."
    raise HostError("ssh_config", message)


def name_for(*identity: object) -> str:
    """A file's name, of 12 characters."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]


@contextlib.contextmanager
def locked(path: Path, within: float) -> Iterator[None]:
    """Keeps out other threads and processes. Raises TimeoutError."""
    with path.open("ab") as file:
        deadline = time.monotonic() + within
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_LOOK_EVERY)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a thread has forked.


def _make_private(path: str) -> bool:
    """False also if it was there, and someone else may have made or entered it."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        found = os.lstat(path)
    except OSError:
        return False
    return found.st_uid == os.geteuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
