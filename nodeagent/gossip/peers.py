"""The peers file, from which a restarted node finds its cluster again."""

from dataclasses import dataclass
from pathlib import Path

import structlog

from nodeagent.codec import Codec, Malformed
from nodeagent.files import write_durably
from nodeagent.gossip.members import Member

FORMAT_VERSION = 1

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class SavedPeers:
    version: int
    members: tuple[Member, ...] = ()
    forgotten: tuple[str, ...] = ()


_PEERS: Codec[SavedPeers] = Codec(SavedPeers)


def load_peers(path: Path) -> SavedPeers:
    """A file that cannot be used counts as empty, since the peers call this node in any case."""
    try:
        peers = _PEERS.decode(path.read_bytes())
        if peers.version == FORMAT_VERSION:
            return peers
        problem = f"its format is {peers.version}, and this release reads {FORMAT_VERSION}"
    except FileNotFoundError:
        return SavedPeers(FORMAT_VERSION)
    except (OSError, Malformed) as error:
        problem = str(error)
    log.warning("ignoring the peers file", path=str(path), cause=problem)
    return SavedPeers(FORMAT_VERSION)


def save_peers(path: Path, peers: SavedPeers) -> None:
    """Blocks, and raises OSError."""
    write_durably(path, _PEERS.encode(peers))
