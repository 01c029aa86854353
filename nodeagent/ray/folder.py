"""The files through which a host's agent and its Ray parts tell each other things.

Files outlive either side, so an agent can restart without a part noticing.
"""

import contextlib
import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nodeagent.codec import Codec, Malformed
from nodeagent.model.reports import Progress
from nodeagent.ray.load import Load
from nodeagent.ray.orders import Part

T = TypeVar("T")
LABEL = "nodeagent.ray"
"""On our containers. Its value is the cluster's instance."""


@dataclass(frozen=True, slots=True)
class Outlook:
    """The cluster as this host's agent sees it."""

    node: str = ""
    ip: str = ""
    boot_id: str = ""
    draining: bool | None = None
    """None while the agent has yet to hear from a leader."""
    epoch: int = 0
    head: str | None = None
    head_ip: str | None = None
    acting: bool = False
    """This host holds the lease of `epoch`."""
    standby_ips: tuple[str, ...] = ()
    """Known only on a standby."""
    has_pools: bool = False


@dataclass(frozen=True, slots=True)
class Board:
    """What a part says of itself."""

    progress: Progress
    freshness: tuple[int, ...] = ()
    """Redis: greater for a later copy of Ray's state."""
    claim: str | None = None
    """Redis: `EPOCH/RANDOM` while it is the primary. It changes when Redis restarts."""


_OUTLOOK: Codec[Outlook] = Codec(Outlook)
_BOARD: Codec[Board] = Codec(Board)
LOAD: Codec[Load] = Codec(Load)


class RayFolder:
    """`ray/` in the state folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = path / "files"
        """Copies of `file_mounts` for containers. People write there, so they are never removed."""
        self._instances = path / "clusters"

    def of(self, instance: str) -> Path:
        return self._instances / instance

    def instances(self) -> list[str]:
        return os.listdir(self._instances) if self._instances.is_dir() else []

    def make(self, instance: str) -> Path:
        for folder in (self.path, self.files, self._instances, self.of(instance)):
            make_passable(folder)
        return self.of(instance)

    def outlook(self) -> Outlook:
        return _read(self.path / "outlook", _OUTLOOK) or Outlook()

    def write_outlook(self, outlook: Outlook) -> None:
        make_passable(self.path)
        _replace(self.path / "outlook", _OUTLOOK.encode(outlook))

    def board(self, instance: str, part: Part) -> Board | None:
        return _read(self.of(instance) / f"{part}.board", _BOARD)

    def write_board(self, instance: str, part: Part, board: Board) -> None:
        _replace(self.of(instance) / f"{part}.board", _BOARD.encode(board))

    def load(self, instance: str) -> Load | None:
        return _read(self.of(instance) / "load", LOAD)

    def write_load(self, instance: str, load: Load) -> None:
        _replace(self.of(instance) / "load", LOAD.encode(load))

    def nudge(self, instance: str, part: Part) -> Path:
        """A file that tells a failed part to try again now. The part removes it."""
        return self.of(instance) / f"{part}.nudge"


def make_passable(folder: Path) -> None:
    """Others can reach what is inside, but not list it."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o711)


def _read(path: Path, codec: Codec[T]) -> T | None:
    try:
        return codec.decode(path.read_bytes())
    except (OSError, Malformed):
        return None


def _replace(path: Path, data: bytes) -> None:
    """Not synced, since nothing here is of use after a reboot."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A host with a full disk must still follow the head. A reader that is unlucky reads again.
        draft.unlink(missing_ok=True)
        with open(path, "r+b") as file:
            file.write(data)
            file.truncate()
        return
    os.replace(draft, path)
