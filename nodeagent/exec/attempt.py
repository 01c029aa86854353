"""The life of one attempt, whether it is a process or a container.

- It is recorded before anything starts, and its result is stored before its end is reported.
- `carry_out` works from what is on disk and on the host, so it can be entered any number of times:
  by a new agent, or after trouble with the disk or the engine.
"""

import abc
import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.errors import Reason, Refusal
from nodeagent.exec import endings
from nodeagent.exec.attached import note_end
from nodeagent.exec.context import ExecContext
from nodeagent.exec.endings import Termination
from nodeagent.exec.endpoints import CopyEndpoint
from nodeagent.exec.folder import StopOrder, name_of, shorten
from nodeagent.exec.handover import Handover, HandoverPeers
from nodeagent.exec.keeper.lease import KILL_AHEAD_SECONDS
from nodeagent.exec.racing import first_of
from nodeagent.exec.service_copy import ServiceCopy
from nodeagent.exec.session import Session, known_terminal
from nodeagent.exec.store import Unsettled
from nodeagent.exec.tree import remove_tree
from nodeagent.exec.work import WorkFolders
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import GPU_ERROR, AttemptReport, Ending, Phase, Written
from nodeagent.model.stuck import StuckAttempt

T = TypeVar("T")

RETRY_SECONDS = 1.0
LEASE_WAIT_SECONDS = 5.0
"""A head job may arrive just ahead of its lease's first renewal."""
STALLED_STOP_SECONDS = 2.0
"""How long a stop waits for the disk."""

log = structlog.get_logger()


class CalledOff(Exception):
    """The attempt ends before it has started."""

    def __init__(self, outcome: Termination) -> None:
        self.outcome = outcome


def lost_record(key: AttemptKey, host: str) -> AttemptReport:
    reason = Reason("record_lost", f"{host} has lost its record of the task.")
    return AttemptReport(key, Phase.ENDED, (), reason, ending=Ending.LOST)


class LocalAttempt(abc.ABC):
    _work: WorkFolders
    _peers: Callable[[], HandoverPeers | None]
    stuck: StuckAttempt | None = None
    left_its_folder = False
    """Though it has not ended, since it is stuck."""

    def __init__(
        self,
        stored: Unsettled,
        context: ExecContext,
        background: Background,
        on_report: Callable[[AttemptReport], None],
    ) -> None:
        self.record = stored.record
        self.assignment = stored.record.assignment
        self.launch = self.assignment.launch
        self.name = name_of(self.assignment.key)
        self.folder = context.store.folder(self.name)
        self.context = context
        self.host = context.host.name
        self.stop_order = stored.stop
        self.report = stored.result or AttemptReport(
            self.assignment.key, Phase.STARTING, self.assignment.gpus
        )
        self.started = asyncio.Event()
        self.stopping = asyncio.Event()
        self.ended = asyncio.Event()
        self.known = asyncio.Event()
        """Set once the report says what is true now, and not just what was stored."""
        self._copy = ServiceCopy(stored, context)
        self._background = background
        self._on_report = on_report
        self._recorded = asyncio.Event()
        self._stop_ordered = asyncio.Event()
        self._note: Reason | None = None
        self._health: asyncio.Task[None] | None = None
        if stored.stop:
            self.stopping.set()
            self._stop_ordered.set()
        if stored.result:
            self.ended.set()
            self.known.set()

    @abc.abstractmethod
    async def carry_out(self) -> Termination:
        """Starts the task unless it has been started, and returns when all of it is gone."""

    @abc.abstractmethod
    async def open_exec(
        self,
        command: tuple[str, ...],
        terminal: tuple[int, int] | None,
        stdin: bool,
        env: dict[str, str],
    ) -> Session: ...

    @abc.abstractmethod
    async def find_endpoints(self) -> tuple[CopyEndpoint, ...]:
        """For a task that runs. A Refusal says which port it does not listen on."""

    @property
    def offered_endpoints(self) -> tuple[CopyEndpoint, ...]:
        """Where callers of its exposed ports may be sent now."""
        is_leaving = self._copy.is_withdrawn or self.stop_order is not None
        return self._copy.endpoints if self.report.ready and not is_leaving else ()

    async def collect_results(self, work: WorkFolders, ran: bool) -> Written | None:
        """Called when the attempt has ended."""
        # A folder that cannot be tidied now is kept whole, and must not hold up the end.
        with contextlib.suppress(OSError):
            return await work.finish(self.assignment, self.rebooted)
        return None

    async def clear_up(self) -> None:  # noqa: B027
        """Called once the result is stored."""

    async def looked_up(self) -> None:
        """Returns once the report says all that can be known without Docker."""
        await self.known.wait()

    @property
    def rebooted(self) -> bool:
        return self.record.boot_id != self.context.host.boot_id

    async def run(
        self, work: WorkFolders, peers: Callable[[], HandoverPeers | None], *, recorded: bool
    ) -> None:
        self._work, self._peers = work, peers
        if not recorded and (result := await self._record()):
            self._end(result)
            return
        self._recorded.set()
        outcome = await self._despite_errors(self.carry_out)
        if self._health:
            self._health.cancel()
        if self.launch.session:
            outcome = await self.context.disk(note_end, outcome, self.folder, self.host)
        if self.assignment.gpus and outcome.ending is Ending.EXITED and outcome.exit_code:
            outcome = await self._with_gpu_error(outcome)
        result = self._result(outcome)
        ran = result.started_at is not None
        result = replace(result, results=await self.collect_results(work, ran))
        self._end(await self._despite_errors(lambda: self.context.disk(self._write_result, result)))
        await self.clear_up()

    def stop(self, broken_rule: Reason | None = None) -> None:
        """A copy that has broken no rule first finishes the requests that it has been sent."""
        if broken_rule is None and self.offered_endpoints:
            self._copy.is_withdrawn = True
            self._background.spawn(self._drain_and_stop())
        elif broken_rule or not self._copy.is_withdrawn:
            self._order_stop(broken_rule)

    def _order_stop(self, broken_rule: Reason | None) -> None:
        if self.stop_order is None and not self.ended.is_set():
            self.stop_order = StopOrder(clock.now(), broken_rule)
            self._stop_ordered.set()
            self._background.spawn(self._record_stop(self.stop_order))
            self._copy.announce_change()

    async def _drain_and_stop(self) -> None:
        await self._copy.drain(self.ended)
        self._order_stop(None)

    def waiting(self, reason: Reason | None) -> None:
        """Says why the attempt is still starting."""
        self.known.set()
        if self.report.phase is Phase.STARTING:
            self.say(reason)

    def say(self, reason: Reason | None) -> None:
        self.known.set()
        self._publish(replace(self.report, reason=reason and shorten(reason)))

    def running(self, started_at: float, since_boot: float) -> None:
        if self.report.phase is not Phase.STARTING:
            return
        self._publish(
            replace(
                self.report,
                phase=Phase.RUNNING,
                reason=self._note,
                started_at=started_at,
                ready=self._copy.was_ready,
                outlasts_lease=self.assignment.outlasts_lease,
            )
        )
        self.started.set()
        if self.assignment.service:
            self._health = self._background.spawn(self._watch_health(since_boot))

    def tell_gpu_error(self) -> None:
        if self.assignment.gpus:
            self._publish(self.report)

    def ran(self, started_at: float) -> None:
        """For a task that is first seen when it has ended."""
        if self.report.started_at is None:
            self.report = replace(self.report, started_at=started_at)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a step that comes before the start. A stop or a Refusal calls the attempt off."""
        results: list[T] = []

        async def step() -> None:
            results.append(await work)

        try:
            if not self.stopping.is_set():
                await first_of(self.stopping.wait(), step())
        except Refusal as refusal:
            raise CalledOff(Termination(Ending.NOT_STARTED, refusal.reason)) from refusal
        finally:
            work.close()
        if self.stopping.is_set():
            raise CalledOff(endings.never_started(self.host))
        return results[0]

    async def make_work_folder(self, user: tuple[int, int]) -> None:
        """Afterwards `folder.work` is the task's folder, with what its earlier attempts wrote."""
        assignment, work, digest = self.assignment, self._work, self.launch.upload
        if (manifest := await work.prepared(assignment.key)) is None:
            handover = self.handover(user)
            earlier = await handover.folder()
            archive = await self._fetch_upload(digest) if digest else None
            note = handover.note
            manifest = await work.prepare(assignment, user, earlier, note, archive, self.waiting)
        self.folder = replace(self.folder, work=self.context.store.work / manifest.folder)
        self.note_left_behind(manifest.note)

    def handover(self, user: tuple[int, int]) -> Handover:
        return Handover(self.assignment, user, self.host, self._work, self._peers, self.waiting)

    def note_left_behind(self, note: str) -> None:
        self.keep_note(note)
        if note:
            log.warning("results_left_behind", attempt=self.name, note=note)
            self.waiting(self._note)

    def keep_note(self, note: str) -> None:
        self._note = Reason("results_left_behind", note) if note else None

    async def await_boot(self) -> None:
        while self.context.under_systemd and (targets := await self.context.boot.pending()):
            message = f"{self.host} is still booting, and waits for {', '.join(targets)}."
            self.waiting(Reason("host_booting", message))
            await asyncio.sleep(RETRY_SECONDS)

    async def await_lease(self) -> None:
        epoch = self.assignment.epoch
        give_up_at = clock.now() + LEASE_WAIT_SECONDS
        while epoch is not None:
            held, deadline = self.context.lease or (-1, 0.0)
            if held == epoch and deadline - KILL_AHEAD_SECONDS > clock.now():
                return
            if held > epoch or clock.now() > give_up_at:
                raise CalledOff(endings.lease_ended(self.host))
            self.waiting(Reason("awaiting_lease", f"{self.host} is waiting for the head's lease."))
            await asyncio.sleep(0.02)

    async def ask_gpus(self, question: Callable[[tuple[str, ...]], T]) -> T:
        gpus = self.context.gpus
        while self.assignment.gpus and gpus.fault and gpus.fault.code == "gpu_probe_pending":
            self.waiting(gpus.fault)
            await asyncio.sleep(0.1)
        try:
            if self.assignment.gpus:
                await gpus.hand_out(self.assignment.gpus)
            return question(self.assignment.gpus)
        except Refusal as refusal:
            message = f"The task cannot have its GPUs on {self.host}: {refusal.message}."
            raise Refusal(refusal.code, message) from refusal

    def task_environment(
        self, defaults: dict[str, str], set_elsewhere: Collection[str] = ()
    ) -> dict[str, str]:
        """The variables that are `set_elsewhere`, as by an image, get no default from the host."""
        assignment, key = self.assignment, self.assignment.key
        env = {name: it for name, it in assignment.defaults.items() if name not in set_elsewhere}
        env |= {"PYTHONUNBUFFERED": "1", **defaults}
        if (session := self.launch.session) and session.term:
            env["TERM"] = known_terminal(session.term) if self.launch.image else session.term
        env |= self.context.host.env | self.launch.env | assignment.env
        env |= {
            "NODEAGENT_JOB_ID": key.job,
            "NODEAGENT_NODE": self.host,
            "NODEAGENT_ATTEMPT": str(key.number),
            "NODEAGENT_TASK": str(key.rank),
            "NODEAGENT_GPUS": ",".join(assignment.gpus),
        }
        if assignment.epoch is not None:
            env["NODEAGENT_EPOCH"] = str(assignment.epoch)
        for name, value in env.items():
            # Docker would quote the value in its own complaint.
            if not name or "=" in name or "\0" in name + value:
                shown = name.partition("=")[0][:100]
                raise Refusal("bad_env", f"The variable {shown!r} cannot be set on {self.host}.")
        return env

    async def _fetch_upload(self, digest: str) -> Path:
        delay = 0.1
        self.waiting(Reason("fetching_upload", f"{self.host} is fetching the upload."))
        while True:
            try:
                return await self.context.fetch_upload(digest)
            except Refusal as refusal:
                if refusal.code == "upload_lost":
                    raise
                self.waiting(refusal.reason)
                await asyncio.sleep(delay)
                delay = min(2 * delay, 5 * RETRY_SECONDS)

    async def _record(self) -> AttemptReport | None:
        """Returns the attempt's result in place of recording it, if it is never to start."""
        work, store = self._work, self.context.store
        settled, result = await self._despite_errors(
            lambda: work.reads(store.settled_result, self.name)
        )
        if settled:
            # Whoever asks about a settled attempt has missed its result, so it is given again.
            return result or lost_record(self.assignment.key, self.host)
        while True:
            try:
                if await self._create_folder():
                    self._on_report(self.report)
                    return None
            except OSError as error:
                self._note_trouble(error)
                await first_of(self._stop_ordered.wait(), asyncio.sleep(RETRY_SECONDS))
            # Nothing can start what was never recorded, so this result is safe without the disk.
            if self.stop_order:
                return self._result(endings.never_started(self.host))

    async def _create_folder(self) -> bool:
        """False if it was stopped while the disk stalled, and will never be recorded."""
        decided, failures = threading.Lock(), list[OSError]()

        async def create() -> None:
            try:
                await self.context.disk.finish(self._create, decided)
            except OSError as error:
                failures.append(error)

        async def overdue() -> None:
            await self._stop_ordered.wait()
            await asyncio.sleep(STALLED_STOP_SECONDS)

        creating = self._background.spawn(create())
        if await first_of(asyncio.shield(creating), overdue()) and decided.acquire(blocking=False):
            return False
        await creating
        if failures:
            raise failures[0]
        return True

    def _create(self, decided: threading.Lock) -> None:
        try:
            self.folder.create(self.record, self.stop_order, decided)
        except OSError:
            # Half of a folder would only take room on a disk that has none.
            remove_tree(self.folder.path)
            raise

    async def _record_stop(self, order: StopOrder) -> None:
        await first_of(self._recorded.wait(), self.ended.wait())
        if self.ended.is_set():
            return
        # Stopping a job may be the very way to free the disk, so it goes on without the record.
        timer = asyncio.get_running_loop().call_later(STALLED_STOP_SECONDS, self.stopping.set)
        try:
            await self.context.disk.finish(self.folder.write_stop, order)
        except OSError as error:
            log.warning("stop_not_recorded", attempt=self.name, error=str(error))
        finally:
            timer.cancel()
        self.stopping.set()

    def _write_result(self, result: AttemptReport) -> AttemptReport:
        with contextlib.suppress(OSError):
            manifest = self.folder.read_manifest()
            note = manifest.note if manifest else self._note and self._note.message
            if result.started_at and note:
                self.folder.append_to_log(f"nodeagent: {note}")
        return self.folder.write_result(result)

    async def _despite_errors(self, step: Callable[[], Awaitable[T]]) -> T:
        complained = False
        while True:
            try:
                return await step()
            except OSError as error:
                if not complained:
                    log.warning("attempt_held_up", attempt=self.name, error=str(error))
                    complained = True
                self._note_trouble(error)
                await asyncio.sleep(RETRY_SECONDS)

    def _note_trouble(self, error: OSError) -> None:
        detail = error.strerror or str(error)
        self.waiting(Reason("host_error", f"{self.host} cannot start the task for now: {detail}."))

    async def _watch_health(self, since_boot: float) -> None:
        broken_rule = await self._copy.watch(
            since_boot, self.find_endpoints, self.open_exec, self._report_ready, self.say
        )
        if broken_rule:
            self.stop(shorten(broken_rule))

    def _report_ready(self) -> None:
        self._publish(replace(self.report, ready=True, reason=None))
        self._copy.announce_change()

    async def _with_gpu_error(self, outcome: Termination) -> Termination:
        """By then the host has also told of any fault that caused this failure."""
        gpus = self.context.gpus
        await gpus.read_kernel_log()
        if outcome.reason or not (error := gpus.application_error(self.assignment.gpus)):
            return outcome
        message = f"The task exited with code {outcome.exit_code} on {self.host} after {error}."
        return replace(outcome, reason=Reason(GPU_ERROR, message))

    def _result(self, outcome: Termination) -> AttemptReport:
        never_ran = outcome.ending is Ending.NOT_STARTED
        return replace(
            self.report,
            phase=Phase.ENDED,
            ready=False,
            ending=outcome.ending,
            reason=outcome.reason and shorten(outcome.reason),
            exit_code=outcome.exit_code,
            started_at=None if never_ran else self.report.started_at,
            ended_at=outcome.ended_at or time.time(),
        )

    def _end(self, result: AttemptReport) -> None:
        self.ended.set()
        self.known.set()
        self._publish(result)

    def _publish(self, report: AttemptReport) -> None:
        is_quiet = report.phase is Phase.RUNNING and report.reason in (None, self._note)
        if is_quiet and (error := self.context.gpus.application_error(self.assignment.gpus)):
            message = f"The task on {self.host} has met {error}."
            report = replace(report, reason=Reason(GPU_ERROR, message))
        if report != self.report:
            self.report = report
            self._on_report(report)
            self._copy.announce_change()
