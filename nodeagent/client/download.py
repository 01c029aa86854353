"""Receiving files from an agent, and putting them in place as `cp -r` would.

Everything arrives in a hidden folder first, so a copy that is cut leaves nothing, and what was
there before is unchanged. No link below the destination is followed.
"""

import contextlib
import errno
import itertools
import os
import stat
import tempfile
from collections.abc import Iterator
from http.client import HTTPResponse
from pathlib import Path

from nodeagent import frames
from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.client.logs import read_frames
from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.transfer import Batch, Caveat, FileEntry, TreeWriter
from nodeagent.files import current_umask

_BATCH: Codec[Batch] = Codec(Batch)


def download(
    client: AgentConnection,
    job: str,
    rank: int | None,
    attempt: int | None,
    path: str,
    destination: str,
    timeout: float | None = None,
) -> list[Caveat]:
    """Copies `path` from a task's folder."""
    target = route(
        "jobs", job, "files", task=rank, attempt=attempt, framed=1, path=os.fsencode(path)
    )
    with client.open("GET", target, timeout=timeout) as response:
        batches = _batches(client, response)
        first = next(batches)
        top = first.pieces[0]
        is_folder = isinstance(top, FileEntry) and stat.S_ISDIR(top.mode)
        place = _place(path, destination, is_folder)
        beside = place if place.is_dir() and not place.is_symlink() else place.parent
        try:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as staging:
                draft = Path(staging, "copy")
                with contextlib.closing(TreeWriter(draft, current_umask())) as writer:
                    for batch in itertools.chain([first], batches):
                        writer.take(batch)
                    writer.finish()
                for new, old in list(_moves(draft, place)):
                    new.replace(old)
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            raise Refusal("cannot_write", f"Cannot write {place}: {error.strerror}.") from None
    return writer.caveats


def task_folder(destination: str, rank: int) -> str:
    """Makes `DEST/N`. A link by that name may have come from a task, with an earlier copy."""
    folder = os.path.join(destination, str(rank))
    if os.path.islink(folder):
        raise Refusal("cannot_write", f"{folder} is there already, and is a link.")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Refusal("cannot_write", f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _batches(client: AgentConnection, response: HTTPResponse) -> Iterator[Batch]:
    for kind, _, body in read_frames(response):
        if kind == frames.END:
            return
        if kind == frames.ERROR:
            raise Refusal("bad_copy", f"{body.decode(errors='replace')} Nothing was copied.")
        yield _BATCH.decode(body)
    raise AgentGone("agent_lost", f"The agent at {client.path} went away. Nothing was copied.")


def _place(path: str, destination: str, is_folder: bool) -> Path:
    """Where the file or folder itself goes."""
    name, place = os.path.basename(path.rstrip("/")), Path(os.path.realpath(destination))
    if place.is_dir():
        return place if name in ("", ".", "..") and is_folder else place / name
    if not place.parent.is_dir() or (destination.endswith("/") and not is_folder):
        missing = destination if place.parent.is_dir() else os.path.dirname(destination.rstrip("/"))
        raise Refusal("cannot_write", f"There is no folder {missing}.")
    if place.exists() and (is_folder or not place.is_file()):
        wanted = "a folder" if is_folder else "a plain file or a folder"
        raise Refusal("cannot_write", f"{destination} is not {wanted}.")
    return place


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that merge `new` into `old`."""
    if os.path.lexists(old):
        are_folders = [stat.S_ISDIR(path.lstat().st_mode) for path in (new, old)]
        if all(are_folders):
            for name in os.listdir(new):
                yield from _moves(new / name, old / name)
            return
        if any(are_folders):
            kind = "a folder" if are_folders[1] else "not a folder"
            raise OSError(errno.EEXIST, f"{old} is there already, and is {kind}")
    yield new, old
