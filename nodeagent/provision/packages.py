"""The package files at hand, and which of them suits a host."""

import importlib.metadata
import io
import json
import lzma
import os
import tarfile
import urllib.parse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from nodeagent import __version__
from nodeagent.errors import Refusal
from nodeagent.ssh.errors import HostError

ORDINARY, STANDALONE = "nodeagent", "nodeagent-standalone"
OLDEST_PYTHON = (3, 11)
"""With which the ordinary package works."""
KEPT_FOLDER = Path("/var/cache/nodeagent")
"""Where a host that may be head has the packages for the instances that it launches."""

# A .deb is an `ar` archive, whose second member holds the control file.
_BEGINS = b"!<arch>\ndebian-binary"
_SECOND_HEADER, _HEADER_BYTES, _SIZE_FIELD = 72, 60, slice(48, 58)


@dataclass(frozen=True, slots=True)
class Deb:
    path: Path
    package: str
    version: str
    architecture: str


@dataclass(frozen=True, slots=True)
class Packages:
    debs: tuple[Deb, ...] = ()
    preferred: bool = False
    """They come before apt's, and replace another version. Otherwise they are the last resort."""

    @classmethod
    def find(cls, paths: Sequence[Path]) -> "Packages":
        """From `--deb`. With none, those that `make deb` left in the clone that we came from."""
        if not paths:
            return cls(_of_this_version(_built_in_clone()))
        debs = list(dict.fromkeys(deb for path in paths for deb in _given(path)))
        if len(versions := {deb.version for deb in debs}) > 1:
            found = " and ".join(sorted(versions))
            raise Refusal("invalid_file", f"--deb gives the versions {found}; name one's files.")
        beside = _in_folders(dict.fromkeys(deb.path.parent for deb in debs))
        kinds = {(deb.package, deb.architecture): deb for deb in beside if deb.version in versions}
        kinds |= {(deb.package, deb.architecture): deb for deb in debs}
        return cls(tuple(kinds.values()), preferred=True)

    @classmethod
    def kept(cls) -> "Packages":
        """Once this host has been upgraded some other way, they would only hold new hosts back."""
        debs = _of_this_version(_in_folders([KEPT_FOLDER]))
        return cls(debs, preferred=bool(debs))

    def for_host(self, python: tuple[int, ...], architecture: str) -> Deb:
        """`python` is the version of the distribution's, and empty where that is not installed."""
        fitting = {it.package: it for it in self.debs if it.architecture in ("all", architecture)}
        if python >= OLDEST_PYTHON:
            order: tuple[str, ...] = (ORDINARY, STANDALONE)
        else:
            order = (STANDALONE,) if python else (STANDALONE, ORDINARY)
        for package in order:
            if package in fitting:
                return fitting[package]
        has = f"has Python {'.'.join(map(str, python))}" if python else "has no Python"
        raise HostError(
            "no_package",
            f"This {architecture} host {has}, and no package given suits it; build "
            f"{order[0]}_*.deb with `make deb STANDALONE=yes` on an {architecture} machine, and "
            "give it with --deb.",
        )


def read_deb(path: Path) -> Deb:
    try:
        with path.open("rb") as file:
            start = file.read(_SECOND_HEADER + _HEADER_BYTES)
            if not start.startswith(_BEGINS):
                raise Refusal("invalid_file", f"{path}: is not a Debian package.")
            archive = io.BytesIO(file.read(int(start[_SECOND_HEADER:][_SIZE_FIELD])))
        with tarfile.open(fileobj=archive) as members:
            text = (members.extractfile("./control") or io.BytesIO()).read()
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "is damaged, or was not built by `make deb`"
        raise Refusal("invalid_file", f"{path}: {cause}.") from None
    control = BytesHeaderParser().parsebytes(text)
    if control["Package"] not in (ORDINARY, STANDALONE):
        raise Refusal("invalid_file", f"{path}: holds {control['Package']}, not nodeagent.")
    return Deb(path, control["Package"], control["Version"], control["Architecture"])


def _given(path: Path) -> list[Deb]:
    debs = _in_folders([path]) if path.is_dir() else [read_deb(path)]
    if not debs:
        raise Refusal("invalid_file", f"{path}: has no package of nodeagent; run `make deb`.")
    return debs


def _in_folders(folders: Iterable[Path]) -> list[Deb]:
    """They are installed as root, so what another user has put in a shared folder is left out."""
    debs = []
    for path in (path for folder in folders for path in sorted(folder.glob("nodeagent*.deb"))):
        try:
            if path.lstat().st_uid in (0, os.getuid()):
                debs.append(read_deb(path))
        except Refusal:
            continue
    return debs


def _of_this_version(debs: list[Deb]) -> tuple[Deb, ...]:
    """dpkg writes 1.0rc1 as 1.0~rc1, and 1.0.post1 as 1.0+post1."""
    return tuple(it for it in debs if it.version.replace("~", "").replace("+", ".") == __version__)


def _built_in_clone() -> list[Deb]:
    """pip records the folder that it installed from (PEP 610)."""
    for installed in importlib.metadata.distributions(name="nodeagent"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "dir_info" in origin:
            clone = urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)
            return _in_folders([Path(clone, "dist")])
    return []
