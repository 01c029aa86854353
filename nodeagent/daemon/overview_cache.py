"""This node's last overview of the cluster, kept on disk for when no voter answers."""

import asyncio
import contextlib
import random
from pathlib import Path

import structlog

from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview
from nodeagent.codec import Codec, Malformed
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import OVERVIEW, GetOverview, LedgerReader
from nodeagent.files import write_durably
from nodeagent.gossip.driver import Gossip
from nodeagent.gossip.members import Member, MemberState
from nodeagent.model.hosts import Facts
from nodeagent.net.address import Address

# Every node refreshes after a change, and a hundred at once would hold up the leader. So beyond a
# few hosts they take their time, unless there are hosts that they have not heard of.
FEW_HOSTS = 20
DELAY_FOR_EACH_HOST = 0.12
TURN_FOR_EACH_HOST = 0.008
MAX_TURNS = 3
TIDY_EVERY = 10.0
_OVERVIEW: Codec[Overview] = Codec(Overview)

log = structlog.get_logger()


def _version(node: Node) -> object:
    return node.generation, node.follower.summary.hosts_version, node.follower.summary.voters


async def _once_steady(node: Node, hosts: int) -> object:
    """Waits its turn, and a few more while hosts keep coming. Gives the version by then."""
    for _ in range(MAX_TURNS):
        before = _version(node)
        await asyncio.sleep(TURN_FOR_EACH_HOST * hosts * random.uniform(0.5, 1.5))
        if _version(node) == before:
            break
    return _version(node)


def _member(facts: Facts) -> Member:
    return Member(facts.id, facts.name, Address(facts.ip, facts.port))


class OverviewCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.overview = Overview()
        self._fetched_for: object = None
        with contextlib.suppress(OSError, Malformed):
            self.overview = _OVERVIEW.decode(path.read_bytes())

    async def follow(self, driver: Driver, reader: LedgerReader, gossip: Gossip) -> None:
        node, members = driver.node, gossip.membership.members

        def lacks_hosts() -> bool:
            return node.follower.summary.hosts > len(members)

        while True:
            wanted_for = _version(node)
            if driver.leader is None or wanted_for == self._fetched_for:
                await driver.changed.wait(TIDY_EVERY)
                if driver.leader is not None and wanted_for == self._fetched_for:
                    self._tidy(gossip)
                continue
            delay = DELAY_FOR_EACH_HOST * (len(members) - FEW_HOSTS) * random.random()
            await driver.changed.until(lacks_hosts, delay, notified=True)
            wanted_for = await _once_steady(node, len(members))
            if replies := await reader.from_leader(OVERVIEW, GetOverview(with_work=False)):
                self.overview, self._fetched_for = replies[0], wanted_for
                gossip.vouch([_member(h.facts) for h in self.overview.members if not h.silent])
                self._tidy(gossip)
                await self._save()

    def _tidy(self, gossip: Gossip) -> None:
        """Gossip dials the ledger's hosts for ever, and no others that are gone."""
        hosts = {host.id: host.facts for host in self.overview.members}
        for member in list(gossip.membership.members.values()):
            if member.state in (MemberState.FAILED, MemberState.LEFT) and member.id not in hosts:
                gossip.forget(member.id)
        for facts in hosts.values():
            if facts.id not in gossip.membership.members:
                gossip.introduce(_member(facts))

    async def _save(self) -> None:
        try:
            await asyncio.to_thread(write_durably, self._path, _OVERVIEW.encode(self.overview))
        except OSError as error:
            log.warning("cannot save the overview", error=str(error))
