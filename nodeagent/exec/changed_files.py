"""Finding and copying what a task has made or changed in a folder of the host's.

- The agent may be root, so it takes only the user's own files, from folders that they may enter.
- No link is followed and no mount is entered. A network file system is not touched at all.

Everything here blocks.
"""

import contextlib
import errno
import os
import re
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from nodeagent.exec import tree
from nodeagent.exec.left_out import INSTALLED, PACKAGES, is_system
from nodeagent.exec.transfer import BATCH_BYTES, Batch, Data, FileEntry, TreeWriter
from nodeagent.exec.tree import TreeEntry
from nodeagent.file_version import VersionReader
from nodeagent.files import open_descriptor

_NOT_ON_DISK = re.compile(
    r"9p|afs|autofs|beegfs|ceph|cifs|fuse(\..*)?|gpfs|lustre|nfs4?|panfs|smb3|virtiofs|wekafs"
    r"|cgroup2?|devpts|devtmpfs|proc|sysfs"
)
_MARKS_OF_A_PREFIX = {"pyvenv.cfg", "conda-meta"}
_SECOND_NS = 10**9

Changes = dict[bytes, "Changes"]
"""By name. A file's are empty."""
Names = tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class FileChoice:
    uids: tuple[int, ...]
    """Whose files count. Empty for anyone's."""
    groups: tuple[int, ...]
    without: tuple[bytes, ...]
    """Whole paths, such as those of caches."""


def is_on_disk(path: bytes, mountinfo: bytes) -> bool:
    """`path` has no link in it."""
    kind, longest = b"", 0
    for line in mountinfo.splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda it: bytes([int(it[1], 8)]), line.split(b" ")[4])
        if (path + b"/").startswith(point.rstrip(b"/") + b"/") and len(point) >= longest:
            kind, longest = line.partition(b" - ")[2].split(b" ")[0], len(point)
    return not _NOT_ON_DISK.fullmatch(os.fsdecode(kind))


@contextlib.contextmanager
def _opened(path: bytes) -> Iterator[TreeEntry]:
    """A link that has been put on the way since is an error."""
    with contextlib.ExitStack() as held:
        descriptor = held.enter_context(open_descriptor(b"/", os.O_PATH))
        for name in filter(None, path.split(b"/")):
            flags = os.O_PATH | os.O_NOFOLLOW
            descriptor = held.enter_context(open_descriptor(name, flags, descriptor))
        yield TreeEntry(-1, b"", descriptor, tree.mount_id(descriptor), os.fstat(descriptor))


@dataclass
class ChangedFiles:
    choice: FileChoice
    since_ns: int
    """By ctime, which `cp -p`, `mv` and `tar` cannot set back."""
    abort: threading.Event = field(default_factory=threading.Event)
    files: int = 0
    size: int = 0
    rewritten: list[Names] = field(default_factory=list)
    """Left out, since something that still runs was writing them anew."""
    failure: str | None = None
    """Why the first that could not be read was left out."""
    _found: list[tuple[bytes, Names, Changes]] = field(default_factory=list)
    _made: set[Names] = field(default_factory=set)

    def find(self, path: bytes, place: Names) -> None:
        """`place` is where that folder or file goes in the copy."""
        if is_on_disk(path, Path("/proc/self/mountinfo").read_bytes()):
            with self._despite_errors(), _opened(path) as top:
                if (changes := self._changes(top, path)) is not None:
                    self._found.append((path, place, changes))

    def copy(self, writer: TreeWriter) -> None:
        writer.take(Batch((FileEntry((), stat.S_IFDIR | 0o700),)))
        self._made = {()}
        for path, place, changes in self._found:
            with self._despite_errors(), _opened(path) as top:
                self._copy(top, place, changes, writer)

    @contextlib.contextmanager
    def _despite_errors(self) -> Iterator[None]:
        if self.abort.is_set():
            raise InterruptedError(errno.EINTR, "the agent is stopping")
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, FileExistsError):
            pass  # It has gone, or has been copied through a volume that holds this one.
        except PermissionError:
            self.failure = "some may not be read"

    def _is_wanted(self, status: os.stat_result) -> bool:
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        # Some file systems keep whole seconds only.
        changed_ns = status.st_ctime_ns + (0 if status.st_ctime_ns % _SECOND_NS else _SECOND_NS)
        uids = self.choice.uids
        return changed_ns >= self.since_ns and (not uids or status.st_uid in uids)

    def _may_enter(self, node: TreeEntry, status: os.stat_result) -> bool:
        uids = self.choice.uids
        if status.st_uid in uids:
            return True
        if os.geteuid():
            return os.access(node.alias, os.R_OK | os.X_OK)
        if not uids or 0 in uids:
            return True
        # With an ACL, the group's bits are the most that any of its entries gives.
        has_acl = "system.posix_acl_access" in os.listxattr(node.alias)
        in_group = has_acl or status.st_gid in self.choice.groups
        return bool(status.st_mode & (stat.S_IXGRP if in_group else stat.S_IXOTH))

    def _changes(self, node: TreeEntry, top: bytes) -> Changes | None:
        if (status := node.status) is None:
            return None
        if not node.is_folder:
            if not self._is_wanted(status):
                return None
            self.files, self.size = self.files + 1, self.size + status.st_size
            return {}
        if len(node.path) >= tree.MAX_DEPTH // 2 or not self._may_enter(node, status):
            return None
        with os.scandir(node.alias) as listing:
            entries = list(listing)
        is_prefix = any(entry.name in _MARKS_OF_A_PREFIX for entry in entries)
        changes = Changes()
        for entry in entries:
            with self._despite_errors():
                # Opening each of a data set's files would take ten times as long.
                is_folder = entry.is_dir(follow_symlinks=False)
                if not (is_folder or self._is_wanted(entry.stat(follow_symlinks=False))):
                    continue
                name = os.fsencode(entry.name)
                path = os.path.join(top, *node.path, name)
                if (
                    (entry.name.startswith(".") and (is_folder or not node.path))
                    or (entry.name in PACKAGES or (is_prefix and entry.name in INSTALLED))
                    or path in self.choice.without
                    or (top == b"/" and is_system(PurePosixPath(os.fsdecode(path))))
                ):
                    continue
                with node.child(name) as child:
                    if (inner := self._changes(child, top)) is not None:
                        changes[name] = inner
        return changes or None

    def _copy(self, node: TreeEntry, place: Names, changes: Changes, writer: TreeWriter) -> None:
        if (status := node.status) is None:
            return
        if node.is_folder and self._may_enter(node, status):
            for name, inner in changes.items():
                with self._despite_errors(), node.child(name) as child:
                    self._copy(child, (*place, name), inner, writer)
        elif place and self._is_wanted(status):
            for folder in (place[:depth] for depth in range(len(place))):
                if folder not in self._made:
                    entry = FileEntry(folder, stat.S_IFDIR | 0o755, status.st_mtime_ns)
                    writer.take(Batch((entry,)))
                    self._made.add(folder)
            self._copy_file(node, status, place, writer)

    def _copy_file(
        self, node: TreeEntry, status: os.stat_result, place: Names, writer: TreeWriter
    ) -> None:
        mode, mtime_ns = status.st_mode, status.st_mtime_ns
        if node.kind == stat.S_IFLNK:
            writer.take(Batch((FileEntry(place, mode, mtime_ns, target=node.link_target()),)))
            return
        with open(node.alias, "rb", buffering=0) as file:
            writer.take(Batch((FileEntry(place, mode, mtime_ns, status.st_size),)))
            version = VersionReader(file, status)
            while data := version.read(BATCH_BYTES):
                with self._despite_errors():
                    writer.take(Batch((Data(data),)))
            if version.was_rewritten():
                writer.drop_file()
                self.rewritten.append(place)
