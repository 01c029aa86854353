"""The state folder: who this node is, and which cluster it belongs to.

The identity is written last and removed first, so a crash leaves a whole member or none.
"""

import fcntl
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Refusal, newer_format
from nodeagent.files import sync_folder, write_durably
from nodeagent.ledger.store import Store
from nodeagent.net.keys import KeyRing

FORMAT = 2
_OWN_NAMES = (
    "identity",
    "ledger.db",
    "peers",
    "overview",
    "progress",
    "proxy",
    "history",
    "uploads",
    "upload-records",
    "exec",
    "work",
    "ray",
    "left",
    "superseded.backup",
)


@dataclass(frozen=True, slots=True)
class _Header:
    format: int


@dataclass(frozen=True, slots=True)
class Identity:
    format: int
    cluster_id: str
    node_id: str
    keys: KeyRing
    fingerprint: str


_HEADER: Codec[_Header] = Codec(_Header)
_IDENTITY: Codec[Identity] = Codec(Identity)


class StateFolder:
    def __init__(self, path: Path) -> None:
        """Takes the folder for this process alone."""
        self.path = path
        self.ledger, self.peers = path / "ledger.db", path / "peers"
        self.overview, self.uploads = path / "overview", path / "uploads"
        self.upload_records = path / "upload-records"
        self.superseded = path / "superseded.backup"
        self._identity, self._left = path / "identity", path / "left"
        try:
            if not self.exists_at(path):
                _refuse_if_crowded(path)
            path.mkdir(0o711, parents=True, exist_ok=True)
            # Tasks of other users must be able to reach their working folders inside it.
            if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o011 != 0o011:
                path.chmod(mode | 0o011)
            self._lock = os.open(path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(
                "state_in_use",
                f"Another agent is using {path}; stop it, or give this one its own --state-dir.",
            ) from None
        except OSError as error:
            raise Refusal(
                "bad_state_dir",
                f"Cannot use the state folder {path} ({error.strerror}); "
                "run as its owner, or choose another with --state-dir.",
            ) from None

    @staticmethod
    def exists_at(path: Path) -> bool:
        """Whether an agent has used this folder."""
        return any((path / name).exists() for name in ("lock", "exec/format"))

    def read_identity(self) -> Identity | None:
        try:
            data = self._identity.read_bytes()
            if (found := _HEADER.decode(data).format) > FORMAT:
                raise newer_format(self.path, found, FORMAT)
            Store.refuse_if_newer(self.ledger)
            return _IDENTITY.decode(data)
        except FileNotFoundError:
            return None
        except (OSError, Malformed) as error:
            raise Refusal(
                "damaged_identity",
                f"Cannot read {self._identity} ({error}); run `nodeagent reset` and join this "
                "host again, which keeps its running jobs.",
            ) from None

    def write_identity(self, identity: Identity) -> None:
        self._left.unlink(missing_ok=True)
        write_durably(self._identity, _IDENTITY.encode(identity))

    @property
    def has_left(self) -> bool:
        """The operator took this host out, so a token file must not put it back."""
        return self._left.exists()

    def clear(self, left: bool = False) -> None:
        """Forgets the cluster. Attempts and their logs stay."""
        if left:
            self._left.touch()
        self._identity.unlink(missing_ok=True)
        sync_folder(self.path)
        Store.delete(self.ledger)
        self.peers.unlink(missing_ok=True)
        self.overview.unlink(missing_ok=True)
        shutil.rmtree(self.path / "proxy", ignore_errors=True)  # That ends the proxy.


def _refuse_if_crowded(path: Path) -> None:
    """The agent replaces and deletes what has its names, so they must not be someone else's."""
    if taken := [name for name in _OWN_NAMES if os.path.lexists(path / name)]:
        raise Refusal(
            "bad_state_dir",
            f"{path} is not a state folder, and its {taken[0]} would be overwritten; "
            "give --state-dir a new or empty folder.",
        )
