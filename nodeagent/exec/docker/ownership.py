"""The agent's changes in a user's upload or named volume. They block, and follow no link."""

import contextlib
import os
from pathlib import Path

from nodeagent.exec.manifest import Original, original_of
from nodeagent.exec.tree import opened


def give_tree(top: Path, uid: int, gid: int) -> None:
    """Does nothing if the top is that user's, which it becomes last."""
    with contextlib.suppress(FileNotFoundError), opened(top) as root:
        if root.status and root.status.st_uid != uid:
            for node in root.walk():
                if node.status:
                    os.chown(node.alias, uid, gid)


def make_inside(top: Path, path: str, is_folder: bool) -> dict[bytes, Original]:
    """What is missing of a relative path is made for the owner of `top`, and returned."""
    names, added = os.fsencode(path).split(b"/"), dict[bytes, Original]()
    with contextlib.ExitStack() as held:
        node = held.enter_context(opened(top))
        owner = node.status
        for depth, name in enumerate(names, 1):
            if not (owner and node.is_folder):
                break
            with contextlib.suppress(FileExistsError):
                if is_folder or depth < len(names):
                    os.mkdir(name, 0o755, dir_fd=node.descriptor)
                else:
                    os.mknod(name, 0o644, dir_fd=node.descriptor)
                with node.child(name) as made:
                    # Its owner could have put a hard link to another's file in its place.
                    if made.status and (made.is_folder or made.status.st_nlink == 1):
                        os.chown(made.alias, owner.st_uid, owner.st_gid)
                        added[b"/".join(made.path)] = original_of(made, made.status)
            node = held.enter_context(node.child(name))
    return added
