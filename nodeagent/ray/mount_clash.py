"""Refusing `file_mounts` that would overwrite another Ray cluster's.

Without Docker they are the host's own files, and every cluster's head is set up on the same host.
"""

import posixpath
from collections.abc import Mapping, Sequence

from nodeagent.errors import Refusal
from nodeagent.ray.config import NodeSetup
from nodeagent.ray.record import PartService, WantedCluster


def require_own_mounts(wanted: WantedCluster, others: Mapping[str, Sequence[PartService]]) -> None:
    """Two clusters may share a place only for what both take from the same one."""
    ours = _places([each.role.node_setup for each in wanted.services])
    for name, services in others.items():
        theirs = _places([each.config.node_setup for each in services])
        for user, target in sorted(ours.keys() & theirs.keys()):
            if ours[user, target] != theirs[user, target]:
                remedy = "choose another path, or use Docker"
                message = f"file_mounts: the Ray cluster {name} has other files at {target}"
                raise Refusal("mount_in_use", f"{message}; {remedy}.")


def _places(setups: Sequence[NodeSetup | None]) -> dict[tuple[str, str], str]:
    """Where the content comes from, by the user and the target."""
    places = {}
    for setup in (each for each in setups if each and each.role.container is None):
        for mount in setup.mounts:
            target = mount.target if mount.target[:1] in "/~" else f"~/{mount.target}"
            # A relative source depends on the folder that the file was applied from.
            source = mount.source if mount.source[:1] in "/~" else f"{setup.upload} {mount.source}"
            # People put single files into the home folder, and they keep their names there.
            if (target := posixpath.normpath(target)) != "~":
                places[setup.user or "", target] = source
    return places
