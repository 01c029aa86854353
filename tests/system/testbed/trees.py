"""Root file systems of distributions, from their archives."""

import subprocess
from pathlib import Path

from tests.system.testbed import kernel

OLD_SUITES = ("bullseye", "jammy")
"""Those whose Python is older than 3.11."""
_BOOTABLE = ("dbus", "iproute2", "passwd", "procps", "systemd", "systemd-sysv")
_LOGINS = ("openssh-server", "sudo")
_BUILD_SECONDS = 900


def build_tree(folder, suite, packages):
    """Hosts have no route out, so `packages` must hold whatever they are going to need."""
    options = ["--variant=apt", f"--include={','.join([*_BOOTABLE, *_LOGINS, *packages])}"]
    if suite == "bullseye":
        # Its security archive is no longer signed anew.
        options.append('--aptopt=Acquire::Check-Valid-Until "false"')
    if suite in ("jammy", "noble"):
        # Debian 12 does not package Ubuntu's keys, and Debian 13 does.
        keys = Path(f"{folder}-keys")
        _bootstrap("--variant=extract", "--include=ubuntu-archive-keyring", "trixie", keys)
        keyring = keys / "usr/share/keyrings/ubuntu-archive-keyring.gpg"
        options += ["--components=main,universe", f"--keyring={keyring}"]
    _bootstrap(*options, suite, folder)
    (folder / "etc/apt/sources.list").write_text("")
    # A test that wants sshd starts it.
    for link in folder.glob("etc/systemd/system/*.wants/ssh*"):
        link.unlink()
    return folder


def _bootstrap(*arguments):
    try:
        # Its mounts end with it, even if it is killed.
        kernel.run(
            *("unshare", "--mount", "--pid", "--mount-proc", "--kill-child"),
            *("mmdebstrap", "--dpkgopt=force-unsafe-io", "--aptopt=Acquire::Retries 3"),
            *arguments,
            timeout=_BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise AssertionError(f"mmdebstrap did not finish:\n{error.stderr}") from None
