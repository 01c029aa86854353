"""Refuses a driver's command that names a file of a laptop. The hosts may have a stale copy.

A start command or an image may choose the driver's folder. So a file passes if `file_mounts` takes
it anywhere, or puts one under its name.
"""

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
from nodeagent.ray.plan import FileMount

_CHANGES_FOLDER = re.compile(r"(^|[;&|(\n])\s*cd\s")


def refuse_local_files(reached: Reached, command: Sequence[str], uploads: bool) -> None:
    if not remote_account(reached.client, remark) or not (paths := [*_named(command, uploads)]):
        return
    mounts = _mounts_of(reached)
    for path in paths:
        if not any(_brings(mount, path) for mount in mounts):
            raise Refusal("invalid_job", _advice(path, reached))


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
    target = _absolute(os.path.join("~", os.path.expanduser(mount.target)))
    there = _absolute(os.path.join("~", path))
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
