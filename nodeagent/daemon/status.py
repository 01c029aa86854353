"""What `status` knows: the best overview within reach, and what this node sees for itself."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.cluster.assessment import Assessment, assess, cannot_commit, missing_quorum
from nodeagent.cluster.overview import HostView, Overview, Problem
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Feature, FeatureStatus
from nodeagent.daemon.peers import UP
from nodeagent.exec.keeper.permit import is_enough
from nodeagent.gossip.members import MemberState
from nodeagent.model.hosts import Host
from nodeagent.net.transport import Transport
from nodeagent.wording import listed


@dataclass(frozen=True, slots=True)
class Status:
    overview: Overview
    states: dict[str, MemberState]
    assessment: Assessment
    features: tuple[FeatureStatus, ...] = ()
    retiring: frozenset[str] = frozenset()
    work_known: bool = True
    """False if the overview is this node's own memory, which has hosts but no jobs."""

    def knows_use_of(self, view: HostView) -> bool:
        """Only a host's reports say what uses its GPUs, and only a leader gets those."""
        heard = not (view.unheard or view.host.silent) and self.states[view.host.id] in UP
        return heard and self.overview.leader is not None


@dataclass(frozen=True, slots=True)
class LedgerHealth:
    """Of this node's own copy."""

    leads: bool
    write_seconds: float
    short_of_room: bool


class StatusReader:
    def __init__(
        self, cluster: Cluster, driver: Driver, transport: Transport, features: Sequence[Feature]
    ) -> None:
        self._cluster, self._driver = cluster, driver
        self._transport, self._features = transport, features
        self.leaderless_since: float | None = time.time()

    def ledger_health(self) -> LedgerHealth:
        node = self._driver.node
        seconds = node.raft.outbox.pace.seconds(clock.now())
        return LedgerHealth(node.leader is not None, seconds, self._driver.short_of_room)

    async def read(self, *, for_admin: bool = False) -> Status:
        cluster, problems = self._cluster, []
        answering, work_known = None, True
        if (overview := await cluster.overview()) is None:
            overview, answering, work_known = await cluster.overview_without_leader()
            problems += self._without_leader(overview, answering)
        elif sentence := cannot_commit(overview):
            head = overview.host(overview.lease.node) if overview.head_renewing else None
            stays = f" and {head.name} keeps the head's lease" if head else ""
            effect = f"Running jobs go on{stays}, but no new job starts until then."
            overview = replace(overview, leader=None, as_of=overview.as_of or time.time())
            problems.append(Problem("no_quorum", f"{sentence}. {effect}"))
        problems += self._own_problems()
        states = {view.host.id: self._state_of(view.host) for view in overview.hosts}
        reachable = {
            view.host.id
            for view in overview.hosts
            if states[view.host.id] in UP and not view.host.silent
            if answering is None or view.host.id in answering or view.host.id not in overview.voters
        }
        shares = [await each.status(cluster, overview, for_admin) for each in self._features]
        retiring = frozenset(name for share in shares for name in share.retiring)
        core = assess(overview, reachable, retiring)
        problems += core.problems
        warnings, standbys = core.warnings, core.standbys
        for share in shares:
            problems += share.problems
            warnings += share.warnings
            if share.standbys is not None:
                standbys = [name for name in standbys if name in share.standbys]
        assessment = Assessment(problems, warnings, core.bearable_failures, standbys)
        return Status(overview, states, assessment, tuple(shares), retiring, work_known)

    def _state_of(self, host: Host) -> MemberState:
        if host.left:
            return MemberState.LEFT
        if member := self._cluster.peers.members.get(host.id):
            return member.state
        # The leader may have admitted a node before gossip has brought it here.
        return MemberState.FAILED if host.silent else MemberState.ALIVE

    def _without_leader(self, overview: Overview, answering: set[str]) -> list[Problem]:
        cluster, name = self._cluster, self._cluster.facts.name
        sentence = missing_quorum(overview, answering)
        effect = "Running jobs go on, but no new one starts until then."
        if (head := overview.host(overview.lease.node)) and (paused := overview.paused_head_jobs):
            effect += f" Without its lease, {head.name} pauses {listed(paused)}."
        if not is_enough(len(cluster.peers.hosts()) - 1, len(cluster.peers.up())):
            effect += " Jobs with retries are paused here if most hosts stay out of reach."
        problems = [Problem("no_quorum", f"{sentence}. {effect}", self.leaderless_since)]
        if fault := cluster.disk_fault:
            problems.append(Problem(fault.code, fault.message, node=name))
        if self._transport.meets_other_keys:
            remedy = "if it was rotated, run `nodeagentctl join` here with a new token"
            message = f"Other hosts have another key than {name}; {remedy}."
            problems.append(Problem("wrong_key", message, node=name))
        return problems

    def _own_problems(self) -> list[Problem]:
        cluster, facts, problems = self._cluster, self._cluster.facts, []
        if refusal := cluster.refusal:
            problems.append(Problem(refusal.code, refusal.message, node=facts.name))
        if blocked := cluster.peers.udp_blocked():
            message = (
                f"UDP port {facts.port} is blocked between {facts.name} and {listed(blocked)}; "
                "open it, since failures are noticed late over TCP alone."
            )
            problems.append(Problem("udp_blocked", message, node=facts.name))
        return problems
