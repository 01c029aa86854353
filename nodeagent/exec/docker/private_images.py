"""Images that a user pulled with a login of their own. Every method blocks.

Docker lets anyone run an image that it has. So each of these has a folder, named by its id, with
a file for each user whom its registry has let in. Anyone else must pull it too.
"""

import contextlib
import os
from pathlib import Path

from nodeagent.files import sync_folder


class PrivateImages:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "exec" / "private-images"

    def allows(self, image: str, uid: int) -> bool:
        try:
            return str(uid) in os.listdir(self._path / image)
        except FileNotFoundError:
            return True

    def restrict(self, image: str) -> None:
        (self._path / image).mkdir(0o700, parents=True, exist_ok=True)
        sync_folder(self._path)

    def admit(self, image: str, uid: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._path / image / str(uid)).touch(0o600)
