"""This node's part in telling a lost host from a missing agent: probes out, and permits in."""

import asyncio
import contextlib
from pathlib import Path

import structlog

from nodeagent import clock
from nodeagent.cluster.reachability import PROBE_EVERY, Suspect
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.overview_cache import OverviewCache
from nodeagent.exec.folder import name_of
from nodeagent.exec.keeper.peers import write_peers
from nodeagent.exec.keeper.permit import write_confirmation
from nodeagent.exec.pausing import peers_path, permit_path
from nodeagent.exec.threads import Threads
from nodeagent.net.address import Address
from nodeagent.net.port import Port

# Nothing listens there, so a kernel refuses even when a frozen agent's backlog is full.
_CLOSED_PORT = 0

log = structlog.get_logger()


class Prober:
    def __init__(self, driver: Driver, port: Port) -> None:
        self._probes, self._port = driver.node.follower.probes, port
        self._wanted = asyncio.Event()
        self._frozen: set[Suspect] = set()
        """Those whose port accepts, though their agent says nothing."""

    def stepped(self) -> None:
        if self._probes.suspects:
            self._wanted.set()

    def called_from(self, source: Address) -> None:
        self._probes.heard_from(source.host, clock.now())

    async def run(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            suspects = self._probes.suspects
            self._frozen.intersection_update(suspects)
            await asyncio.gather(asyncio.sleep(PROBE_EVERY), *map(self._probe, suspects))
            self.stepped()

    async def _probe(self, suspect: Suspect) -> None:
        ports = [suspect.port, *([_CLOSED_PORT] if suspect in self._frozen else [])]
        answers = await asyncio.gather(*(self._answers(suspect, port) for port in ports))
        self._probes.probed(suspect, any(answers), clock.now())

    async def _answers(self, suspect: Suspect, port: int) -> bool:
        try:
            with self._port.socket_towards(Address(suspect.ip, suspect.port)) as link:
                async with asyncio.timeout(PROBE_EVERY):
                    await asyncio.get_running_loop().sock_connect(link, (suspect.ip, port))
        except ConnectionRefusedError:
            return True
        except OSError:
            return False
        self._frozen.add(suspect)
        return True


class Permits:
    """Passes the leader's confirmations, and the cluster's addresses, on to the keepers."""

    def __init__(self, state_dir: Path, boot_id: str, driver: Driver, cache: OverviewCache) -> None:
        self._permit_path, self._peers_path = permit_path(state_dir), peers_path(state_dir)
        self._boot_id, self._cache = boot_id, cache
        self._follower = driver.node.follower
        self._wanted = asyncio.Event()
        self._confirmed_at: float | None = None
        self._peers_as_of: object = None

    def stepped(self) -> None:
        if self._follower.reconciler.attempts and self._follower.confirmed_at != self._confirmed_at:
            self._wanted.set()

    async def run(self) -> None:
        follower = self._follower
        # Its own, so that no slow write of another part delays a permit.
        with contextlib.closing(Threads("permits", 1)) as disk:
            while True:
                self._wanted.clear()
                self._confirmed_at = at = follower.confirmed_at
                doubtful = [name_of(key) for key in follower.doubtful]
                try:
                    # Also the first time, which takes the file's room before the disk can fill.
                    await disk(write_confirmation, self._permit_path, self._boot_id, at, doubtful)
                    await self._write_peers(disk)
                except OSError as error:
                    log.debug("permit_not_written", error=str(error))
                await self._wanted.wait()

    async def _write_peers(self, disk: Threads) -> None:
        overview, facts = self._cache.overview, self._follower.facts
        if overview.host(facts.id) is None or self._peers_as_of == overview.freshness:
            return
        others = (host for host in overview.members if host.id != facts.id)
        peers = [(host.joined, host.facts.ip, host.facts.port) for host in others]
        await disk(write_peers, self._peers_path, overview.freshness, facts.ip, peers)
        self._peers_as_of = overview.freshness
