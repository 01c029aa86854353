"""Mount points and a working folder that lie behind links of the upload.

Docker would follow such a link, and make what is missing there as root, even inside a volume. So it
is given the paths that the links lead to, which are checked and made as any others are.
"""

import contextlib
import os
import stat
from collections.abc import Set
from dataclasses import replace
from pathlib import Path, PurePosixPath

from nodeagent.errors import Refusal
from nodeagent.exec import tree
from nodeagent.exec.docker.request import WORKSPACE, working_folder
from nodeagent.model.launch import Launch
from nodeagent.wording import listed

_MAX_LINKS = 40


def past_upload_links(launch: Launch, work: Path) -> Launch:
    """For a launch with an upload. Blocks, and raises Refusal."""
    targets = {PurePosixPath(mount.target) for mount in launch.mounts}
    mounts = tuple(replace(it, target=_resolved(it.target, work, targets)) for it in launch.mounts)
    if len({PurePosixPath(mount.target) for mount in mounts}) < len(targets):
        moved = (old.target for old, new in zip(launch.mounts, mounts, strict=True) if old != new)
        cause = f"through the upload's links, {listed(moved)} is the target of another volume"
        raise Refusal("bad_upload", f"Two volumes would be mounted at one place: {cause}.")
    asked, workdir = working_folder(launch), launch.workdir
    if (folder := _resolved(asked, work, targets)) != asked:
        workdir = os.path.relpath(folder, WORKSPACE)
    return replace(launch, mounts=mounts, workdir=workdir)


def _resolved(asked: str, work: Path, targets: Set[PurePosixPath]) -> str:
    path = asked
    for _ in range(_MAX_LINKS):
        further = _past_first_link(PurePosixPath(os.path.normpath(path)), work, targets)
        if further is None:
            return path
        path = "/" + os.path.normpath(further).lstrip("/")
        if path != path.encode(errors="replace").decode():
            raise Refusal("bad_upload", f"{asked} is a link to a name that is not UTF-8.")
    raise Refusal("bad_upload", f"{asked} leads through too many links of the upload.")


def _past_first_link(
    path: PurePosixPath, work: Path, targets: Set[PurePosixPath]
) -> PurePosixPath | None:
    names = path.relative_to(WORKSPACE).parts if path.is_relative_to(WORKSPACE) else ()
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        node = held.enter_context(tree.opened(work))
        for depth, name in enumerate(names):
            node = held.enter_context(node.child(os.fsencode(name)))
            if node.kind == stat.S_IFLNK:
                target = os.fsdecode(node.link_target())
                return PurePosixPath(WORKSPACE, *names[:depth], target, *names[depth + 1 :])
            if PurePosixPath(WORKSPACE, *names[: depth + 1]) in targets:
                break  # That volume hides the upload's links below it.
    return None
