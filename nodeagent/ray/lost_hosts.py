"""When it is safe to tell Ray that a host is lost, which ends its actors.

- No agent has heard its agent, and its kernel has answered none of our probes for `PATIENCE`.
- That time counts only while we reach at least half of the hosts, since we may be the ones cut off.
- Just before the call, its raylet's port is tried too (`parts/inside/nodeagent_sign_off.py`).

Every other fault is left to Ray's own health checks.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from nodeagent.cluster.reachability import HostProbes, Suspect
from nodeagent.gossip.members import Member, MemberState

PATIENCE = 11.0
"""So that a link that is down for ten seconds ends nothing, as in stock Ray."""
WATCHED_FOR = 600.0
"""A host that has been silent for longer is off, and says nothing about our own network."""
FORGOTTEN_WATCHED_FOR = 60.0
"""A host that the cloud has taken back is forgotten within seconds, long before Ray misses it."""


@dataclass(frozen=True, slots=True)
class _Absence:
    suspect: Suspect
    is_failed: bool
    forgotten_at: float | None = None


class LossWatch:
    """Its driver tries each of `suspects` about once a second, and says what it sees."""

    def __init__(self) -> None:
        self._probes = HostProbes()
        self._absent: dict[str, _Absence] = {}
        self._silent: set[str] = set()
        self._off: set[str] = set()
        self._listed = 0
        self._cut_off_at = -math.inf

    @property
    def suspects(self) -> list[Suspect]:
        return self._probes.suspects

    def observe(self, members: Collection[Member], now: float) -> None:
        """`members` is gossip's list, with this host in it."""
        missed = [each for each in members if each.state is not MemberState.ALIVE]
        self._off &= {each.id for each in missed}
        forgotten = self._forgotten(members, now)
        self._absent = forgotten | {
            each.id: _Absence(
                Suspect(each.id, each.address.host, each.address.port), not each.is_live
            )
            for each in missed
            if each.id not in self._off
        }
        self._listed = len(members) - len(self._off)
        self._silent &= self._absent.keys() - forgotten.keys()
        self._probes.watch((each.suspect for each in self._absent.values()), now)

    def _forgotten(self, members: Collection[Member], now: float) -> dict[str, _Absence]:
        """Those that were absent, are no longer listed, and whose address no other host has."""
        ids, ips = {each.id for each in members}, {each.address.host for each in members}
        kept = {}
        for node, each in self._absent.items():
            since = now if each.forgotten_at is None else each.forgotten_at
            is_gone = node not in ids and each.suspect.ip not in ips
            if is_gone and now - since < FORGOTTEN_WATCHED_FOR:
                kept[node] = _Absence(each.suspect, True, since)
        return kept

    def probed(self, suspect: Suspect, answered: bool, now: float) -> None:
        self._probes.probed(suspect, answered, now)
        if answered:
            self._silent.discard(suspect.node)
        elif self._absent[suspect.node].forgotten_at is None:
            self._silent.add(suspect.node)

    def lost(self, now: float) -> tuple[str, ...]:
        """Their addresses. Call it after each round of probes."""
        if 2 * len(self._silent) > self._listed:
            self._cut_off_at = now
        silences = self._probes.unreached(now)
        self._off |= {each.node for each in silences if each.seconds > WATCHED_FOR}
        return tuple(
            self._absent[each.node].suspect.ip
            for each in silences
            if self._absent[each.node].is_failed
            and min(each.seconds, now - self._cut_off_at) >= PATIENCE
        )
