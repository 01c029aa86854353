"""Reading a working folder for its owner, who gets nothing that they could not read themselves.

The agent may be root, so it checks each entry's permissions as the kernel would for the task's
user: a hard link can put anyone's file in the folder. Everything here blocks.
"""

import contextlib
import os
import stat
from collections.abc import Generator, Iterator
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec import tree
from nodeagent.exec.manifest import Manifest
from nodeagent.exec.transfer import BATCH_BYTES, Batch, Caveat, Data, FileEntry, TreeRecord
from nodeagent.exec.tree import TreeEntry, shown
from nodeagent.file_version import VersionReader

CONTAINER_PATH = b"/workspace"
_MAX_LINKS = 40
_NAME_BYTES = 255
_PIECE_COST = 512
_MAX_MTIME_NS = 2**63 - 1


class Export:
    def __init__(self, work: Path, user: tuple[int, int] | None, outside: bytes) -> None:
        """`user` is None for an admin's folder. `outside` has a container's other files."""
        self._work, self._user, self._outside = work, user, outside

    def batches(
        self, path: bytes, without: Manifest | None, with_total: bool = False
    ) -> Generator[Batch, None, None]:
        """All that is at `path`, less the untouched files of the manifest `without`."""
        pieces: list[TreeRecord] = []
        size = 0
        with contextlib.ExitStack() as held:
            top = held.enter_context(tree.opened(self._work))
            node = self._find(top, path, held)
            total = None
            if with_total:
                entries = self._pieces(node, len(node.path), without, with_content=False)
                total = sum(each.size for each in entries if isinstance(each, FileEntry))
            for piece in self._pieces(node, len(node.path), without):
                pieces.append(piece)
                size += _PIECE_COST + (len(piece.data) if isinstance(piece, Data) else 0)
                if size >= BATCH_BYTES:
                    yield Batch(tuple(pieces), total)
                    pieces, size, total = [], 0, None
            # A folder is renamed before it is removed, so one that is still here has lost nothing.
            assert top.status is not None
            if not os.path.samestat(top.status, self._work.lstat()):
                raise FileNotFoundError
        yield Batch(tuple(pieces), total)

    def _find(self, top: TreeEntry, path: bytes, held: contextlib.ExitStack) -> TreeEntry:
        """Links are followed while they stay inside the folder."""
        asked = shown((path,))
        outside = Refusal("bad_path", f"{asked} leads outside the task's working folder.")
        names, trail, links = self._names(path), [top], 0
        missing = Refusal("no_such_file", f"The task's folder has no {asked}")
        if self._is_elsewhere(path):
            names = self._names(self._outside + os.path.normpath(path))
            message = f"{asked} is outside the task's working folder, and not among its results."
            missing = Refusal("bad_path", message)
        if names is None:
            raise outside
        while True:
            if cause := self._obstacle(trail[-1]):
                raise Refusal("bad_path", f"{shown(trail[-1].path)} cannot be copied: {cause}.")
            if not names:
                return trail[-1]
            name = names.pop(0)
            if name == b"..":
                if len(trail) == 1:
                    raise outside
                trail.pop()
                continue
            try:
                node = held.enter_context(trail[-1].child(name))
            except (FileNotFoundError, NotADirectoryError):
                raise missing from None
            if node.kind != stat.S_IFLNK:
                trail.append(node)
                continue
            target, links = node.link_target(), links + 1
            if links > _MAX_LINKS:
                raise Refusal("bad_path", f"{asked} leads through too many links, as in a loop.")
            if (inner := self._names(target)) is None:
                where = f"{shown(node.path)} is a link to {shown((target,))}"
                raise Refusal("bad_path", f"{outside.message.removesuffix('.')}: {where}.")
            names[:0] = inner
            if target.startswith(b"/"):
                trail = [top]

    def _is_elsewhere(self, path: bytes) -> bool:
        """Whether it could only be among what a container wrote outside its working folder."""
        if not path.startswith(b"/"):
            return False
        # With no upload, /workspace may be a folder like any other.
        kept = self._work / os.fsdecode(self._outside + CONTAINER_PATH)
        return self._names(path) is None or os.path.lexists(kept)

    def _names(self, path: bytes) -> list[bytes] | None:
        """An absolute path counts if it starts with the folder, as its task saw that."""
        if path.startswith(b"/"):
            tops = (CONTAINER_PATH, os.fsencode(self._work))
            top = next((top for top in tops if (path + b"/").startswith(top + b"/")), None)
            if top is None:
                return None
            path = path.removeprefix(top)
        names = [name for name in path.split(b"/") if name not in (b"", b".")]
        too_long = len(names) > tree.MAX_DEPTH or any(len(name) > _NAME_BYTES for name in names)
        if too_long or b"\0" in path:
            raise Refusal("bad_path", f"{shown((path,))} is not a path that can be copied.")
        return names

    def _obstacle(self, node: TreeEntry) -> str | None:
        if node.status is None:
            return "something is mounted there"
        if node.kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return "it is not a file, a folder or a link"
        if len(node.path) > tree.MAX_DEPTH:
            return "it lies too deep"
        if node.kind != stat.S_IFLNK and not self._may_read(node, node.status):
            return "the job's owner may not read it"
        return None

    def _may_read(self, node: TreeEntry, status: os.stat_result) -> bool:
        if os.geteuid():
            return os.access(node.alias, os.R_OK | (os.X_OK if node.is_folder else 0))
        if self._user is None or status.st_uid == self._user[0]:
            return True
        if "system.posix_acl_access" in os.listxattr(node.alias):
            return False
        # The user's other groups are not known here, so both group and others must be let in.
        wanted = 0o050 if status.st_gid == self._user[1] else 0o055
        wanted &= 0o777 if node.is_folder else 0o444
        return status.st_mode & wanted == wanted

    def _pieces(
        self, node: TreeEntry, depth: int, without: Manifest | None, with_content: bool = True
    ) -> Iterator[TreeRecord]:
        if cause := self._obstacle(node):
            # A socket or a pipe has no content, and a mount's content is not the task's.
            missing = node.kind in (stat.S_IFREG, stat.S_IFDIR)
            yield Caveat(f"{shown(node.path)} is left out: {cause}", missing)
            return
        status, untouched = node.status, without is not None and without.is_untouched(node)
        assert status is not None
        path, mtime_ns = node.path[depth:], min(max(status.st_mtime_ns, 0), _MAX_MTIME_NS)
        if node.is_folder:
            # One of the upload's is sent only if something inside it is.
            entry = [FileEntry(path, status.st_mode, mtime_ns)]
            for child in node.children():
                for piece in self._pieces(child, depth, without, with_content):
                    if entry:
                        yield entry.pop()
                    yield piece
            if entry and not untouched:
                yield entry.pop()
        elif untouched:
            return
        elif node.kind == stat.S_IFLNK:
            yield FileEntry(path, status.st_mode, mtime_ns, target=node.link_target())
        else:
            yield FileEntry(path, status.st_mode, mtime_ns, status.st_size)
            if with_content:
                yield from _content(node, status)


def _content(node: TreeEntry, before: os.stat_result) -> Iterator[TreeRecord]:
    with open(node.alias, "rb", buffering=0) as file:
        version = VersionReader(file, before)
        while data := version.read(BATCH_BYTES):
            yield Data(data)
        if version.was_rewritten():
            message = f"{shown(node.path)} was rewritten while it was being copied; try again."
            raise Refusal("file_changed", message)
        if version.has_grown():
            yield Caveat(f"{shown(node.path)} is still being written")
