"""A container's /etc/group, which must not give its user other groups than on the host.

Docker takes a group's number for a name first, so the line `1000:x:0:` makes group 1000 root's. At
the start and at each `exec`, the engine looks in the image's file and runc in the one that the
container sees. So both are checked, and neither may be one that the user can change.
"""

import posixpath
import re
import stat
import tarfile
from dataclasses import dataclass

from nodeagent.errors import Refusal
from nodeagent.exec.accounts import Account
from nodeagent.exec.docker.container_files import MAX_BYTES, read_entry
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.image_files import GROUP, ImageFiles
from nodeagent.exec.docker.mount_table import MountTable

_NOT_PLAIN = f"is not a plain file of at most {MAX_BYTES >> 20} MiB"
_MAX_STEPS = 40
_NUMBER_AS_NAME = re.compile(rb"^[^\w:\n]*([0-9]+)(?::[^:\n]*:([^:\n]*))?", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class GroupCheck:
    engine: Engine
    account: Account
    host: str

    async def of_image(self, files: ImageFiles, replaced: bool) -> None:
        """`replaced` is for a file that is sure to be overwritten by one of root's."""
        real = await files.resolve(GROUP)
        found = await files.status(real)
        if file := await files.read(real):
            self._check_names(file.content)
        # The engine would follow a link even while a volume hides it.
        if (found and not file) or (real != GROUP and not replaced):
            raise self._refusal(_NOT_PLAIN)

    async def of_container(self, container: str, mounts: MountTable) -> None:
        """Looks only where a volume may hold the file."""
        if not mounts.is_plain or mounts.may_hide(GROUP):
            await self.as_mounted(container)

    async def as_mounted(self, container: str) -> None:
        """Also for one that has run, whose user may have put a link on the way to a volume."""
        folder, names, user = "/", list(GROUP.parts[1:]), self.account.name
        for _ in range(_MAX_STEPS):
            path = posixpath.normpath(posixpath.join(folder, names.pop(0)))
            found = await self._fetch(container, path)
            # The user may add to /, and remove what is theirs there.
            if folder == "/" and (found is None or found[0].uid == self.account.uid):
                raise self._refusal(f"lies in {path}, which {user} can change")
            if found is None:
                return
            entry, content = found
            if entry.issym():
                folder = "/" if entry.linkname.startswith("/") else folder
                names[:0] = filter(None, entry.linkname.split("/"))
            elif entry.isdir() and names:
                if self._can_change(entry):
                    raise self._refusal(f"lies in {path}, which {user} can change")
                folder = path
            elif entry.isreg() and entry.size == len(content) and not names:
                self._check_names(content)
                if self._can_change(entry):
                    raise self._refusal(f"is one that {user} can change; mount one of root's")
                return
            if not names or not (entry.issym() or entry.isdir()):
                break
        raise self._refusal(_NOT_PLAIN)

    def _can_change(self, entry: tarfile.TarInfo) -> bool:
        in_group = entry.gid in (self.account.gid, *self.account.groups)
        write_bits = stat.S_IWOTH | (stat.S_IWGRP if in_group else 0)
        return entry.uid == self.account.uid or bool(entry.mode & write_bits)

    def _check_names(self, content: bytes) -> None:
        own = {b"%d" % gid for gid in (self.account.gid, *self.account.groups)}
        for match in _NUMBER_AS_NAME.finditer(content):
            if match[1] in own and match[2] != match[1]:
                raise self._refusal(f"gives the group named {match[1].decode()} another id")

    async def _fetch(self, container: str, path: str) -> tuple[tarfile.TarInfo, bytes] | None:
        try:
            return await read_entry(self.engine, container, path)
        except tarfile.TarError:
            raise self._refusal("cannot be read") from None

    def _refusal(self, cause: str) -> Refusal:
        return Refusal("bad_group_file", f"The container's {GROUP} on {self.host} {cause}.")
