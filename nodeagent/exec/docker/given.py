"""A container's label of the files that we made its owner's, so that they pass for no results."""

import base64
import json
import zlib
from collections.abc import Iterable
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from nodeagent.exec.docker.image_files import GO_FOLDER, File

GIVEN_LABEL = "nodeagent.given"

Given = dict[PurePosixPath, tuple[int, int] | None]
"""A file's size and mtime, and None for a folder."""


def label_of(files: Iterable[File]) -> str:
    stamps = {str(it.path): None if it.is_folder else (it.size, it.mtime) for it in files}
    return base64.b64encode(zlib.compress(json.dumps(stamps).encode())).decode()


def stamp_of(status: Any) -> tuple[int, float] | None:
    """Of Docker's lstat()."""
    mtime = datetime.fromisoformat(status["mtime"]).timestamp()
    return None if status["mode"] & GO_FOLDER else (status["size"], mtime)


def given_to(entry: Any) -> Given:
    """`entry` is Docker's description of a container."""
    try:
        label = entry["Config"]["Labels"][GIVEN_LABEL]
    except KeyError:
        return {}
    stamps = json.loads(zlib.decompress(base64.b64decode(label)))
    return {PurePosixPath(path): (it[0], it[1]) if it else None for path, it in stamps.items()}
