"""Empty files and folders that a container mounts until Docker has unpacked into it.

Docker follows a source's links each time that it mounts it. So it is given links of ours, which
lead first to the placeholders and then to the real sources. They last as long as the container.
"""

import contextlib
import os
from pathlib import Path

from nodeagent.exec.docker.image_files import absolute
from nodeagent.exec.docker.mount_table import MountTable
from nodeagent.exec.docker.request import DOCKERS_FILES
from nodeagent.exec.tree import remove_tree
from nodeagent.model.launch import Mount


class Placeholders:
    """Its methods block."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_attempt(cls, state_dir: Path, attempt: str) -> "Placeholders":
        # The attempt's own folder goes earlier than a container that is kept.
        return cls(state_dir / "exec" / "mounts" / attempt)

    def make(self, mounts: dict[Mount, bool], table: MountTable) -> dict[Mount, str]:
        """`mounts` says of each whether it is a folder. Gives the sources for Docker."""
        self.remove()
        self.folder.mkdir(parents=True)
        points = dict.fromkeys(table.leads_to, True)
        points |= dict.fromkeys(map(absolute, DOCKERS_FILES), False)
        points |= {absolute(mount.target): is_folder for mount, is_folder in mounts.items()}
        points |= {table.leads_to.get(path, path): is_folder for path, is_folder in points.items()}
        for number, (mount, is_folder) in enumerate(mounts.items()):
            empty, target = self.folder / "empty" / str(number), absolute(mount.target)
            _make(empty, is_folder)
            # Docker cannot make a mount point in a mount that is read-only.
            for top in {target, table.leads_to[target]}:
                for path in (path for path in points if top in path.parents):
                    with contextlib.suppress(FileExistsError, NotADirectoryError):
                        _make(empty / path.relative_to(top), points[path])
            (self.folder / str(number)).symlink_to(empty)
        return {mount: str(self.folder / str(number)) for number, mount in enumerate(mounts)}

    def replace(self, links: dict[Mount, str]) -> None:
        for mount, link in links.items():
            os.symlink(mount.source, f"{link}.new")
            os.replace(f"{link}.new", link)
        remove_tree(self.folder / "empty")

    def remove(self) -> None:
        remove_tree(self.folder)


def _make(path: Path, is_folder: bool) -> None:
    (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if not is_folder:
        path.touch()
