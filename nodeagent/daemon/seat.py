"""This agent's seat in one cluster: transport, gossip and node, connected to each other."""

import asyncio
import random
import time

import structlog

from nodeagent import __version__, clock
from nodeagent.background import Background
from nodeagent.cluster.messages import Condition
from nodeagent.cluster.node import Node, NodeEnvironment
from nodeagent.daemon import machine
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.folder import Identity, StateFolder
from nodeagent.daemon.history.copying import Copier
from nodeagent.daemon.history.local import History
from nodeagent.daemon.history.log_copies import LogCopier
from nodeagent.daemon.key_store import KeyStore
from nodeagent.daemon.logs import Logs
from nodeagent.daemon.overview_cache import OverviewCache
from nodeagent.daemon.queries import LedgerReader
from nodeagent.daemon.query_service import QueryService
from nodeagent.daemon.reachability import Permits, Prober
from nodeagent.daemon.recovery_service import RecoveryService
from nodeagent.daemon.results import Results
from nodeagent.daemon.sessions import Sessions
from nodeagent.daemon.superseded import keep_after_recovery
from nodeagent.daemon.uploads import Uploads
from nodeagent.daemon.worker import Worker
from nodeagent.doctor.service import DoctorService
from nodeagent.election.lease import Mode
from nodeagent.exec.distributed import port_is_free
from nodeagent.gossip.driver import Gossip
from nodeagent.gossip.members import Member, MemberState
from nodeagent.history.store import path_in
from nodeagent.ledger.records import Stored
from nodeagent.ledger.store import Store
from nodeagent.levels import LEVEL
from nodeagent.model.hosts import Facts, Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import AttemptReport
from nodeagent.net.address import Address, route_source
from nodeagent.net.transport import Port, Transport
from nodeagent.pools.autoscaler import Autoscaler
from nodeagent.ray.host import RayHost
from nodeagent.ray.leading import Leading
from nodeagent.ray.scaling import Scaling
from nodeagent.settings import Settings
from nodeagent.state.commands import Erase

DESCRIBE_EVERY = 1.0
CHECK_ADDRESS_EVERY = 5.0
ROUTES_SAMPLED = 6
PART_WITHIN = 3.0
_UP = (MemberState.ALIVE, MemberState.SUSPECT)

log = structlog.get_logger()


class Seat:
    def __init__(
        self,
        settings: Settings,
        folder: StateFolder,
        identity: Identity,
        ledger: tuple[Store, Stored],
        port: Port,
        address: Address,
        worker: Worker,
        background: Background,
    ) -> None:
        self.settings, self.address = settings, address
        self.cluster_id, self._fingerprint = identity.cluster_id, identity.fingerprint
        self.id, self._worker, self._port = identity.node_id, worker, port
        self._background = background = background.child()
        self.directory = OverviewCache(folder.overview)
        self.leaderless_since: float | None = time.time()
        self.transport = Transport(port, identity.cluster_id, self.id, identity.keys, background)
        me = Member(self.id, settings.name, address)
        self.gossip = Gossip(self.transport, me, folder.peers, background, self._member_changed)
        store, stored = ledger
        environment = NodeEnvironment(random.Random(), time.time, port_is_free)
        if (lease := worker.executor.lease) is None:
            # A deadline that could not be read cannot be shortened, so it is ended.
            worker.fence.set(0, 0.0)
        self.node = Node(self._facts(), stored, worker.reconciler, lease, environment, clock.now())
        self.driver = Driver(
            self.node,
            store,
            self.transport,
            self.address_of,
            worker.fence,
            lambda action: worker.act(action, self.address.host),
            lambda old: keep_after_recovery(folder.superseded, identity.cluster_id, old),
            background,
        )
        self._prober = Prober(self.driver, port)
        self._permits = Permits(folder.path, machine.boot_id(settings), self.driver, self.directory)
        self.transport.on_call(self._prober.called_from)
        self.driver.on_step = self._stepped
        self.calls = calls = Calls(self.transport, self.address_of, background)
        self.history = History(path_in(folder.path, self.cluster_id), settings.name)
        self._copier = Copier(self.history, self.node, calls, self.history_peers, self._describe)
        self.driver.before_snapshot = self.history.flush
        QueryService(self.driver, self.history, calls)
        self.reader = LedgerReader(self.driver, calls, self._likely_voters)
        self.keys = KeyStore(settings.name, folder, identity, self.transport, calls)
        self._witness = RecoveryService(identity.cluster_id, folder.path, self.driver, calls)
        self.logs = Logs(worker.executor, calls, self.reader)
        self.results = Results(worker, calls, self.reader, self.hosts)
        self.sessions = Sessions(worker.executor, self.transport, calls, background)
        self.uploads = Uploads(folder.uploads, self.id, calls, self.peers_up)
        DoctorService(settings, worker.executor, self.transport, calls)
        self._ray_leading = Leading(self.driver, calls)
        self._autoscaler = Autoscaler(self.driver, Scaling(self.driver, calls), background)
        self._ray = RayHost(
            settings, self.driver, calls, self.reader, self.directory, self.address_of
        )

    async def start(self) -> None:
        worker, spawn = self._worker, self._background.spawn
        worker.on_report, worker.on_change = self._report, self._describe
        worker.fetch_upload = self.uploads.fetch
        await self.transport.start()
        await self.gossip.start()
        self._describe()
        spawn(self.directory.follow(self.driver, self.reader, self.gossip))
        spawn(self.uploads.look_after(self.driver, self.reader))
        spawn(self._keep_describing())
        spawn(self._narrate())
        spawn(self.history.keep_writing())
        spawn(self.history.keep_within_bounds())
        spawn(self._copier.run())
        spawn(LogCopier(self.history, self.driver, self.calls).run())
        spawn(self._prober.run())
        spawn(self._permits.run())
        spawn(self._witness.recall_results(self.reader))
        spawn(self._ray.attend(self._describe))
        spawn(self._ray.keep_tidy())
        spawn(self._ray_leading.keep_head_fit())
        spawn(self._autoscaler.attend())
        if self.settings.advertise is None and self._port.address.is_wildcard:
            spawn(self._follow_route())

    async def part(self, mode: Mode) -> None:
        """Sees to the lease and hands over the ledger, if the cluster answers in time."""
        self.node.follower.part(mode, clock.now())
        self.driver.poke()
        give_up_at = clock.now() + PART_WITHIN
        while not self.node.may_stop and clock.now() < give_up_at:
            if clock.now() - self.node.follower.heard_at > PART_WITHIN:
                return
            await self.driver.changed.wait(0.05)

    async def close(self) -> None:
        self._worker.detach()
        await self.keys.close()
        await self.gossip.close()
        await self.transport.close()
        await self.driver.close()
        await self._background.close()

    def _stepped(self, for_history: list[Job | Erase]) -> None:
        self.history.take(for_history)
        self._copier.stepped(wrote=bool(for_history))
        self._prober.stepped()
        self._permits.stepped()

    # Who is where.

    def address_of(self, node: str) -> Address | None:
        if member := self.gossip.membership.members.get(node):
            return member.address
        host = self.node.replica.state.hosts.get(node) or self.directory.overview.host(node)
        return Address(host.facts.ip, host.facts.port) if host else None

    def name_of(self, node: str | None) -> str | None:
        member = self.gossip.membership.members.get(node or "")
        return member.name if member else node

    def host_name(self, node: str) -> str:
        """Also for a node that gossip does not know."""
        host = self.node.replica.state.hosts.get(node) or self.directory.overview.host(node)
        return host.name if host else self.name_of(node) or node

    @property
    def voters(self) -> tuple[str, ...]:
        return self.node.follower.summary.voters or self.directory.overview.voters

    def hosts(self) -> list[Host]:
        """All of the cluster's, also those that are off, as last heard from the leader."""
        return [view.host for view in self.directory.overview.hosts if not view.host.left]

    def peers_up(self) -> list[str]:
        """Voters first."""
        members = self.gossip.membership.members.values()
        up = [member.id for member in members if member.state in _UP and member.id != self.id]
        return sorted(up, key=lambda node: node not in self.voters)

    def history_peers(self) -> list[str]:
        """Those that are up, and not of a release that keeps no history."""
        hosts = (*self.hosts(), *self.node.replica.state.hosts.values())
        levels = {host.id: host.facts.level for host in hosts}
        return [node for node in self.peers_up() if levels.get(node, LEVEL) >= 2]

    def _likely_voters(self) -> set[str]:
        return {self.id, *self.voters, *self.node.raft.log.roster.voters}

    def _member_changed(self, member: Member) -> None:
        if member.id != self.id:
            log.info(f"node {member.state}", node=member.name, address=str(member.address))
            self.node.see_peer(member.id, member.state in _UP, clock.now())
            self.driver.poke()

    async def _follow_route(self) -> None:
        while True:
            peers = [m.address for m in self.gossip.membership.members.values() if m.id != self.id]
            # A few from all over the list mostly show that nothing has changed.
            few = peers[:: 1 + len(peers) // ROUTES_SAMPLED]
            address = route_source(self._port.address, few) if peers else None
            if address != self.address and few != peers:
                address = route_source(self._port.address, peers)
            if address is not None and address != self.address:
                log.info("address changed", old=str(self.address), new=str(address))
                self.address = address
                self.gossip.move(address)
                self._describe()
            await asyncio.sleep(CHECK_ADDRESS_EVERY if address else DESCRIBE_EVERY)

    # What this host says of itself.

    def _facts(self) -> Facts:
        settings = self.settings
        return Facts(
            id=self.id,
            name=settings.name,
            ip=self.address.host,
            port=self.address.port,
            fingerprint=self._fingerprint,
            head_priority=settings.head_priority,
            labels=settings.labels,
            resources=self._worker.executor.resources,
            version=__version__,
            level=LEVEL,
        )

    def _describe(self) -> None:
        executor = self._worker.executor
        faults = (self._worker.fence.fault, self.driver.disk_fault, executor.disk_fault)
        notices = (*filter(None, (*faults, self.history.fault)), *executor.notices)
        condition = Condition(
            executor.surveyed,
            head_rank=self._ray.head_rank,
            use=executor.gpu_use,
            notices=notices,
            progress=self._ray.progress,
            disk_fault=executor.disk_fault,
            lacks_history=self._copier.lacks_history,
            ledger_fault=self.driver.disk_fault,
        )
        self.node.follower.describe(self._facts(), condition)
        self.driver.poke()

    async def _keep_describing(self) -> None:
        while True:
            await asyncio.sleep(DESCRIBE_EVERY)
            self._describe()

    def _report(self, report: AttemptReport) -> None:
        self.node.follower.observe(report)
        self.driver.poke()

    async def _narrate(self) -> None:
        leader, refusal = None, None
        head: tuple[str | None, int] = (None, 0)
        while True:
            beat = self.node.follower.beat
            if self.driver.leader != leader:
                leader = self.gossip.membership.leader = self.driver.leader
                self.leaderless_since = None if leader else time.time()
                log.info("new leader" if leader else "no leader", leader=self.name_of(leader))
            if beat and (lease := beat.summary.lease) and (lease.node, lease.epoch) != head:
                head = (lease.node, lease.epoch)
                event = "new head" if lease.node else "no head"
                log.info(event, head=self.name_of(lease.node), epoch=lease.epoch)
            if beat and beat.refusal != refusal and (refusal := beat.refusal):
                log.warning("not admitted", reason=refusal.message)
            await self.driver.changed.wait()
