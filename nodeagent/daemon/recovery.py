"""`recover`: finding out who is left and what they hold, and then starting again from that."""

import asyncio
import hashlib
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import structlog

from nodeagent.cluster.recovery import LedgerCopy, next_generation, rebuild
from nodeagent.daemon import backups
from nodeagent.daemon.backups import Backup
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.recovery_service import (
    BACKUP,
    LEDGER_INFO,
    GetBackup,
    GetLedgerInfo,
    LedgerInfo,
)
from nodeagent.daemon.runtime import Runtime
from nodeagent.errors import Refusal
from nodeagent.ledger.records import Stored
from nodeagent.model.hosts import Facts
from nodeagent.model.task import Stage
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

LEAD_WITHIN = 15.0
REPORTS_WITHIN = 8.0

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class RecoveryPlan:
    copy: LedgerCopy
    holder: str | None
    """The host whose copy it is, unless it is a backup's."""
    as_of: float
    survivors: tuple[LedgerInfo, ...]
    hosts: tuple[Facts, ...]
    """All that the copy or a survivor knows of."""
    missing: dict[str, int]
    """The hosts that do not answer, each with its number of tasks."""
    running: int
    waiting: int
    lost_changes: int
    """As far as any survivor knows."""
    warnings: tuple[str, ...]

    @property
    def id(self) -> str:
        """Changes with anything that the operator gave their word on."""
        facts = (self.copy.generation, self.copy.index, sorted(self.missing))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


async def plan_recovery(enrolment: Enrolment, backup: Backup | None) -> RecoveryPlan:
    if not enrolment.joined and backup is not None:
        warning = (
            f"{enrolment.settings.name} is in no cluster, so the recovered one gets a new key, "
            "and each other host must join it again. If one of them still has its state, run "
            "this there instead. No host was asked whether the old cluster still runs. Hosts that "
            "joined it after the backup are not listed; join them or switch them off before you "
            "forget any host."
        )
        plan = _plan(backup.copy, None, backup.made_at, (), (), enrolment.settings.name)
        return replace(plan, warnings=(warning,))
    runtime = enrolment.require_runtime()
    if backup is not None and backup.cluster_id != runtime.cluster.id:
        raise Refusal(
            "other_cluster",
            f"The backup is of another cluster than the one that {enrolment.settings.name} is in; "
            "to restore it here, stop the agent, run `nodeagent reset`, and start it again.",
        )
    survivors = await _survivors(runtime)
    # Among equal copies, the plan and the recovery must name the same.
    best = max(
        survivors, key=lambda s: (s.freshness, s.facts.id == runtime.cluster.node_id, s.facts.name)
    )
    _require_lost_quorum(survivors, best)
    if backup is not None:
        copy, holder, as_of = backup.copy, None, backup.made_at
    elif best.last_index:
        pieces = await runtime.cluster.calls.gather(best.facts.id, BACKUP, GetBackup(stale=True))
        data = b"".join(piece.data for piece in pieces)
        copy = (await asyncio.to_thread(backups.unpack, data)).copy
        holder, as_of = best.facts.name, copy.snapshot.changed_at
    else:
        raise Refusal(
            "no_copy",
            "No host that answers has a copy of the ledger; use `recover --from BACKUP`. With no "
            "backup, `nodeagent reset` every host and found a new cluster, which adopts the tasks "
            "that still run.",
        )
    overview, age = runtime.cluster.peers.last_overview, (copy.generation, copy.index)
    hosts = [host.facts for host in overview.members] if overview.freshness > age else []
    plan = _plan(copy, holder, as_of, survivors, hosts, enrolment.settings.name)
    if best.last_index and (best.generation, best.last_index) > age:
        warning = f"{best.facts.name} has a later copy than the backup; leave --from out to use it."
        return replace(plan, warnings=(warning,))
    return plan


def _plan(
    copy: LedgerCopy,
    holder: str | None,
    as_of: float,
    survivors: tuple[LedgerInfo, ...],
    later_hosts: Iterable[Facts],
    own_name: str,
) -> RecoveryPlan:
    state = ClusterState(copy.snapshot.state)
    hosts = (*(each.facts for each in survivors), *later_hosts)
    present = {own_name, *(each.facts.name for each in survivors)}
    missing = {facts.name: 0 for facts in hosts}
    missing |= {host.name: len(state.live_on(host.id)) for host in state.members()}
    jobs = state.unfinished.values()
    running = sum(job.tasks.count(Stage.PLACED) > 0 for job in jobs)
    heard = [each.heard_index for each in survivors if each.generation == copy.generation]
    return RecoveryPlan(
        copy=copy,
        holder=holder,
        as_of=as_of,
        survivors=survivors,
        hosts=hosts,
        missing={name: missing[name] for name in sorted(missing.keys() - present)},
        running=running,
        waiting=len(jobs) - running,
        lost_changes=max([copy.index, *heard]) - copy.index,
        warnings=(),
    )


async def _survivors(runtime: Runtime) -> tuple[LedgerInfo, ...]:
    cluster = runtime.cluster
    if await cluster.overview(with_work=False):
        raise Refusal(
            "has_quorum",
            "The cluster has quorum, so there is nothing to recover; give up a lost host with "
            "`nodeagentctl node forget`.",
        )
    nodes = {cluster.node_id, *cluster.peers.members, *runtime.driver.node.replica.state.hosts}
    nodes |= {view.host.id for view in cluster.peers.last_overview.hosts}
    answers, failures = await cluster.calls.ask_each(nodes, LEDGER_INFO, GetLedgerInfo())
    if others := [node for node, failure in failures.items() if failure.code == "wrong_key"]:
        names = listed(sorted(map(cluster.peers.name_of, others)))
        raise Refusal(
            "wrong_key",
            f"An agent with another key runs at {names}. If "
            "the key was rotated, join this host with a new token; if not, switch that one off.",
        )
    return tuple(answers.values())


def _require_lost_quorum(survivors: tuple[LedgerInfo, ...], best: LedgerInfo) -> None:
    led = sorted(each.facts.name for each in survivors if each.has_leader)
    voting = [each for each in survivors if each.facts.id in best.voters]
    if led or len(voting) > len(best.voters) // 2:
        why = f"a leader reaches {listed(led)}" if led else "enough voters answer to elect a leader"
        raise Refusal(
            "has_quorum",
            f"Quorum is not lost: {why}. Look at the network and the voters' disks, with "
            "`nodeagentctl status` on each.",
        )


async def recover(enrolment: Enrolment, plan: RecoveryPlan, backup: Backup | None) -> None:
    survivors, at = plan.survivors, time.time()
    known = max([plan.copy.generation, *(each.generation for each in survivors)])
    generation = next_generation(known, at, random.SystemRandom())

    def ledger_for(node: str) -> Stored:
        return rebuild(
            plan.copy,
            f"the ledger of {plan.holder}" if plan.holder else "a backup",
            node,
            generation=generation,
            hosts=plan.hosts,
            present={each.facts.id for each in survivors},
            epoch=max((each.epoch for each in survivors), default=0),
            at=at,
        )

    if not survivors:
        assert backup is not None
        runtime = await enrolment.restore(backup.cluster_id, ledger_for)
    else:
        runtime = enrolment.require_runtime()
        await asyncio.sleep(max(each.head_for for each in survivors))
        stored = await asyncio.to_thread(ledger_for, runtime.cluster.node_id)
        if runtime.driver.leader is not None or runtime.driver.node.generation > known:
            raise Refusal("has_quorum", "A leader has just turned up, so nothing was changed.")
        runtime.driver.begin_generation(stored)
    log.warning("recovering the cluster", source=plan.holder or "a backup")
    cluster, node = runtime.cluster, runtime.driver.node
    leads = await cluster.watch(lambda: node.leader is not None, LEAD_WITHIN)
    if not leads and cluster.leader is None:
        cause = cluster.disk_fault.message if cluster.disk_fault else "See its log."
        raise Refusal("disk_fault", f"The recovery is not on disk yet, and goes on. {cause}")

    def all_have_reported() -> bool:
        state = node.replica.state
        awaited = {host.name for host in state.members() if state.awaits(host.id)}
        return awaited <= plan.missing.keys() and runtime.cluster.node_id in state.hosts

    await cluster.watch(all_have_reported, REPORTS_WITHIN)
