"""Runs this host's attempts, and says what becomes of them.

- An attempt starts at most once, and only an order or its own rules stop it. Closing the executor,
  or killing the agent, stops nothing.
- Phases only move forward. An end is reported when the processes are gone and the result is stored.
- An attempt is remembered until it is settled, and its log and its result on disk for long after.
"""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.archive import Archive
from nodeagent.exec.attempt import RETRY_SECONDS, LocalAttempt, lost_record
from nodeagent.exec.context import ExecContext
from nodeagent.exec.custody import Custody
from nodeagent.exec.detached import start_detached
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.images import Images
from nodeagent.exec.docker.labels import list_own_containers, names_starting
from nodeagent.exec.docker.written import KEPT_PREFIX, remove_unless_written
from nodeagent.exec.folder import AttemptRecord, StopOrder, bare_assignment, name_of
from nodeagent.exec.gpus import GpuWatch
from nodeagent.exec.handover import HandoverPeers
from nodeagent.exec.holder.link import Holders
from nodeagent.exec.host import HostSettings, count_cpus, memory_bytes
from nodeagent.exec.infiniband import PortWatch
from nodeagent.exec.keeper import logfile, processes
from nodeagent.exec.keeper.lease import read_lease, write_lease
from nodeagent.exec.keeper_link import restore_keepers
from nodeagent.exec.kinds import attempt_for
from nodeagent.exec.lookups import Lookups
from nodeagent.exec.session import Session
from nodeagent.exec.store import AttemptStore, Unsettled
from nodeagent.exec.tree import remove_tree
from nodeagent.exec.work import WorkFolders
from nodeagent.model.launch import Assignment, AttemptKey, Launch, Stamp
from nodeagent.model.reports import AWAITING_CLIENT, AttemptReport, GpuUse, Phase, Resources
from nodeagent.model.stuck import StuckAttempt

RECOVERY_SECONDS = 2.0
"""How long `recover` waits for the engine to say how the containers stand."""
LOG_CHUNK_BYTES = 256 * 1024
_SLOW_DISK_SECONDS = 20.0
_LOG_PAUSES_SECONDS = (0.01, 0.2)
_LOG_LOOKS_A_SECOND = 300
"""Shared by all who follow a quiet log, or enough of them would starve the event loop."""

log = structlog.get_logger()


class Executor:
    def __init__(
        self,
        host: HostSettings,
        background: Background,
        on_report: Callable[[AttemptReport], None],
        on_resources: Callable[[Resources], None],
        fetch_upload: Callable[[str], Awaitable[Path]],
    ) -> None:
        host = replace(host, state_dir=host.state_dir.resolve())
        self._background = background.child()
        self._on_report = on_report
        self._on_resources = on_resources
        self._store = AttemptStore(host.state_dir)
        self._gpus = GpuWatch(self._background, self._gpus_changed, host=host)
        self._ports = PortWatch(self._background, host, self._resources_changed)
        self._engine = Engine(host, self._survey, self._resources_changed)
        self.archive = Archive(self._store)
        self.work = WorkFolders(host, self._store, self._unended)
        self.custody = Custody(host.name, self._store, self.work, self.archive)
        self._images = Images(self._engine, host, self._starting_images, self.work.space.claimed)
        self._context = ExecContext(host, self._store, self._gpus, fetch_upload)
        self.holders = Holders(self._context)
        self.progress = self._context.progress
        self.peers: HandoverPeers | None = None
        """The hosts from which a retry can fetch its folder."""
        self._damaged: set[str] = set()
        """Attempts that were started, and whose records cannot be read."""
        self._attempts: dict[AttemptKey, LocalAttempt] = {}
        self._early_stops: set[AttemptKey] = set()
        self._settling = asyncio.Lock()
        self._stamp = Stamp()
        self._runtime_notices: tuple[Reason, ...] = ()
        self._log_followers = 0
        self._listed = False
        self._recovered = False
        self.resources = Resources()

    @property
    def disk_fault(self) -> Reason | None:
        """Why this host's disk can take no more work."""
        return self.work.space.fault

    @property
    def gpu_use(self) -> tuple[GpuUse, ...]:
        return self._gpus.use

    @property
    def gpu_use_at(self) -> float | None:
        """When `gpu_use` was probed, by `clock.now`. It stands still while nvidia-smi fails."""
        return self._gpus.probed_at

    def probe_gpus_soon(self) -> None:
        self._gpus.refresh_soon()

    @property
    def lookups(self) -> Lookups:
        return self._context.lookups

    @property
    def notices(self) -> tuple[Reason, ...]:
        lookups, gpus = self._context.lookups, self._gpus
        return (*self._engine.notices, *self._runtime_notices, *lookups.notices, *gpus.notices)

    @property
    def assignments(self) -> list[Assignment]:
        return [attempt.assignment for attempt in self._attempts.values()]

    @property
    def surveyed(self) -> bool:
        """False while there may be containers of ours that have no record here."""
        return self._listed or self._engine.absent

    @property
    def lease(self) -> tuple[int, float] | None:
        return self._context.lease

    async def docker_info(self, within: float) -> Any:
        """What `docker info` shows. Raises EngineDown or EngineError."""
        return await self._engine.describe(within)

    async def kept_containers(self) -> list[str]:
        """Those that were left here with a task's files. With Docker down, all that ever were."""
        if self._engine.fault is None:
            with contextlib.suppress(EngineDown, EngineError):
                return await names_starting(KEPT_PREFIX, self._engine, self._context.host)
        return await self.work.reads(self._store.index.kept_containers, KEPT_PREFIX)

    def unlisted_gpus(self) -> list[str]:
        """The bus ids of NVIDIA's cards that are not among `resources`. Blocks."""
        return self._gpus.unlisted_cards()

    async def forget_faults(self, gpu: str | None) -> Reason | None:
        """For a GPU, by UUID, or else for the host. Gives the fault that still stands."""
        if gpu is None:
            await asyncio.gather(self._gpus.forget(None), self._ports.forget())
            return self.resources.network_fault or self.resources.gpu_fault
        await self._gpus.forget(gpu)
        own = next((each.fault for each in self.resources.gpus if each.uuid == gpu), None)
        return own or self.resources.gpu_fault

    async def recover(self) -> tuple[Stamp, list[AttemptReport]]:
        context = self._context
        unsettled, settled = await context.disk(self._load)
        self.archive.add(settled)
        await self._ports.start()
        unended = (stored.record.assignment for stored in unsettled if stored.result is None)
        await self._gpus.start({uuid for assignment in unended for uuid in assignment.gpus})
        for stored in unsettled:
            self._admit(stored, recorded=True)
        self._background.spawn(self._engine.watch())
        self._background.spawn(self.progress.watch(self.processes))
        self._background.spawn(self._images.keep_tidy())
        for chore in (self.archive.keep(), self.work.keep_tidy(), self.work.space.watch()):
            self._background.spawn(chore)
        await self._await_present_state()
        self._resources_changed()
        self._recovered = True
        return self._stamp, [attempt.report for attempt in self._attempts.values()]

    def start(self, assignment: Assignment) -> None:
        key = assignment.key
        if key not in self._attempts and not self._repeat_if_damaged(key, stop=False):
            stop = StopOrder(clock.now()) if key in self._early_stops else None
            self._admit(
                Unsettled(AttemptRecord(assignment, self._context.host.boot_id), stop),
                recorded=False,
            )

    def stop(self, key: AttemptKey) -> None:
        if attempt := self._attempts.get(key):
            attempt.stop()
        elif self._repeat_if_damaged(key, stop=True):
            return
        elif self.surveyed:
            record = AttemptRecord(bare_assignment(key), self._context.host.boot_id)
            self._admit(Unsettled(record, StopOrder(clock.now())), recorded=False)
        else:
            # It may be running in an engine that has not answered yet.
            self._early_stops.add(key)

    async def end_back_off(self, key: AttemptKey) -> None:
        """For a task that its keeper is waiting to restart."""
        status = await self._context.disk(self._store.folder(name_of(key)).read_status)
        if status and (keeper := processes.find(status.pid)) and keeper.ticks == status.ticks:
            processes.signal_each([keeper], signal.SIGHUP)

    def settle(self, keys: Iterable[AttemptKey], stamp: Stamp) -> None:
        self._background.spawn(self._settle(list(keys), stamp))

    async def forget_stamp(self) -> None:
        async with self._settling:
            await self._context.disk.finish(self._store.write_stamp, Stamp())
            self._stamp = Stamp()

    def set_lease(self, epoch: int, deadline: float) -> None:
        try:
            write_lease(self._store.lease_path, self._context.host.boot_id, epoch, deadline)
        except OSError as error:
            # Keepers hold to the last deadline that they read.
            log.error("lease_not_written", error=str(error))
        self._context.lease = (epoch, deadline)

    async def log_size(self, key: AttemptKey) -> int:
        try:
            return await self.work.reads(self.archive.size, name_of(key))
        except OSError:
            return 0

    async def log_times(self, key: AttemptKey, start: int, end: int) -> bytes:
        return await self.work.reads(self._store.read_times, name_of(key), start, end)

    async def read_log(
        self, key: AttemptKey, offset: int, follow: bool
    ) -> AsyncIterator[tuple[int, bytes]]:
        attempt, name = self._attempts.get(key), name_of(key)
        folder = str(self._store.folder(name).path)
        gone = Refusal("no_log", f"{self._context.host.name} has no log of attempt {key}.")
        offset = min(max(offset, 0), 2**62)
        pause, longest_pause = _LOG_PAUSES_SECONDS
        while True:
            ended = attempt is None or attempt.ended.is_set()
            try:
                if ended:
                    found = await self.work.reads(self.archive.read, name, offset, LOG_CHUNK_BYTES)
                else:
                    found = await self._context.disk(logfile.read, folder, offset, LOG_CHUNK_BYTES)
            except OSError:
                found = None
            if found is None and attempt is None:
                raise gone
            start, data = found or (offset, b"")
            if data:
                yield start, data
                offset, pause = start + len(data), _LOG_PAUSES_SECONDS[0]
                continue
            if attempt is None or ended or attempt.stuck or not follow:
                return
            self._log_followers += 1
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        max(pause, self._log_followers / _LOG_LOOKS_A_SECOND)
                    ):
                        await attempt.ended.wait()
            finally:
                self._log_followers -= 1
            pause = min(1.5 * pause, longest_pause)

    def processes(self) -> list[Assignment]:
        """The running tasks that are not containers."""
        return [it.assignment for it in self.running_attempts() if it.launch.image is None]

    def running_attempts(self) -> list[LocalAttempt]:
        return [it for it in self._attempts.values() if it.report.phase is Phase.RUNNING]

    def route_copies(
        self,
        on_change: Callable[[], None] | None,
        drain: Callable[[AttemptKey], Awaitable[None]] | None,
    ) -> None:
        self._context.on_copies_changed, self._context.drain = on_change, drain

    async def start_helper(self, name: str, command: list[str]) -> None:
        """A program of the host's that outlives the agent. Raises Refusal or OSError."""
        await start_detached(self._context, name, Launch(), command, restart=True)

    def stuck_attempts(self) -> tuple[StuckAttempt, ...]:
        return tuple(it.stuck for it in self._attempts.values() if it.stuck)

    def is_running(self, job: str) -> bool:
        return any(it.job == job and not a.ended.is_set() for it, a in self._attempts.items())

    async def open_exec(
        self,
        key: AttemptKey,
        command: tuple[str, ...],
        terminal: tuple[int, int] | None,
        stdin: bool,
        env: dict[str, str],
    ) -> Session:
        if not command:
            raise Refusal("no_command", "Name a command to run beside the task.")
        return await self.running(key).open_exec(command, terminal, stdin, env)

    def running(self, key: AttemptKey) -> LocalAttempt:
        """For a command that is to run beside it."""
        attempt, host = self._attempts.get(key), self._context.host.name
        if attempt is None or attempt.report.phase is not Phase.RUNNING:
            raise Refusal("not_running", f"Attempt {key} is not running on {host}.")
        if attempt.assignment.outranks_owner:
            why = "This task runs with more rights than its owner has, so it takes no commands"
            raise Refusal("forbidden", f"{why}; for a shell in Ray, use `nodeagentctl ray attach`.")
        return attempt

    def awaiting_client(self, key: AttemptKey) -> LocalAttempt | None:
        attempt = self._attempts.get(key)
        reason = attempt.report.reason if attempt else None
        return attempt if reason and reason.code == AWAITING_CLIENT else None

    async def close(self) -> None:
        await self._background.close()
        await self._engine.close()
        self._images.close()
        self._context.close()
        self.custody.close()
        self.archive.close()
        self.work.close()

    async def _await_present_state(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RECOVERY_SECONDS):
                await self._engine.tried.wait()
                for attempt in list(self._attempts.values()):
                    await attempt.known.wait()
        # These wait for nothing but the disk.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SLOW_DISK_SECONDS):
                for attempt in list(self._attempts.values()):
                    await attempt.looked_up()

    def _load(self) -> tuple[list[Unsettled], list[str]]:
        store, boot_id = self._store, self._context.host.boot_id
        self._stamp = store.open()
        self._context.lease = read_lease(store.lease_path, boot_id)
        unsettled, settled, unreadable = store.load()
        self._listed = store.was_surveyed() and not unreadable
        recorded = {name_of(stored.record.assignment.key) for stored in unsettled}
        restored = restore_keepers(store, boot_id, recorded | set(settled))
        unsettled += filter(None, map(store.load_one, restored))
        for name in set(unreadable) - set(restored):
            if (status := store.folder(name).read_status()) or store.folder(name).has("container"):
                log.warning("attempt_record_damaged", attempt=name, started=status is not None)
                self._damaged.add(name)
            else:
                # The agent died while recording it, so it never started and was never reported.
                remove_tree(store.folder(name).path)
        self.work.load()
        self._images.load()
        self.progress.load()
        return unsettled, settled

    def _unended(self) -> list[AttemptKey] | None:
        keys = [
            k for k, it in self._attempts.items() if not (it.ended.is_set() or it.left_its_folder)
        ]
        return keys if self.surveyed else None

    def _starting_images(self) -> set[str]:
        starting = (it for it in self._attempts.values() if it.report.phase is Phase.STARTING)
        return {attempt.launch.image for attempt in starting if attempt.launch.image}

    def _admit(self, stored: Unsettled, *, recorded: bool) -> None:
        assignment = stored.record.assignment
        attempt = attempt_for(
            stored, self._context, self._background, self._report, self._engine, self._images
        )
        self._attempts[assignment.key] = attempt
        self._early_stops.discard(assignment.key)
        self._damaged.discard(attempt.name)
        if stored.result is None:
            self._background.spawn(attempt.run(self.work, lambda: self.peers, recorded=recorded))

    def _report(self, report: AttemptReport) -> None:
        if report.phase is not Phase.STARTING:
            self._images.release()
        if report.phase is Phase.ENDED and report.gpus:
            self._gpus.note_vacated(report.gpus)
        if report.reason is not None and report.reason.code == "no_nvidia_runtime":
            self._runtime_notices = (report.reason,)
        elif report.gpus and report.started_at and self._attempts[report.key].launch.image:
            self._runtime_notices = ()
        if self._recovered:
            self._on_report(report)

    def _repeat_if_damaged(self, key: AttemptKey, *, stop: bool) -> bool:
        """An attempt that has run is not started again, though its record is gone."""
        if name_of(key) not in self._damaged:
            return False
        self._background.spawn(self._repeat(key, stop=stop))
        return True

    async def _repeat(self, key: AttemptKey, *, stop: bool) -> None:
        store, name = self._store, name_of(key)
        try:
            result = await self._context.disk(
                lambda: store.folder(name).read_result() or store.settled_result(name)[1]
            )
        except OSError:
            result = None
        # With its record damaged, it may be running in an engine that has not answered yet.
        while result is None and not self.surveyed:
            await asyncio.sleep(RETRY_SECONDS)
        if found := self._attempts.get(key):
            if stop:
                found.stop()
            return
        self._on_report(result or lost_record(key, self._context.host.name))

    async def _settle(self, keys: list[AttemptKey], stamp: Stamp) -> None:
        async with self._settling:
            attempts = [self._attempts.get(key) for key in set(keys)]
            ended = [attempt for attempt in attempts if attempt and attempt.ended.is_set()]
            names = [attempt.name for attempt in ended]
            while True:
                try:
                    await self._context.disk.finish(self._write_settlement, names, stamp)
                    break
                except OSError as error:
                    log.warning("settlement_held_up", error=str(error))
                    await asyncio.sleep(5 * RETRY_SECONDS)
            damaged = self._damaged.intersection(map(name_of, keys))
            self.archive.add([*names, *damaged])
            for attempt in ended:
                del self._attempts[attempt.assignment.key]

    def _write_settlement(self, names: list[str], stamp: Stamp) -> None:
        # The stamp comes first: it is what keeps an old order from starting these attempts again.
        if stamp > self._stamp:
            self._store.write_stamp(stamp)
            self._stamp = stamp
        for name in names:
            self._store.folder(name).settle()

    async def _survey(self) -> None:
        """Runs each time that the engine is reached: adopts containers, and removes ended ones."""
        context = self._context
        for container, assignment in await list_own_containers(self._engine, context.host):
            key, folder = assignment.key, self._store.folder(name_of(assignment.key))
            attempt = self._attempts.get(key)
            if (
                attempt is None
                and not (await context.disk(context.store.settled_result, name_of(key)))[0]
            ):
                record = AttemptRecord(assignment, context.host.boot_id, found=True)
                stop = StopOrder(clock.now()) if key in self._early_stops else None
                await context.disk.finish(folder.create, record, stop)
                if key not in self._attempts:
                    self._admit(Unsettled(record, stop), recorded=True)
                    self._report(self._attempts[key].report)
            elif attempt is None or attempt.ended.is_set():
                self._background.spawn(remove_unless_written(self._engine, container, assignment))
        # From here on every container is recorded before it is made.
        await context.disk(self._store.mark_surveyed)
        self._listed = True

    def _gpus_changed(self) -> None:
        if self._gpus.gpus:
            self._ports.follow()
        self._resources_changed()
        for attempt in self.running_attempts():
            attempt.tell_gpu_error()

    def _resources_changed(self) -> None:
        if self.surveyed:
            for key in list(self._early_stops):
                self.stop(key)
        gpus = self._gpus
        resources = Resources(
            count_cpus(),
            memory_bytes(),
            gpus.gpus,
            gpus.fault or gpus.switch_fault,
            self._engine.fault,
            self._ports.fault,
        )
        if resources != self.resources:
            self.resources = resources
            if self._recovered:
                self._on_resources(resources)
