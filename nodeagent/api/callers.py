"""The user behind a connection's uid. Finding out may take a directory server, which may hang."""

import os
import pwd
from dataclasses import dataclass

from nodeagent import clock
from nodeagent.errors import Refusal
from nodeagent.exec.accounts import uses_directory
from nodeagent.exec.lookups import Hung, Lookups
from nodeagent.model.launch import Owner

FRESH_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class SocketPeer:
    uid: int
    gid: int


class Callers:
    def __init__(self) -> None:
        self._lookups = Lookups("this host")
        self._known: dict[SocketPeer, tuple[float, Owner]] = {}

    async def identify(self, peer: SocketPeer) -> Owner | Refusal:
        """While the directory is away, someone who has called before is who they were then."""
        found_at, owner = self._known.get(peer, (0.0, None))
        if owner is None or clock.now() - found_at > FRESH_SECONDS:
            try:
                found = await self._lookups(_owner_of, peer)
            except Hung:
                found = None
            if found is None:
                message = f"The directory of users does not say who uid {peer.uid} is; try again."
                return owner or Refusal("unreachable", message)
            owner = found
            self._known[peer] = (clock.now(), owner)
        return owner

    def close(self) -> None:
        self._lookups.close()


def _owner_of(peer: SocketPeer) -> Owner | None:
    admin = peer.uid in (0, os.geteuid())
    try:
        user = pwd.getpwuid(peer.uid)
    except KeyError:
        nameless = Owner(str(peer.uid), peer.uid, peer.gid, admin)
        return None if uses_directory() and not admin else nameless
    return Owner(user.pw_name, peer.uid, user.pw_gid, admin)
