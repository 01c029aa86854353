"""Where an engine keeps its images. With the containerd store, `docker info` does not say."""

import contextlib
import os
import tomllib
from pathlib import Path
from typing import Any

from nodeagent.exec.docker.engine import listener_pid

_CONFIG = Path("/etc/containerd/config.toml")
_DEFAULT_ROOT = "/var/lib/containerd"
_DATABASE = "/io.containerd.metadata.v1.bolt/meta.db"


def image_folders(info: Any) -> list[Path]:
    """Each may be a disk of its own. Those that the agent cannot see are left out. Blocks."""
    if not info.get("DockerRootDir"):
        return []
    root, driver = Path(info["DockerRootDir"]), str(info.get("Driver"))
    inside = [driver]
    if ["driver-type", "io.containerd.snapshotter.v1"] in (info.get("DriverStatus") or ()):
        root = _containerd_root((info.get("Containerd") or {}).get("Address") or "", root)
        inside = ["io.containerd.content.v1.content", f"io.containerd.snapshotter.v1.{driver}"]
    found = [root / name for name in inside if os.path.exists(root / name)]
    return found or ([root] if os.path.exists(root) else [])


def _containerd_root(address: str, dockers_root: Path) -> Path:
    """Engines before Docker 27 give no address."""
    with contextlib.suppress(OSError):
        if address and (root := _root_in_use(address)):
            return root
    if address.endswith("/docker/containerd/containerd.sock"):  # dockerd has started its own.
        return dockers_root / "containerd/daemon"
    try:
        return Path(tomllib.loads(_CONFIG.read_text()).get("root") or _DEFAULT_ROOT)
    except (OSError, ValueError, TypeError):
        return Path(_DEFAULT_ROOT)


def _root_in_use(address: str) -> Path | None:
    """By the database that it holds open, whichever flag or file chose the place. Needs root."""
    for descriptor in Path(f"/proc/{listener_pid(address)}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (path := os.readlink(descriptor)).endswith(_DATABASE):
                return Path(path.removesuffix(_DATABASE))
    return None
