"""Finding what an ended container made or changed, so that only that is asked of Docker."""

import asyncio
import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from nodeagent.exec.docker.engine import Engine, parse_time
from nodeagent.exec.docker.given import Given, given_to, stamp_of
from nodeagent.exec.docker.image_files import ROOT
from nodeagent.exec.docker.layer import upper_folder
from nodeagent.exec.docker.layout import ContainerLayout

_ADDED, _DELETED = 1, 2
_ENVIRONMENT_MARKS = ("/pyvenv.cfg", "/conda-meta")


@dataclass(frozen=True, slots=True)
class LayerChanges:
    layout: ContainerLayout
    paths: tuple[PurePosixPath, ...]
    """Each is copied whole. None lies within another."""
    started_at: int

    def may_be_the_tasks(self, path: PurePosixPath, mtime: float) -> bool:
        """Docker lists no changes inside a volume, which begins as a copy of the image's files."""
        return mtime >= self.started_at or not any(map(path.is_relative_to, self.layout.volumes))


async def find(engine: Engine, container: str) -> LayerChanges | None:
    entry = await engine.container(container)
    if (start := parse_time(entry["State"]["StartedAt"])) is None:
        return None
    started_at, layout = int(start), ContainerLayout.of(entry)
    if not layout.is_mounted(layout.top):
        layout = await _resolved(engine, container, layout, layout.top)
    layout, paths = await _in_own_layer(engine, entry, layout)
    paths |= await asyncio.to_thread(_in_volumes, entry, layout, started_at)
    if not paths:
        return None
    outermost = (path for path in paths if paths.isdisjoint(path.parents))
    return LayerChanges(layout, tuple(await asyncio.to_thread(sorted, outermost)), started_at)


async def _resolved(
    engine: Engine, container: str, layout: ContainerLayout, end: PurePosixPath
) -> ContainerLayout:
    """Docker lists changes where they really are, and `end` may lie behind a link."""
    path = ROOT
    for part in end.parts[1:]:
        path /= part
        found = await engine.path_status(container, str(path))
        if found and found["linkTarget"]:
            target = PurePosixPath(found["linkTarget"])
            layout, path = layout.through(path, target), target
    return layout


async def _in_own_layer(
    engine: Engine, entry: Any, layout: ContainerLayout
) -> tuple[ContainerLayout, set[PurePosixPath]]:
    """Also gives the layout, with what was learnt of it."""
    container, given = entry["Id"], given_to(entry)
    touched = await asyncio.to_thread(_touched, entry, layout, given)
    if touched == set():
        return layout, touched
    changes = await engine.call("GET", f"/containers/{container}/changes", seconds=None) or ()
    kinds = {change["Path"]: change["Kind"] for change in changes}
    layout = layout.with_packages_in(
        os.path.dirname(name) for name in kinds if name.endswith(_ENVIRONMENT_MARKS)
    )
    certain, doubtful = await asyncio.to_thread(_listed, kinds, layout, given)
    if any(map(layout.holds_outside, certain)):
        # A mount behind a link must not be taken for a folder that the task made.
        unresolved = layout
        for mount in sorted(layout.mounts):
            layout = await _resolved(engine, container, layout, mount)
        if layout != unresolved:
            certain, doubtful = await asyncio.to_thread(_listed, kinds, layout, given)
    if touched is not None:
        return layout, certain | (doubtful & touched)
    for path in doubtful:
        found = await engine.path_status(container, str(path))
        if found and stamp_of(found) != given.get(path):
            certain.add(path)
    return layout, certain


def _touched(entry: Any, layout: ContainerLayout, given: Given) -> set[PurePosixPath] | None:
    """The outermost paths in the container's own layer that are not as we left them.

    Outside the working folder, only files count. None if the layer cannot be seen. Docker walks
    the whole image to list changes, which takes seconds.
    """
    if not (upper := upper_folder(entry)):
        return None
    above = {folder for path in (*given, *layout.mounts) for folder in path.parents}
    touched, folders = set(), [ROOT]
    try:
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                for path in (folder / name for name in os.listdir(f"{upper}{folder}")):
                    if not (layout.keeps(path) or layout.top.is_relative_to(path)):
                        continue
                    found = os.lstat(f"{upper}{path}")
                    stamp = None if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_mtime)
                    new = layout.holds(path) and not (path in given or path in above)
                    if new or stamp != given.get(path):
                        touched.add(path)
                    elif stamp is None:
                        folders.append(path)
    except OSError:
        return None
    return touched


def _listed(
    kinds: dict[str, int], layout: ContainerLayout, given: Given
) -> tuple[set[PurePosixPath], set[PurePosixPath]]:
    """Of Docker's changes, those that are the task's, and those that may be as we left them."""
    # Docker lists the folders above each change as changed, and makes those above each mount.
    above_changes = set[str]()
    for name in kinds:
        while (name := os.path.dirname(name)) not in above_changes:
            above_changes.add(name)
    above_mounts = {folder for mount in layout.mounts for folder in mount.parents}
    certain, doubtful, covered = set(), set(), set[str]()
    for name, kind in sorted(kinds.items()):
        if os.path.dirname(name) in covered:
            covered.add(name)
        elif kind == _ADDED or (kind != _DELETED and name not in above_changes):
            path = PurePosixPath(name)
            inside = layout.holds(path)
            if path in above_mounts or not (inside or layout.holds_outside(path)):
                continue
            is_given_folder = path in given and given[path] is None
            if not inside and (path in layout.mixed or is_given_folder):
                continue  # A folder, whose changes are listed by themselves.
            # One of the image's folders is listed also if a file was only made there and removed.
            if path in given or not (inside or kind == _ADDED):
                doubtful.add(path)
            else:
                certain.add(path)
                covered.add(name)
    return certain, doubtful


def _in_volumes(entry: Any, layout: ContainerLayout, started_at: int) -> set[PurePosixPath]:
    """Docker would send a volume with all that the image put there, and all mounted within it."""
    paths = set(filter(layout.holds, layout.volumes))
    if not layout.is_mounted(layout.top) and any(map(layout.top.is_relative_to, layout.volumes)):
        paths.add(layout.top)
    sources = {PurePosixPath(it["Destination"]): it.get("Source") for it in entry["Mounts"] or ()}
    for volume in filter(layout.holds_outside, layout.volumes):
        try:
            paths.update(_new_in(volume, sources.get(volume) or "", layout, started_at))
        except OSError:
            paths.add(volume)
    return paths


def _new_in(
    folder: PurePosixPath, source: str, layout: ContainerLayout, since: int
) -> Iterator[PurePosixPath]:
    """The entries that are or hold a new file. `source` is where the host has the folder."""
    with os.scandir(source) as entries:
        for entry in entries:
            if not layout.holds_outside(path := folder / entry.name):
                continue
            if not entry.is_dir(follow_symlinks=False):
                if entry.stat(follow_symlinks=False).st_mtime >= since:
                    yield path
            elif path in layout.mixed:
                yield from _new_in(path, entry.path, layout, since)
            elif any(_new_in(path, entry.path, layout, since)):
                yield path
