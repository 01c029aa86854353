"""What this host tells the leader of itself, and what it tells its tasks of the head."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import structlog

from nodeagent import __version__, clock
from nodeagent.cluster.messages import Condition
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Feature
from nodeagent.daemon.folder import Identity
from nodeagent.daemon.history.copying import Copier
from nodeagent.daemon.history.local import History
from nodeagent.daemon.idle_gpus import GpuReader
from nodeagent.daemon.peers import Peers
from nodeagent.daemon.worker import Worker
from nodeagent.exec.progress import look_every
from nodeagent.exec.stalls.watch import StallWatch
from nodeagent.gossip.driver import Gossip
from nodeagent.levels import LEVEL
from nodeagent.model.hosts import Facts
from nodeagent.model.launch import Assignment
from nodeagent.model.reports import AttemptReport, Phase
from nodeagent.net.address import Address, route_source
from nodeagent.settings import Settings

REPORT_EVERY = 1.0
CHECK_ADDRESS_EVERY = 5.0
ROUTES_SAMPLED = 6

log = structlog.get_logger()


def first_facts(settings: Settings, identity: Identity, address: Address, worker: Worker) -> Facts:
    return Facts(
        id=identity.node_id,
        name=settings.name,
        ip=address.host,
        port=address.port,
        fingerprint=identity.fingerprint,
        head_priority=settings.head_priority,
        labels=settings.labels,
        resources=worker.executor.resources,
        version=__version__,
        level=LEVEL,
        notify=settings.notify.fingerprint(identity.cluster_id) if settings.notify else None,
    )


class HostReporter:
    def __init__(
        self,
        driver: Driver,
        worker: Worker,
        history: History,
        copier: Copier,
        features: Sequence[Feature],
    ) -> None:
        self._driver, self._worker, self._features = driver, worker, features
        self._history, self._copier, self._follower = history, copier, driver.node.follower
        self.address = Address(self._follower.facts.ip, self._follower.facts.port)
        self.stalls = StallWatch(worker.executor, self._may_be_paused, self.report)
        self._gpus = GpuReader(worker.executor, self.stalls, self._may_be_paused)

    def _may_be_paused(self, assignment: Assignment) -> bool:
        """By its keeper, which does that only without the leader's word."""
        rule, follower = assignment.pause, self._follower
        lapsed = rule is not None and clock.now() - follower.confirmed_at > rule.after
        return lapsed or assignment.key in follower.doubtful

    def report(self) -> None:
        executor, ledger_fault = self._worker.executor, self._driver.disk_fault
        faults = (self._worker.fence.fault, ledger_fault, executor.disk_fault, self._history.fault)
        name = self._follower.facts.name
        condition = Condition(
            executor.surveyed,
            use=executor.gpu_use,
            notices=(*filter(None, faults), *executor.notices, *self.stalls.notices(name)),
            progress=tuple(executor.progress.latest.values()),
            disk_fault=executor.disk_fault,
            lacks_history=self._copier.lacks_history,
            ledger_fault=ledger_fault,
            stuck=executor.stuck_attempts(),
            has_head_address=self._worker.fence.has_address,
            quiet=self.stalls.quiet,
            gpu_readings=self._gpus.read(closely=self._follower.summary.reclaims_idle),
        )
        for feature in self._features:
            condition = feature.describe(condition)
        facts = replace(self._follower.facts, ip=self.address.host, resources=executor.resources)
        self._follower.describe(facts, condition)
        self._driver.poke()

    def report_attempt(self, report: AttemptReport) -> None:
        self._follower.observe(report)
        if report.phase is Phase.ENDED and report.gpus:
            self.report()  # The next task can have the GPUs only if they show as unused.
        self._driver.poke()

    async def keep_reporting(self) -> None:
        while True:
            is_urgent = self._gpus.watch.awaits_first_reading
            await asyncio.sleep(REPORT_EVERY / 4 if is_urgent else REPORT_EVERY)
            self.report()

    async def keep_announcing(self, peers: Peers) -> None:
        files, node = self._worker.executor.progress, self._driver.node
        while True:
            facts, lease = self._follower.facts, self._follower.summary.lease
            draining = self._follower.beat.draining if self._follower.beat else None
            # An agent that has only just started knows of no head, and must not cut off a good one.
            notice = replace(
                files.notice, node=facts.name, ip=facts.ip, draining=draining, acting=False
            )
            if lease.node and (address := peers.address_of(lease.node)):
                head, acting = peers.name_of(lease.node), node.holder.acting(clock.now())
                notice = replace(notice, epoch=lease.epoch, head=head, head_ip=address.host)
                notice = replace(notice, acting=acting == lease.epoch)
            try:
                await files.announce(notice)
            except OSError as error:
                log.warning("cannot tell the tasks who is head", error=str(error))
                await asyncio.sleep(CHECK_ADDRESS_EVERY)
            await self._driver.changed.wait(look_every(self._worker.executor.processes()))

    async def follow_route(self, bind: Address, gossip: Gossip) -> None:
        """For a host that listens on every address, and was not told which to give out."""
        me = self._driver.node.id
        while True:
            peers = [m.address for m in gossip.membership.members.values() if m.id != me]
            # A few from all over the list mostly show that nothing has changed.
            few = peers[:: 1 + len(peers) // ROUTES_SAMPLED]
            address = route_source(bind, few) if peers else None
            if address != self.address and few != peers:
                address = route_source(bind, peers)
            if address is not None and address != self.address:
                log.info("address changed", old=str(self.address), new=str(address))
                self.address = address
                gossip.move(address)
                self.report()
            await asyncio.sleep(CHECK_ADDRESS_EVERY if address else REPORT_EVERY)
