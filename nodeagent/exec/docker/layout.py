"""Which of a container's paths may hold results."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from nodeagent.exec.docker.engine import environment_of
from nodeagent.exec.docker.image_files import ROOT
from nodeagent.exec.left_out import INSTALLED, PACKAGES, download_folders, is_system

_CACHES = (".cache", ".local", ".vscode-server")
"""Of a home. Models are downloaded, and packages and an editor's server installed, there."""


@dataclass(frozen=True)
class ContainerLayout:
    top: PurePosixPath
    """The working folder."""
    mounts: frozenset[PurePosixPath]
    """These outlive the container, and are not copied."""
    volumes: frozenset[PurePosixPath]
    """The image's anonymous ones, which go with the container."""
    home: PurePosixPath
    downloads: frozenset[PurePosixPath]
    """Caches and installed packages."""

    @classmethod
    def of(cls, entry: Any) -> "ContainerLayout":
        found = entry["Mounts"] or ()
        named = (bind.split(":")[1] for bind in entry["HostConfig"].get("Binds") or ())
        bound = (each["Destination"] for each in found if each["Type"] == "bind")
        mounts = _paths((*named, *bound))
        volumes = _paths(each["Destination"] for each in found) - mounts
        env = environment_of(entry["Config"])
        home = PurePosixPath(os.path.normpath(env.get("HOME", "/root")))
        top = PurePosixPath(entry["Config"].get("WorkingDir") or "/")
        downloads = _paths(download_folders(env, home)) - {home, *home.parents}
        programs = _paths(env.get("PATH", "").split(":"))
        prefixes = (str(folder.parent) for folder in programs if folder.name == "bin")
        return cls(top, mounts, volumes, home, downloads).with_packages_in(prefixes)

    def with_packages_in(self, prefixes: Iterable[str]) -> "ContainerLayout":
        found = _paths(prefixes) - {ROOT, self.home}
        installed = {prefix / name for prefix in found for name in INSTALLED}
        return replace(self, downloads=self.downloads | installed)

    def holds(self, path: PurePosixPath) -> bool:
        """Whether what is there is a result in the working folder."""
        parts, top = path.parts, self.top.parts
        if len(parts) <= len(top) or parts[: len(top)] != top:
            return False
        return not (self.top == ROOT and is_system(path)) and path not in self._skipped_inside

    def holds_outside(self, path: PurePosixPath) -> bool:
        """Whether what is there is a result elsewhere, such as in ~/ray_results."""
        parts = path.parts
        if is_system(path) or path in self._skipped_outside or not PACKAGES.isdisjoint(parts):
            return False
        # Hidden names in a home are caches, settings and logins. A user with no home has /.
        homes = (self.home.parts, ("/",), ("/", "root"), ("/", "home", *parts[2:3]))
        return not any(
            name.startswith(".") and parts[:depth] in homes for depth, name in enumerate(parts)
        )

    def keeps(self, path: PurePosixPath) -> bool:
        return self.holds(path) or self.holds_outside(path)

    def is_mounted(self, path: PurePosixPath) -> bool:
        return any(map(path.is_relative_to, self.mounts))

    def through(self, link: PurePosixPath, target: PurePosixPath) -> "ContainerLayout":
        def moved(path: PurePosixPath) -> PurePosixPath:
            return target / path.relative_to(link) if path.is_relative_to(link) else path

        mounts, volumes = (frozenset(map(moved, paths)) for paths in (self.mounts, self.volumes))
        return replace(self, top=moved(self.top), mounts=mounts, volumes=volumes)

    @cached_property
    def mixed(self) -> set[PurePosixPath]:
        """Folders that lead to one that is left out, so must not be asked for whole."""
        return {it for end in (self.top, *self.mounts, *self.downloads) for it in end.parents}

    @cached_property
    def _skipped_inside(self) -> "_Trees":
        caches = (self.home / name for name in _CACHES)
        return _Trees((*self.mounts, *(it for it in caches if self.top in it.parents)))

    @cached_property
    def _skipped_outside(self) -> "_Trees":
        return _Trees((self.top, *self.mounts, *self.downloads))


class _Trees:
    """Some folders with all that is in them. It is asked about each of a task's files."""

    def __init__(self, tops: Iterable[PurePosixPath]) -> None:
        self._tops = {top.parts for top in tops}

    def __contains__(self, path: PurePosixPath) -> bool:
        parts = path.parts
        return any(parts[: depth + 1] in self._tops for depth in range(len(parts)))


def _paths(texts: Iterable[str]) -> frozenset[PurePosixPath]:
    return frozenset(PurePosixPath(os.path.normpath(it)) for it in texts if it.startswith("/"))
