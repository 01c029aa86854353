"""Builds, starts and stops the parts that an agent has while it is in one cluster."""

import asyncio
import random
import time
from collections.abc import Sequence

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cluster.node import Node, NodeEnvironment
from nodeagent.cluster.planner import CapacityPlanner
from nodeagent.daemon import machine
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Chore, Feature, FeatureContext
from nodeagent.daemon.folder import Identity, StateFolder
from nodeagent.daemon.history.copying import Copier
from nodeagent.daemon.history.lists import WholeHistory
from nodeagent.daemon.history.local import History
from nodeagent.daemon.history.log_copies import LogCopier
from nodeagent.daemon.host_faults import HostFaults
from nodeagent.daemon.host_reporter import HostReporter, first_facts
from nodeagent.daemon.key_store import KeyStore
from nodeagent.daemon.logs import Logs
from nodeagent.daemon.moves import MoveCustodian, MoveSource
from nodeagent.daemon.overview_cache import OverviewCache
from nodeagent.daemon.peers import UP, Peers
from nodeagent.daemon.ports import PortStreams
from nodeagent.daemon.queries import LedgerReader
from nodeagent.daemon.query_service import QueryService
from nodeagent.daemon.reachability import Permits, Prober
from nodeagent.daemon.recovery_service import RecoveryService
from nodeagent.daemon.results import Results
from nodeagent.daemon.services import Services
from nodeagent.daemon.sessions import Sessions
from nodeagent.daemon.ssh_keys import SSH_KEYS, own_ssh_keys
from nodeagent.daemon.sshd import SshdPreparer
from nodeagent.daemon.status import StatusReader
from nodeagent.daemon.superseded import keep_after_recovery
from nodeagent.daemon.sweep_queries import SweepQueries
from nodeagent.daemon.uploads import Uploads
from nodeagent.daemon.worker import Worker
from nodeagent.election.lease import Mode
from nodeagent.exec.distributed import port_is_free
from nodeagent.gossip.driver import Gossip
from nodeagent.gossip.members import Member
from nodeagent.history.store import path_in
from nodeagent.ledger.records import Stored
from nodeagent.ledger.store import Store
from nodeagent.model.jobs import Erasure, Job
from nodeagent.net.address import Address, own_addresses
from nodeagent.net.token import JoinToken
from nodeagent.net.transport import Port, Transport
from nodeagent.settings import Settings

HAND_OVER_WITHIN = 3.0
ADDRESSES_IN_A_TOKEN = 4

log = structlog.get_logger()


class Runtime:
    """Only what begins or ends a membership holds one. Everything else is given `services`."""

    def __init__(
        self,
        settings: Settings,
        folder: StateFolder,
        identity: Identity,
        ledger: tuple[Store, Stored],
        port: Port,
        address: Address,
        worker: Worker,
        features: Sequence[Feature],
        background: Background,
    ) -> None:
        cluster_id, me, executor = identity.cluster_id, identity.node_id, worker.executor
        store, stored = ledger
        self._worker, self._settings, self._port = worker, settings, port
        self._background = background = background.child()

        # The protocols.
        self._transport = transport = Transport(port, cluster_id, me, identity.keys, background)
        member = Member(me, settings.name, address)
        self.gossip = gossip = Gossip(transport, member, folder.peers, background, self._see)
        if (lease := executor.lease) is None:
            # A deadline that could not be read cannot be shortened, so it is ended.
            worker.fence.set(0, 0.0)
        planner = next((each.PLANNER for each in features if each.PLANNER), CapacityPlanner)
        environment = NodeEnvironment(random.Random(), time.time, port_is_free, planner)
        facts = first_facts(settings, identity, address, worker)
        node = Node(facts, stored, worker.reconciler, lease, environment, clock.now())
        cache = OverviewCache(folder.overview)
        peers = Peers(node, gossip, cache)
        self.driver = driver = Driver(
            node,
            store,
            transport,
            peers.address_of,
            worker.fence,
            lambda action: worker.act(action, node.follower.facts.ip),
            lambda old: keep_after_recovery(folder.superseded, cluster_id, old),
            background,
        )
        calls = Calls(transport, peers.address_of, background)
        reader = LedgerReader(driver, calls, peers.likely_voters)
        self.cluster = cluster = Cluster(cluster_id, driver, reader, calls, peers)

        # What follows each step of the node.
        prober = Prober(driver, port)
        permits = Permits(folder.path, machine.boot_id(settings), driver, cache)
        history = History(path_in(folder.path, cluster_id), settings.name)
        copier = Copier(history, node, calls, peers.with_history, lambda: self._reporter.report())
        self._reporter: HostReporter = HostReporter(driver, worker, history, copier, features)

        def stepped(for_history: list[Job | Erasure]) -> None:
            history.take(for_history)
            copier.stepped(wrote=bool(for_history))
            prober.stepped()
            permits.stepped()

        driver.on_step, driver.before_snapshot = stepped, history.flush
        transport.on_call(prober.called_from)

        # What the API and the other agents use.
        whole_history = WholeHistory(history, copier, calls, peers.voters_with_history)
        QueryService(driver, history, whole_history, features).serve(calls)
        SweepQueries(driver, history).serve(calls)
        recovery = RecoveryService(cluster, folder.path, driver)
        recovery.serve(calls)
        calls.serve(SSH_KEYS, own_ssh_keys)
        MoveSource(worker).serve(calls)
        MoveCustodian(worker, cluster).serve()
        uploads = Uploads(folder.uploads, folder.upload_records, cluster, driver)
        self.services = Services(
            cluster,
            StatusReader(cluster, driver, transport, features),
            KeyStore(settings.name, folder, identity, transport, calls),
            Logs(executor, cluster),
            Results(worker, cluster),
            Sessions(executor, transport, calls, background),
            PortStreams(executor, transport, calls, background),
            SshdPreparer(executor, calls),
            uploads,
            HostFaults(executor, calls),
        )

        self._chores: list[Chore] = [
            lambda: cache.follow(driver, reader, gossip),
            uploads.look_after,
            self._reporter.keep_reporting,
            self._reporter.stalls.run,
            lambda: self._reporter.keep_announcing(peers),
            self._log_changes,
            history.keep_writing,
            history.keep_within_bounds,
            copier.run,
            LogCopier(history, driver, calls).run,
            prober.run,
            permits.run,
            recovery.recall_results,
        ]
        if settings.advertise is None and port.address.is_wildcard:
            self._chores.append(lambda: self._reporter.follow_route(port.address, gossip))
        context = FeatureContext(
            cluster, driver, executor, uploads, transport, background, self._reporter.report,
            self.token,
        )  # fmt: skip
        for feature in features:
            self._chores += feature.join(context)

    @property
    def address(self) -> Address:
        return self._reporter.address

    @property
    def meets_other_keys(self) -> bool:
        return self._transport.meets_other_keys

    async def token(self) -> str:
        known = self.cluster.peers
        peers = [known.members[node].address for node in known.up()]
        if not peers and self._settings.advertise is None:
            # No peer has shown yet which of this host's networks is the cluster's.
            peers = await asyncio.to_thread(own_addresses, self._port.address, ())
            peers = [address for address in peers if not address.host.startswith("127.")]
        addresses = tuple(dict.fromkeys([self.address, *peers]))[:ADDRESSES_IN_A_TOKEN]
        ring = self.services.keys.ring
        return JoinToken(self.cluster.id, ring.primary, addresses, ring.serial).encode()

    async def start(self) -> None:
        worker, reporter = self._worker, self._reporter
        worker.on_report, worker.on_change = reporter.report_attempt, reporter.report
        worker.fetch_upload = self.services.uploads.fetch
        await self._transport.start()
        await self.gossip.start()
        reporter.report()
        for chore in self._chores:
            self._background.spawn(chore())

    async def hand_over(self, mode: Mode) -> None:
        """Sees to the lease and hands over the ledger, if the cluster answers in time."""
        node = self.driver.node
        node.follower.part(mode, clock.now())
        self.driver.poke()

        def is_over() -> bool:
            return node.may_stop or clock.now() - node.follower.heard_at > HAND_OVER_WITHIN

        await self.cluster.watch(is_over, HAND_OVER_WITHIN)

    async def close(self) -> None:
        self._worker.detach()
        await self.services.keys.close()
        await self.gossip.close()
        await self._transport.close()
        await self.driver.close()
        await self._background.close()

    def _see(self, member: Member) -> None:
        if member.id != self.cluster.node_id:
            log.info(f"node {member.state}", node=member.name, address=str(member.address))
            self.driver.node.see_peer(member.id, member.state in UP, clock.now())
            self.driver.poke()

    async def _log_changes(self) -> None:
        cluster, leader, refusal = self.cluster, None, None
        head: tuple[str | None, int] = (None, 0)

        def name_of(node: str | None) -> str | None:
            return cluster.peers.name_of(node) if node else None

        while True:
            if cluster.leader != leader:
                leader = self.gossip.membership.leader = cluster.leader
                self.services.status.leaderless_since = None if leader else time.time()
                log.info("new leader" if leader else "no leader", leader=name_of(leader))
            lease = cluster.summary.lease
            if cluster.admitted is not None and (lease.node, lease.epoch) != head:
                head = (lease.node, lease.epoch)
                event = "new head" if lease.node else "no head"
                log.info(event, head=name_of(lease.node), epoch=lease.epoch)
            if cluster.refusal is not None and cluster.refusal != refusal:
                log.warning("not admitted", reason=cluster.refusal.message)
            refusal = cluster.refusal
            await self.driver.changed.wait()
