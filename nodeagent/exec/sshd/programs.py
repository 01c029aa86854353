"""Finding this host's OpenSSH server, and the libraries that it needs."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import Refusal

NSS_WRAPPER = "libnss_wrapper.so"
LOADER = "ld.so"
HELPERS = {"sshd-session": "SshdSessionPath", "sshd-auth": "SshdAuthPath"}
"""What sshd runs from OpenSSH 9.8 and 10.0 on, and the options that tell it where they are."""
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_LIBEXEC = "/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh"
_NEEDED = ("sshd", "ssh-keygen", "sftp-server")
_LIBRARY = re.compile(r"^\s+(?:(\S+) => )?(/\S+) \(0x", re.MULTILINE)
_LDD_SECONDS = 20


@dataclass(frozen=True, slots=True)
class OpenSshFiles:
    programs: dict[str, Path]
    libraries: dict[str, Path]
    """By the name that is asked for. They include NSS_WRAPPER and LOADER."""


def find_openssh(host: str) -> OpenSshFiles:
    """Blocks."""
    search = f"{SYSTEM_PATH}:{_LIBEXEC}"
    found = {name: shutil.which(name, path=search) for name in (*_NEEDED, *HELPERS)}
    programs = {name: Path(path) for name, path in found.items() if path}
    if missing := [name for name in _NEEDED if name not in programs]:
        raise _lacks(host, missing[0], "openssh-server")
    # ldd looks for what is preloaded as well, and leaves it out if there is none.
    listing = subprocess.run(
        ["ldd", *programs.values()],
        env={"PATH": SYSTEM_PATH, "LD_PRELOAD": NSS_WRAPPER},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_LDD_SECONDS,
    ).stdout
    libraries = {
        LOADER if Path(path).name.startswith(("ld-", "ld64")) else name: Path(path)
        for name, path in _LIBRARY.findall(os.fsdecode(listing))
    }
    if NSS_WRAPPER not in libraries:
        raise _lacks(host, NSS_WRAPPER, "libnss-wrapper")
    return OpenSshFiles(programs, libraries)


def _lacks(host: str, file: str, package: str) -> Refusal:
    return Refusal(
        "no_sshd",
        f"{host} has no {file}, which SSH into a job needs; an admin can add it there with "
        f"`apt install {package}`. `nodeagentctl exec` works without.",
    )
