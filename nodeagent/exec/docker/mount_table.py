"""Where a container's mounts lie in its image, and so where nothing may be written.

Docker unpacks an archive as root, with the container's volumes mounted.

- A mount whose target has no link in the image, and lies in no other mount, is where it says.
- Any other could be anywhere, since whoever can write in the outer mount can put a link there at
  any moment. So then Docker gets placeholders for all the host's paths until it has unpacked.
- A volume can have no placeholder. If one could be anywhere, and a named one could be reached
  that way, nothing is unpacked.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from nodeagent.exec.docker.image_files import GROUP, PASSWD, ROOT, ImageFiles, absolute
from nodeagent.model.launch import Mount

_Paths = frozenset[PurePosixPath]


async def past_image_links(files: ImageFiles, mounts: Iterable[Mount]) -> dict[Mount, Mount]:
    """Each mount with the target at which Docker would put it, such as /run for /var/run.

    It is then checked where it really lies. And some engines cannot unpack into a container with a
    link in a target.
    """
    asked = {mount: absolute(mount.target) for mount in mounts}
    real: dict[PurePosixPath, PurePosixPath] = {}
    for target in sorted(asked.values()):
        if outer := next((folder for folder in target.parents if folder in real), None):
            # The outer mount hides the image's links.
            path = real[outer] / target.relative_to(outer)
        else:
            # We replace these two, links or not, unless a mount is there.
            path = target if target in (PASSWD, GROUP) else await files.resolve(target)
        taken = path in (ROOT, *asked.values(), *real.values())
        # A bind cannot have a colon, and Docker's answer has U+FFFD for what is not UTF-8.
        unusable = ":" in str(path) or "\ufffd" in str(path)
        real[target] = target if taken or unusable else path
    return {mount: replace(mount, target=str(real[target])) for mount, target in asked.items()}


@dataclass(frozen=True, slots=True)
class MountTable:
    paths: _Paths
    """The targets of the host's paths."""
    named: _Paths
    anonymous: _Paths
    leads_to: dict[PurePosixPath, PurePosixPath]

    @classmethod
    async def of(
        cls, files: ImageFiles, mounts: Iterable[Mount], volumes: Iterable[str]
    ) -> "MountTable":
        """`volumes` are the targets of those that are the container's own."""
        sources = {absolute(mount.target): mount.source for mount in mounts}
        paths = frozenset(target for target, source in sources.items() if source.startswith("/"))
        anonymous = frozenset(map(absolute, volumes)).difference(sources)
        leads_to = {target: await files.resolve(target) for target in (*sources, *anonymous)}
        return cls(paths, frozenset(sources) - paths, anonymous, leads_to)

    @property
    def is_plain(self) -> bool:
        return all(self._is_where_it_says(it, self.paths | self.named) for it in self.leads_to)

    @property
    def allows_unpacking(self) -> bool:
        volumes = self.named | self.anonymous
        return not self.named or all(self._is_where_it_says(it, self.named) for it in volumes)

    def covers(self, path: PurePosixPath) -> bool:
        return any(
            path.is_relative_to(target) or path.is_relative_to(self.leads_to[target])
            for target in self.paths | self.named
        )

    def may_hide(self, path: PurePosixPath) -> bool:
        """Whether what is unpacked there could land in a placeholder or a volume."""
        return not all(
            self._is_where_it_says(target, self.named) and not path.is_relative_to(target)
            for target in self.leads_to
        )

    def _is_where_it_says(self, target: PurePosixPath, outer: _Paths) -> bool:
        return self.leads_to[target] == target and outer.isdisjoint(target.parents)
