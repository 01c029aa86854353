"""Usage: python3 pin.py ARCHITECTURE...

Pins the newest Python and libraries for the self-contained package, each by version and checksum.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

PYTHON = "3.12"
GLIBC_MINOR = 31
"""Debian 11 has glibc 2.31."""
# What the standard library links to, but for its modules for terminals, Tk and NIS.
LINKED = ("bzip2", "libexpat", "libffi", "liblzma", "libsqlite", "libuuid", "libzlib", "openssl")
MACHINES = {"amd64": ("linux-64", "x86_64"), "arm64": ("linux-aarch64", "aarch64")}
HERE = Path(__file__).resolve().parent
HEADING = "# Written by `make standalone-pins`."


def ask(*command: str) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def conda_pins(platform: str, scratch: str) -> list[str]:
    plan = ask(
        *("env", f"CONDA_OVERRIDE_GLIBC=2.{GLIBC_MINOR}", "micromamba", "create", "--dry-run"),
        *("--json", "--override-channels", "--channel=conda-forge", f"--platform={platform}"),
        *(f"--prefix={scratch}/python", f"python={PYTHON}"),
    )
    found = {package["name"]: package for package in plan["actions"]["LINK"]}
    return ["{name}={version}={build} {sha256}".format(**found[it]) for it in ("python", *LINKED)]


def pypi_pins(machine: str, scratch: str) -> list[str]:
    needs = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    report = ask(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--report=-"),
        *("--ignore-installed", "--only-binary=:all:", f"--target={scratch}/libraries"),
        *(f"--python-version={PYTHON}", *(f"--platform={tag}_{machine}" for tag in tags)),
        *needs["dependencies"],
    )
    return sorted(
        f"{wheel['metadata']['name'].lower()}=={wheel['metadata']['version']} "
        f"--hash=sha256:{wheel['download_info']['archive_info']['hashes']['sha256']}"
        for wheel in report["install"]
    )


def main(architectures: list[str]) -> None:
    if not architectures or not set(architectures) <= set(MACHINES):
        sys.exit(f"Name one or more of these architectures: {', '.join(MACHINES)}.")
    for architecture in architectures:
        platform, machine = MACHINES[architecture]
        with tempfile.TemporaryDirectory() as scratch:
            try:
                pins = {"conda": conda_pins(platform, scratch), "pypi": pypi_pins(machine, scratch)}
            except subprocess.CalledProcessError as error:
                sys.exit(f"{error.stdout.decode()}Nothing was pinned for {architecture}.")
        for source, lines in pins.items():
            file = HERE / "pins" / f"{architecture}.{source}.txt"
            file.write_text("\n".join([HEADING, *lines, ""]))
            print(f"Wrote {file}")


if __name__ == "__main__":
    main(sys.argv[1:])
