"""The leader adds finished jobs' logs to the history, so that they outlive the hosts that ran them.

The ledger has at most the last 4 KiB of each. The host keeps its own copy, which may be longer.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import structlog

from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.history.local import History
from nodeagent.daemon.logs import LOG, ReadLog
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.exec.keeper.timefile import Span
from nodeagent.history.records import HistoryRow, attempts_to_copy
from nodeagent.history.store import HistoryStore
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.reports import TAIL_BYTES
from nodeagent.model.task import Attempt
from nodeagent.net.streams import LinkError
from nodeagent.state.cluster_state import ClusterState

LOG_BYTES = 2**20
JOB_BYTES = 8 * 2**20
BYTES_FOR_EACH_TIME = 32
"""A copy has a time for every so many bytes of its share, at most. The latest are kept."""
HISTORY_BYTES = 8 * 2**30
"""A history that is larger takes no more logs, which leaves the rest of its room to records."""
RETRY_AFTER = 60.0

log = structlog.get_logger()


class LogCopier:
    def __init__(self, history: History, driver: Driver, calls: Calls) -> None:
        self._history, self._driver, self._calls = history, driver, calls

    async def run(self) -> None:
        while True:
            await self._driver.pause_until_leading(0)
            try:
                await self._copy_all()
            except Refusal as refusal:
                log.debug("cannot add logs to the history", reason=refusal.message)
            await self._history.written.wait(RETRY_AFTER)

    async def _copy_all(self) -> None:
        history, node, position = self._history, self._driver.node, 0
        while node.leader is not None and node.follower.condition.disk_fault is None:
            found = await history.read(partial(HistoryStore.next_lacking_logs, after=position))
            if found is None or await history.read(HistoryStore.size) > HISTORY_BYTES:
                return
            position, job = found
            with contextlib.suppress(LinkError):
                fuller = await self._with_logs(job)
                await history.write(partial(_store, fuller))

    async def _with_logs(self, job: Job) -> Job:
        attempts = await asyncio.to_thread(attempts_to_copy, job)
        share = min(LOG_BYTES, JOB_BYTES // (len(attempts) or 1))
        for attempt in attempts:
            if share > TAIL_BYTES and not log_times.is_whole(attempt.report):
                fuller = await self._with_log(attempt, share)
                job = job.with_task(job.tasks[attempt.key.rank].with_attempt(fuller))
        return job

    async def _with_log(self, attempt: Attempt, most: int) -> Attempt:
        """Raises LinkError if a host that may have it is silent, and may yet come back."""
        state = self._driver.node.replica.state
        for host in self._hosts_of(state, attempt):
            if host is not None and not host.left:
                fuller = await self._with_log_from(host, attempt, most)
                if fuller is not attempt:
                    return fuller
        return attempt

    def _hosts_of(self, state: ClusterState, attempt: Attempt) -> Iterator[Host | None]:
        """The log may be moved while its own host is asked."""
        yield state.host_named(attempt.host)
        yield from map(state.host_named, state.moves.custodians_of(attempt.host))

    async def _with_log_from(self, host: Host, attempt: Attempt, most: int) -> Attempt:
        report = attempt.report
        if host.silent:
            raise LinkError("unreachable", f"{host.name} is not answering.")
        end, tail = max(report.log_size - most, 0), bytearray()
        question, spans = ReadLog(report.key, end, timestamps=True), list[Span]()
        try:
            for chunk in await self._calls.gather(host.id, LOG, question):
                if chunk.offset != end:
                    tail.clear()
                    spans.clear()
                tail += chunk.data
                spans += await asyncio.to_thread(log_times.unpack, chunk.times)
                del spans[: -(most // BYTES_FOR_EACH_TIME)]
                end = chunk.offset + len(chunk.data)
        except LinkError:
            raise
        except Refusal:
            return attempt
        if end != report.log_size or len(tail) < len(report.tail):
            return attempt
        times = await asyncio.to_thread(log_times.pack, spans)
        return replace(attempt, report=replace(report, tail=bytes(tail), times=times))


def _store(job: Job, store: HistoryStore) -> None:
    store.merge([HistoryRow.of(job, with_logs=True)])
