"""Refusing `file_mounts` that would overwrite another Ray cluster's.

Without Docker they are the host's own files, and every cluster's head is set up on the same host.
"""

import posixpath
from collections.abc import Iterable, Mapping, Sequence

from nodeagent.errors import Refusal
from nodeagent.ray.config import NodeSetup
from nodeagent.ray.record import PartService, WantedCluster


def require_own_mounts(
    wanted: WantedCluster,
    running: Sequence[PartService],
    others: Mapping[str, Sequence[PartService]],
) -> None:
    """Two clusters may share a place only for what both take from the same one."""
    ours = _mounts(each.role.node_setup for each in wanted.services)
    # What was accepted once stays so when its files change.
    had = _mounts(each.config.node_setup for each in running)
    new = {place: it for place, it in ours.items() if place not in had or had[place][0] != it[0]}
    for name, services in others.items():
        theirs = _mounts(each.config.node_setup for each in services)
        for user, target in sorted(new.keys() & theirs.keys()):
            if new[user, target] != theirs[user, target]:
                remedy = "choose another target, or give both the same absolute source"
                message = f"file_mounts: the Ray cluster {name} has other files at {target}"
                raise Refusal("mount_in_use", f"{message}; {remedy}.")


def _mounts(setups: Iterable[NodeSetup | None]) -> dict[tuple[str, str], tuple[str, str | None]]:
    """By user and target: the source, with the upload where the source is relative."""
    found = {}
    for setup in (each for each in setups if each and each.role.container is None):
        for mount in setup.mounts:
            target = mount.target if mount.target[:1] in "/~" else f"~/{mount.target}"
            upload = None if mount.source[:1] in "/~" else setup.upload
            # People put single files into the home folder, and they keep their names there.
            if (target := posixpath.normpath(target)) != "~":
                found[setup.user or "", target] = posixpath.normpath(mount.source), upload
    return found
