"""Packs the mounted files on the user's machine, and leaves every SSH private key behind."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from nodeagent.errors import Refusal
from nodeagent.jobfile import archive
from nodeagent.jobfile.archive import ArchiveMember, Packed
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ray.file.rsync import Filter
from nodeagent.wording import listed

_ADVICE = "List what the hosts do not need in rsync_exclude, or put it on shared storage"
_SNIFFED_BYTES = 32 * 1024
_KEY_OPENING = re.compile(
    rb"^[ \t]*(-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY ?-{4,5}\s|PuTTY-User-Key-File-[0-9]+:"
    rb"|SSH PRIVATE KEY FILE FORMAT)",
    re.MULTILINE,
)
_KEY_SUFFIXES = ("", ".pem", ".key", ".ppk")


@dataclass(slots=True)
class MountedFiles:
    members: list[ArchiveMember] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """A line for each source that must be there and is not."""
    warnings: list[str] = field(default_factory=list)


def find_key(file: ClusterFile) -> Path | None:
    """Where `ssh_private_key` points, whether or not a file is there."""
    return locate_file(file, file.plan.private_key) if file.plan.private_key else None


def locate_file(file: ClusterFile, typed: str) -> Path:
    path = Path(os.path.expanduser(typed))
    if file.path and not os.path.exists(path) and os.path.exists(file.path.parent / path):
        path = file.path.parent / path
    return path.absolute()


def dry_run(file: ClusterFile) -> tuple[Packed, list[str]]:
    """Packs to nowhere, and warns of all that is left out or missing here. Raises Refusal."""
    found = survey(file)
    warnings = [f"{line}, and `up` and `apply` need it" for line in found.missing] + found.warnings
    key = find_key(file)
    if key and file.plan.head_host and not os.path.isfile(key):
        warnings.insert(0, f"{file.key_place}: there is no file {key} on this machine, for `up`")
    with open(os.devnull, "wb") as nowhere:
        return pack_survey(found, nowhere), warnings


def pack_survey(found: MountedFiles, into: BinaryIO) -> Packed:
    """Writes a .tar.gz with the Nth mount under the name `N`. Raises Refusal.

    There is no `N` for a mount that is a private key, is excluded, or is optional and missing.
    """
    return archive.write(found.members, into, "The upload of file_mounts", _ADVICE)


def survey(file: ClusterFile) -> MountedFiles:
    """What would be packed, and what is left out. Raises Refusal."""
    found = MountedFiles()
    key = find_key(file)
    key_status = key.stat() if key and os.path.isfile(key) else None
    with_secrets = file.path.stat() if file.secrets and file.path else None
    rules = Filter.of(file.plan.excludes, file.plan.ignore_files)
    for number, (mount, entry) in enumerate(zip(file.plan.mounts, file.mount_entries, strict=True)):
        source = locate_file(file, mount.source)
        if not os.path.isdir(source) and not os.path.isfile(source):
            cause = f"{entry.place}: there is no file or folder {source} on this machine"
            if entry.path[0] == "cluster_synced_files":
                found.warnings.append(f"{cause}, so it is skipped")
            else:
                found.missing.append(cause)
            continue
        keys = []
        before, is_withheld = len(found.members), False
        try:
            for name, path, status in _walk(source, rules):
                if stat.S_ISREG(status.st_mode) and _is_key(path, status, key_status):
                    keys.append(str(path))
                elif with_secrets and os.path.samestat(status, with_secrets):
                    is_withheld = True
                    why = "it has provider.aws_credentials"
                    found.warnings.append(f"{entry.place}: {path} is not copied, as {why}")
                elif member := archive.member(f"{number}{name}", path, status):
                    if not status.st_mode & 0o077:
                        member.header.mode &= 0o700
                    found.members.append(member)
                if len(found.members) > archive.MAX_UPLOAD_ENTRIES:
                    excess = f"more than {archive.MAX_UPLOAD_ENTRIES} files and folders"
                    cause = f"{entry.place}: the mounts hold {excess}, many in {path.parent}"
                    raise Refusal("upload_too_large", f"{cause}. {_ADVICE}")
        except OSError as error:
            cause = f"cannot pack {error.filename or source}: {error.strerror}"
            raise Refusal("upload_unreadable", f"{entry.place}: {cause}. {_ADVICE}") from error
        if keys:
            left_out = listed(sorted(keys), 20)
            found.warnings.append(f"{entry.place}: private keys are never copied: {left_out}")
        elif len(found.members) == before and not is_withheld:
            found.warnings.append(f"{entry.place}: {source} is excluded, so it is not copied")
    return found


def _walk(source: Path, rules: Filter) -> Iterator[tuple[str, Path, os.stat_result]]:
    """A source that is a link is followed. Links inside it stay links, as with `rsync -a`."""
    if not source.is_dir():
        if not rules.excludes(f"/{source.name}", is_folder=False):
            yield "", source, source.stat()
        return
    yield "", source, source.stat()
    pending = [("", source, rules)]
    while pending:
        prefix, folder, inherited = pending.pop()
        inner = inherited.entering(folder, prefix)
        for path in folder.iterdir():
            name, status = f"{prefix}/{path.name}", path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if not inner.excludes(name, is_folder):
                yield name, path, status
                if is_folder:
                    pending.append((name, path, inner))


def _is_key(path: Path, status: os.stat_result, key_status: os.stat_result | None) -> bool:
    """By content, since a key can have any name. A TLS key in PEM form serves SSH as well."""
    if key_status and os.path.samestat(status, key_status):
        return True
    with open(path, "rb") as file:
        # Without NULs and a byte order mark, UTF-16 reads as ASCII.
        start = file.read(_SNIFFED_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    find = _KEY_OPENING.search if path.suffix.lower() in _KEY_SUFFIXES else _KEY_OPENING.match
    return find(start) is not None
