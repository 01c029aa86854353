"""Keeps a driver's command that names a laptop's file from getting a host's stale copy.

A file that `file_mounts` does not bring is refused here. Any other may have changed since `up`, or
lie elsewhere than in the driver's folder, which a start command or an image may choose. So its
digest goes along, and the host compares it with what the command is about to get.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.client.remote_account import remote_account
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal
from nodeagent.jobfile.shell import SYSTEM_FOLDERS, possible_paths
from nodeagent.ray.cli.reach import Reached
from nodeagent.ray.parts.inside.run_command import EXPECTED_VARIABLE, digest_of
from nodeagent.ray.plan import FileMount

_CHANGES_FOLDER = re.compile(r"(^|[;&|(\n])\s*cd\s+['\"]?(?P<folder>[^\s;&|)'\"]*)")
_CODE = (".py", ".sh")
_MOST_COMPARED = 64


def guard_local_files(reached: Reached, command: Sequence[str], uploads: bool) -> str | None:
    """Gives the NAME=VALUE with which the host checks the files that pass."""
    if not remote_account(reached.client, remark):
        return None
    copies = {path: path for path in _named(command, uploads)}
    mounts = _mounts_of(reached) if copies or reached.file else []
    for path in copies:
        if not any(_brings(mount, path) for mount in mounts):
            raise Refusal("invalid_job", _advice(path, reached))
    # Only the file tells where a relative source is.
    if reached.file:
        copies = dict(_mounted_code(command, uploads, mounts)) | copies
    digests = {}
    for there, here in itertools.islice(copies.items(), _MOST_COMPARED):
        with contextlib.suppress(OSError):
            digests[there] = digest_of(here)
    return f"{EXPECTED_VARIABLE}={json.dumps(digests)}" if digests else None


def _mounted_code(
    command: Sequence[str], uploads: bool, mounts: Sequence[FileMount]
) -> Iterator[tuple[str, str]]:
    """Scripts that are named by the hosts' path, with their sources. Data may differ by design."""
    folders = [it["folder"] for word in command for it in _CHANGES_FOLDER.finditer(word)]
    for path in possible_paths(tuple(command)):
        # Of several `cd`s, it is unknown which came before this word.
        there = path if path.startswith("~") else os.path.join(*folders[:1], path)
        is_known = path.startswith(("/", "~")) or len(folders) < 2
        if path.endswith(_CODE) and is_known and (there.startswith(("/", "~")) or not uploads):
            yield from ((there, it) for mount in mounts if (it := _source_of(there, mount)))


def _source_of(path: str, mount: FileMount) -> str | None:
    there, target = _on_a_host(path), _on_a_host(mount.target)
    if mount.target.endswith("/") and os.path.isfile(mount.source):
        target /= os.path.basename(mount.source)
    if not there.is_relative_to(target):
        return None
    source = Path(mount.source, there.relative_to(target))
    return str(source) if os.path.isfile(source) else None


def _on_a_host(path: str) -> Path:
    """With this machine's home folder standing in for the hosts'."""
    return _absolute(os.path.join("~", os.path.expanduser(path)))


def _named(command: Sequence[str], uploads: bool) -> Iterator[str]:
    has_own_folder = uploads or any(map(_CHANGES_FOLDER.search, command))
    for path in filter(os.path.isfile, possible_paths(tuple(command))):
        if not os.path.isabs(path):
            is_local = not has_own_folder
        else:
            is_local = any(_within(path, it) for it in (".", "~") if _absolute(it) != Path("/"))
        if is_local and not path.startswith(SYSTEM_FOLDERS):
            yield path


def _mounts_of(reached: Reached) -> list[FileMount]:
    if file := reached.file:
        from nodeagent.ray.file.mounts import locate_file

        return [FileMount(it.target, str(locate_file(file, it.source))) for it in file.plan.mounts]
    client, target = reached.client, route("ray", name=reached.cluster)
    answer = client.retrying(lambda: client.get(target), remark)
    return [FileMount(it["target"], it["source"]) for it in answer.get("file_mounts", ())]


def _brings(mount: FileMount, path: str) -> bool:
    there, target = _on_a_host(path), _on_a_host(mount.target)
    # A mount onto the home folder brings only what its source has.
    if there.is_relative_to(target) and target != _absolute("~"):
        return True
    if os.path.isabs(path):
        return there.is_relative_to(target) and _within(path, mount.source)
    return _within(path, mount.source)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _within(path: str, folder: str) -> bool:
    """As the paths are written, or as their links lead."""
    inner, outer = _absolute(path), _absolute(folder)
    return inner.is_relative_to(outer) or inner.resolve().is_relative_to(os.path.realpath(outer))


def _advice(path: str, reached: Reached) -> str:
    relative = " and name it by a relative path" if os.path.isabs(path) else ""
    lines = [
        f"{path} is on this machine, and the driver would not get it.",
        f"To send the folder along, add `--upload .`{relative}.",
        "To send one script, use `ray submit FILE SCRIPT`.",
        "For the hosts' own file, name its folder, as in: sh -c 'cd ~ && COMMAND'",
    ]
    if reached.file is None:
        lines.append("If file_mounts brings it, name the cluster.yaml before `--`.")
    return "\n".join(lines)
