"""Docker's named volumes, and the labels that say whose they are."""

import os
from typing import Any

from nodeagent.exec.docker.engine import Engine

OWNER_LABEL = "nodeagent.owner"
SHARED_LABEL = "nodeagent.shared"
DEFAULT_LABEL = "nodeagent.default"
"""On one that was made for the host's `volumes` setting."""


async def ensure(engine: Engine, name: str, labels: dict[str, str]) -> tuple[Any, bool]:
    """Docker's description of it, and whether it is new and has these labels."""
    if volume := await engine.find(f"/volumes/{name}"):
        return volume, False
    await engine.call("POST", "/volumes/create", body={"Name": name, "Labels": labels})
    # Another user's job may have made it first.
    volume = await engine.call("GET", f"/volumes/{name}")
    return volume, volume.get("Labels") == labels


def is_empty(path: str) -> bool:
    with os.scandir(path) as entries:
        return not any(entries)
