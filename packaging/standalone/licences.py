"""Usage: python3 licences.py CONDA_PREFIX FOLDER SITE_PACKAGES_OR_WHEEL...

Copies the licence of each bundled package to FOLDER, and lists them with their versions.
"""

import json
import sys
from collections.abc import Iterator
from importlib.metadata import PackageMetadata, distributions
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
    files: dict[str, bytes]


def from_conda(prefix: Path) -> Iterator[Bundled]:
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        folder = Path(record["extracted_package_dir"], "info/licenses")
        files = {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        yield Bundled(record["name"], record["version"], "conda-forge", record["license"], files)


def from_wheels(places: list[str]) -> Iterator[Bundled]:
    for wheel in distributions(path=places):
        paths = [it for it in wheel.files or () if it.name.startswith(_LICENCE_FILES)]
        files = {it.name: it.read_binary() for it in paths}
        yield Bundled(wheel.name, wheel.version, "PyPI", licence_of(wheel.metadata), files)


def licence_of(metadata: PackageMetadata) -> str:
    kinds = [it for it in metadata.get_all("Classifier", []) if it.startswith("License ::")]
    named = metadata.get_all("License-Expression") or metadata.get_all("License")
    return ", ".join(named or (it.rpartition(" :: ")[2] for it in kinds)).partition("\n")[0]


def main(conda: Path, folder: Path, wheels: list[str]) -> None:
    lines = []
    for package in sorted([*from_conda(conda), *from_wheels(wheels)]):
        if not package.files and package.licence != _PUBLIC_DOMAIN:
            sys.exit(f"{package.name} {package.version} comes without its licence.")
        for name, text in package.files.items():
            (folder / package.name).mkdir(exist_ok=True)
            (folder / package.name / name).write_bytes(text)
        lines.append(f"{package.name:20}{package.version:12}{package.source:14}{package.licence}")
    (folder / "LIST").write_text("".join(f"{line.rstrip()}\n" for line in lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
