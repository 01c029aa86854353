"""Which files of a working folder are the upload's, and so can go when the task has ended.

A file is untouched only if its content, mode and time are all as they were unpacked. Everything
else is the task's. Every function blocks.
"""

import contextlib
import hashlib
import itertools
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.exec import tree
from nodeagent.exec.tree import TreeEntry


@dataclass(frozen=True, slots=True)
class Original:
    """A file, folder or link of the upload, as it was unpacked."""

    mode: int
    size: int = 0
    mtime_ns: int = 0
    content: bytes = b""
    """A file's SHA-256, or a link's target."""


@dataclass(frozen=True, slots=True)
class Manifest:
    folder: str
    """The working folder's name."""
    originals: dict[bytes, Original] = field(default_factory=dict)
    changed: dict[bytes, bytes] = field(default_factory=dict)
    """The content of the upload's files that gave way to an earlier attempt's versions."""
    whole: bool = False
    """The folder is ready for its task."""
    upload: str | None = None
    note: str = ""
    """Why the folder lacks what an earlier attempt wrote."""

    def is_untouched(self, node: TreeEntry, unchanged_since_ns: int | None = None) -> bool:
        """With `unchanged_since_ns`, a file that nobody has changed since then counts too.

        That is for after a power cut, which can empty files that were never synced.
        """
        original, status = self.originals.get(b"/".join(node.path)), node.status
        if original is None or status is None or status.st_mode != original.mode:
            return False
        if node.kind != stat.S_IFREG:
            return content_of(node) == original.content
        if status.st_mtime_ns != original.mtime_ns:
            return False
        if unchanged_since_ns is not None and status.st_ctime_ns <= unchanged_since_ns:
            return True
        return status.st_size == original.size and content_of(node) == original.content


def content_of(node: TreeEntry) -> bytes:
    if node.kind == stat.S_IFREG:
        with open(node.alias, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return node.link_target() if node.kind == stat.S_IFLNK else b""


def original_of(node: TreeEntry, status: os.stat_result) -> Original:
    return Original(status.st_mode, status.st_size, status.st_mtime_ns, content_of(node))


def originals_in(draft: Path) -> dict[bytes, Original]:
    with tree.opened(draft) as top:
        return {
            b"/".join(node.path): original_of(node, node.status)
            for node in top.walk()
            if node.path and node.status
        }


def prune(work: Path, manifest: Manifest, unchanged_since_ns: int | None) -> dict[bytes, bytes]:
    """Removes what is untouched. Returns the upload's content of each file that is not."""
    changed = dict(manifest.changed)

    def visit(folder: TreeEntry) -> None:
        for node in folder.children():
            path = b"/".join(node.path)
            if (original := manifest.originals.get(path)) is None:
                continue
            # What cannot be read or removed stays, as does a folder that is not empty.
            with contextlib.suppress(OSError):
                if node.is_folder and stat.S_ISDIR(original.mode):
                    visit(node)
                    node.remove()
                elif manifest.is_untouched(node, unchanged_since_ns):
                    node.remove()
                else:
                    changed[path] = original.content

    with contextlib.suppress(OSError), tree.opened(work) as top:
        if top.is_folder:
            visit(top)
    return changed


def restore(
    draft: Path, work: Path, manifest: Manifest, changed_from: dict[bytes, bytes] | None
) -> Manifest:
    """Moves an unpacked upload in beside what earlier attempts wrote, and says what went in.

    Where both have a file the task's stays. `changed_from` is given when the upload is a new one,
    and then a file that is new in it takes the name, and the task's is kept as `NAME.~1~`.
    """
    placed, changed = dict(manifest.originals), {}

    def merge(source: TreeEntry, target: TreeEntry) -> None:
        for new in source.children():
            path = b"/".join(new.path)
            with contextlib.suppress(FileNotFoundError), target.child(new.name) as old:
                if new.is_folder and old.is_folder:
                    merge(new, old)
                    continue
                content = placed[path].content
                if changed_from is None or changed_from.get(path) == content or not old.status:
                    for left_out in (b"/".join(node.path) for node in new.walk()):
                        changed[left_out] = placed.pop(left_out).content
                    continue
                if old.kind != new.kind or content_of(old) != content:
                    _set_aside(old)
            os.rename(new.name, new.name, src_dir_fd=new.parent, dst_dir_fd=target.descriptor)

    with tree.opened(draft) as source, tree.opened(work) as target:
        if not target.is_folder:
            raise NotADirectoryError(f"{work} is not a folder of the agent's")
        merge(source, target)
    return Manifest(manifest.folder, placed, changed, note=manifest.note)


def _set_aside(node: TreeEntry) -> None:
    taken = set(os.listdir(b"/proc/self/fd/%d" % node.parent))
    names = (b"%s.~%d~" % (node.name[:240], number) for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    os.rename(node.name, name, src_dir_fd=node.parent, dst_dir_fd=node.parent)
