"""Finding or making a Python that has Ray's node providers and a cloud's SDK.

The first of these counts:

1. FOLDER/KIND/bin/python, which an image or a person has put there. It is never changed.
2. Our own interpreter, if it has the libraries.
3. A venv below FOLDER, named for what it holds, which we make with pip. It counts only once it is
   marked as ready, so one that was left half made is made again.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nodeagent.cloud.records import CloudError
from nodeagent.excerpt import short_lines

HOST_FOLDER = Path("/var/cache/nodeagent/cloud-libraries")
# We use private modules of Ray, so it is the minor version that is tested. Azure's are Ray's pins.
_RAY = "ray==2.61.*"
REQUIREMENTS = {
    "aws": (_RAY, "boto3==1.*"),
    "azure": (
        _RAY,
        "azure-common==1.1.28",
        "azure-core==1.35.0",
        "azure-identity==1.23.1",
        "azure-mgmt-compute==35.0.0",
        "azure-mgmt-network==29.0.0",
        "azure-mgmt-resource==24.0.0",
        "azure-mgmt-resource-deployments==2.0.0",
        "msrestazure==0.6.4.post1",
    ),
}
_INSTALL_SECONDS = 1200
_POLL_SECONDS = 0.1
_UNUSED_SECONDS = 30 * 86400


def user_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    folder = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    return Path(folder, "nodeagent", "cloud-libraries")


def python_for(
    kind: str, folder: Path, step: Callable[[str], None], cancelled: threading.Event | None = None
) -> Path:
    """May take minutes, which `step` is told of. Setting `cancelled` ends that."""
    if (brought := folder / kind / "bin/python").exists():
        return brought
    if all(map(_is_installed, REQUIREMENTS[kind])):
        return Path(sys.executable)
    made_of = (REQUIREMENTS[kind], sys.base_prefix, sys.version_info[:2])
    venv = folder / f"{kind}-{hashlib.sha256(repr(made_of).encode()).hexdigest()[:12]}"
    try:
        if not _is_ready(venv):
            _Installation(kind, venv, step, cancelled or threading.Event()).run()
        (venv / "ready").touch()
    except OSError as error:
        message = f"Cannot keep the libraries for {kind} in {folder} ({error.strerror})."
        raise CloudError("cloud_libraries", message) from None
    return venv / "bin/python"


def _is_installed(requirement: str) -> bool:
    name, _, wanted = requirement.partition("==")
    try:
        return f"{importlib.metadata.version(name)}.".startswith(f"{wanted.removesuffix('.*')}.")
    except importlib.metadata.PackageNotFoundError:
        return False


def _is_ready(venv: Path) -> bool:
    return (venv / "ready").exists() and (venv / "bin/python").exists()


class _Installation:
    def __init__(
        self, kind: str, venv: Path, step: Callable[[str], None], cancelled: threading.Event
    ) -> None:
        self._kind, self._venv, self._step, self._cancelled = kind, venv, step, cancelled
        self._deadline = time.monotonic() + _INSTALL_SECONDS

    def run(self) -> None:
        self._step(f"installing Ray and the {self._kind} libraries in {self._venv}, once")
        with self._locked() as lock:
            if _is_ready(self._venv):
                return
            self._remove_unused()
            make = [sys.executable, "-I", "-m", "venv", "--clear", str(self._venv)]
            self._call("venv", make, lock)
            pip = [str(self._venv / "bin/python"), "-I", "-m", "pip", "install", "--quiet"]
            quietly = ["--no-input", "--disable-pip-version-check", "--no-cache-dir"]
            self._call("pip", [*pip, *quietly, *REQUIREMENTS[self._kind]], lock)
            os.sync()  # Or a power cut could leave the mark, and empty files.
            (self._venv / "ready").touch()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        self._venv.parent.parent.mkdir(parents=True, exist_ok=True)
        self._venv.parent.mkdir(0o700, exist_ok=True)
        with open(self._venv.parent / f"{self._kind}.lock", "wb") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    self._pause("another installation")
            yield lock.fileno()

    def _remove_unused(self) -> None:
        for other in self._venv.parent.glob(f"{self._kind}-{'[0-9a-f]' * 12}"):
            ready = other / "ready"
            if not ready.exists() or ready.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)

    def _call(self, name: str, command: list[str], lock: int) -> None:
        with tempfile.TemporaryFile() as output:
            # It has the lock too, since it goes on writing if we are killed.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                start_new_session=True,
            )
            try:
                while process.poll() is None:
                    self._pause(name)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if process.returncode != 0:
                output.seek(0)
                lines = [line.strip() for line in short_lines(output.read())]
                said = " ".join(lines[-3:] if name == "pip" else lines[:4])
                raise self._failure(f"{name} failed: {said}")

    def _pause(self, awaited: str) -> None:
        if self._cancelled.wait(_POLL_SECONDS):
            raise CloudError("cloud_closed", "Installing the cloud's libraries was given up.")
        if time.monotonic() > self._deadline:
            raise self._failure(f"{awaited} did not end in {_INSTALL_SECONDS // 60} minutes.")

    def _failure(self, cause: str) -> CloudError:
        return CloudError(
            "cloud_libraries",
            f"Cannot install the libraries for {self._kind}: {cause} Mend that, or put a venv that "
            f"has nodeagent[{self._kind}]'s libraries at {self._venv.parent / self._kind}.",
        )
