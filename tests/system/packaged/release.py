"""The package, a later version of it, and a signed repository of each, all made with `make`."""

import contextlib
import functools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodeagent import __version__
from tests.system.testbed import kernel

ROOT = Path(__file__).parents[3]
LATER_VERSION = f"{int(__version__.partition('.')[0]) + 1}.0"
_KEY = "operator@nodeagent.test"


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.current, self.later = folder / "current", folder / "later"
        self._keys = folder / "keys"

    def build(self):
        self._keys.mkdir(mode=0o700)
        gpg = ("gpg", "--homedir", self._keys, "--batch", "--passphrase=")
        with self._signing(), ThreadPoolExecutor() as threads:
            kernel.run(*gpg, "--quick-generate-key", _KEY, "ed25519", "sign", "never")
            list(threads.map(self._make, (self.current, self.later), ("", LATER_VERSION)))

    @functools.cached_property
    def both(self):
        """A folder like `current` with the self-contained package too, made at its first use."""
        folder = self.folder / "both"
        folder.mkdir()
        shutil.copy(self.deb, folder)
        kernel.run("make", "deb-standalone", f"DIST={folder}", cwd=ROOT, timeout=600)
        with self._signing():
            publish = ROOT / "packaging/deb/publish"
            kernel.run("env", f"GNUPGHOME={self._keys}", publish, folder, _KEY)
        return folder

    @contextlib.contextmanager
    def _signing(self):
        try:
            yield
        finally:
            kernel.run("gpgconf", "--homedir", self._keys, "--kill", "all")

    @property
    def deb(self):
        [deb] = self.current.glob("nodeagent_*_all.deb")
        return deb

    def field(self, name):
        return kernel.run("dpkg-deb", "--field", self.deb, name).stdout.strip()

    def dependencies(self):
        return [
            re.match(r"[\w.+-]+", entry.strip())[0] for entry in self.field("Depends").split(",")
        ]

    def _make(self, folder, version):
        variables = (f"DIST={folder}", f"VERSION={version}", f"KEY={_KEY}", "URL=", "STANDALONE=no")
        command = ("env", f"GNUPGHOME={self._keys}", "make", "apt-repo", *variables)
        kernel.run(*command, cwd=ROOT, timeout=600)
