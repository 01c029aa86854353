"""The hidden folder in which a copy arrives, and from which it is moved into place once whole.

- No link below the destination is followed.
- Where the file system takes two names for one, as macOS does with case and with accents, neither
  replaces the other. The later is left out, and named.
"""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.blocks import BLOCK_SIZES, MAX_BLOCKS, SMALLEST_KEPT, block_hash
from nodeagent.exec.transfer import Batch, Caveat, FileEntry, TreeRecord, TreeWriter
from nodeagent.files import current_umask, folded, open_descriptor

_SYNCED_FROM = 2**20
"""A checkpoint is on disk before it has its name. Syncing each small file would take too long."""
_Names = tuple[bytes, ...]


class Staging:
    """Its methods raise OSError."""

    def __init__(self, place: Path) -> None:
        self.place = place
        beside = place if place.is_dir() and not place.is_symlink() else place.parent
        self._folder = tempfile.TemporaryDirectory(prefix=".partial-", dir=beside)
        self._draft = Path(self._folder.name, "copy")
        self._held: dict[_Names, Path] = {}
        """The large files of earlier tries."""
        self._numbers = itertools.count()
        self._begin()

    def take(self, piece: TreeRecord) -> None:
        if isinstance(piece, FileEntry):
            self._make(piece)
        elif isinstance(piece, Caveat) or self._left_out is None:
            self._writer.take(Batch((piece,)))

    def keep(self, size: int) -> None:
        """The next bytes of this file are those that an earlier try received."""
        if self._left_out is None:
            self._writer.keep(size)

    def start_over(self) -> None:
        """After a try that was cut. Its large files are held for the next."""
        self._writer.close()
        for names in self._large:
            held = Path(self._folder.name, str(next(self._numbers)))
            self._held[names] = self._in_draft(names).replace(held)
            held.chmod(0o600)
        if self._draft.is_dir() and not self._draft.is_symlink():
            shutil.rmtree(self._draft)
        else:
            self._draft.unlink(missing_ok=True)
        self._begin()

    def held_blocks(self) -> tuple[int, bytes]:
        """Their size, and their hashes. The largest files come first."""
        sizes = {names: path.stat().st_size for names, path in self._held.items()}
        total = sum(sizes.values())
        size = next((it for it in BLOCK_SIZES if total // it < MAX_BLOCKS), BLOCK_SIZES[-1])

        def hashes() -> Iterator[bytes]:
            for names in sorted(sizes, key=lambda names: -sizes[names]):
                with self._held[names].open("rb") as file:
                    for offset in range(0, sizes[names], size):
                        yield block_hash(names, offset, file.read(size))

        return size, b"".join(itertools.islice(hashes(), MAX_BLOCKS))

    def put_in_place(self) -> list[Caveat]:
        self._writer.finish()
        for names, size in self._large.items():
            if size >= _SYNCED_FROM and os.access(path := self._in_draft(names), os.R_OK):
                with open_descriptor(path, os.O_RDONLY) as descriptor:
                    os.fsync(descriptor)
        for new, old in list(self._moves(self._draft, self.place)):
            new.replace(old)
        return self._writer.caveats

    def require_own_name(self) -> None:
        """For a place whose name is the task's choice, and not the user's."""
        (probe := Path(self._folder.name, "name")).mkdir()
        (probe / self.place.name).touch()
        (as_stored,) = os.listdir(probe)
        if other := _mistaken_for(self.place.parent, as_stored):
            raise Refusal("cannot_write", f"Cannot write {self.place}: {_clash(other)}.")

    def close(self) -> None:
        with self._folder, contextlib.suppress(OSError):  # A full disk has been reported.
            self._writer.close()

    def _begin(self) -> None:
        self._writer = TreeWriter(self._draft, current_umask())
        self._large: dict[_Names, int] = {}
        self._left_out: _Names | None = None
        self.files = 0

    def _in_draft(self, names: _Names) -> Path:
        return self._draft.joinpath(*map(os.fsdecode, names))

    def _make(self, entry: FileEntry) -> None:
        if self._left_out is not None and entry.path[: len(self._left_out)] == self._left_out:
            return
        self._left_out = None
        try:
            self._writer.take(Batch((entry,)))
        except OSError as error:
            path = self._in_draft(entry.path)
            if not entry.path or os.fsencode(path) not in (error.filename, error.filename2):
                raise
            if error.errno == errno.EEXIST and (other := _mistaken_for(path.parent, path.name)):
                cause = _clash(other)
            elif error.errno in (errno.EILSEQ, errno.EINVAL):
                cause = "this file system does not allow its name"
            else:
                raise
            self._left_out = entry.path
            return self._leave_out(path, cause)
        self.files += not stat.S_ISDIR(entry.mode)
        if stat.S_ISREG(entry.mode) and entry.size >= SMALLEST_KEPT:
            self._large[entry.path] = entry.size
            if held := self._held.pop(entry.path, None):
                self._writer.continue_in(held)

    def _leave_out(self, path: Path, cause: str) -> None:
        message = f"{path.relative_to(self._draft)} is left out: {cause}"
        self._writer.caveats.append(Caveat(message, missing=True))

    def _moves(self, new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
        """The renames that merge `new` into `old`."""
        if os.path.lexists(old):
            are_folders = [stat.S_ISDIR(path.lstat().st_mode) for path in (new, old)]
            if all(are_folders):
                there = _names_in(old)
                for name in os.listdir(new):
                    if name not in there and (other := _mistaken_for(old, name)):
                        self._leave_out(new / name, _clash(other))
                    else:
                        yield from self._moves(new / name, old / name)
                return
            if any(are_folders):
                kind = "a folder" if are_folders[1] else "not a folder"
                raise OSError(errno.EEXIST, f"{old} is there already, and is {kind}")
        yield new, old


def _names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except PermissionError:  # One that may only be written to.
        return set()


def _mistaken_for(folder: Path, name: str) -> str | None:
    """The other name that this one leads to."""
    if not os.path.lexists(folder / name) or name in (names := _names_in(folder)) or not names:
        return None
    return next((it for it in names if folded(it) == folded(name)), "another name")


def _clash(other: str) -> str:
    return f"this file system takes its name for {other}, which is there already"
