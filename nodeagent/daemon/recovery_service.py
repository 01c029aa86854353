"""What each node gives to a backup or a recovery: its ledger, its age, and old results."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent import clock
from nodeagent.cluster.recovery import copy_of, lacks_result, may_come_later
from nodeagent.daemon import backups
from nodeagent.daemon.calls import Calls, Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.exec.store import AttemptStore
from nodeagent.model.hosts import Facts
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport
from nodeagent.net.turns import Turns

PIECE_BYTES = 2**20
LOOK_EVERY = 1.0
KEYS_IN_A_QUERY = 2000
KEYS_IN_A_TURN = 100
RECALLED_TAIL_BYTES = 32 * 2**20
"""Shared by the results of arrays that a host holds in memory until it has reported them."""


@dataclass(frozen=True, slots=True)
class GetLedgerInfo:
    pass


@dataclass(frozen=True, slots=True)
class LedgerInfo:
    facts: Facts
    generation: int
    last_term: int
    last_index: int
    voters: tuple[str, ...]
    heard_index: int
    """How far the last leader said that the ledger had come."""
    epoch: int
    head_for: float
    """For how many more seconds it may act as head."""
    has_leader: bool

    @property
    def freshness(self) -> tuple[bool, int, int, int]:
        return (self.last_index > 0, self.generation, self.last_term, self.last_index)


@dataclass(frozen=True, slots=True)
class GetBackup(LedgerQuery):
    pass


@dataclass(frozen=True, slots=True)
class BackupChunk:
    data: bytes


@dataclass(frozen=True, slots=True)
class FindLacking(LedgerQuery):
    keys: tuple[AttemptKey, ...]


@dataclass(frozen=True, slots=True)
class Lacking:
    keys: tuple[AttemptKey, ...]
    later: tuple[AttemptKey, ...] = ()
    """Those of them that need not be in the host's first report."""


LEDGER_INFO = Service("testimony", GetLedgerInfo, LedgerInfo)
BACKUP = Service("backup", GetBackup, BackupChunk)
LACKING = Service("lacking", FindLacking, Lacking)


class RecoveryService:
    def __init__(self, cluster: Cluster, state_dir: Path, driver: Driver) -> None:
        self._cluster, self._driver, self._node = cluster, driver, driver.node
        self._attempts = AttemptStore(state_dir)
        self._turns = Turns(1)

    def serve(self, calls: Calls) -> None:
        calls.serve(LEDGER_INFO, self._ledger_info)
        calls.serve(BACKUP, self._back_up)
        calls.serve(LACKING, self._lacking)

    async def _ledger_info(self, question: GetLedgerInfo) -> AsyncGenerator[LedgerInfo, None]:
        node, log, summary = self._node, self._node.raft.log, self._node.follower.summary
        yield LedgerInfo(
            facts=node.follower.facts,
            generation=node.generation,
            last_term=log.last_term,
            last_index=log.last_index,
            voters=log.roster.voters,
            heard_index=summary.index,
            epoch=max(node.holder.epoch, summary.lease.epoch, node.replica.state.lease.epoch),
            head_for=max(node.holder.deadline - clock.now(), 0.0),
            has_leader=self._driver.leader is not None,
        )

    async def _back_up(self, query: GetBackup) -> AsyncGenerator[BackupChunk, None]:
        stored = query.answerer(self._node).stored(committed_only=not query.stale)
        data = await asyncio.to_thread(
            lambda: backups.pack(self._cluster.id, copy_of(stored), time.time())
        )
        for start in range(0, len(data), PIECE_BYTES):
            yield BackupChunk(data[start : start + PIECE_BYTES])

    async def _lacking(self, query: FindLacking) -> AsyncGenerator[Lacking, None]:
        lacking, later = list[AttemptKey](), list[AttemptKey]()
        for start in range(0, len(query.keys) or 1, KEYS_IN_A_TURN):
            await self._turns.wait()
            state = query.answerer(self._node).replica.state
            keys = [
                it for it in query.keys[start : start + KEYS_IN_A_TURN] if lacks_result(state, it)
            ]
            lacking += keys
            later += (key for key in keys if may_come_later(state, key))
        yield Lacking(tuple(lacking), tuple(later))

    async def recall_results(self) -> None:
        """After a recovery, so that a job that has ended since the copy does not run again."""
        node = self._node
        while True:
            if node.follower.summary.recovering and not node.follower.recalled:
                generation = node.generation
                if lacking := await self._ask_what_is_lacking():
                    first, later = await asyncio.to_thread(self._results, lacking)
                    if generation == node.generation:
                        node.follower.recall(first, later)
                        self._driver.poke()
            await self._driver.changed.wait(LOOK_EVERY)

    async def _ask_what_is_lacking(self) -> list[Lacking] | None:
        keys, answers = await asyncio.to_thread(self._attempts.recent_keys), list[Lacking]()
        for start in range(0, len(keys) or 1, KEYS_IN_A_QUERY):
            query = FindLacking(tuple(keys[start : start + KEYS_IN_A_QUERY]))
            if not (replies := await self._cluster.query_leader(LACKING, query)):
                return None
            answers += replies
        return answers

    def _results(self, answers: list[Lacking]) -> tuple[list[AttemptReport], list[AttemptReport]]:
        """Blocks. Those to report at once, and those that may come later."""
        later = [key for answer in answers for key in answer.later]
        first = {key for answer in answers for key in answer.keys}.difference(later)
        most = RECALLED_TAIL_BYTES // (len(later) or 1) or 1
        shortened = (
            it if len(it.tail) <= most else replace(it, tail=it.tail[-most:], times=b"")
            for it in self._attempts.results(later)
        )
        return list(self._attempts.results(sorted(first))), list(shortened)
