"""Who is where: the other nodes' names and addresses, from gossip or else from the ledger."""

from collections.abc import Mapping

from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.overview_cache import OverviewCache
from nodeagent.gossip.driver import Gossip
from nodeagent.gossip.members import Member, MemberState
from nodeagent.levels import LEVEL
from nodeagent.model.hosts import Host
from nodeagent.net.address import Address

UP = (MemberState.ALIVE, MemberState.SUSPECT)


class Peers:
    """Nodes go by their ids. Nothing here waits, and any answer may be out of date."""

    def __init__(self, node: Node, gossip: Gossip, cache: OverviewCache) -> None:
        self._node, self._gossip, self._cache = node, gossip, cache

    @property
    def members(self) -> Mapping[str, Member]:
        """As gossip knows them, this node among them."""
        return self._gossip.membership.members

    @property
    def last_overview(self) -> Overview:
        """It has hosts, and no work."""
        return self._cache.overview

    @property
    def voters(self) -> tuple[str, ...]:
        return self._node.follower.summary.voters or self.last_overview.voters

    def address_of(self, node: str) -> Address | None:
        if member := self.members.get(node):
            return member.address
        host = self._host(node)
        return Address(host.facts.ip, host.facts.port) if host else None

    def name_of(self, node: str) -> str:
        known = self._host(node) or self.members.get(node)
        return known.name if known else node

    def hosts(self) -> list[Host]:
        """All of the cluster's, also those that are off."""
        return self.last_overview.members

    def up(self) -> list[str]:
        """The other nodes, voters first."""
        up = [m.id for m in self.members.values() if m.state in UP and m.id != self._node.id]
        return sorted(up, key=lambda node: node not in self.voters)

    def with_history(self) -> list[str]:
        """Those that are up, and not of a release that keeps no history."""
        hosts = (*self.hosts(), *self._node.replica.state.hosts.values())
        levels = {host.id: host.facts.level for host in hosts}
        return [node for node in self.up() if levels.get(node, LEVEL) >= 2]

    def voters_with_history(self) -> list[str]:
        others = self.likely_voters() - {self._node.id}
        return [node for node in self.with_history() if node in others]

    def likely_voters(self) -> set[str]:
        return {self._node.id, *self.voters, *self._node.raft.log.roster.voters}

    def udp_blocked(self) -> list[str]:
        """By name."""
        return sorted(map(self.name_of, self._gossip.membership.udp_blocked()))

    def _host(self, node: str) -> Host | None:
        return self._node.replica.state.hosts.get(node) or self.last_overview.host(node)
