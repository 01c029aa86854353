"""Usage: python3 licences.py CONDA_PREFIX SITE_PACKAGES FOLDER

Copies the licence of each bundled package to FOLDER, and lists them with their versions.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

_LICENCE_FILES = ("LICEN", "COPYING", "NOTICE")
_PUBLIC_DOMAIN = "blessing"
"""SQLite's, which has no text."""


class Bundled(NamedTuple):
    name: str
    version: str
    source: str
    licence: str
    files: list[Path]


def from_conda(prefix: Path) -> Iterator[Bundled]:
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        folder = Path(record["extracted_package_dir"], "info/licenses")
        files = [file for file in folder.rglob("*") if file.is_file()]
        yield Bundled(record["name"], record["version"], "conda-forge", record["license"], files)


def from_wheels(folder: Path) -> Iterator[Bundled]:
    for wheel in distributions(path=[str(folder)]):
        files = [folder / it for it in wheel.files or () if it.name.startswith(_LICENCE_FILES)]
        named = wheel.metadata.get("License-Expression") or wheel.metadata.get("License") or ""
        yield Bundled(wheel.name, wheel.version, "PyPI", named.partition("\n")[0], files)


def main(conda: Path, wheels: Path, folder: Path) -> None:
    lines = []
    for package in sorted([*from_conda(conda), *from_wheels(wheels)]):
        if not package.files and package.licence != _PUBLIC_DOMAIN:
            sys.exit(f"{package.name} {package.version} comes without its licence.")
        for file in package.files:
            (folder / package.name).mkdir(exist_ok=True)
            shutil.copyfile(file, folder / package.name / file.name)
        lines.append(f"{package.name:20}{package.version:12}{package.source:14}{package.licence}")
    (folder / "LIST").write_text("".join(f"{line.rstrip()}\n" for line in lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
