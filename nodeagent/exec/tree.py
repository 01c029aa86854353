"""Walking, measuring and removing a folder that another user can change at any moment.

- Each entry is opened by its own name in its open parent, never by a path, and what is done to it
  is done through that descriptor. So a folder that is swapped for a link leads nowhere.
- No link is followed and no mount is entered. Mounts are told by the kernel's mount id, which also
  shows a bind mount of the same file system, and which a hung mount cannot hold up.

Everything here blocks.
"""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import structlog

from nodeagent.files import open_descriptor

_LARGEST_SIZE = 2**50
"""A few sparse files can claim more than a record's 64 bits hold."""
MAX_DEPTH = 300
"""Each level takes a descriptor and a stack frame."""

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class TreeEntry:
    """An open entry of a tree. It is valid until the walk moves on."""

    parent: int
    name: bytes
    descriptor: int
    mount: int
    status: os.stat_result | None
    """None for a mount point."""
    path: tuple[bytes, ...] = ()
    """From the top of the walk."""

    @property
    def kind(self) -> int:
        """One of `stat.S_IF*`, or 0 for a mount point."""
        return stat.S_IFMT(self.status.st_mode) if self.status else 0

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR

    @property
    def alias(self) -> str:
        """A path that leads to this very file or folder, whatever has become of its name."""
        return f"/proc/self/fd/{self.descriptor}"

    def child(self, name: bytes) -> contextlib.AbstractContextManager["TreeEntry"]:
        return _open(self.descriptor, self.mount, name, (*self.path, name))

    def children(self) -> Iterator["TreeEntry"]:
        for name in sorted(os.listdir(os.fsencode(self.alias))):
            with contextlib.suppress(FileNotFoundError), self.child(name) as child:
                yield child

    def walk(self) -> Iterator["TreeEntry"]:
        """All that is in it, to MAX_DEPTH, and then itself."""
        if self.is_folder and len(self.path) < MAX_DEPTH:
            for child in self.children():
                yield from child.walk()
        yield self

    def link_target(self) -> bytes:
        return os.readlink(b"", dir_fd=self.descriptor)

    def remove(self) -> None:
        """A folder must be empty."""
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if self.is_folder else os.unlink)(self.name, dir_fd=self.parent)


@dataclass(slots=True)
class DiskUsage:
    files: int = 0
    size: int = 0
    on_disk: int = 0


@contextlib.contextmanager
def opened(top: Path) -> Iterator[TreeEntry]:
    """What leads to `top` is trusted, and `top` itself is not."""
    with (
        open_descriptor(top.parent, os.O_PATH | os.O_DIRECTORY) as parent,
        _open(parent, mount_id(parent), os.fsencode(top.name), ()) as node,
    ):
        yield node


def measure(top: Path) -> DiskUsage:
    """Leaves out what cannot be read."""
    usage = DiskUsage()

    def add(node: TreeEntry) -> None:
        if node.status is None:
            return
        usage.on_disk += node.status.st_blocks * 512
        if not node.is_folder:
            usage.files += 1
            usage.size += node.status.st_size
        elif len(node.path) < MAX_DEPTH:
            with contextlib.suppress(OSError):
                for child in node.children():
                    add(child)

    with contextlib.suppress(OSError), opened(top) as node:
        add(node)
    usage.size = min(usage.size, _LARGEST_SIZE)
    return usage


def remove_tree(top: Path) -> str | None:
    """Removes all that it can, and says why if anything is left."""
    causes: list[str] = []
    try:
        with opened(top) as node:
            while _remove(node, node, causes) and not causes:
                pass
    except FileNotFoundError:
        return None
    except OSError as error:
        causes.append(error.strerror or str(error))
    if causes:
        log.warning("folder_not_removed", folder=str(top), cause=causes[0])
    return causes[0] if causes else None


def _remove(node: TreeEntry, top: TreeEntry, causes: list[str]) -> bool:
    """True if folders that lay too deep were moved up to `top`, for another pass."""
    moved = False
    try:
        if node.status is None:
            raise OSError(errno.EBUSY, "something is mounted there")
        if node.is_folder:
            if os.geteuid():
                # A task may leave read-only folders, as Go's module cache does.
                with contextlib.suppress(PermissionError):
                    os.chmod(node.alias, stat.S_IRWXU)
            if len(node.path) >= MAX_DEPTH:
                name = secrets.token_hex(8)
                os.rename(node.name, name, src_dir_fd=node.parent, dst_dir_fd=top.descriptor)
                return True
            for child in node.children():
                moved |= _remove(child, top, causes)
        if not moved:
            node.remove()
    except OSError as error:
        if not causes:
            causes.append(f"{shown(node.path)}: {error.strerror}")
    return moved


def shown(path: tuple[bytes, ...]) -> str:
    return b"/".join(path).decode(errors="backslashreplace")[:300] or "."


@contextlib.contextmanager
def _open(parent: int, mount: int, name: bytes, path: tuple[bytes, ...]) -> Iterator[TreeEntry]:
    with open_descriptor(name, os.O_PATH | os.O_NOFOLLOW, parent) as descriptor:
        status = os.fstat(descriptor) if mount_id(descriptor) == mount else None
        yield TreeEntry(parent, name, descriptor, mount, status, path)


def mount_id(descriptor: int) -> int:
    with open(f"/proc/self/fdinfo/{descriptor}", "rb", buffering=0) as info:
        return int(info.read(1024).partition(b"mnt_id:")[2].split()[0])
